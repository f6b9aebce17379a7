"""Running episodes side by side, as one stream of requests to a sampler.

An episode is a generator. It yields a `Request` and is sent what the model wrote, or yields a `Call` and is sent what
that returned. All of this happens in the sampler's thread, and only the calls run elsewhere.
"""

from collections.abc import Callable, Generator, Sequence
from contextlib import suppress
from queue import Empty, SimpleQueue
from typing import Any

from lit_rlhf.records.requests import Completion, Request
from lit_rlhf.run.calls import Call, Outcome, TimedOut, Watch, Worker
from lit_rlhf.run.signals import Interrupted

_TICK = 0.02

Script = Generator[Request | Call, Any, None]


class Scheduler:
    """A `Requests`, whose row i is script i. `check` is called now and then, and raises to give up."""

    continues, is_paused = True, False

    def __init__(
        self, scripts: Sequence[Script], workers: dict[int, Worker], longest: int, check: Callable[[], None]
    ) -> None:
        self.scripts, self.workers, self.check = dict(enumerate(scripts)), workers, check
        self.size, self.longest = len(scripts), longest
        self._ready: list[Request] = []
        self._unstarted = list(self.scripts)
        self._running: dict[int, Call] = {}
        self._finished_rows: SimpleQueue[int] = SimpleQueue()
        self._watch = Watch()

    @property
    def is_over(self) -> bool:
        return not self.scripts

    def take(self, wait: bool) -> list[Request]:
        """Return the requests that are ready. With `wait`, there are none only when every script has ended."""
        while self._unstarted:
            self._resume(self._unstarted.pop(0), None)
        while True:
            if self._running:
                self.check()
                self._watch.poll()
            with suppress(Empty):
                while True:
                    must_wait = wait and not self._ready and bool(self._running)
                    self._collect(self._finished_rows.get(must_wait, _TICK))
            if self._ready or not wait or not self._running:
                taken, self._ready = self._ready, []
                return taken

    def finish(self, completion: Completion) -> None:
        self._resume(completion.request.row, completion)

    def _resume(self, row: int, answer: Completion | Outcome | None) -> None:
        try:
            step = self.scripts[row].send(answer)
        except StopIteration:
            del self.scripts[row]
            return
        if isinstance(step, Request):
            self._ready.append(step._replace(row=row))
            return
        if row not in self.workers:
            self.workers[row] = Worker()
        self._running[row] = step
        self._watch.calls.append(step)
        step.future.add_done_callback(lambda _: self._finished_rows.put(row))
        self.workers[row].start(step)

    def _collect(self, row: int) -> None:
        outcome = self._running.pop(row).outcome()
        if isinstance(outcome.error, Interrupted):
            raise outcome.error
        if isinstance(outcome.error, TimedOut):
            # Its thread may still be stuck, so the episode gets a new one.
            self.workers.pop(row).end()
        self._resume(row, outcome)
