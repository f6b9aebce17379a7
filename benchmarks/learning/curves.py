"""Reading a run's curve at a given KL."""

from collections.abc import Mapping, Sequence
from itertools import pairwise

Curve = Sequence[Mapping[str, float]]  # a run's validations, in order


def at_kl(points: Curve, kl: float, name: str = "reward") -> float | None:
    """The metric where the run first reached this KL, on a line between two validations. None if it never did."""
    for before, after in pairwise(points):
        if before["kl"] < kl <= after["kl"]:
            share = (kl - before["kl"]) / (after["kl"] - before["kl"])
            return before[name] + share * (after[name] - before[name])
    return None


def leads(ours: Curve, theirs: Curve, levels: Sequence[float], name: str = "reward") -> list[float]:
    """Our metric less theirs, at each of these KLs that both runs reach."""
    pairs = ((at_kl(ours, level, name), at_kl(theirs, level, name)) for level in levels)
    return [our - their for our, their in pairs if our is not None and their is not None]
