"""Turning a request to stop into a flag that is read between iterations."""

import signal
import threading
from types import FrameType
from typing import Any

# SIGUSR1 is what SLURM scripts commonly ask for before a time limit.
_SIGNALS = [getattr(signal, name) for name in ("SIGTERM", "SIGINT", "SIGUSR1") if hasattr(signal, name)]


class Interrupted(SystemExit):
    """The run was told to stop, and has saved. Its code is the shell's: 128 plus the signal's number."""


class StopSignals:
    def __init__(self) -> None:
        self.received = 0
        self._previous: dict[int, Any] = {}

    def install(self) -> None:
        """Replaces Lightning's handlers, which would stop one rank alone or save in mid-iteration."""
        self.received = 0
        if threading.current_thread() is threading.main_thread():
            self._previous = {number: signal.signal(number, self._note) for number in _SIGNALS}

    def remove(self) -> None:
        for number, handler in self._previous.items():
            signal.signal(number, signal.SIG_DFL if handler is None else handler)
        self._previous = {}

    def _note(self, number: int, frame: FrameType | None) -> None:
        if number == self.received == signal.SIGINT:  # a second Ctrl-C does not wait
            raise KeyboardInterrupt
        self.received = number
