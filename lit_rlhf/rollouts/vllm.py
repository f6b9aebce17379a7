"""The HTTP client of a vLLM server: token ids in and out, and weights by way of a folder that both can read."""

import json
import logging
import os
import threading
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, fields
from pathlib import Path
from typing import Any, Literal, NamedTuple, TypeVar

from lit_rlhf.common import NonNegative, Positive, UserError, check_options, first_line, require
from lit_rlhf.common.http import Client, ServerError
from lit_rlhf.common.options import checked_mapping
from lit_rlhf.common.secrets import revealed, scrubbed
from lit_rlhf.functional.importance import ImportanceSampling, Mode
from lit_rlhf.records.requests import Request, Written

log = logging.getLogger("lit_rlhf")
T = TypeVar("T")

PAUSE = 0.5  # seconds between two tries at a server that is away
_KEY = "VLLM_API_KEY"
# The model's generation config would fill in whichever of these were left out.
_FULL_SOFTMAX = {"top_p": 1.0, "top_k": 0, "min_p": 0.0, "repetition_penalty": 1.0}
_FULL_SOFTMAX |= {"presence_penalty": 0.0, "frequency_penalty": 0.0}


@dataclass(frozen=True)
class ServerOptions:
    """Generating on a vLLM server.

    Args:
        vllm: The server's URL.
        importance_sampling: Weight the loss by π_old / π_server of each token, or by their product over the sequence.
            Outside the bounds the weight is clamped (truncate) or 0 (mask). The default is TRL's.
        max_ratio: The upper bound.
        min_ratio: The lower bound.
        overlap: Generate the next batch while this one trains.
        folder: Where the weights are written. A server on another machine must find it under the same path. Default:
            a temporary one.
        patience: Seconds that the server may be away.
        timeout: Seconds that one request may take.
        max_gap: The mean gap in log-probability that the first check allows.
    """

    vllm: str
    importance_sampling: Mode | Literal["none"] = "sequence_mask"
    max_ratio: Positive = 3.0
    min_ratio: NonNegative = 0.0
    overlap: bool = False
    folder: str | Path | None = None
    patience: NonNegative = 600.0
    timeout: Positive = 3600.0
    max_gap: Positive = 0.05

    @classmethod
    def of(cls, given: Any) -> "ServerOptions":
        options = checked_mapping("sampler", given, [field.name for field in fields(cls)])
        require(
            str(options.get("vllm")).startswith(("http://", "https://")),
            "sampler needs the server's URL, as in {vllm: 'http://127.0.0.1:8000'}.",
        )
        check_options(cls, options, "sampler.", types=True)
        require(
            options.get("min_ratio", 0) <= 1 <= options.get("max_ratio", 1),
            "sampler.min_ratio must be at most 1, and sampler.max_ratio at least 1.",
        )
        return cls(**options)

    @property
    def correction(self) -> ImportanceSampling | None:
        mode = self.importance_sampling
        return None if mode == "none" else ImportanceSampling(mode, self.max_ratio, self.min_ratio)


class Weights(NamedTuple):
    folder: str
    # The name that it is served under. Prefixes are cached by it, so each version has its own.
    adapter: str | None


class Server:
    """Threads may share it. If the server goes away, they wait for it and give it the weights again."""

    def __init__(self, options: ServerOptions) -> None:
        url, key = options.vllm.rstrip("/").removesuffix("/v1"), os.environ.get(_KEY)
        headers = {"Authorization": "Bearer " + revealed(f"${{env:{_KEY}}}").strip()} if key else {}
        self.client, self.patience = Client(url, headers, options.timeout, tries=1), options.patience
        self.name = scrubbed(f"The vLLM server at {url}")
        self.weights: Weights | None = None
        self.base, self.max_length = "", 0
        self._reloading, self._needs_weights, self._said_at = threading.Lock(), False, -60.0

    def greet(self) -> None:
        """Learn what it serves."""
        reply = self._patiently(lambda: self.client.get("/v1/models"))
        try:
            base = next(each for each in json.loads(reply)["data"] if not each["parent"])
            self.base, self.max_length = base["id"], int(base["max_model_len"])
        except (ValueError, LookupError, TypeError, StopIteration) as error:
            raise UserError(
                f"{self.name} does not list its model as vLLM does ({first_line(error)})."
            ) from error

    def load(self, weights: Weights) -> None:
        before, self.weights, self._needs_weights = self.weights, weights, True
        self._patiently(lambda: None)
        if before != weights:
            self.unload(before)

    def unload(self, weights: Weights | None) -> None:
        if weights is not None and weights.adapter:
            with suppress(ServerError):  # after a restart it is gone already
                Client(self.client.url, self.client.headers, 10, 1).post(
                    "/v1/unload_lora_adapter", {"lora_name": weights.adapter}
                )

    def complete(
        self, request: Request, temperature: float, ends: Sequence[int], stop: Sequence[str]
    ) -> Written:
        """One request a row, so that a response has its own seed and waits for no other."""
        body = {
            "model": (self.weights and self.weights.adapter) or self.base,
            "prompt": list(request.prompt),
            "n": 1,
            "max_tokens": request.limit,
            "temperature": 0.0 if request.seed is None else temperature,
            "seed": request.seed or 0,
            **_FULL_SOFTMAX,
            "stop_token_ids": list(ends),
            "stop": list(stop),
            "skip_special_tokens": False,
            "logprobs": 0,
            "return_token_ids": True,
        }
        reply = self._patiently(lambda: self._completion(body))
        with suppress(ValueError, LookupError, TypeError):
            choice = json.loads(reply)["choices"][0]
            actions, logprobs = list(map(int, choice["token_ids"])), choice["logprobs"]["token_logprobs"]
            if 0 < len(actions) == len(logprobs) <= request.limit:
                stopped = choice["finish_reason"] == "stop"
                return Written(request, actions, list(map(float, logprobs)), [0.0] * len(actions), stopped)
        raise UserError(
            f"{self.name} gave no token ids with their log-probabilities. It needs `return_token_ids`."
        )

    def _completion(self, body: dict[str, Any]) -> bytes:
        try:
            reply = self.client.post("/v1/completions", body)
        except ServerError as error:
            if error.status == 404 and body["model"] != self.base:
                raise ServerError("it has lost the adapter") from error
            raise
        if b'"abort"' in reply and json.loads(reply)["choices"][0]["finish_reason"] == "abort":
            raise ServerError("it aborted a request")
        return reply

    def _patiently(self, call: Callable[[], T]) -> T:
        away_since = None
        while True:
            try:
                with self._reloading:
                    if self._needs_weights and self.weights is not None:
                        self._send(self.weights)
                    self._needs_weights = False
                return call()
            except ServerError as error:
                if 0 < error.status < 500 and error.status not in (408, 429):
                    raise
                now, self._needs_weights = time.monotonic(), True
                away_since = away_since or now
                require(
                    now - away_since < self.patience and not self.client.closed.is_set(),
                    f"{self.name} has been away for {self.patience:g} s (sampler.patience): {error}",
                )
                if now - self._said_at >= 60:
                    self._said_at = now
                    log.warning(f"{self.name} is away: {error}. Waiting up to {self.patience:g} s for it.")
                self.client.closed.wait(PAUSE)

    def _send(self, weights: Weights) -> None:
        try:
            if weights.adapter:
                self.client.post(
                    "/v1/load_lora_adapter", {"lora_name": weights.adapter, "lora_path": weights.folder}
                )
            else:
                self.client.post(
                    "/collective_rpc",
                    {"method": "reload_weights", "kwargs": {"weights_path": weights.folder}},
                )
                self.client.post("/reset_prefix_cache", {})
        except ServerError as error:
            if "already been loaded" in str(error):  # another rank was the quicker
                return
            if error.status in (0, 408, 429, 502, 503, 504):
                raise
            needs = (
                "VLLM_ALLOW_RUNTIME_LORA_UPDATING=1, --enable-lora and a --max-lora-rank of at least lora.r"
                if weights.adapter
                else "VLLM_SERVER_DEV_MODE=1"
            )
            raise UserError(
                f"{self.name} did not take the weights: {error}\nIt must be started with {needs}, and be able to read "
                "sampler.folder under the same path."
            ) from error
