"""Lightning's habits on the command line."""

import logging
from pathlib import Path

import pytest
import yaml

from lit_rlhf import PromptDataModule, SCSTPolicy
from tests.harness import cli_job, load, read_rows, run_cli, write_config


class Tempered(SCSTPolicy):
    def __init__(self, pretrained, tau=1.0, **kwargs):
        super().__init__(pretrained, **kwargs)
        self.save_hyperparameters()
        self.tau = tau

    def update(self, rollout, weights):
        super().update(rollout, weights)
        self.log_dict({"tau": float(self.tau), "rows": float(len(rollout))})


class Halved(PromptDataModule):
    def __init__(self, path, factor: int = 2, **kwargs):
        super().__init__(path, **kwargs)
        self.batch_size //= factor


@pytest.fixture
def config(toy):
    config = yaml.safe_load(Path(toy).read_text())
    del config["module"], config["model"]["epochs"]
    return config


def test_class_paths_train_and_resume(config):
    model = {
        "class_path": "tests.cli.test_habits.Tempered",
        "init_args": config["model"] | {"tau": 3, "val_every": 1},
    }
    data = {"class_path": "tests.cli.test_habits.Halved", "init_args": config["data"]}
    path = write_config("own.yaml", **config | {"model": model, "data": data})
    run_cli("fit", "--config", path, "--model.num_samples", 3, "--run_dir", "run")
    run_cli("fit", "--ckpt_path", "run", "--trainer.max_steps", 5, "--model.init_args.tau", 4)
    rows = read_rows("run/metrics.jsonl")[1:]
    assert [(row["tau"], row["rows"], "val/score" in row) for row in rows] == [(3, 6, True)] * 4 + [
        (4, 6, True)
    ]


@pytest.mark.parametrize("flag", ["--model", "--model.class_path", "--module"])
def test_a_class_is_named_by_a_flag(flag, config):
    run_cli(
        "fit", "--config", write_config("own.yaml", **config), flag, "lit_rlhf.SCSTPolicy", "--run_dir", "run"
    )
    assert load("run/last.ckpt")["lit_rlhf"]["module"] == "SCSTPolicy"


def test_a_value_may_begin_with_a_dash(toy):
    run_cli("fit", "-c", toy, "--model.stop", "---", "--model.no_stop_score", "-1e1", "--run_dir", "run")
    assert load("run/last.ckpt")["hyper_parameters"]["no_stop_score"] == -10


def test_the_profiler_prints_its_table(toy):
    output = cli_job("single", "fit", "--config", toy, "--trainer.profiler", "simple").succeed().output
    assert "FIT Profiler Report" in output and "|  generate " in output and "|  update " in output


@pytest.mark.parametrize("bar", ["RichProgressBar", "TQDMProgressBar"])
def test_another_bar_keeps_the_summary_and_the_log(bar, toy, capsys):
    logging.getLogger("lit_rlhf").setLevel(logging.NOTSET)
    run_cli("fit", "--config", toy, "--trainer.callbacks+", bar, "--run_dir", "run")
    shown = capsys.readouterr().out
    assert "Epoch 0" in shown and "Finished 4 steps" in shown
    assert "step 4 validation" in Path("run/log.txt").read_text()


@pytest.mark.parametrize("strategy", ["ddp", "fsdp"])
def test_the_stock_monitors_on_two_ranks(strategy, toy):
    callbacks = [
        {
            "class_path": "EarlyStopping",
            "init_args": {"monitor": "val/reward", "patience": 1, "min_delta": 10},
        },
        {
            "class_path": "ModelCheckpoint",
            "init_args": {"monitor": "val/reward", "dirpath": "saved", "save_top_k": -1},
        },
    ]
    more = write_config("more.yaml", trainer={"callbacks": callbacks, "max_steps": 20})
    cli_job(strategy, "fit", "--config", toy, "--config", more, "--run_dir", "run").succeed()
    assert load("run/last.ckpt")["global_step"] == 4
    assert sorted(load(path)["global_step"] for path in Path("saved").iterdir()) == [2, 4]
