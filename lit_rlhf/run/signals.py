"""Turning a request to stop into a flag that is read between iterations."""

import os
import signal
import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from types import FrameType
from typing import Any

# SIGUSR1 is what SLURM scripts commonly ask for before a time limit.
STOP_SIGNALS = [
    getattr(signal, name) for name in ("SIGTERM", "SIGINT", "SIGUSR1", "SIGHUP") if hasattr(signal, name)
]
GRACE = 10.0  # seconds that a reward, a tool or a server gets once the run is to stop
for_children: dict[int, Any] = {}
"""The handlers that a reward has set for those signals. Only the processes that it forks get them."""


class Interrupted(SystemExit):
    """The run was told to stop. Its code is the shell's: 128 plus the signal's number."""


@dataclass
class StopRequest:
    number: int = 0  # of the signal, or 0
    since: float = 0.0

    def note(self, number: int) -> None:
        if number and not self.number:
            self.number, self.since = int(number), time.monotonic()

    def on_signal(self, number: int, frame: FrameType | None) -> None:
        if number == self.number == signal.SIGINT:  # a second Ctrl-C does not wait
            raise KeyboardInterrupt
        self.note(number)


stop_request = StopRequest()  # one a process, as signals are


@contextmanager
def handling_stop_signals(handler: Callable[[int, FrameType | None], None]) -> Iterator[None]:
    """A SIGHUP that nohup has switched off stays off."""
    previous = {}
    for number in STOP_SIGNALS if threading.current_thread() is threading.main_thread() else ():
        if number.name != "SIGHUP" or signal.getsignal(number) != signal.SIG_IGN:
            previous[number] = signal.signal(number, handler)
    try:
        yield
    finally:
        for number, before in previous.items():
            signal.signal(number, signal.SIG_DFL if before is None else before)


def exit_at_once(status: int, message: str = "") -> None:
    """Without unwinding, which code that catches everything, or waits for a stuck thread, could hold up."""
    for stream in (sys.stdout, sys.stderr):
        with suppress(Exception):
            stream.flush()
    with suppress(OSError):
        os.write(2, f"{message}\n".encode() if message else b"")
    os._exit(status)


_forking = threading.local()


def _before_fork() -> None:
    """Or a child that is terminated at once would get the signal while our handler still stands."""
    _forking.mask = signal.pthread_sigmask(signal.SIG_BLOCK, STOP_SIGNALS)


def _after_fork() -> None:
    signal.pthread_sigmask(signal.SIG_SETMASK, _forking.mask)


def _in_child() -> None:
    """Our handlers and Lightning's only set a flag. A pool's workers must die when their pool ends them."""
    for number in STOP_SIGNALS:
        handler = for_children.get(number, signal.getsignal(number))
        if str(getattr(handler, "__module__", "")).startswith(("lit_rlhf.", "lightning.")):
            handler = signal.default_int_handler if number == signal.SIGINT else signal.SIG_DFL
        if handler is not None:
            signal.signal(number, handler)
    for_children.clear()
    _after_fork()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_before_fork, after_in_parent=_after_fork, after_in_child=_in_child)
