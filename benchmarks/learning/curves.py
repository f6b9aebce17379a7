"""Reading a run's curve at a given KL."""

from collections.abc import Mapping, Sequence
from itertools import pairwise


def at_kl(points: Sequence[Mapping[str, float]], kl: float, name: str = "reward") -> float | None:
    """The metric where the run first reached this KL, on a line between two validations. None if it never did."""
    for before, after in pairwise(points):
        if before["kl"] < kl <= after["kl"]:
            share = (kl - before["kl"]) / (after["kl"] - before["kl"])
            return before[name] + share * (after[name] - before[name])
    return None
