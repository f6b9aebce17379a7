"""The decoding loop. It serves a stream of requests, and gives a finished row's place to a waiting one."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from statistics import median
from typing import Any, Protocol

import numpy as np
import torch
from torch import Tensor

from lit_rlhf.common import require
from lit_rlhf.fast.head import ModelOutput, without
from lit_rlhf.functional.padding import upload
from lit_rlhf.functional.sampling import choose, seeded_uniforms
from lit_rlhf.models.actor import Sampling
from lit_rlhf.records.requests import Completion, Request, Requests

# Asking a GPU which rows have finished stalls it, so it is asked only this often.
CPU_CHECK_EVERY, DEVICE_CHECK_EVERY = 1, 8
LONG_TAIL = 1.5  # the longest response over the median one


class Decoder(Protocol):
    """A batch of growing sequences. Each output is of every row's last position."""

    def start(self) -> ModelOutput: ...

    def keep(self, rows: Tensor) -> None:
        """Go on with these rows, which may repeat."""

    def advance(self, tokens: Tensor) -> ModelOutput: ...


class Batcher(Protocol):
    """The same, for rows that come and go. New rows follow the live ones."""

    @property
    def room(self) -> int: ...

    def admit(self, requests: Sequence[Request], waiting: Sequence[Request]) -> ModelOutput: ...

    def past(self, row: int, length: int) -> Any:
        """What a later turn of this live row needs of its first `length` tokens, or None to read them again."""

    def drop_pasts(self) -> None:
        """Empty what `past` has given, since the weights are about to change."""

    def keep(self, rows: list[int]) -> None: ...

    def advance(self, tokens: Tensor) -> ModelOutput: ...


class StaticBatcher:
    """A `Batcher` for decoders that cannot take a row in. It waits until all have finished."""

    def __init__(self, make: Callable[[list[tuple[int, ...]]], Decoder], size: int) -> None:
        self.make, self.size, self.room = make, size, size

    def admit(self, requests: Sequence[Request], waiting: Sequence[Request]) -> ModelOutput:
        unique: dict[tuple[int, ...], int] = {}
        places = [unique.setdefault((*each.prompt, *each.written), len(unique)) for each in requests]
        self.decoder, self.room = self.make(list(unique)), 0
        hidden, logits, _ = output = self.decoder.start()
        self.device = hidden.device
        if len(unique) == len(requests):
            return output
        self.decoder.keep(rows := upload(torch.tensor(places), self.device))
        return ModelOutput(hidden[rows], logits[rows], None)  # type: ignore[index]

    def past(self, row: int, length: int) -> None:
        return None

    def drop_pasts(self) -> None:
        pass

    def keep(self, rows: list[int]) -> None:
        self.room = 0 if rows else self.size
        self.decoder.keep(upload(torch.tensor(rows or [0]), self.device))  # one stays, for idle passes

    def advance(self, tokens: Tensor) -> ModelOutput:
        return self.decoder.advance(tokens)


def _worth_starting(waiting: list[Request], live: list[Completion], finished_lengths: list[int]) -> int:
    """How many of the waiting requests, which are in order of priority, to start beside the live rows.

    A row of a later step must be read again after the update. That pays only if the live rows will run on for long,
    which is taken to be so once the lengths have shown a long tail.
    """
    if not (live and finished_lengths):
        return len(waiting)
    current = max(each.request.priority for each in live)
    if waiting[-1].priority <= current:
        return len(waiting)
    longest = max(*finished_lengths, *(len(each.actions) for each in live))
    if longest >= LONG_TAIL * median(finished_lengths):
        return len(waiting)
    return sum(each.priority <= current for each in waiting)


@dataclass
class DecodeLoop:
    batcher: Batcher
    sampling: Sampling
    vocab_size: int  # only ids below this are drawn
    values_of: Callable[[Tensor], Tensor]
    has_ended: Callable[[list[int]], bool]  # whether a response stops with its last token
    completes_stop: Callable[[list[int], Sequence[str]], bool]  # the same, for a request's own stop strings
    banned: int | None = None  # an id that is never drawn

    def serve(self, requests: Requests) -> None:
        waiting: list[Request] = []
        live: list[tuple[Completion, np.ndarray]] = []  # with each one's uniforms
        outputs: list[ModelOutput] = []
        finished_lengths: list[int] = []
        while True:
            if taken := requests.take(wait=not live and not waiting):
                # A later turn goes first, as its keys take room while it waits.
                waiting = sorted(
                    waiting + taken, key=lambda each: (not each.past, each.priority, not each.begun)
                )
            if requests.is_paused:
                self.batcher.drop_pasts()
                for completion in (*(each for each, _ in live), *map(Completion.opening, waiting)):
                    requests.finish(completion)
                return
            room = self.batcher.room
            if waiting and room and not requests.continues:
                room = min(room, _worth_starting(waiting, [each for each, _ in live], finished_lengths))
            if new := waiting[:room]:
                del waiting[: len(new)]
                outputs.append(self.batcher.admit(new, waiting))
                live += [
                    (Completion.opening(each), seeded_uniforms([each.seed], each.limit)[0].numpy())
                    for each in new
                ]
            if not live:
                return
            tokens, going = self._write(live, outputs), []
            for index, (completion, _) in enumerate(live):
                if not completion.is_whole:
                    going.append(index)
                    continue
                if requests.continues and completion.stopped:
                    completion.past = self.batcher.past(
                        index, len(completion.request.prompt) + len(completion.actions) - 1
                    )
                finished_lengths.append(len(completion.actions))
                requests.finish(completion)
            if len(going) < len(live):
                self.batcher.keep(going)
                live = [live[index] for index in going]
                tokens = tokens[upload(torch.tensor(going, dtype=torch.long), tokens.device)]
            outputs = [self.batcher.advance(tokens)] if live and not requests.is_paused else []

    def _write(self, live: list[tuple[Completion, np.ndarray]], outputs: list[ModelOutput]) -> Tensor:
        """Draw until the next check, and bring the rows up to date. Returns the last tokens [n]."""
        hidden, logits = (
            torch.cat(each) if len(each) > 1 else each[0] for each in list(zip(*outputs, strict=True))[:2]
        )
        steps = min(
            CPU_CHECK_EVERY if hidden.is_cpu else DEVICE_CHECK_EVERY,
            *(completion.request.limit - len(completion.actions) for completion, _ in live),
        )
        uniforms = np.stack([own[len(completion.actions) :][:steps] for completion, own in live], 1)
        any_greedy, sampling, drawn = not uniforms.all(), self.sampling, []
        for step, own in enumerate(upload(torch.from_numpy(uniforms), hidden.device), 1):
            tokens, logprobs = choose(
                without(logits, self.banned)[:, : self.vocab_size],
                own,
                sampling.temperature,
                any_greedy=any_greedy,
                top_k=sampling.top_k,
                top_p=sampling.top_p,
            )
            # Ids are exact in fp32.
            drawn.append(torch.stack([tokens.float(), logprobs, self.values_of(hidden)], 1))
            if step < steps:
                hidden, logits, _ = self.batcher.advance(tokens)
        for (completion, _), row in zip(live, torch.stack(drawn, 1).tolist(), strict=True):
            for token, logprob, value in row:
                require(
                    math.isfinite(logprob),
                    "The model's outputs are NaN or infinite. Lower lr if it was training, and use bf16-mixed, not "
                    "16-mixed.",
                )
                completion.actions.append(int(token))
                completion.logprobs.append(logprob)
                completion.values.append(value)
                actions, stop = completion.actions, completion.request.stop
                completion.stopped = self.has_ended(actions) or bool(
                    stop and self.completes_stop(actions, stop)
                )
                if completion.stopped:
                    break
        return tokens
