"""The figures that `test` reports: overlap with references, and means with confidence intervals."""

import math
from collections.abc import Iterable, Mapping, Sequence
from statistics import fmean, stdev
from typing import NamedTuple, get_args

from lit_rlhf.records import Prompt
from lit_rlhf.records.reasoning import parts_of
from lit_rlhf.rewards.overlap import RougeVariant, rouge, token_f1
from lit_rlhf.rewards.references import source_text, texts_in
from lit_rlhf.rewards.words import tokens


class Estimate(NamedTuple):
    """The mean of n values and its 95% confidence interval. One value gives no interval."""

    mean: float
    low: float | None
    high: float | None
    n: int

    def within(self, least: float, most: float) -> "Estimate":
        """Return the estimate with its interval cut to the values that the figure can take.

        Values that are all alike give t no spread. Up to q = 1 − 0.025^(1/n) of all rows may still differ from them
        (Clopper and Pearson 1934), so the interval reaches that share of the way to each bound, if there are bounds.
        """
        if self.low is None or self.high is None:
            return self
        if self.low == self.high:
            if math.isinf(most - least):
                return self._replace(low=None, high=None)
            unseen = 1 - 0.025 ** (1 / self.n)
            low, high = (self.mean + unseen * (bound - self.mean) for bound in (least, most))
            return self._replace(low=low, high=high)
        return self._replace(low=max(self.low, least), high=min(self.high, most))


def text_figures(prompt: Prompt, response: str, references: Sequence[str] | str) -> dict[str, float]:
    """One response's stemmed ROUGE F1 and token F1, each at its best reference, and its length in tokens.

    Without a reference there are no figures.
    """
    if not (references := texts_in(references)):
        return {}
    response = parts_of(response).answer
    length = len(tokens(response))
    return {
        **{variant: rouge(response, references, variant) for variant in get_args(RougeVariant)},
        "token_f1": token_f1(response, references),
        "text_length": length,
        "compression_ratio": length / max(len(tokens(source_text(prompt))), 1),
    }


def summarize(rows: Iterable[Mapping[str, float | None]]) -> dict[str, Estimate]:
    """For each name, mean ± t(0.975, n − 1) × s / √n over the n rows that have a number for it."""
    return {name: _estimate(values) for name, values in _columns(rows).items()}


def summarize_figures(rows: Iterable[Mapping[str, float | None]]) -> dict[str, Estimate]:
    """As `summarize`, for scores and the figures of a test: no interval passes the bounds of its figure."""
    return {name: _estimate(values).within(*_bounds(name, values)) for name, values in _columns(rows).items()}


def paired_difference(name: str, pairs: Sequence[tuple[float, float]]) -> tuple[Estimate, float | None]:
    """Return the mean of second − first over a figure's pairs, and the p-value of the paired t test."""
    difference = _estimate([second - first for first, second in pairs])
    least, most = _bounds(name, [value for pair in pairs for value in pair])
    return difference.within(least - most, most - least), p_value(difference)


def with_intervals(shares: Iterable[Mapping[str, float]]) -> dict[str, float]:
    """Each share's mean as a metric, with the ends of its interval as `<name>_low` and `<name>_high`."""
    metrics = {}
    for name, (mean, low, high, _) in summarize_figures(shares).items():
        metrics[name] = mean
        if low is not None and high is not None:
            metrics |= {f"{name}_low": low, f"{name}_high": high}
    return metrics


def _columns(rows: Iterable[Mapping[str, float | None]]) -> dict[str, list[float]]:
    columns: dict[str, list[float]] = {}
    for name, value in (item for row in rows for item in row.items()):
        if value is not None and math.isfinite(value):
            columns.setdefault(name, []).append(float(value))
    return columns


def _bounds(name: str, values: Sequence[float]) -> tuple[float, float]:
    """Return the range of a figure. A reward's is not declared, so one whose scores all lie in [0, 1] is a share."""
    if name in ("text_length", "compression_ratio"):
        return 0.0, math.inf
    return (0.0, 1.0) if all(0 <= value <= 1 for value in values) else (-math.inf, math.inf)


def pass_at_k(samples: int, right: int, k: int) -> float:
    """The unbiased estimate 1 − C(n − c, k) / C(n, k), with c right of n (Chen et al. 2021, eq. 1)."""
    return 1 - math.comb(samples - right, k) / math.comb(samples, k)


def p_value(difference: Estimate) -> float | None:
    """Two-sided, of Student's t test that the mean is 0. On differences row by row, that is the paired test.

    For n values that are all alike it is the sign test's, 2^(1 − n).
    """
    from scipy.special import stdtr, stdtrit

    if difference.high is None:
        return None
    error = (difference.high - difference.mean) / stdtrit(difference.n - 1, 0.975)
    if not error:
        return 2.0 ** (1 - difference.n) if difference.mean else 1.0
    return float(2 * stdtr(difference.n - 1, -abs(difference.mean) / error))


def _estimate(values: list[float]) -> Estimate:
    from scipy.special import stdtrit  # the quantiles of Student's t

    mean, count = fmean(values), len(values)
    if count == 1:
        return Estimate(mean, None, None, 1)
    margin = float(stdtrit(count - 1, 0.975)) * stdev(values) / math.sqrt(count)
    return Estimate(mean, mean - margin, mean + margin, count)
