import json
import os
import time
from pathlib import Path

import pytest

from lit_rlhf.rewards import MathAnswer


def scores(responses, answers, **options):
    return MathAnswer(**options)([""] * len(responses), responses, answer=answers)


@pytest.mark.parametrize(
    ("response", "answer", "score"),
    [
        ("18", 18, 1),
        ("18.0", "18", 1),
        ("So she makes $18.", "9 * 2 = 18\n#### 18", 1),
        ("It is 17, no: \\boxed{1,800}. That is 3 more.", "#### 1800", 1),
        ("\\boxed{17} or \\boxed{18}", "17", 0),
        ("3 + 4 = 7\n#### 8", "7", 0),
        ("#### 7\nThat took 2 steps.", "7", 1),
        ("#### Step 1\n3 + 4 = 7, so the answer is 7.", "7", 1),
        ("<think>\\boxed{7}</think>It is 8.", "7", 0),
        ("It is 7, so \\boxed{7", "7", 0),
        ("\\frac{1}{2}", "0.5", 1),
        ("Hence \\boxed{\\frac{2}{4}}", "So $\\boxed{\\frac{1}{2}}$.", 1),
        ("\\boxed{x^2 - 1}", "(x-1)(x+1)", 1),
        ("\\boxed{-3}", "3", 0),
        ("", "3", 0),
        ("4", ["3", "4"], 1),
        ("4", "", None),
        ("4", None, None),
    ],
)
def test_a_final_answer(response, answer, score):
    assert scores([response], [answer]) == [score]


def test_a_response_that_would_hang_scores_0_and_the_next_is_checked():
    scores(["0.5"], ["1/2"])
    start = time.monotonic()
    assert scores(["\\boxed{9^{9^{9^{9}}}}", "{" * 10**5, "0.5"], ["1", "1", "1/2"], seconds=1) == [0, 0, 1]
    assert time.monotonic() - start < 30


@pytest.mark.skipif("LIT_RLHF_DATA" not in os.environ, reason="LIT_RLHF_DATA is not set")
def test_every_gsm8k_solution_is_right_for_its_own_answer_and_for_no_other():
    lines = Path(os.environ["LIT_RLHF_DATA"], "gsm8k/test.jsonl").read_text("utf-8").splitlines()
    solutions = [json.loads(line)["answer"] for line in lines]
    numbers = [int(each.rpartition("####")[2].replace(",", "")) for each in solutions]
    assert scores(solutions, solutions) == scores(solutions, numbers) == [1] * 1319
    assert scores(solutions, [each + 1 for each in numbers]) == [0] * 1319
    # These go through math-verify, where whole numbers alone are compared without it.
    assert scores(solutions[::10], [f"{each}.0" for each in numbers[::10]]) == [1] * 132
    assert scores(solutions[::10], [f"{each}.5" for each in numbers[::10]]) == [0] * 132
