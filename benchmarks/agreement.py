"""How well rewards agree with labels, with intervals from resampling whole prompts."""

import json
from collections.abc import Callable, Sequence
from itertools import groupby, permutations

import numpy as np

from benchmarks.command_line import Row

Scores = Sequence[Sequence[float]]  # for each label, one a response
Statistic = Callable[[np.ndarray], float]  # of the labels at these indices


def responses_of(label: Row) -> list[str]:
    return label["responses"] if "responses" in label else [label["response"]]


def prompt_of(label: Row) -> str:
    return json.dumps(label["prompt"].strip() if isinstance(label["prompt"], str) else label["prompt"])


def lengths(labels: Sequence[Row], sign: int = 1) -> Scores:
    return [[sign * len(text) for text in responses_of(label)] for label in labels]


def rewards_of(labels: Sequence[Row], tested: Sequence[Row]) -> Scores:
    """From a run's test.jsonl. It leaves out a label whose responses became the same when cut: that is a tie."""
    groups = [list(rows) for _, rows in groupby(tested, key=lambda row: row["group"])][::-1]
    scores = []
    for label in labels:
        wanted = [(label["prompt"], text) for text in responses_of(label)]
        found = groups and [(row["prompt"], row["response"]) for row in groups[-1]] == wanted
        scores.append([row["reward"] for row in groups.pop()] if found else [0.0] * len(wanted))
    if groups:
        raise ValueError("The run was tested on other labels.")
    return scores


def agreement(labels: Sequence[Row], scores: Scores) -> Statistic:
    """Pearson's r with ratings. Otherwise the share of strictly ordered pairs that are right, a tie being half."""
    if "score" in labels[0]:
        points = np.array([(label["score"], own[0]) for label, own in zip(labels, scores, strict=True)])
        return lambda rows: float(np.corrcoef(points[rows].T)[0, 1])
    counts = []
    for label, own in zip(labels, scores, strict=True):
        ranks = label.get("ranks") or [index != label["best"] for index in range(len(own))]
        margins = [own[a] - own[b] for a, b in permutations(range(len(own)), 2) if ranks[a] < ranks[b]]
        counts.append((np.sum((np.sign(margins) + 1) / 2), len(margins)))
    right, pairs = np.array(counts).T
    return lambda rows: float(right[rows].sum() / pairs[rows].sum())


def length_sign(labels: Sequence[Row]) -> int:
    """1 if these labels favour longer responses, and −1 if shorter ones."""
    chance = 0 if "score" in labels[0] else 0.5
    return 1 if agreement(labels, lengths(labels))(np.arange(len(labels))) >= chance else -1


def estimate(labels: Sequence[Row], statistic: Statistic, draws: int = 2000) -> tuple[float, float, float]:
    """The statistic and its 95% bootstrap interval. A prompt's labels are drawn together, as they are related."""
    members: dict[str, list[int]] = {}
    for index, label in enumerate(labels):
        members.setdefault(prompt_of(label), []).append(index)
    prompts = list(members.values())
    picks = np.random.default_rng(0).integers(len(prompts), size=(draws, len(prompts)))
    values = [statistic(np.array([index for pick in row for index in prompts[pick]])) for row in picks]
    low, high = np.nanpercentile(values, (2.5, 97.5))
    return statistic(np.arange(len(labels))), float(low), float(high)
