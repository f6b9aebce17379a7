"""Getting the main thread back from a reward that is over its timeout, or that hangs when the run is to stop.

A plain reward runs in the main thread, the only one where Python lets it set an alarm. So it is interrupted, as by
Ctrl-C, with SIGVTALRM. A thread sends that to a reward that waits. The kernel sends it to one that computes, and
may never let the thread run.
"""

import logging
import os
import signal
import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from typing import Any, TypeVar

from lit_rlhf.common import UserError
from lit_rlhf.run.signals import GRACE, Interrupted, stop_request

log = logging.getLogger("lit_rlhf")
T = TypeVar("T")

SLOW = 15.0  # seconds until a reward is first named. The wait doubles each time.
PATIENCE = 8.0  # seconds for which a reward may ignore our interruptions
_TICK = 0.05


class TimedOut(BaseException):
    """No `Exception`, which the reward might catch."""


@dataclass
class _Call:
    name: str
    deadline: float
    start: float = field(default_factory=time.monotonic)
    next_notice: float = field(default_factory=lambda: SLOW)
    verdict: BaseException | None = None  # why it must end
    judged_at: float = 0.0
    raised_at: float = 0.0

    def judge(self) -> BaseException | None:
        if self.verdict is None:
            self.judged_at = now = time.monotonic()
            if stop_request.number and now > max(stop_request.since, self.start) + GRACE:
                self.verdict = Interrupted(128 + stop_request.number)
            elif now > self.deadline:
                self.verdict = TimedOut()
        return self.verdict


@dataclass
class Watchdog:
    listen: Callable[[], None] = lambda: None  # brings `stop_request` up to date
    # Ends the process from the watchdog's thread, if the main thread cannot be had back.
    last_resort: Callable[[BaseException], None] | None = None
    _call: _Call | None = None
    _main_may_go_on: Any = field(default_factory=threading.Lock)

    @contextmanager
    def watching(self) -> Iterator[None]:
        interrupts = sys.platform != "win32" and threading.current_thread() is threading.main_thread()
        done = threading.Event()
        thread = threading.Thread(target=self._watch, args=(done, interrupts), daemon=True)
        if interrupts:
            handler = signal.signal(signal.SIGVTALRM, self._interrupt)
            timer = signal.setitimer(signal.ITIMER_VIRTUAL, 0.5, 0.5)
        thread.start()
        try:
            yield
        finally:
            done.set()
            thread.join()
            if interrupts:
                signal.setitimer(signal.ITIMER_VIRTUAL, *timer)
                # The default would end the process at a tick that is still on its way.
                signal.signal(signal.SIGVTALRM, handler or signal.SIG_IGN)

    def call(self, name: str, deadline: float, function: Callable[[], T]) -> T:
        """`function()`, or else `TimedOut` or `Interrupted`, even if it caught them and went on."""
        call, process = _Call(name, deadline), os.getpid()
        try:
            self._call = call
            return function()
        finally:
            self._call = None
            if os.getpid() != process:  # a child that the reward forked, which must not train
                os._exit(int(bool(getattr(sys.exception(), "code", sys.exception()))))
            with self._main_may_go_on:
                if call.raised_at and call.verdict is not None:
                    raise call.verdict

    def _interrupt(self, number: int, frame: Any) -> None:
        call, now = self._call, time.monotonic()
        if call is None or not (verdict := call.judge()) or self._main_may_go_on.locked():
            return
        # After the first time, its `finally` clauses get a second to run.
        if not call.raised_at or now > max(call.judged_at + 1, call.raised_at + _TICK / 2):
            call.raised_at = now
            raise verdict

    def _watch(self, done: threading.Event, interrupts: bool) -> None:
        while not done.wait(_TICK):
            with suppress(RuntimeError):  # a lost rank is for the main thread to report
                self.listen()
            if (call := self._call) is None:
                continue
            if (waited := time.monotonic() - call.start) > call.next_notice:
                call.next_notice *= 2
                log.warning(f"Still waiting for the reward {call.name}, after {waited:.0f} s.")
            was_judged = call.verdict is not None
            if isinstance(call.judge(), Interrupted) and not was_judged:
                log.warning(f"The run is to stop, and waits no longer for the reward {call.name}.")
            if call.verdict is not None and interrupts:
                signal.pthread_kill(threading.main_thread().ident or 0, signal.SIGVTALRM)
                if time.monotonic() > call.judged_at + PATIENCE:
                    self._give_up(call)

    def _give_up(self, call: _Call) -> None:
        with self._main_may_go_on:
            if self._call is call and self.last_resort is not None:
                self.last_resort(
                    call.verdict
                    if isinstance(call.verdict, Interrupted)
                    else UserError(
                        f"The reward {call.name} is over its timeout and cannot be interrupted: it catches every "
                        "exception, or is stuck in compiled code. Run that part in a process of its own."
                    )
                )
