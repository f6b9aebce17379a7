"""The life of a run: iterations, validation, reports and checkpoints."""

import time
import warnings
from abc import abstractmethod
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import fields
from pathlib import Path
from typing import Any

import torch

from lit_rlhf import internals
from lit_rlhf.allocator import release_freed_memory
from lit_rlhf.checkpoint import FORMAT_VERSION, KEY
from lit_rlhf.distributed import gathered, placed_like, stash
from lit_rlhf.errors import require, require_known_format, require_range
from lit_rlhf.models.actor import ActorSettings
from lit_rlhf.models.adapting import adapter_of
from lit_rlhf.models.loading import model_files, open_stored
from lit_rlhf.models.lora import shape_of
from lit_rlhf.modules.engine import Engine
from lit_rlhf.modules.resuming import require_same_on_all_ranks, require_same_run, require_same_weights
from lit_rlhf.seeding import run_seed, seed_globals
from lit_rlhf.types import Batch, Evaluation, Report

_SCORING_OPTIONS = (
    *(field.name for field in fields(ActorSettings)),
    *("rewards", "mix", "kl_coef", "temperature", "val_greedy", "no_stop_score", "reads", "max_length"),
)


class TuningModule(Engine):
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
        self.seed = 0
        self.elapsed = 0.0
        self._clock = time.perf_counter()
        self._validated_step: int | None = None
        self._files: dict[str, dict[str, torch.Tensor]] = {}
        # Rewards may be closures or hold clients, which can be neither copied nor stored.
        # Trust is given by whoever opens a checkpoint, never by the checkpoint.
        self.save_hyperparameters(ignore=["rewards", "trust_remote_code"])
        self.hparams["pretrained"] = self.pretrained  # Lightning misses a positional argument
        self.hparams.update(
            {name: str(value) for name, value in self.hparams.items() if isinstance(value, Path)}
        )

    @abstractmethod
    def _evaluate(self, records: Sequence[Any], split: str) -> Evaluation: ...

    @abstractmethod
    def _stored_models(self) -> dict[str, tuple[str, dict[str, Any]]]:
        """For each part that can be exported: its network's attribute, and the settings that go with it."""

    def _prepare(self) -> None:
        """Load the networks and the frozen models. Override it to check first what needs no model."""
        self.build()

    def _before_training(self) -> None:
        """Runs once in a run's life, before the first validation."""

    def _identity(self) -> dict[str, Any]:
        """What must not change when a run resumes. Checkpoints store the keys, so never reword one."""
        adapters = list(filter(None, (adapter_of(network.model) for network in self.children())))
        return {
            "seed_everything": self.seed,
            "the starting model (model.pretrained)": self.sources.resolve(self.pretrained).fingerprint,
            "the model under the starting adapter": [adapter.base.fingerprint for adapter in adapters],
            "the adapter's shape (model.lora)": [shape_of(adapter.config) for adapter in adapters],
            "model.quantize": next((adapter.quantize for adapter in adapters if adapter.quantize), "none"),
            "model.optimizer": self.optimizer_name.lower(),
            **self.data.identity(),
        }

    def _state(self) -> dict[str, Any]:
        """State beyond the weights and the optimizer."""
        ended_by = None
        if self.report.final:
            ended_by = "max_epochs" if self.global_step == self.total_steps else "max_time"
            ended_by = "max_steps" if self.global_step == self.trainer.max_steps else ended_by
        position = {"validated_step": self._validated_step, "ended_by": ended_by}
        return {"elapsed": self.elapsed, "lr_scale": self.lr_scale, **position}

    def _load_state(self, state: dict[str, Any], changed: set[str]) -> None:
        """`changed` names the options that differ from the checkpoint's, and so win over it."""
        self.elapsed, self.lr_scale = state["elapsed"], state["lr_scale"]
        self._validated_step = state["validated_step"]

    @property
    def data(self) -> Any:
        return self.trainer.datamodule  # type: ignore[attr-defined]

    @property
    def steps_per_epoch(self) -> int:
        return len(self.data.train_dataloader())

    @property
    def total_steps(self) -> int | None:
        """The step at which the run ends, unless only time limits it."""
        epochs = -1 if self.trainer.max_epochs is None else self.trainer.max_epochs
        return min(
            (n for n in (self.trainer.max_steps, epochs * self.steps_per_epoch) if n >= 0), default=None
        )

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
        with self.phase("step"), self._computing():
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
        with torch.no_grad(), self._computing():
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

    # Saving and restoring

    def snapshot(self) -> dict[str, Any]:
        """A copy on the CPU of all that training changes. A callback may keep it in its `state_dict`."""
        optimizer = self.trainer.optimizers[0]
        moments = {
            index: {name: stash(value) if torch.is_tensor(value) else value for name, value in state.items()}
            for index, state in optimizer.state_dict()["state"].items()
        }
        weights = {name: stash(weight) for name, weight in self.named_parameters() if weight.requires_grad}
        return {"weights": weights, "moments": moments}

    @torch.no_grad()
    def restore(self, snapshot: dict[str, Any]) -> None:
        """Go back to a snapshot, in place. The step, the data position and the schedule carry on."""
        for name, stored in snapshot["weights"].items():
            weight = self.get_parameter(name)
            weight.copy_(placed_like(stored, weight))
        self.trainer.optimizers[0].load_state_dict({"state": snapshot["moments"], "param_groups": []})

    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        models = {}
        for part, (attribute, settings) in self._stored_models().items():
            network = getattr(self, attribute)
            if part not in self._files:
                self._files[part] = model_files(network.model, network.tokenizer)
            models[part] = {"prefix": f"{attribute}.model.", "files": self._files[part], "settings": settings}
            if adapter := adapter_of(network.model):
                models[part]["adapter"] = adapter.record()
        checkpoint["hyper_parameters"] = dict(self.hparams)
        checkpoint[KEY] = {
            "format_version": FORMAT_VERSION,
            "module": self._kind(),
            "models": models,
            "sources": self.sources.record(),
            "identity": self._identity(),
            "state": self._state(),
        }
        if self.sharded:
            checkpoint.update(gathered(checkpoint, keep=self.ranks.rank == 0))

    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        require(KEY in checkpoint, "This checkpoint was not written by lit-rlhf.")
        ours = checkpoint[KEY]
        require_known_format(ours["format_version"], FORMAT_VERSION, "The checkpoint")
        require(
            ours["module"] == self._kind(),
            f"The checkpoint is of a {ours['module']}, not a {self._kind()}. To start from its weights, "
            "name it as --model.pretrained.",
        )
        trusted = self.sources.trust_remote_code
        self.build(lambda part: open_stored(checkpoint, "the checkpoint", part, trusted))
        current = self.state_dict()
        require_same_weights(checkpoint["state_dict"], current)
        if self.sharded:
            checkpoint["state_dict"] = {
                k: placed_like(v, current[k]) for k, v in checkpoint["state_dict"].items()
            }
        resumes = self._trainer is not None and self.trainer.state.fn == "fit"
        if resumes:
            require_same_run(ours["identity"], self._identity())
            checkpoint.pop("loops", None)
            internals.set_position(self.trainer, checkpoint["global_step"], self.steps_per_epoch)
        elif self._trainer is not None:
            self.data.require_unseen(ours["identity"], "test" if self.trainer.testing else "val")
        before = checkpoint["hyper_parameters"]
        self._load_state(
            ours["state"], {name for name, now in self.hparams.items() if before.get(name, now) != now}
        )

    def _kind(self) -> str:
        """The name of our own class that this module is, or derives from."""
        return next(kind.__name__ for kind in type(self).__mro__ if kind.__module__.startswith("lit_rlhf."))
