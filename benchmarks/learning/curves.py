"""Reading a run's curve between its validations."""

from collections.abc import Mapping, Sequence
from itertools import pairwise

Curve = Sequence[Mapping[str, float]]  # a run's validations, in order


def first_at(points: Curve, along: str, level: float, name: str) -> float | None:
    """A metric where another first reached `level`, on a line between two validations. None if it never did."""
    for before, after in pairwise(points):
        if before[along] < level <= after[along]:
            share = (level - before[along]) / (after[along] - before[along])
            return before[name] + share * (after[name] - before[name])
    return None


def at_kl(points: Curve, kl: float, name: str = "reward") -> float | None:
    return first_at(points, "kl", kl, name)


def leads(ours: Curve, theirs: Curve, levels: Sequence[float], name: str = "reward") -> list[float]:
    """Our metric less theirs, at each of these KLs that both runs reach."""
    pairs = ((at_kl(ours, level, name), at_kl(theirs, level, name)) for level in levels)
    return [our - their for our, their in pairs if our is not None and their is not None]
