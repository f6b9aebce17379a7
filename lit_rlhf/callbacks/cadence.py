"""Doing something every so many steps or seconds, on all ranks together."""

from typing import Any

from lit_rlhf.common import require_range


class Cadence:
    def __init__(self, owner: str, every: int | None, every_seconds: float | None) -> None:
        """Either may be None. `owner` names the callback in a message."""
        require_range(f"{owner}'s every", every, 1)
        require_range(f"{owner}'s every_seconds", every_seconds, 0, above=True)
        self.every, self.every_seconds = every, every_seconds
        self._last: float | None = None

    def due(self, module: Any, step: int) -> bool:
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
