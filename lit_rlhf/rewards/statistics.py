"""The figures that `test` reports: overlap with references, and means with confidence intervals."""

import math
from collections.abc import Iterable, Mapping, Sequence
from statistics import fmean, stdev
from typing import NamedTuple, get_args

from lit_rlhf.records import Prompt
from lit_rlhf.rewards.overlap import RougeVariant, rouge, token_f1
from lit_rlhf.rewards.references import source_text, texts_in
from lit_rlhf.rewards.words import tokens


class Estimate(NamedTuple):
    """The mean of n values and its 95% confidence interval. One value gives no interval."""

    mean: float
    low: float | None
    high: float | None
    n: int


def text_figures(prompt: Prompt, response: str, references: Sequence[str] | str) -> dict[str, float]:
    """One response's stemmed ROUGE F1 and token F1, each at its best reference, and its length in tokens.

    Without a reference there are no figures.
    """
    if not (references := texts_in(references)):
        return {}
    length = len(tokens(response))
    return {
        **{variant: rouge(response, references, variant) for variant in get_args(RougeVariant)},
        "token_f1": token_f1(response, references),
        "text_length": length,
        "compression_ratio": length / max(len(tokens(source_text(prompt))), 1),
    }


def summarize(rows: Iterable[Mapping[str, float | None]]) -> dict[str, Estimate]:
    """For each name, mean ± t(0.975, n − 1) × s / √n over the n rows that have a number for it."""
    columns: dict[str, list[float]] = {}
    for name, value in (item for row in rows for item in row.items()):
        if value is not None and math.isfinite(value):
            columns.setdefault(name, []).append(float(value))
    return {name: _estimate(values) for name, values in columns.items()}


def with_intervals(shares: Iterable[Mapping[str, float]]) -> dict[str, float]:
    """Each share's mean as a metric, with the ends of its interval as `<name>_low` and `<name>_high`."""
    metrics = {}
    for name, (mean, low, high, _) in summarize(shares).items():
        metrics[name] = mean
        if low is not None and high is not None:
            metrics |= {f"{name}_low": max(low, 0.0), f"{name}_high": min(high, 1.0)}
    return metrics


def pass_at_k(samples: int, right: int, k: int) -> float:
    """The unbiased estimate 1 − C(n − c, k) / C(n, k), with c right of n (Chen et al. 2021, eq. 1)."""
    return 1 - math.comb(samples - right, k) / math.comb(samples, k)


def p_value(difference: Estimate) -> float | None:
    """Two-sided, of Student's t test that the mean is 0. On differences row by row, that is the paired test."""
    from scipy.special import stdtr, stdtrit

    if difference.high is None:
        return None
    error = (difference.high - difference.mean) / stdtrit(difference.n - 1, 0.975)
    return (
        float(2 * stdtr(difference.n - 1, -abs(difference.mean) / error))
        if error
        else float(not difference.mean)
    )


def _estimate(values: list[float]) -> Estimate:
    from scipy.special import stdtrit  # the quantiles of Student's t

    mean, count = fmean(values), len(values)
    if count == 1:
        return Estimate(mean, None, None, 1)
    margin = float(stdtrit(count - 1, 0.975)) * stdev(values) / math.sqrt(count)
    return Estimate(mean, mean - margin, mean + margin, count)
