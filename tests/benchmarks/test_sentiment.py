"""How the sentiment benchmark compares runs at equal KL."""

import pytest

from benchmarks.learning.curves import leads
from benchmarks.learning.task import Run
from benchmarks.sentiment import against_trl


def line(slope, last_kl):
    return [{"kl": kl, "reward": slope * kl, "perplexity": 50.0} for kl in (0, last_kl)]


def run(method, kl_coef, seed):
    return Run(None, method, lr=1e-4, kl_coef=kl_coef, steps=1, seed=seed)


def test_a_lead_counts_only_where_both_runs_arrive():
    assert leads(line(0.1, 8), line(0.05, 5), [2, 4, 6]) == pytest.approx([0.1, 0.2])


def test_each_seed_counts_once_however_far_its_runs_get():
    curves = [
        (run("trl", 0.01, 0), line(0.1, 8)),
        (run("trl", 0.1, 0), line(0.2, 8)),
        (run("trl", 0.01, 1), line(0.1, 3)),
        (run("scst", 0.01, 0), line(0.2, 8)),  # +0.2 and +0.4
        (run("scst", 0.1, 0), line(0.35, 3)),  # +0.3
        (run("scst", 0.01, 1), line(0.05, 8)),  # −0.1
    ]
    rows = [
        [cell.strip() for cell in row.split("|")[1:-1]] for row in against_trl(curves, [2, 4]).split("\n")
    ]
    # The seeds' means are 0.3 and −0.1, whose standard deviation is 0.2 √2.
    assert rows[3:-1] == [
        ["lit-rlhf SCST", "reward", "+0.100 ± 0.283", "1 of 2"],
        ["lit-rlhf SCST", "perplexity", "+0.0 ± 0.0", "0 of 2"],
    ]
