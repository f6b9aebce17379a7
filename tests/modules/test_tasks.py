"""Mixtures of tasks: who plays and scores each row, what it weighs, and what is reported."""

import re
from collections import Counter
from pathlib import Path
from statistics import fmean

import pytest
from torch.testing import assert_close

from lit_rlhf import GRPOPolicy, PPOPolicy, PromptDataModule, SCSTPolicy, UserError
from lit_rlhf.callbacks import Summary
from tests import tiny
from tests.environments.games import Chatter
from tests.harness import Gradients, fit, kept_in, load, read_rows, run_cli, write_config, write_rows
from tests.report.test_page import Page

PROMPTS = tiny.prompts(40)
SOURCES = {"a": PROMPTS[:20], "b": [{"prompt": prompt, "answer": "so"} for prompt in PROMPTS[20:]]}


def data(path=SOURCES, **options):
    return PromptDataModule(path, **{"batch_size": 4, "val_size": 0, "shares": {"a": 1, "b": 1}} | options)


def policy(folder, tasks, kind=GRPOPolicy, **options):
    return kind(folder, tasks=tasks, **{"num_samples": 3, "max_new_tokens": 5} | options)


@pytest.mark.parametrize("kind", [GRPOPolicy, PPOPolicy, SCSTPolicy])
def test_each_task_has_its_own_rewards_wording_and_limit(kind, model):
    seen = {}

    def first(prompts, task):
        seen["first"] = set(task), len(prompts)
        return [1.0] * len(prompts)

    def second(prompts, task, answer):
        seen["second"] = set(task), set(answer)
        return [3.0] * len(prompts)

    def shared(prompts):
        return [0.5] * len(prompts)

    tasks = {
        "a": {"rewards": first, "max_new_tokens": 1},
        "b": {"rewards": second, "prompt_template": "very {prompt} ."},
    }
    report = fit(policy(model(), tasks, kind, rewards=shared), data(), max_steps=1).reports[1]
    assert seen == {"first": ({"a"}, 6), "second": ({"b"}, {"so"})}
    expected = {
        "a/reward": 1.5,
        "b/reward": 3.5,
        "a/share": 0.5,
        "a/length": 1,
        "b/no_signal": 1,
        "a/pass@3": 1,
    }
    assert {name: report.metrics[f"train/task/{name}"] for name in expected} == expected
    assert report.metrics["train/task/b/length"] > 1 and report.metrics["reward/b/second"] == 3
    for sample in report.samples:
        assert sample.seen.strip() == (sample.prompt if sample.task == "a" else f"very {sample.prompt} .")
    assert len({(sample.group, sample.task) for sample in report.samples}) == 4


def test_a_task_whose_responses_are_cut_off_is_named_although_most_responses_end(model, capsys):
    module = policy(model(), {"a": {}, "b": {"max_new_tokens": 1}}, rewards=tiny.noise, max_new_tokens=40)
    reports = fit(module, data(shares={"a": 3, "b": 1}), Summary(), max_steps=4)
    assert fmean(reports.series("train/cut_off")) < 0.5
    assert re.findall("Most responses (.*)are cut off", capsys.readouterr().out) == ["of the task b "]


def test_a_weight_scales_a_tasks_gradient_after_grpos_scaling(model):
    def gradient(a, b):
        module = policy(model(), {"a": {"weight": a}, "b": {"weight": b}}, rewards=tiny.noise)
        fit(module, data(), found := Gradients(), max_steps=1)
        return found.steps[0]

    only_a, only_b = gradient(1, 0), gradient(0, 1)
    assert all(max(each.abs().max() for each in own.values()) > 1e-3 for own in (only_a, only_b))
    expected = {name: only_a[name] + 100 * only_b[name] for name in only_a}
    assert_close(gradient(1, 100), expected, atol=1e-4, rtol=1e-4)


def test_single_turns_episodes_and_an_agent_share_a_batch(model):
    tasks = {
        "a": {},
        "b": {"environment_factory": Chatter},
        "c": {"agent": "tests.agents.programs.wanderer"},
    }
    module = policy(model("llama"), tasks, rewards=tiny.noise, max_new_tokens=12, stop=["so", "a"])
    rows = {"a": PROMPTS[:4], "b": PROMPTS[4:8], "c": PROMPTS[8:12]}
    report = fit(module, data(rows, shares=dict.fromkeys(rows, 1), batch_size=6), max_steps=1).reports[1]
    assert Counter((each.task, each.transcript is not None) for each in report.samples) == {
        ("a", False): 6,
        ("b", True): 6,
        ("c", True): 6,
    }
    assert report.metrics["train/grad_norm"] > 0


def test_both_tasks_are_learned_though_their_rewards_conflict(model):
    def saying(word):
        return {"reward": "required_words", "words": [word]}

    tasks = {
        "a": {"rewards": saying("film"), "prompt_template": "{prompt} <s>"},
        "b": {"rewards": saying("plot"), "prompt_template": "{prompt} <unk>"},
    }
    module = policy(model(), tasks, lr=0.01, num_samples=16, max_new_tokens=1)
    run = fit(module, data(val_size=8, batch_size=8), max_steps=25)
    for task in tasks:
        before, *_, after = run.series(f"val/task/{task}/reward")
        assert before < 0.55 and after > 0.7


@pytest.mark.parametrize(
    ("tasks", "options", "message"),
    [
        ({"a": {"rewards": tiny.noise}}, {}, "The data has the task b, which model.tasks does not name"),
        ({"a": {}, "b": {}, "c": {}}, {"rewards": tiny.noise}, "names the task c, but no row has it"),
        ({"a": {"rewards": tiny.noise}, "b": {}}, {}, "The task b has no reward"),
        ({"a": {"rewards": "math_answer"}, "b": {"rewards": "math_answer"}}, {}, "answer"),
        ({"a": {"reward": tiny.noise}, "b": {}}, {}, "tasks.a.*rewards"),
        ({"a": {"weight": -1}, "b": {}}, {"rewards": tiny.noise}, "tasks.a.weight"),
        ({"a": {}, "A": {}}, {"rewards": tiny.noise}, "differ only in case"),
    ],
)
def test_a_wrong_task_is_refused_before_a_model_loads(tasks, options, message):
    Path("empty").mkdir()
    Path("empty/config.json").write_text("{}")
    with pytest.raises(UserError, match=message):
        fit(policy("empty", tasks, **options), data(), max_steps=1)


def test_an_export_asks_as_the_task_did(model):
    tasks = {"a": {"max_new_tokens": 1}, "b": {"prompt_template": "very {prompt} ."}}
    fit(module := policy(model(), tasks, rewards=tiny.noise, lr=0), data(), kept_in("run"), max_steps=1)
    expected = GRPOPolicy(model(), max_new_tokens=5).generate(["very the film ."], greedy=True)
    assert module.generate(["the film"], greedy=True, task="b") == expected
    assert expected != module.generate(["the film"], greedy=True)
    run_cli(
        "generate",
        "--model",
        "run",
        "--prompt",
        "the film",
        "--task",
        "B",
        "--greedy",
        "--output",
        "out.jsonl",
    )
    assert [row["response"] for row in read_rows("out.jsonl")] == expected


def test_from_the_command_line_a_mixture_trains_reports_resumes_and_can_be_replaced(model, capsys):
    files = {name: write_rows(f"{name}.jsonl", rows) for name, rows in SOURCES.items()}
    options = {"pretrained": model(), "rewards": "tests.tiny.noise", "num_samples": 2, "max_new_tokens": 3}
    config = write_config(
        "mix.yaml",
        module="GRPOPolicy",
        model=options,
        only_for_its_data={"tasks": {"a": {"weight": 2}, "b": {"rewards": "tests.tiny.goodness"}}},
        data={"path": files, "batch_size": 4},
        trainer={"max_steps": 2, "accelerator": "cpu", "callbacks": ["Curriculum"]},
    )
    run_cli("fit", "--config", config, "--run_dir", "run")
    assert "task a" in capsys.readouterr().out
    page = Page("run/report.html")
    assert {"The mixture", "Reward in a", "Reward in b"} <= page.charts.keys() and "Tasks" in page.texts
    run_cli("fit", "--config", config, "--run_dir", "run", "--ckpt_path", "last", "--trainer.max_steps", 3)
    assert load("run/last.ckpt")["global_step"] == 3

    other = {"c": files["a"], "d": files["b"]}
    replacements = [["--data.path", str(other)], ["--config", write_config("own.yaml", data={"path": other})]]
    for place, flags in enumerate(replacements):
        run_cli("fit", "--config", config, *flags, "--run_dir", f"own{place}", "--write_report", "false")
        logged = read_rows(f"own{place}/metrics.jsonl")[0]
        assert {name.split("/")[2] for name in logged if name.startswith("val/task/")} == {"c", "d"}
