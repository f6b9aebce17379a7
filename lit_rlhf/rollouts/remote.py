"""Sampling on a vLLM server, which is kept supplied with the actor's weights."""

import shutil
import threading
import uuid
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, wait
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from queue import Empty, SimpleQueue
from tempfile import mkdtemp
from typing import Any

import torch

from lit_rlhf.common import explaining_failure, one_line, require
from lit_rlhf.models.causal import CausalActor
from lit_rlhf.models.loading.adapting import adapter_of
from lit_rlhf.models.sharding import local
from lit_rlhf.records.requests import Request, Requests, SingleTurns, Written
from lit_rlhf.records.rollout import Rollout, TokenizedPrompt
from lit_rlhf.rollouts.sampler import gathered_rollout
from lit_rlhf.rollouts.vllm import Server, ServerOptions, Weights
from lit_rlhf.training.stopping import Stopper

_TICK = 0.01
_PROBE_ROWS, _PROBE_TOKENS, _PROBE_TEMPERATURE = 16, 32, 0.7


@dataclass
class _Batch:
    """This rank's share of a batch, on its way."""

    asked: tuple[Any, ...]
    rows: list[int]
    written: "Future[list[Written]]"


@dataclass
class ServerSampler:
    """Each rank asks for its share of the rows. The first writes the weights."""

    actor: CausalActor
    options: ServerOptions
    stopper: Stopper
    write_weights: Callable[[Path], None]  # every rank calls it
    score: Callable[[Rollout, float], Rollout]  # by a full pass of the actor
    slots: int = 128
    _folder: Path | None = None
    _version: list[int] = field(default_factory=list)
    _ahead: _Batch | None = None
    _is_checked: bool = False

    def __post_init__(self) -> None:
        self.server, self.ranks = Server(self.options), self.stopper.ranks

    def sample(
        self, prompts: Sequence[TokenizedPrompt], seeds: Sequence[int | None], temperature: float
    ) -> Rollout:
        if self._ahead is not None and self._ahead.asked == (list(prompts), list(seeds), temperature):
            batch, self._ahead = self._ahead, None
            return self._finish(batch)
        with self.ready(prompts):
            return self._finish(self._begin(prompts, seeds, temperature))

    def begin(
        self, prompts: Sequence[TokenizedPrompt], seeds: Sequence[int | None], temperature: float
    ) -> None:
        """Start on what `sample` will be asked next, with the weights as they are now."""
        with self.ready(prompts):
            self._ahead = self._begin(prompts, seeds, temperature)

    def forget(self) -> None:
        """The weights have jumped, so what has been begun is too stale."""
        if self._ahead is not None:
            self._ahead.asked = ()

    @contextmanager
    def ready(self, prompts: Sequence[TokenizedPrompt]) -> Iterator[None]:
        """Inside, the server has the actor's weights. Every rank must enter."""
        if self._ahead is not None:  # new weights would change its responses midway
            self.stopper.gather(partial(self._await, self._ahead.written))
        self._send_weights()
        if not self._is_checked:
            self._check(prompts)
        yield

    def serve(self, requests: Requests, temperature: float) -> None:
        self._serve(requests, temperature, self.stopper.patience())

    def close(self) -> None:
        """Leave no adapter on the server and no weights on disk. A later use starts afresh."""
        self.server.client.closed.set()
        if self._folder is not None and self.ranks.rank == 0:
            self.server.unload(self.server.weights)
            shutil.rmtree(self._folder, ignore_errors=True)
        self.server, self._folder, self._ahead = Server(self.options), None, None

    def _begin(
        self,
        prompts: Sequence[TokenizedPrompt],
        seeds: Sequence[int | None],
        temperature: float,
        limit: int = 0,
    ) -> _Batch:
        rows = self.ranks.share(range(len(prompts)))
        own = [prompts[row].ids for row in rows], [seeds[row] for row in rows]
        requests = SingleTurns(*own, limit or self.actor.settings.max_new_tokens)

        def write() -> list[Written]:
            self._serve(requests, temperature, lambda: None)
            return requests.in_order()

        return _Batch((list(prompts), list(seeds), temperature), rows, _in_thread(write))

    def _finish(self, batch: _Batch) -> Rollout:
        def own() -> Rollout | None:
            written, prompts = self._await(batch.written), [batch.asked[0][row] for row in batch.rows]
            # The server draws from the LM head's unused rows too, so the rollout is not marked as `sampled`.
            return self.actor.rollout_of(prompts, written, sampled=False) if written else None

        return gathered_rollout(self.stopper.gather, self.ranks, own, batch.asked[0])

    def _serve(self, requests: Requests, temperature: float, check: Callable[[], None]) -> None:
        waiting: deque[Request] = deque()
        done: SimpleQueue[Future[Written]] = SimpleQueue()
        complete = self.server.complete  # once that is closed, what still waits here is given up
        settings, ends, open_requests = self.actor.settings, self.actor.end_tokens, 0
        # The server cannot count to `stop_after`. Its responses are cut here in any case.
        stop = [] if settings.stop_after else settings.stop
        while True:
            waiting.extend(requests.take(wait=not open_requests and not waiting))
            while waiting and open_requests < self.slots:
                call = partial(complete, waiting.popleft(), temperature, ends, stop)
                _in_thread(call).add_done_callback(done.put)
                open_requests += 1
            if not open_requests:
                return
            check()
            with suppress(Empty):
                written, open_requests = done.get(timeout=_TICK).result(), open_requests - 1
                requests.finish(self._cut(written))

    def _cut(self, written: Written) -> Written:
        actions = written.actions
        self.actor.embeddable.require(actions)
        ends = (length for length in range(1, len(actions) + 1) if self.actor.has_ended(actions[:length]))
        if length := next(ends, 0):
            del actions[length:], written.logprobs[length:], written.values[length:]
        written.stopped |= bool(length)
        return written

    def _await(self, future: "Future[Any]") -> Any:
        check = self.stopper.patience()
        while not wait([future], 0.1).done:
            check()
        return future.result()

    def _on_first(self, work: Callable[[], None]) -> None:
        self.stopper.gather(lambda: self._await(_in_thread(work)) if self.ranks.rank == 0 else None)

    def _send_weights(self) -> None:
        """Whole weights are sent even if they have not changed: a server that has restarted would not say so."""
        if self._folder is None:
            self.stopper.gather(lambda: self._await(_in_thread(self.server.greet)))
            self._folder = self.ranks.on_first(self._new_folder)
        version, weights = _checksums(self.actor), self.server.weights
        if self.ranks.any(version != self._version) or weights is None:
            name = self.ranks.on_first(lambda: f"lit-rlhf-{uuid.uuid4().hex[:12]}")
            if weights is not None and self.ranks.rank == 0:
                shutil.rmtree(weights.folder, ignore_errors=True)
            self.write_weights(self._folder / name)
            weights = Weights(str(self._folder / name), name if adapter_of(self.actor.model) else None)
        elif weights.adapter:
            return
        self._on_first(partial(self.server.load, weights))
        self._version, self.server.weights = version, weights

    def _new_folder(self) -> Path:
        parent = self.options.folder and Path(self.options.folder).expanduser().resolve()
        with explaining_failure(parent or Path("the temporary folder")):
            if parent:
                parent.mkdir(parents=True, exist_ok=True)
            folder = Path(mkdtemp(prefix="lit-rlhf-weights-", dir=parent))
            if parent:  # the server may run as another user
                shutil.copymode(parent, folder)
        return folder

    def _check(self, prompts: Sequence[TokenizedPrompt]) -> None:
        """On a few short responses, its log-probabilities must be ours, and be those after the temperature."""
        server, limit = self.server, self.actor.settings.max_new_tokens
        needed = max(len(prompt.ids) for prompt in prompts) + limit
        require(
            needed <= server.max_length,
            f"{server.name} takes {server.max_length} tokens, and a prompt with max_new_tokens has {needed}. "
            "Raise its --max-model-len.",
        )
        some = [prompts[row * len(prompts) // _PROBE_ROWS] for row in range(_PROBE_ROWS)]
        rollout = self._finish(
            self._begin(some, range(len(some)), _PROBE_TEMPERATURE, min(limit, _PROBE_TOKENS))
        )
        gap, raw_gap = (
            float(
                (self.score(rollout, each).old_logprobs - rollout.old_logprobs)[rollout.loss_mask]
                .abs()
                .mean()
            )
            for each in (_PROBE_TEMPERATURE, 1.0)
        )
        require(
            not (raw_gap < gap / 2 and raw_gap <= self.options.max_gap),
            f"{server.name} reports log-probabilities from before the temperature. Start it with "
            "--logprobs-mode processed_logprobs.",
        )
        require(
            gap <= self.options.max_gap,
            f"{server.name} does not seem to serve this model: its log-probabilities are off by {gap:.3f} a token, "
            f"and rounding explains about 0.025. It serves {one_line(server.base, 80)}. Start it anew on the starting "
            "model. If only one side is quantised, raise sampler.max_gap.",
        )
        self._is_checked = True


def _checksums(actor: CausalActor) -> list[int]:
    """Of the bits of this rank's trained weights, so that whatever has changed them is noticed."""
    weights = (local(each.detach()) for each in actor.model.parameters() if each.requires_grad)
    # In parts, as the sum first widens all its input.
    parts = (part for each in weights for part in each.flatten().view(torch.int16).split(2**24))
    return torch.stack([part.sum(dtype=torch.int64) for part in parts]).tolist()


def _in_thread(work: Callable[[], Any]) -> "Future[Any]":
    """An executor's threads would keep the process alive while a request hangs."""
    future: Future[Any] = Future()

    def run() -> None:
        try:
            future.set_result(work())
        except BaseException as error:
            future.set_exception(error)

    threading.Thread(target=run, daemon=True).start()
    return future
