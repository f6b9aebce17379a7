"""The HTTP client of a vLLM server: token ids in and out, and weights by way of a folder that both can read."""

import json
import logging
import os
import threading
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple, TypeVar

import tenacity

from lit_rlhf.common import UserError, first_line, require
from lit_rlhf.common.http import Client, ServerError
from lit_rlhf.common.secrets import revealed, scrubbed
from lit_rlhf.records.image_tokens import images_in
from lit_rlhf.records.requests import Completion, Request
from lit_rlhf.rollouts.options import SamplerOptions

log = logging.getLogger("lit_rlhf")
T = TypeVar("T")

PAUSE = 0.5  # seconds between two tries at a server that is away or busy
MAX_TEMPERATURE, MAX_STOP_STRINGS = 2.0, 4  # vLLM refuses more
# Given ids, the server would expand an image's placeholders a second time.
NO_IMAGES = "Prompts with images cannot go to a vLLM server. Sample, and run any teacher, in this process"
_BUSY = (408, 429, 503)  # the server still has its weights. vLLM answers 503 for a full queue or a pause
_KEY = "VLLM_API_KEY"
# The model's generation config would fill in whichever of these were left out.
_FULL_SOFTMAX = {"top_p": 1.0, "top_k": 0, "min_p": 0.0, "repetition_penalty": 1.0}
_FULL_SOFTMAX |= {"presence_penalty": 0.0, "frequency_penalty": 0.0}


class Weights(NamedTuple):
    """One version of the policy, in a folder that the server can read."""

    folder: str
    name: str  # an adapter is served under it, and a whole model has it as its weight version
    is_adapter: bool
    has_fused_experts: bool = False

    def is_of_same_run(self, name: str) -> bool:
        """A run's versions differ only after the last hyphen."""
        return name.rpartition("-")[0] == self.name.rpartition("-")[0]


class Server:
    """Threads may share it. If the server goes away, they wait for it and give it the weights again."""

    def __init__(self, options: SamplerOptions) -> None:
        url, key = str(options.vllm).rstrip("/").removesuffix("/v1"), os.environ.get(_KEY)
        headers = {"Authorization": "Bearer " + revealed(f"${{env:{_KEY}}}").strip()} if key else {}
        self.client, self.patience = Client(url, headers, options.timeout, tries=1), options.patience
        self.name = scrubbed(f"The vLLM server at {url}")
        self.weights: Weights | None = None
        self.base, self.root, self.max_length = "", "", 0  # `root` is where it has loaded the model from
        self._loading, self._needs_weights, self._loads = threading.Lock(), False, 0
        self._warned_at, self._overlaps = -60.0, bool(options.overlap)

    def greet(self) -> None:
        """Learn the name and the context length of the model that it serves."""
        reply = self._patiently(lambda: self.client.get("/v1/models"))
        try:
            base = next(each for each in json.loads(reply)["data"] if not each["parent"])
            self.base, self.max_length = base["id"], int(base["max_model_len"])
            self.root = str(base.get("root") or self.base)
        except (ValueError, LookupError, TypeError, StopIteration) as error:
            raise UserError(
                f"{self.name} does not list its model as vLLM does ({first_line(error)})."
            ) from error

    def require_room(self, prompt_length: int, new_tokens: int) -> None:
        require(
            prompt_length + new_tokens <= self.max_length,
            f"{self.name} takes {self.max_length:,} tokens, but a prompt has {prompt_length:,} and its response may "
            f"have {new_tokens:,}. Raise its --max-model-len, or lower max_prompt_tokens or max_new_tokens.",
        )

    def load(self, weights: Weights) -> None:
        """Make the server sample from these weights. Open requests finish with the adapter that they began with."""
        with self._loading:
            self.weights, self._needs_weights = weights, True
        self._patiently(lambda: None)

    def unload(self, weights: Weights) -> None:
        if weights.is_adapter:
            with suppress(ServerError):  # after a restart it is gone already
                Client(self.client.url, self.client.headers, 10, 1).post(
                    "/v1/unload_lora_adapter", {"lora_name": weights.name}
                )

    def complete(
        self, request: Request, temperature: float, ends: Sequence[int], stop: Sequence[str]
    ) -> Completion:
        """Sample one response. It is one request, so that it has its own seed and waits for no other.

        The server stops only at the first four of the `stop` strings, so the caller cuts at the others.
        """
        require(not images_in(request.prompt), NO_IMAGES)
        self.require_room(len(request.prompt), request.limit)
        require(
            temperature <= MAX_TEMPERATURE,
            f"vLLM samples at a temperature of at most {MAX_TEMPERATURE:g}, but the run's is {temperature:g}. Lower "
            "it, or the bound of the callback that raises it.",
        )
        body = {
            "prompt": list(request.prompt),
            "n": 1,
            "max_tokens": request.limit,
            "temperature": 0.0 if request.seed is None else temperature,
            "seed": request.seed or 0,
            **_FULL_SOFTMAX,
            "stop_token_ids": list(ends),
            "stop": list(stop[:MAX_STOP_STRINGS]),
            "skip_special_tokens": False,
            "logprobs": 0,
            "return_token_ids": True,
        }
        return self._patiently(
            lambda: self._read_completion(request, self._post_completion(self._model() | body))
        )

    def _model(self) -> dict[str, Any]:
        """The keys that ask for the latest weights, which may change between two tries of a request."""
        with self._loading:
            weights = self.weights
        if weights is None:
            return {"model": self.base}
        return (
            {"model": weights.name}
            if weights.is_adapter
            else {"model": self.base, "return_weight_versions": True}
        )

    def score(self, prompt: Sequence[int], actions: Sequence[int]) -> list[float]:
        """Return the served model's log-probability of each action, at a temperature of 1."""
        require(not images_in(prompt), NO_IMAGES)
        body = {"model": self.base, "prompt": [*prompt, *actions], "max_tokens": 1, "prompt_logprobs": 0}
        reply = self._patiently(lambda: self._post_completion(body | {"temperature": 0.0}))
        try:
            entries = json.loads(reply)["choices"][0]["prompt_logprobs"][len(prompt) :]
            return [
                float(each[str(action)]["logprob"]) for each, action in zip(entries, actions, strict=True)
            ]
        except (ValueError, LookupError, TypeError) as error:
            raise UserError(
                f"{self.name} gave no prompt_logprobs, as vLLM would ({first_line(error)})."
            ) from error

    def _post_completion(self, body: dict[str, Any]) -> bytes:
        try:
            return self.client.post("/v1/completions", body)
        except ServerError as error:
            if error.status == 404 and body["model"] != self.base:
                raise ServerError("it has lost the adapter") from error
            raise

    def _read_completion(self, request: Request, reply: bytes) -> Completion:
        """Read a completion. One that was aborted, or that other weights wrote, raises `ServerError`."""
        try:
            choice = json.loads(reply)["choices"][0]
            reason = choice["finish_reason"]
            # An older server gives no versions. There, only the gap in log-probability shows a restart.
            versions = {str(span["version"]) for span in choice.get("weight_versions") or ()}
            actions = list(map(int, choice.get("token_ids") or ()))
            logprobs = list(map(float, choice["logprobs"]["token_logprobs"])) if actions else []
        except (ValueError, LookupError, TypeError, AttributeError) as error:
            raise UserError(f"{self.name} does not answer as vLLM does ({first_line(error)}).") from error
        if reason == "abort":
            raise ServerError("it aborted a request")
        if (
            self.weights
            and not self.weights.is_adapter
            and not all(map(self.weights.is_of_same_run, versions))
        ):
            raise ServerError("it has other weights than this run's, from a restart or from another run")
        require(
            0 < len(actions) == len(logprobs) <= request.limit,
            f"{self.name} gave no token ids with their log-probabilities. It needs `return_token_ids`.",
        )
        return Completion(request, actions, logprobs, [0.0] * len(actions), reason == "stop")

    def _patiently(self, call: Callable[[], T]) -> T:
        """Make a call, and try again for `patience` seconds from its first failure while the server is away or busy."""
        failures: list[float] = []

        def has_waited_enough(state: Any) -> bool:
            failures.append(state.outcome_timestamp)
            return failures[-1] - failures[0] >= self.patience or self.client.closed.is_set()

        retrying = tenacity.Retrying(
            retry=tenacity.retry_if_exception(lambda error: getattr(error, "is_transient", False)),
            stop=has_waited_enough,
            wait=tenacity.wait_fixed(PAUSE),
            sleep=self.client.closed.wait,  # type: ignore[arg-type]
            before_sleep=self._warn_of_wait,
            retry_error_callback=self._give_up,
        )
        return retrying(partial(self._with_weights, call))

    def _with_weights(self, call: Callable[[], T]) -> T:
        """Send the weights if the server may lack them, and make the call."""
        with self._loading:
            if self._needs_weights and self.weights is not None:
                self._send(self.weights)
                self._loads += 1
            self._needs_weights, loads = False, self._loads
        try:
            return call()
        except ServerError as error:
            with self._loading:
                # Of all the requests that one restart fails, only the first leads to a load.
                self._needs_weights |= (
                    error.is_transient and error.status not in _BUSY and loads == self._loads
                )
            raise

    def _warn_of_wait(self, state: Any) -> None:
        if (now := time.monotonic()) >= self._warned_at + 60:
            self._warned_at, error = now, state.outcome.exception()
            log.warning(
                f"{self.name} is {_condition(error)}: {error}. Waiting up to {self.patience:g} s for it."
            )

    def _give_up(self, state: Any) -> None:
        error = state.outcome.exception()
        raise UserError(
            f"{self.name} has been {_condition(error)} for {self.patience:g} s (sampler.patience): {error}"
        ) from error

    def _send(self, weights: Weights) -> None:
        try:
            (self._send_adapter if weights.is_adapter else self._send_whole)(weights)
        except ServerError as error:
            if error.status in (0, 502, 504, *_BUSY):
                raise
            raise UserError(
                f"{self.name} did not take the weights: {error}\nIt must be started with {_flags_for(weights)}, and be "
                "able to read sampler.folder under the same path."
            ) from error

    def _send_adapter(self, weights: Weights) -> None:
        body: dict[str, Any] = {"lora_name": weights.name, "lora_path": weights.folder}
        try:
            self.client.post(
                "/v1/load_lora_adapter",
                body | ({"is_3d_lora_weight": True} if weights.has_fused_experts else {}),
            )
        except ServerError as error:
            # If it is loaded, it was never lost, or another rank was quicker.
            if "already been loaded" not in str(error):
                raise

    def _send_whole(self, weights: Weights) -> None:
        """Under overlap requests are open. The server holds them meanwhile, and they go on with the new weights."""
        if not self._overlaps:
            self._replace_weights(weights)
            return
        self._post_if_known(replace(self.client, url=f"{self.client.url}?mode=keep"), "/pause", {})
        try:
            self._replace_weights(weights)
        finally:
            self._post_if_known(self.client, "/resume", {})

    def _replace_weights(self, weights: Weights) -> None:
        self.client.post(
            "/collective_rpc", {"method": "reload_weights", "kwargs": {"weights_path": weights.folder}}
        )
        # The prefix cache holds keys of the old weights. While a request uses them, a reset has to be forced.
        forcing = replace(self.client, url=f"{self.client.url}?reset_running_requests=true")
        if not any(_has_succeeded(each.post("/reset_prefix_cache", {})) for each in (self.client, forcing)):
            raise ServerError("it cannot empty its prefix cache", 503)
        self._post_if_known(self.client, "/update_weight_version", {"new_version": weights.name})

    @staticmethod
    def _post_if_known(client: Client, path: str, body: dict[str, Any]) -> None:
        """Post to a route that an older server lacks."""
        try:
            client.post(path, body)
        except ServerError as error:
            if error.status != 404:
                raise


def _has_succeeded(reply: bytes) -> bool:
    """Read the reply to a reset of the prefix cache, which older servers leave empty."""
    return not reply or json.loads(reply)["success"]


def _condition(error: ServerError) -> str:
    return "busy" if error.status in _BUSY else "away"


def _flags_for(weights: Weights) -> str:
    if not weights.is_adapter:
        return "VLLM_SERVER_DEV_MODE=1"
    experts = "--enable-mixed-moe-lora-format (for the experts), " if weights.has_fused_experts else ""
    return (
        f"VLLM_ALLOW_RUNTIME_LORA_UPDATING=1, --enable-lora, {experts}a --max-lora-rank of at least lora.r and, under "
        "data parallelism, --api-server-count 1"
    )
