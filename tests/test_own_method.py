"""The page "Write your own method", run as written but on a tiny model."""

import re
import sys
from pathlib import Path

import pytest

from tests import tiny
from tests.harness import read_rows, run_cli, write_rows

PAGE = (Path(__file__).parents[1] / "docs/own_method.md").read_text("utf-8")


@pytest.fixture
def blocks(model, monkeypatch):
    page = PAGE.replace("distilbert/distilgpt2", model()).replace("1e-4", "5e-3").replace("1.0e-4", "5.0e-3")
    page = page.replace("shipped:review_openings", write_rows("prompts.jsonl", tiny.prompts(160)))
    page = page.replace("num_samples=4", "num_samples=4, max_new_tokens=4")
    method, program, config = re.findall(r"```\w+\n(.*?)```", page, re.DOTALL)
    assert len([line for line in method.splitlines() if line]) <= 20
    Path("reinforce.py").write_text(method)
    monkeypatch.syspath_prepend(Path.cwd())
    yield program, config
    sys.modules.pop("reinforce", None)


def test_from_python(blocks):
    exec(blocks[0], names := {})
    untrained = names["Reinforce"](names["policy"].pretrained, max_new_tokens=4)
    before, after = (
        sum("good" in text for text in each.generate(tiny.prompts(50, seed=1)))
        for each in (untrained, names["policy"])
    )
    assert before < 25 and after > 40


def test_from_a_config(blocks):
    Path("reinforce.yaml").write_text(blocks[1])
    flags = ["--model.max_new_tokens", 4, "--write_report", "false", "--run_dir", "run"]
    run_cli(*re.search(r"`lit-rlhf (fit .*?)`", PAGE)[1].split(), *flags)
    first, *_, last = read_rows("run/metrics.jsonl")
    assert first["val/reward"] < 0.5 and last["val/reward"] > 0.8
    run_cli("fit", "--ckpt_path", "run", "--trainer.max_steps", 31)
    assert read_rows("run/metrics.jsonl")[-1]["step"] == 31
