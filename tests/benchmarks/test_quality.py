"""The arithmetic and the splits of compression.py, dynaopt.py and reward_models.py, against values worked by hand."""

import csv
import re
from collections import defaultdict
from pathlib import Path

import numpy as np
import pytest

from benchmarks import compression, dynaopt, reward_models
from benchmarks.agreement import agreement, estimate, length_sign, lengths, rewards_of
from benchmarks.command_line import folder_for, write_rows
from benchmarks.seeds import plus_minus, verdict


def pair(prompt, best=0, responses=("long one", "short")):
    return {"prompt": prompt, "responses": list(responses), "best": best}


def test_spread_is_the_sample_standard_deviation():
    assert (plus_minus([1, 2, 6], 2), plus_minus([0.5], 1)) == ("3.00 ± 2.65", "0.5")  # √((4 + 1 + 9) / 2)


def test_other_settings_get_another_folder():
    folders = [folder_for(Path(), "run", settings) for settings in ({"lr": 1}, {"lr": 1}, {"lr": 2})]
    assert folders[0] == folders[1] != folders[2]


def test_the_lead_baseline_has_the_length_asked_for():
    # "Dogs." is 2 tokens, with ROUGE-1 2/3 and token F1 4/5. "Dogs bark." is 3, with 1 and 1.
    rows = [{"prompt": "Dogs bark, cats purr", "references": ["Dogs bark."]}]
    lead = compression.lead_baseline(rows, 2.25)
    expected = {"rouge1": 0.75, "rouge2": 0.25, "rougeL": 0.75, "token_f1": 0.85, "scrl_f1": 0.85}
    assert lead == pytest.approx(expected | {"text_length": 2.25})
    assert compression.lead_baseline(rows, 99)["text_length"] == 6


def test_scrls_token_f1_keeps_compounds_whole_and_counts_the_full_stop():
    # Of [a, 39-year-old, man] and [a, man, died, .], 2 are shared.
    assert compression.scrl_f1("a 39-year-old man", ["A man died."]) == pytest.approx(4 / 7)


def test_compression_trains_on_no_reference_and_no_held_out_sentence():
    rows = [{"text": str(n), "summaries": ["gold"]} for n in range(10)]
    train, held_out = compression.split(rows, 3)
    assert len(held_out) == 3 and all(row.keys() == {"text"} for row in train)
    assert sorted(row["text"] for row in train + held_out) == [row["text"] for row in rows]


def test_pair_is_split_by_prompt_and_only_its_best_replies_fine_tune():
    with Path("pair.csv").open("w", newline="") as file:
        replies = ["high\n1", " high 2", "medium", "low", "", "low", "low", "low", "topic"]
        csv.writer(file).writerows([f"prompt {n}", *replies] for n in range(100))
    splits = dynaopt.read_pair(Path("pair.csv"))
    assert {name: len(rows) for name, rows in splits.items()} == {"test": 64, "val": 32, "train": 4}
    assert len({row["prompt"] for rows in splits.values() for row in rows}) == 100
    assert splits["train"][0]["ranks"] == [0, 0, 1, 2, 2, 2, 2]
    assert [row["response"] for row in dynaopt.demonstrations(splits["train"])] == ["high\n1", "high 2"] * 4


def test_a_gap_counts_only_beyond_the_larger_spread():
    narrow, wide = [0.9, 1.0, 1.1], [1.0, 1.5, 2.0]  # deviations 0.1 and 0.5
    assert verdict([1.1, 1.2, 1.3], narrow) == "+0.200 (better)"
    assert verdict([0.7, 0.8, 0.9], narrow) == "-0.200 (worse)"
    assert verdict([1.1, 1.2, 1.3], wide) == "-0.300 (within the spread)"
    assert verdict([2.0], [1.0]) == "+1.000"


def test_modes_are_set_against_sft_and_bandits_against_fixed_weights():
    def runs(*values):
        return [defaultdict(lambda value=value: value) for value in values]

    results = {"SFT": runs(0.1, 0.2), "weighted": runs(0.5, 0.6), "bandit": runs(0.3, 0.4)}
    lines = [line.split("|")[1:3] for line in dynaopt.report(results, "mean").splitlines() if "(" in line]
    assert [[cell.strip() for cell in line] for line in lines] == [
        ["weighted", "+0.400 (better)"],
        ["bandit", "+0.200 (better)"],
        ["bandit", "-0.200 (worse)"],
    ]


def test_the_compression_table_averages_seeds():
    row = {"prompt": "Dogs bark at night", "references": ["Dogs bark."]}
    for name, response in (("a", "Dogs bark."), ("b", "At night.")):
        Path(name).mkdir()
        write_rows(Path(name, "test.jsonl"), [row | {"response": response}])
        write_rows(Path(name, "metrics.jsonl"), [{"step": 9}, {"step": 5, "test/score": 0}])
    text = re.sub(" +", " ", compression.report([Path("a"), Path("b")], published=False))
    assert "b, step 5 | 0.0 |" in text and "2 seeds** | 50.0 ± 70.7 |" in text
    assert "those lengths** | 100.0 ± 0.0 |" in text and "published" not in text


def test_accuracy_is_over_strictly_ordered_pairs_and_a_tie_is_half():
    labels = [{"prompt": "p", "responses": ["a", "b", "c"], "ranks": [0, 1, 1]}, pair("q", best=1)]
    accuracy = agreement(labels, [[2.0, 1.0, 2.0], [5.0, 4.0]])
    assert (accuracy(np.array([0])), accuracy(np.array([0, 1]))) == (1.5 / 2, 1.5 / 3)


def test_ratings_get_pearsons_r_and_length_takes_the_labels_direction():
    labels = [{"prompt": "p", "response": "x" * n, "score": score} for n, score in [(1, 3), (2, 1), (3, 2)]]
    assert agreement(labels, lengths(labels))(np.arange(3)) == pytest.approx(-0.5)
    assert (length_sign(labels), length_sign([pair("p")]), length_sign([pair("p", best=1)])) == (-1, 1, -1)


def test_a_label_that_the_run_dropped_is_a_tie():
    tested = [
        {"group": 0, "prompt": "q", "response": text, "reward": len(text)} for text in ("long one", "short")
    ]
    assert rewards_of([pair("p"), pair("q"), pair("r")], tested) == [[0, 0], [8, 5], [0, 0]]
    with pytest.raises(ValueError, match="other labels"):
        rewards_of([pair("p")], tested)


def test_repeating_a_prompts_labels_does_not_narrow_the_interval():
    # 50 right of 100 independent prompts: the binomial's 2.5% and 97.5% points are 40 and 60.
    labels = [pair(str(n), best=n % 2) for n in range(100)] * 4
    assert estimate(labels, agreement(labels, lengths(labels))) == pytest.approx((0.5, 0.4, 0.6), abs=0.011)


def test_in_a_mismatched_set_each_response_wins_and_loses_once():
    labels = [{"prompt": name, "responses": ["bad", name.upper()], "best": 1} for name in "abc"]
    found = [
        (label["prompt"], *label["responses"], label["best"]) for label in reward_models.mismatched(labels)
    ]
    assert found == [("a", "A", "B", 0), ("b", "B", "C", 0), ("c", "C", "A", 0)]


def test_tuning_sees_no_test_prompt():
    labels = [pair(f"{n}{space}") for n in range(20) for space in ("", " ")]
    (train, val, test), tuning = (reward_models.split(labels, tuning) for tuning in (False, True))
    sides = [{label["prompt"].strip() for label in part} for part in (train, val, test)]
    assert (
        tuning == [train, val, val] and list(map(len, sides)) == [14, 2, 4] and len(set.union(*sides)) == 20
    )
