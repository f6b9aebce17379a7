import math
import random

import pytest
import torch
from pytest import approx

from lit_rlhf import UserError
from lit_rlhf.rewards import Reward
from lit_rlhf.rewards.mix import mix_scores
from tests.rewards.helpers import score
from tests.tiny import goodness

MIXES = ["sum", "mean", "product", "logsum"]
PAIR = [Reward(goodness, name="kind"), Reward(goodness, name="toxic", direction="lower")]


def mixed(rows, weights, mix, rewards=PAIR):
    return mix_scores(torch.tensor(rows, dtype=torch.float64), rewards, weights, mix).tolist()


@pytest.mark.parametrize(
    "mix, weights, expected",
    [
        ("logsum", (0.75, 0.25), -0.13481),
        ("sum", (3, 1), 2.5),
        ("mean", (3, 1), 0.625),
        ("product", (2, 1), 0.648),
    ],
)
def test_worked_values(mix, weights, expected):
    assert mixed([[0.9, 0.2]], weights, mix) == approx([expected], abs=1e-5)


def test_logsum_clips_both_ends():
    assert mixed([[0, 1], [1, 0]], (1, 1), "logsum") == approx([-18.42068, -0.00020001], rel=1e-5)


def test_none_adds_nothing_to_a_sum_and_is_left_out_of_a_mean():
    rows = [[0.9, math.nan], [math.nan, math.nan]]
    assert mixed(rows, (3, 1), "sum") == approx([2.7, 0])
    assert mixed(rows, (3, 1), "mean") == approx([0.9, 0])


@pytest.mark.parametrize("mix", ["product", "logsum"])
@pytest.mark.parametrize("bad, problem", [(math.nan, "None"), (1.5, r"1\.5"), (-0.1, r"-0\.1")])
def test_a_product_needs_probabilities(mix, bad, problem):
    with pytest.raises(UserError, match=f"toxic gave {problem} for sample 1"):
        mixed([[0.5, 0.5], [0.5, bad]], (1, 1), mix)


@pytest.mark.parametrize("mix, expected", list(zip(MIXES, [0.5, 0.5, 0.5, math.log(0.5)], strict=True)))
def test_weight_0_plays_no_part(mix, expected):
    assert mixed([[0.5, 99], [0.5, math.nan]], (1, 0), mix) == approx([expected] * 2)


@pytest.mark.parametrize("mix", MIXES)
def test_a_better_score_always_mixes_higher_in_any_order(mix):
    rng = random.Random(0)
    for _ in range(50):
        rewards, weights = rng.choices(PAIR, k=3), [rng.uniform(0.1, 2) for _ in range(3)]
        row = [rng.uniform(0.1, 0.9) for _ in range(3)]
        better = [row[0] + (0.05 if rewards[0].direction == "higher" else -0.05), *row[1:]]
        before, after = mixed([row, better], weights, mix, rewards)
        assert after > before
        assert mixed([row[::-1]], weights[::-1], mix, rewards[::-1]) == approx([before])


@pytest.mark.parametrize(
    "transform, expected", [("sigmoid", [0.25, 0.5, 0.75, None]), ("clip", [0, 0, 1, None])]
)
def test_transforms_keep_none(transform, expected):
    reward = Reward(lambda **_: [-math.log(3), 0, math.log(3), None], name="raw", transform=transform)
    scores = score(reward, ["a"] * 4)
    assert [scores.row(row)["raw"] for row in range(4)] == approx(expected)
