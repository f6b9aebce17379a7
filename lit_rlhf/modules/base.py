"""The life of a run: iterations, validation and reports."""

import time
import warnings
from abc import abstractmethod
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import fields
from pathlib import Path
from typing import Any

import torch

from lit_rlhf.common import require, require_range
from lit_rlhf.common.seeding import run_seed, seed_globals
from lit_rlhf.fast.allocator import release_freed_memory
from lit_rlhf.models.actor import ActorSettings
from lit_rlhf.modules.resumable import Resumable
from lit_rlhf.modules.resuming import require_same_on_all_ranks
from lit_rlhf.records import Batch, Evaluation, Report
from lit_rlhf.training import internals

_SCORING_OPTIONS = (
    *(field.name for field in fields(ActorSettings)),
    *("rewards", "mix", "kl_coef", "temperature", "val_greedy", "no_stop_score", "reads", "max_length"),
)


class TuningModule(Resumable):
    """Callbacks may read `report`, and call `evaluate`, `snapshot` and `restore`, on all ranks alike."""

    data_module = "PromptDataModule"

    def __init__(self, *args: Any, val_every: int = 50, **kwargs: Any) -> None:
        """One Lightning batch is one iteration.

        Args:
            val_every: Iterations between validations. There is also one before the first and after the last.
        """
        super().__init__(*args, **kwargs)
        require_range("val_every", val_every, 1)
        self.val_every = val_every
        self.report = Report(0)
        self.evaluation: Evaluation | None = None  # of the latest `validate` or `test`
        self.elapsed = 0.0
        self._clock = time.perf_counter()
        self._validated_step: int | None = None
        # Rewards may be closures or hold clients, which can be neither copied nor stored.
        # Trust is given by whoever opens a checkpoint, never by the checkpoint.
        self.save_hyperparameters(ignore=["rewards", "trust_remote_code"])
        self.hparams["pretrained"] = self.pretrained  # Lightning misses a positional argument
        self.hparams.update(
            {name: str(value) for name, value in self.hparams.items() if isinstance(value, Path)}
        )

    @abstractmethod
    def _evaluate(self, records: Sequence[Any], split: str) -> Evaluation: ...

    def _prepare(self) -> None:
        """Load the networks and the frozen models. Override it to check first what needs no model."""
        self.build()

    def _before_training(self) -> None:
        """Runs once in a run's life, before the first validation."""

    @property
    def validates(self) -> bool:
        return bool(self.data.splits["val"]) and self.trainer.limit_val_batches != 0

    def setup(self, stage: str) -> None:
        super().setup(stage)
        require(
            any(kind.__name__ == self.data_module for kind in type(self.data).__mro__),
            f"{type(self).__name__} takes its batches from a {self.data_module}: pass one as `datamodule`.",
        )
        self.seed = run_seed()
        if stage == "fit":
            require(
                self.schedule == "constant" or self.total_steps is not None,
                f"schedule {self.schedule} needs to know when the run ends. Set trainer.max_steps or max_epochs.",
            )
            internals.set_position(self.trainer, self.global_step, self.steps_per_epoch)
            if self.global_step == 0:
                self._validated_step = None
            # Both are by design: dropout is off, and Lightning's validation loop has nothing to do.
            warnings.filterwarnings("ignore", r"Found \d+ module\(s\) in eval mode|Total length of `list`")
        self.ranks.gather(self._prepare)
        if self.ranks.size > 1:
            require_same_on_all_ranks(self.ranks.gather(self._identity))

    # The iteration

    @contextmanager
    def iteration(self) -> Iterator[None]:
        """Wrap the body of `training_step`, which fills `report`."""
        self.report = report = Report(self.global_step + 1)
        seed_globals(self.seed, "step", report.step, self.ranks.rank)
        report.metrics["train/lr"] = self._set_rates(self.total_steps)
        with self.phase("step"), self.computing():
            yield
        internals.count_iteration(self.trainer)
        report.final = report.step == self.total_steps
        if report.final or report.step % self.val_every == 0:
            self.ensure_validation()

    @contextmanager
    def phase(self, name: str) -> Iterator[None]:
        """Add the time spent inside to `time/<name>`."""
        start = time.perf_counter()
        yield
        if self.device.type == "cuda":
            torch.cuda.synchronize(self.device)
        metrics = self.report.metrics
        metrics[f"time/{name}"] = metrics.get(f"time/{name}", 0.0) + time.perf_counter() - start

    def record(self, metrics: dict[str, float]) -> None:
        self.report.metrics.update({f"train/{name}": float(value) for name, value in metrics.items()})

    def on_train_start(self) -> None:
        self._clock = time.perf_counter()
        self.report = Report(self.global_step)
        if self.global_step == 0 and self._validated_step is None:
            self._before_training()
            self.ensure_validation()
            self._publish()

    def on_train_batch_end(self, outputs: Any, batch: Any, batch_idx: int) -> None:
        if self.trainer.should_stop:  # the time is up, which Lightning's Timer has just agreed over all ranks
            self.report.final = True
            self.ensure_validation()
        self._publish()

    def on_train_end(self) -> None:
        if not self.report.final:  # a callback stopped the run
            self.report = Report(self.global_step, final=True)
            self.ensure_validation()
            self._publish()

    def ensure_validation(self) -> None:
        """Put this step's validation in `report`, unless it has had one. Every rank must call it."""
        if self._validated_step == self.report.step:
            return
        self._validated_step = self.report.step
        if self.validates:
            with self.phase("validate"):
                self.report.validation = validation = self.evaluate()
                release_freed_memory()  # its tensors have other sizes than training's, and leave holes
            self.report.metrics.update({f"val/{name}": value for name, value in validation.metrics.items()})

    def _publish(self) -> None:
        """Hand the report to the callbacks, of which Lightning puts those that save last, and the loggers."""
        now, trainer, report = time.perf_counter(), self.trainer, self.report
        self.elapsed, self._clock = self.elapsed + now - self._clock, now
        report.metrics["time/elapsed"] = self.elapsed
        for callback in trainer.callbacks:  # type: ignore[attr-defined]
            if hasattr(callback, "on_report"):
                callback.on_report(trainer, self, report)
        trainer.callback_metrics.update({name: torch.tensor(value) for name, value in report.metrics.items()})
        shown = ("train/reward", "train/kl", "train/loss", "val/score")
        trainer.progress_bar_metrics.update(
            {name: report.metrics[name] for name in shown if name in report.metrics}
        )
        for logger in trainer.loggers:
            logger.log_metrics(report.metrics, step=report.step)

    # Evaluation

    def evaluate(self, split: str = "val", limit: int | None = None) -> Evaluation:
        """Score the first `limit` held-out rows. The same weights give the same result at any step."""
        seed_globals(self.seed, split, self.ranks.rank)
        with torch.no_grad(), self.computing():
            return self._evaluate(self.data.splits[split][:limit], split)

    def scoring(self) -> dict[str, Any]:
        """The options that `val/score` depends on. Scores under different ones cannot be compared."""
        return {name: self.hparams.get(name) for name in _SCORING_OPTIONS}

    def validation_step(self, batch: Batch, batch_idx: int) -> None:
        self._evaluation_step("val")

    def test_step(self, batch: Batch, batch_idx: int) -> None:
        self._evaluation_step("test")

    def _evaluation_step(self, split: str) -> None:
        self.evaluation = self.evaluate(split)
        metrics = {
            f"{split}/{name}": torch.tensor(value, device=self.device)
            for name, value in self.evaluation.metrics.items()
        }
        self.log_dict(metrics, batch_size=1, reduce_fx="max", sync_dist=self.ranks.size > 1)

    # State

    def _state(self) -> dict[str, Any]:
        ended_by = None
        if self.report.final:
            ended_by = "max_epochs" if self.global_step == self.total_steps else "max_time"
            ended_by = "max_steps" if self.global_step == self.trainer.max_steps else ended_by
        position = {"validated_step": self._validated_step, "ended_by": ended_by}
        return super()._state() | {"elapsed": self.elapsed, **position}

    def _load_state(self, state: dict[str, Any], changed: set[str]) -> None:
        super()._load_state(state, changed)
        self.elapsed, self._validated_step = state["elapsed"], state["validated_step"]
