import json
import signal
import sys
from pathlib import Path
from unittest.mock import Mock

import pytest
import wandb
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from wandb.proto.wandb_internal_pb2 import Record

from lit_rlhf import UserError
from lit_rlhf.callbacks import RunFolder, TensorBoard, Wandb
from tests.callbacks.steering import data, policy
from tests.cases import write_case
from tests.harness import cli_job, fit, read_rows, run_cli


@pytest.fixture(autouse=True)
def own_home(tmp_path, monkeypatch):
    """wandb finds no login or settings of whoever runs the tests, and leaves nothing behind."""
    for name in ("HOME", "NETRC", "WANDB_CONFIG_DIR", "WANDB_CACHE_DIR", "WANDB_DATA_DIR"):
        monkeypatch.setenv(name, str(tmp_path / "home" / name))
    monkeypatch.setenv("WANDB_ERROR_REPORTING", "false")
    monkeypatch.delenv("WANDB_API_KEY", raising=False)
    yield
    wandb.teardown()


def wandb_records(file):
    """A .wandb file is a LevelDB log: 32 kB blocks of chunks, each behind a checksum, a length and a kind."""
    content, place, record = file.read_bytes(), 7, b""
    while place + 7 <= len(content):
        if (left := -place % 32768) and left < 7:
            place += left
            continue
        length, kind = int.from_bytes(content[place + 4 : place + 6], "little"), content[place + 6]
        record, place = record + content[place + 7 : place + 7 + length], place + 7 + length
        if kind in (1, 4):
            yield Record.FromString(record)
            record = b""


def as_dict(items):
    return {item.key or "/".join(item.nested_key): json.loads(item.value_json) for item in items}


def test_wandb_gets_config_metrics_and_samples_and_resumes_its_run(model):
    fit_toy = ["fit", "--config", write_case("ppo-causal", model), "--config", "overlays/wandb"]
    run_cli(*fit_toy, "--trainer.max_steps", 2, "--trainer.logger.project", "mine")
    run_cli(*fit_toy, "--trainer.max_steps", 3, "--ckpt_path", "last")
    # The stored config names the logger, which must stay shut.
    run_cli("validate", "--ckpt_path", "checkpoints/toy")

    run = Path("checkpoints/toy/version_0")
    files = sorted(run.glob("wandb/offline-run-*/*.wandb"))
    records = [record for file in files for record in wandb_records(file)]
    ids = [record.run.run_id for record in records if record.HasField("run")]
    assert len(files) == 2 and len(set(ids)) == 1
    assert {record.run.project for record in records if record.HasField("run")} == {"mine"}
    config = as_dict(item for record in records for item in record.config.update)
    assert config["module"] == "PPOPolicy" and config["data"]["batch_size"] == 3
    rows = [as_dict(record.history.item) for record in records]
    logged = [(row["trainer/global_step"], row["train/reward"]) for row in rows if "train/reward" in row]
    assert logged == [(row["step"], row["train/reward"]) for row in read_rows(run / "metrics.jsonl")[1:]]
    table = json.loads(min(files[0].parent.glob("files/media/table/samples_*")).read_text())
    first, shown = (
        read_rows(run / "samples.jsonl")[0],
        dict(zip(table["columns"], table["data"][0], strict=True)),
    )
    assert (shown["response"], shown["reward/noise"]) == (first["response"], first["scores"]["noise"])
    assert not Path("wandb").exists()


@pytest.mark.parametrize(("logged_in", "mode"), [(False, "offline"), (True, "online")])
def test_without_a_login_wandb_goes_offline_and_asks_nothing(logged_in, mode, monkeypatch):
    """Both calls that could reach a server are stood in for."""
    monkeypatch.setattr(wandb, "login", login := Mock(return_value=logged_in))
    monkeypatch.setattr(wandb, "init", init := Mock())
    Wandb(mode="online").open(Path("run"), 0, None)
    assert login.call_args.kwargs["prompt"] is False
    assert init.call_args.kwargs["mode"] == mode


def test_tensorboard_shows_each_step_once_when_two_ranks_stop_and_the_run_goes_back(model):
    flags = [
        "fit",
        "--config",
        write_case("ppo-causal", model),
        "--config",
        "tensorboard",
        "--run_dir",
        "run",
    ]
    flags += ["--keep_every", 2]
    assert cli_job("ddp", *flags, SIGNAL_AT=f"4,{signal.SIGTERM},0").wait()[0] == 143
    run_cli(*flags, "--ckpt_path", "run/step_2.ckpt")

    events = EventAccumulator("run/tensorboard", size_guidance={"tensors": 0}).Reload()
    assert [event.step for event in events.Scalars("train/reward")] == [1, 2, 3, 4, 5, 6]
    expected = [row["train/reward"] for row in read_rows("run/metrics.jsonl")[1:]]
    assert [event.value for event in events.Scalars("train/reward")] == pytest.approx(expected)
    config, samples = (
        events.Tensors(f"{tag}/text_summary")[0].tensor_proto.string_val[0].decode()
        for tag in ("config", "samples/val")
    )
    assert "    module: PPOPolicy" in config
    assert f"    {read_rows('run/samples.jsonl')[0]['prompt']}\n" in samples
    assert len(list(Path().rglob("events.out.*"))) == 2  # one a start, and none from rank 1


def test_both_overlays_add_up_and_a_refused_run_leaves_nothing(model, capsys):
    flags = [
        "fit",
        "--config",
        write_case("ppo-causal", model),
        "--config",
        "wandb",
        "--config",
        "tensorboard",
    ]
    with pytest.raises(SystemExit):
        run_cli(*flags, "--print_config")
    shown = capsys.readouterr().out
    assert "callbacks.Wandb" in shown and "callbacks.TensorBoard" in shown
    before = set(Path().iterdir())
    with pytest.raises(UserError, match="minibatches"):
        run_cli(*flags, "--run_dir", "run", "--model.minibatches", 99)
    assert set(Path().iterdir()) == before


def test_a_logger_needs_a_run_folder(model):
    with pytest.raises(UserError, match="Add RunFolder"):
        fit(policy(model()), data(), logger=TensorBoard(), max_steps=1)
    fit(policy(model()), data(), RunFolder("run", write_report=False), logger=TensorBoard(), max_steps=1)
    assert "train/reward" in EventAccumulator("run/tensorboard").Reload().Tags()["scalars"]


@pytest.mark.parametrize("package", ["wandb", "tensorboard"])
def test_a_missing_package_gives_an_install_hint(package, model, monkeypatch):
    config = write_case("ppo-causal", model)
    with (
        monkeypatch.context() as patch,
        pytest.raises(UserError, match=rf"pip install 'lit-rlhf\[{package}\]'"),
    ):
        patch.setitem(sys.modules, package, None)
        run_cli("fit", "--config", config, "--config", package)
