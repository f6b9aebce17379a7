"""Several batches as one stream of requests, so that later batches fill the slots that an earlier one leaves."""

import time
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from itertools import count, groupby
from typing import Any, NamedTuple

from lit_rlhf.common.seeding import derive_seed
from lit_rlhf.records.requests import Completion, Request

_TICK = 0.002
_TAIL_SHARE = 0.25  # of a batch's rows


def _tail_of(rows: int) -> int:
    """A batch of this many rows is in its tail once no more than the result need the sampler."""
    return int(_TAIL_SHARE * rows)


@dataclass(eq=False)
class Stream:
    """The requests of one task in one step's batch, on this rank."""

    step: int  # which will train on them
    requests: Any  # a `Requests` that also says when it `is_over`
    waiting: list[Request] = field(default_factory=list)  # held back, or handed back by the sampler
    open: int = 0  # the requests that the sampler has
    tokens: Counter[int] = field(default_factory=Counter)  # by the step whose weights sampled them

    def poll(self) -> None:
        self.waiting += self.requests.take(wait=False)

    def take(self) -> list[Request]:
        taken, self.waiting = self.waiting, []
        return sorted(taken, key=lambda request: request.row)

    def finish(self, completion: Completion) -> None:
        if completion.is_whole:
            self.requests.finish(completion)
        else:
            self.waiting.append(completion.request._replace(begun=completion if completion.actions else None))

    def state_dict(self) -> dict[str, Any]:
        """What has been written of single turns. An episode's environment cannot be saved, so it would start again."""
        if self.requests.continues:
            return {"rows": {}, "tokens": {}}
        written = [*self.requests.completions.values(), *(each.begun for each in self.waiting if each.begun)]
        rows = {
            _key(each.request): [each.actions, each.logprobs, each.values, each.stopped] for each in written
        }
        return {"rows": rows, "tokens": dict(self.tokens)}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """A row whose prompt, seed or limit has changed starts again."""
        if state["rows"]:
            self.poll()
            for request in self.take():
                self.finish(Completion(request, *state["rows"].get(_key(request), ())))
        self.tokens.update(state["tokens"])


def _key(request: Request) -> int:
    return derive_seed(request.row, str(request.seed), request.limit, *request.prompt)


class _Open(NamedTuple):
    stream: Stream
    request: Request
    step: int  # at which it was handed over


class MergedRequests:
    """A `Requests` of all its `streams`, the earliest step's first. It pauses once those of `due` are over.

    A later step's requests are held back until the earlier steps are in their tail. Sooner, they would only be
    sampled by older weights, and save no time.
    """

    def __init__(self) -> None:
        self.streams: list[Stream] = []
        self.step = 0  # whose weights the sampler has
        self.due: list[Stream] | None = None
        self.check: Callable[[], None] = lambda: None  # raises to give up
        self._open: dict[int, _Open] = {}  # by ticket
        self._tickets = count()

    @property
    def size(self) -> int:
        sizes = self._sizes().values()
        # An episode that waits for a tool is not open, and may come back at any time.
        return sum(sizes) if self.continues else min(sum(sizes), max(sizes) + _tail_of(max(sizes)))

    @property
    def longest(self) -> int:
        return max(each.requests.longest for each in self.streams)

    @property
    def continues(self) -> bool:
        return any(each.requests.continues for each in self.streams)

    @property
    def is_paused(self) -> bool:
        return self.due is not None and all(each.requests.is_over for each in self.due)

    def take(self, wait: bool) -> list[Request]:
        while not self.is_paused:
            self.check()
            taken = self._take_ready()
            if taken or not wait or all(each.requests.is_over for each in self.streams):
                return taken
            time.sleep(_TICK)
        return []

    def _take_ready(self) -> list[Request]:
        taken: list[Request] = []
        tail, earlier = _tail_of(max(self._sizes().values(), default=0)), 0
        for _, batch in groupby(self.streams, lambda stream: stream.step):
            is_released = earlier <= tail
            for stream in batch:
                stream.poll()  # also one that is held back, so that its tools and agents go on
                if is_released:
                    taken += [self._hand_over(stream, each) for each in stream.take()]
                earlier += stream.open + len(stream.waiting)
        return taken

    def _sizes(self) -> Counter[int]:
        """The rows of each step's batch."""
        sizes = Counter[int]()
        for stream in self.streams:
            sizes[stream.step] += stream.requests.size
        return sizes

    def finish(self, completion: Completion) -> None:
        stream, request, step = self._open.pop(completion.request.row)
        stream.open -= 1
        stream.tokens[step] += len(completion.actions) - len(request.written)
        stream.finish(replace(completion, request=request._replace(begun=None)))

    def _hand_over(self, stream: Stream, request: Request) -> Request:
        self._open[ticket := next(self._tickets)] = _Open(stream, request._replace(past=None), self.step)
        stream.open += 1
        return request._replace(row=ticket, priority=stream.step)
