import math
import random

import pytest
from pytest import approx

from lit_rlhf.rewards import summarize, text_figures
from lit_rlhf.rewards.statistics import paired_difference, summarize_figures


def test_figures_by_hand_take_the_best_reference_for_each():
    # Tokens: the, cats, sat, "." Stems: the, cat, sat.
    figures = text_figures(
        "The cats sat on the mat today.", " The cats sat.", ["the cat sat down", "sat cats the ."]
    )
    assert figures == approx(
        {
            "rouge1": 1,
            "rouge2": 4 / 5,
            "rougeL": 6 / 7,
            "token_f1": 1,
            "text_length": 4,
            "compression_ratio": 0.5,
        }
    )


def test_token_f1_counts_repeats_and_does_not_stem():
    assert text_figures("p", "a a a cats", "a a cat")["token_f1"] == approx(4 / 7)


def test_an_empty_response_scores_0_and_no_reference_gives_nothing():
    assert set(text_figures("p", "", ["a"]).values()) == {0}
    assert text_figures("p", "a", [" "]) == {}


def test_an_interval_by_hand_leaves_out_missing_values():
    rows = [{"a": 1, "b": None}, {"a": 2, "b": 7}, {"a": 6, "c": math.nan}, {}]
    margin = 4.302653 * math.sqrt(7 / 3)
    assert summarize(rows) == {"a": approx((3, 3 - margin, 3 + margin, 3), abs=1e-3), "b": (7, None, None, 1)}


@pytest.mark.parametrize(
    "count, t", [(2, 12.706), (4, 3.182), (5, 2.776), (6, 2.571), (11, 2.228), (1001, 1.962)]
)
def test_the_margin_follows_the_printed_t_table(count, t):
    # One 1 among zeros has a standard error of 1 / n.
    estimate = summarize({"x": row == 0} for row in range(count))["x"]
    assert (estimate.high - estimate.mean) * count == approx(t, abs=1e-3)


def test_intervals_cover_the_true_mean_95_times_in_100():
    rng = random.Random(0)
    estimates = [summarize({"x": rng.gauss(3, 2)} for _ in range(6))["x"] for _ in range(2000)]
    assert sum(each.low < 3 < each.high for each in estimates) / 2000 == approx(0.95, abs=0.015)


def test_a_bounded_figures_interval_stays_within_its_bounds():
    # With three ones and a zero, the mean is 0.75 and the margin 3.182 × 0.5 / 2 = 0.796.
    rows = [{"pass@4": x, "reward": x, "compression_ratio": x, "signed": x - 0.5} for x in (1, 1, 1, 0)]
    found = summarize_figures(rows)
    assert found["pass@4"] == found["reward"] == (0.75, 0, 1, 4)
    assert found["compression_ratio"] == approx((0.75, 0, 1.546, 4), abs=1e-3)
    assert found["signed"] == approx((0.25, -0.546, 1.046, 4), abs=1e-3)


def test_a_difference_of_shares_stays_within_1_and_keeps_its_p_value():
    difference, p = paired_difference("pass@1", [(0, 1), (0, 1), (0, 1), (0, 0)])
    assert difference == approx((0.75, -0.046, 1, 4), abs=1e-3)
    assert p == approx(0.0577, abs=1e-4)  # t = 3 on 3 degrees of freedom


def test_rows_that_all_score_alike_leave_room_for_others():
    """The exact binomial interval of 10 in 10 begins at 0.6915, as tables give it."""
    found = summarize_figures([{"right": 1, "wrong": 0, "half": 0.5, "length": 7}] * 10)
    assert found["right"] == approx((1, 0.6915, 1, 10), abs=1e-4)
    assert found["wrong"] == approx((0, 0, 0.3085, 10), abs=1e-4)
    assert found["half"] == approx((0.5, 0.3458, 0.6542, 10), abs=1e-4)
    assert found["length"] == (7, None, None, 10)


def test_three_pairs_that_differ_alike_prove_nothing():
    difference, p = paired_difference("pass@1", [(0, 1)] * 3)
    assert p == 0.25 and difference == approx((1, 2 * 0.2924 - 1, 1, 3), abs=1e-3)
