"""Doing something every so many steps or seconds, on all ranks together."""

from lit_rlhf.callbacks.protocol import Tunable


class Cadence:
    def __init__(self, every: int | None, every_seconds: float | None) -> None:
        self.every, self.every_seconds = every, every_seconds
        self._last: float | None = None

    def due(self, module: Tunable, step: int) -> bool:
        """Every rank must ask, once a report."""
        due = self.every is not None and step % self.every == 0
        if self.every_seconds is None:
            return due
        if self._last is None or self._last > module.elapsed:
            self._last = module.elapsed
        # The ranks' clocks differ, and one that acted alone would hang the others.
        due = module.ranks.any(module.elapsed - self._last >= self.every_seconds) or due
        if due:
            self._last = module.elapsed
        return due
