"""What a user of Lightning expects to work, and the stock callbacks that are refused."""

import csv
import inspect
from datetime import timedelta
from pathlib import Path

import pytest
import torch
from lightning import Callback
from lightning.pytorch import callbacks as stock
from lightning.pytorch.loggers import CSVLogger
from lightning.pytorch.tuner import Tuner

from lit_rlhf import LabelDataModule, PPOPolicy, PromptDataModule, RewardModel, SupervisedPolicy, UserError
from lit_rlhf.callbacks import ReportCallback, RevertToBest, Steerable, Summary, Tunable
from tests import tiny
from tests.harness import assert_same_run, fit, kept_in, load, make_trainer, read_rows

# Lightning's own advice, on a folder that a test reuses and on the callback that also resumes.
pytestmark = pytest.mark.filterwarnings("ignore:Checkpoint directory", "ignore:`.fit.ckpt_path=None")

BY_STEP = {0: 0.0, 1: 1.0, 2: 5.0, 3: 2.0, 4: 3.0, 5: 1.0, 6: 0.5}


def by_step(completions, trainer_state):
    return [BY_STEP.get(trainer_state.global_step, 0.0)] * len(completions)


def policy(folder, kind=PPOPolicy, **options):
    return kind(
        folder,
        **{"rewards": by_step, "epochs": 2, "lr": 0.01, "max_new_tokens": 3, "val_every": 2, **options},
    )


def data(rows=20):
    """Four steps an epoch."""
    return PromptDataModule(tiny.prompts(rows), batch_size=4, val_size=4)


def logged(logger, name):
    with Path(logger.log_dir, "metrics.csv").open() as file:
        return {int(row["step"]): float(row[name]) for row in csv.DictReader(file) if row[name]}


def test_hooks_come_in_order_and_saving_comes_last(model):
    seen = []

    class Watcher(ReportCallback):
        def on_train_batch_end(self, trainer, *_):
            seen.append(f"batch {trainer.global_step}")

        def on_validation_end(self, trainer, module):
            seen.append(f"validated {trainer.callback_metrics['val/reward']:g}")

        def on_report(self, trainer, module, report):
            seen.append(f"report {report.step}")

        def on_train_epoch_end(self, *_):
            seen.append("epoch")

        def on_save_checkpoint(self, *_):
            seen.append("save")

    fit(policy(model()), data(12), Watcher(), stock.ModelCheckpoint(monitor="val/reward"), max_steps=2)
    assert seen[:4] == ["validated 0", "report 0", "batch 1", "report 1"]
    assert seen[4:] == ["batch 2", "validated 5", "report 2", "epoch", "save"]


def test_early_stopping_counts_validations(model):
    stopper = stock.EarlyStopping("val/reward", patience=1, min_delta=10)
    run = fit(policy(model()), data(100), stopper, kept_in("run"), max_steps=20)
    assert [(report.step, report.final) for report in run.reports[-2:]] == [(3, False), (4, True)]
    assert load("run/last.ckpt")["global_step"] == 4


def test_early_stopping_waits_for_min_steps(model):
    stopper = stock.EarlyStopping("val/reward", patience=1, min_delta=10)
    assert fit(policy(model()), data(), stopper, max_steps=20, min_steps=7).reports[-1].step == 7


def test_early_stopping_sees_a_validation_that_a_callback_asks_for(model):
    stopper = stock.EarlyStopping("val/reward", mode="max", patience=2)
    run = fit(
        policy(model(), val_every=50), data(100), stopper, RevertToBest(every=1, margin=9), max_steps=20
    )
    assert (run.reports[-1].step, run.reports[-1].final) == (4, True)


def test_a_monitor_of_training_acts_at_an_epochs_end(model):
    stopper = stock.EarlyStopping("train/reward", patience=1, min_delta=10)
    assert fit(policy(model()), data(), stopper, max_steps=20).reports[-1].step == 8


def test_a_monitor_of_validation_needs_one(model):
    with pytest.raises(UserError, match="EarlyStopping monitors val/reward, and this run has no validation"):
        fit(policy(model()), data(), stock.EarlyStopping("val/reward"), max_steps=2, limit_val_batches=0)


def test_model_checkpoint_keeps_the_best_step(model):
    saver = stock.ModelCheckpoint("saved", "{step}", monitor="val/reward", mode="max")
    fit(policy(model()), data(), saver, max_steps=6)
    assert [path.name for path in Path("saved").iterdir()] == ["step=2.ckpt"] and saver.best_model_score == 5


@pytest.mark.parametrize(
    "options, steps",
    [
        ({"every_n_train_steps": 3}, [3, 6]),
        ({"train_time_interval": timedelta(microseconds=1)}, [1, 2, 3, 4, 5, 6]),
        ({}, [4, 6]),
    ],
    ids=["steps", "time", "epochs"],
)
def test_model_checkpoint_by_steps_time_or_epochs(options, steps, model):
    fit(
        policy(model()),
        data(),
        stock.ModelCheckpoint("saved", "{step}", save_top_k=-1, **options),
        max_steps=6,
    )
    assert sorted(load(path)["global_step"] for path in Path("saved").iterdir()) == steps


def test_a_resume_is_exact_with_the_stock_monitors(model):
    def run(folder, steps, resume=None):
        stopper = stock.EarlyStopping("val/reward", mode="max", patience=2)
        saver = stock.ModelCheckpoint("saved", folder + "{step}", monitor="val/reward", save_top_k=-1)
        module = policy(model(), rewards=[by_step, {"reward": tiny.noise, "weight": 0.1}])
        return fit(module, data(), stopper, saver, kept_in(folder), max_steps=steps, ckpt_path=resume)

    whole = run("whole", 20)
    run("parts", 4)
    assert run("parts", 20, "parts/last.ckpt").reports[-1].step == whole.reports[-1].step == 6
    assert_same_run("whole", "parts")
    assert run("branch", 20, "saved/wholestep=4.ckpt").series("train/loss") == whole.series("train/loss")[4:]


class Logging(PPOPolicy):
    def training_step(self, batch, batch_idx):
        super().training_step(batch, batch_idx)
        self.log("x", 10.0 * self.report.step)
        self.log("mean", float(self.report.step), on_step=False, on_epoch=True)
        if self.report.step == 2:
            self.log("once", 7.0)

    def validation_step(self, batch, batch_idx):
        super().validation_step(batch, batch_idx)
        self.log("held_out", float(len(batch) + self.global_step))


class LogsReports(ReportCallback):
    def on_report(self, trainer, module, report):
        self.log("from_callback", float(report.step))


def test_self_log_reaches_the_journal_and_the_loggers_at_its_step(model):
    logger = CSVLogger("logs")
    fit(policy(model(), Logging), data(), LogsReports(), kept_in("run"), max_steps=5, logger=logger)
    expected = {
        "x": {step: 10 * step for step in range(1, 6)},
        "once": {2: 7},
        "mean": {4: 2.5, 5: 5},
        "held_out": {0: 4, 2: 6, 4: 8, 5: 9},
        "from_callback": {step: step for step in range(6)},
    }
    for name, values in expected.items():
        assert {row["step"]: row[name] for row in read_rows("run/metrics.jsonl") if name in row} == values
        assert logged(logger, name) == values


def test_the_learning_rate_monitor_is_in_step(model):
    logger, module = CSVLogger("logs"), policy(model(), schedule="linear")
    fit(module, data(), stock.LearningRateMonitor("step"), max_steps=4, logger=logger, log_every_n_steps=1)
    assert logged(logger, "lr-AdamW/actor") == pytest.approx({1: 0.01, 2: 0.0075, 3: 0.005, 4: 0.0025})


def test_hooks_overridden_without_super_lose_nothing(model):
    class Careless(PPOPolicy):
        def on_train_start(self): ...
        def on_train_batch_end(self, *_): ...
        def on_before_optimizer_step(self, optimizer): ...
        def validation_step(self, *_): ...

    runs = [
        fit(policy(model(), kind, rewards=tiny.noise), data(), max_steps=3) for kind in (PPOPolicy, Careless)
    ]
    for name in ("train/grad_norm", "val/score"):
        assert runs[0].series(name) == runs[1].series(name) != []


def test_a_subclass_may_group_its_optimizer(model):
    class Grouped(SupervisedPolicy):
        def configure_optimizers(self):
            first, *rest = self.parameters()
            return torch.optim.SGD([{"params": [first], "lr": 0.4}, {"params": rest}], lr=0.8)

    trainer = make_trainer(max_steps=2)
    trainer.fit(Grouped(model(), schedule="linear"), PromptDataModule(tiny.demonstrations(8)))
    assert [group["lr"] for group in trainer.optimizers[0].param_groups] == [0.2, 0.4]


def test_a_scheduler_is_refused(model):
    class Scheduled(SupervisedPolicy):
        def configure_optimizers(self):
            return [optimizer := super().configure_optimizers()], [
                torch.optim.lr_scheduler.StepLR(optimizer, 1)
            ]

    with pytest.raises(UserError, match="no scheduler"):
        fit(Scheduled(model()), PromptDataModule(tiny.demonstrations(8)), max_steps=1)


def test_predict_answers_every_row_in_order_and_needs_no_reward(model):
    prompts, module = tiny.prompts(10), PPOPolicy(model(), max_new_tokens=4)
    batches = make_trainer().predict(module, PromptDataModule(prompts, batch_size=4))
    assert [len(batch) for batch in batches] == [4, 4, 2]
    assert [text for batch in batches for text in batch] == module.generate(prompts)
    assert make_trainer().predict(module, torch.utils.data.DataLoader(prompts, batch_size=4)) == batches


def test_predict_from_a_checkpoint_on_prompts_without_responses(model):
    fit(
        trained := SupervisedPolicy(model(), lr=0.1),
        PromptDataModule(tiny.demonstrations(8)),
        kept_in("run"),
        max_steps=2,
    )
    prompts = tiny.prompts(5, seed=1)
    batches = make_trainer().predict(
        SupervisedPolicy(model()), PromptDataModule(prompts), ckpt_path="run/last.ckpt"
    )
    assert batches == [trained.generate(prompts)]


def test_a_reward_model_predicts_scores(model):
    module, rows = RewardModel(model("bert")), tiny.labels(3)
    (batch,) = make_trainer().predict(module, LabelDataModule(rows))
    for row, scores in zip(rows, batch, strict=True):
        assert scores == pytest.approx(
            module.score([row["prompt"]] * len(scores), row["responses"]), abs=1e-5
        )


@pytest.mark.parametrize("search", ["lr_find", "scale_batch_size"])
def test_the_tuner_is_refused_and_leaves_the_trainer_usable(search, model):
    trainer, module = make_trainer(max_steps=1), policy(model())
    with pytest.raises(UserError, match="Tuner"):
        getattr(Tuner(trainer), search)(module, datamodule=data())
    trainer.fit(module, data())
    assert trainer.global_step == 1


class Writer(stock.BasePredictionWriter):
    def write_on_batch_end(self, trainer, module, prediction, *_):
        self.last = prediction


WORKING = {
    "DeviceStatsMonitor": {"cpu_stats": True},
    "EarlyStopping": {"monitor": "val/score", "patience": 9},
    "LambdaCallback": {"on_validation_end": lambda *_: None},
    "OnExceptionCheckpoint": {"dirpath": "."},
    "ThroughputMonitor": {"batch_size_fn": len},
    **{
        name: {}
        for name in ("LearningRateMonitor", "ModelCheckpoint", "ModelSummary", "RichModelSummary", "Timer")
    },
    **{name: {} for name in ("RichProgressBar", "TQDMProgressBar", "ProgressBar", "Checkpoint", "Callback")},
    "SpikeDetection": {},
}
REFUSED = {
    "GradientAccumulationScheduler": {"scheduling": {1: 2}},
    "ModelPruning": {"pruning_fn": "l1_unstructured"},
    "StochasticWeightAveraging": {"swa_lrs": 0.1},
    **{
        name: {} for name in ("BackboneFinetuning", "BaseFinetuning", "BatchSizeFinder", "LearningRateFinder")
    },
    **{name: {} for name in ("WeightAveraging", "EMAWeightAveraging")},
}


def test_every_stock_callback_is_in_one_list():
    assert {*WORKING, *REFUSED, "BasePredictionWriter"} == set(stock.__all__)


@pytest.mark.filterwarnings("ignore:When using the `ThroughputMonitor`")
@pytest.mark.parametrize("name", WORKING)
def test_a_stock_callback_leaves_the_run_as_it_was(name, model):
    options = {"max_steps": 5, "logger": CSVLogger("logs"), "log_every_n_steps": 1}
    runs = [
        fit(policy(model(), rewards=tiny.noise), data(), *extra, enable_progress_bar="Bar" in name, **options)
        for extra in ([], [getattr(stock, name)(**WORKING[name])])
    ]
    assert (
        runs[0].series("train/loss") == runs[1].series("train/loss") and len(runs[1].series("val/score")) == 4
    )


@pytest.mark.parametrize("name", REFUSED)
def test_a_stock_callback_is_refused_by_name(name):
    with pytest.raises(UserError, match=f"^{name}.* cannot work"):
        fit(policy("never/loaded"), data(), getattr(stock, name)(**REFUSED[name]), max_steps=1)


@pytest.mark.filterwarnings("ignore:Couldn't infer the batch indices")
def test_a_prediction_writer(model):
    batches = make_trainer(writer := Writer()).predict(policy(model()), data())
    assert writer.last == batches[-1]


def test_a_checkpoint_from_the_middle_of_an_update_says_so(model, caplog):
    class Fails(Callback):
        passes = 0

        def on_before_backward(self, *_):
            self.passes += 1
            assert self.passes < 2

    with pytest.raises(AssertionError):
        fit(policy(model(), epochs=2), data(), Fails(), stock.OnExceptionCheckpoint("."), max_steps=2)
    fit(policy(model()), data(), ckpt_path="on_exception.ckpt", max_steps=2)
    assert "in the middle of an update" in caplog.text


def test_another_bar_gets_the_summary_and_the_log(model, capsys):
    fit(
        policy(model()),
        data(),
        stock.RichProgressBar(),
        Summary(),
        kept_in("run"),
        max_steps=2,
        enable_progress_bar=True,
    )
    for text in (capsys.readouterr().out, Path("run/log.txt").read_text()):
        assert "step 2 validation: reward 5.000" in text and "Finished 2 steps" in text


def test_the_modules_have_all_that_the_protocols_promise(model):
    fit(module := policy(model()), data(), max_steps=1)
    fit(judge := RewardModel(model("bert"), normalize=False), LabelDataModule(tiny.labels(8)), max_steps=1)
    for each, protocols in ((module, [Tunable, Steerable]), (judge, [Tunable])):
        names = [name for kind in protocols for name in (*inspect.get_annotations(kind), *vars(kind))]
        assert [name for name in names if not name.startswith("_") and not hasattr(each, name)] == []
