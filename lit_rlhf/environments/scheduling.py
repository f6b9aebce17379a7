"""Running episodes side by side, as one stream of requests to a sampler.

An episode is a generator. It yields a `Request` and is sent what the model wrote, or yields a `Call` and is sent what
that returned. All of this happens in the sampler's thread, and only the calls run elsewhere.
"""

import logging
import math
import time
from collections.abc import Callable, Generator, Sequence
from concurrent.futures import Future
from contextlib import suppress
from dataclasses import dataclass, field
from queue import Empty, SimpleQueue
from typing import Any, NamedTuple

from lit_rlhf.environments.workers import Worker
from lit_rlhf.records.requests import Request, Written
from lit_rlhf.rewards import watchdog

log = logging.getLogger("lit_rlhf")

_TICK = 0.02


class Call(NamedTuple):
    name: str  # for the console, such as "the tool search"
    function: Callable[[], Any]
    timeout: float | None


class Outcome(NamedTuple):
    value: Any
    error: BaseException | None  # `TimedOut` after the timeout
    seconds: float


Script = Generator[Request | Call, Any, None]


@dataclass
class _Running:
    call: Call
    future: "Future[Any]"
    start: float = field(default_factory=time.monotonic)


class Scheduler:
    """A `Requests`, whose row i is script i. `check` is called now and then, and raises to give up."""

    continues = True

    def __init__(
        self, scripts: Sequence[Script], workers: dict[int, Worker], longest: int, check: Callable[[], None]
    ) -> None:
        self.scripts, self.workers, self.check = dict(enumerate(scripts)), workers, check
        self.size, self.longest = len(scripts), longest
        self._ready: list[Request] = []
        self._running: dict[int, _Running] = {}
        self._done: SimpleQueue[tuple[int, Future[Any], float]] = SimpleQueue()
        self._unstarted, self._notice_at = list(self.scripts), watchdog.SLOW

    def take(self, wait: bool) -> list[Request]:
        while self._unstarted:
            self._resume(self._unstarted.pop(0), None)
        while True:
            with suppress(Empty):
                while True:
                    row, future, end = self._done.get(wait and not self._ready and bool(self._running), _TICK)
                    # A call that has timed out may still report.
                    if row in self._running and self._running[row].future is future:
                        error, seconds = future.exception(), end - self._running.pop(row).start
                        self._resume(row, Outcome(None if error else future.result(), error, seconds))
            self._watch()
            if self._ready or not wait or not self._running:
                taken, self._ready = self._ready, []
                return taken

    def finish(self, written: Written) -> None:
        self._resume(written.request.row, written)

    def _resume(self, row: int, answer: Written | Outcome | None) -> None:
        try:
            step = self.scripts[row].send(answer)
        except StopIteration:
            return
        if isinstance(step, Request):
            self._ready.append(step._replace(row=row))
            return
        if row not in self.workers:
            self.workers[row] = Worker()
        self._running[row] = running = _Running(step, self.workers[row].submit(step.function))
        running.future.add_done_callback(lambda future: self._done.put((row, future, time.monotonic())))

    def _watch(self) -> None:
        if self._running:
            self.check()
        for row, running in list(self._running.items()):
            if running.future.done():
                continue
            if (waited := time.monotonic() - running.start) > (running.call.timeout or math.inf):
                del self._running[row]
                self.workers.pop(row).abandon()
                self._resume(row, Outcome(None, watchdog.TimedOut(), waited))
            elif waited > self._notice_at:
                self._notice_at *= 2
                log.warning(f"Still waiting for {running.call.name}, after {waited:.0f} s.")
