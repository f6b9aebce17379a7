"""Refusing, by name, the Trainer's settings and callbacks that would make a run wrong."""

import warnings
from typing import Any

import torch
from lightning.pytorch import callbacks
from lightning.pytorch.strategies import DDPStrategy, SingleDeviceStrategy

from lit_rlhf.common import UserError, require
from lit_rlhf.training.loop import drop_tuner, monitors_validation
from lit_rlhf.training.optimizers import optimizer_class
from lit_rlhf.training.plugins import UNSHARDABLE, FSDP2Strategy

PRECISIONS = ("32-true", "bf16-mixed", "bf16-true", "16-mixed")
_AVERAGING = "it would validate and save other weights than those that sample. Average the kept checkpoints."
_REFUSED = {
    callbacks.BatchSizeFinder: "the batch size changes the method. Lower model.micro_batch_size to save memory.",
    callbacks.LearningRateFinder: "a policy's loss does not show a good learning rate. Compare short runs.",
    callbacks.GradientAccumulationScheduler: "gradient accumulation is model.micro_batch_size.",
    callbacks.BaseFinetuning: "what trains is fixed for a run. Use lora, or freeze a loaded model's layers.",
    callbacks.ModelPruning: "the fast paths and the export need plain weights. Prune the export.",
    callbacks.StochasticWeightAveraging: _AVERAGING,
    callbacks.WeightAveraging: _AVERAGING,
}


def check_trainer(trainer: Any) -> None:
    _check_callbacks(trainer)
    # setting: (whether it is acceptable, what to use in its place)
    settings = {
        "gradient_clip_val": (not trainer.gradient_clip_val, "model.max_grad_norm"),
        "accumulate_grad_batches": (
            trainer.accumulate_grad_batches == 1,
            "a larger data.batch_size with model.micro_batch_size",
        ),
        "overfit_batches": (not trainer.overfit_batches, "data.num_train"),
    }
    if not trainer.fast_dev_run:
        settings |= {
            "val_check_interval": (_is_everything(trainer.val_check_interval), "val_every"),
            "check_val_every_n_epoch": (trainer.check_val_every_n_epoch in (1, None), "val_every"),
            "limit_train_batches": (
                _is_everything(trainer.limit_train_batches),
                "data.num_train or max_steps",
            ),
            "limit_val_batches": (
                _is_everything(trainer.limit_val_batches) or trainer.limit_val_batches == 0,
                "data.val_size",
            ),
            "limit_test_batches": (_is_everything(trainer.limit_test_batches), "data.test_size"),
        }
    for name, (acceptable, ours) in settings.items():
        require(acceptable, f"trainer.{name} does not apply to lit-rlhf's loop. Use {ours} instead.")
    require(
        isinstance(trainer.strategy, SingleDeviceStrategy | DDPStrategy | FSDP2Strategy)
        and "DeepSpeed" not in type(trainer.strategy).__name__,
        f"trainer.strategy {type(trainer.strategy).__name__} is not supported. Use ddp, or "
        "lit_rlhf.FSDP2Strategy() (on the command line, fsdp).",
    )
    require(
        trainer.precision in PRECISIONS,
        f"trainer.precision {trainer.precision} is not supported. Use one of {', '.join(PRECISIONS)}.",
    )


def _check_callbacks(trainer: Any) -> None:
    for callback in trainer.callbacks if trainer.state.fn == "fit" else ():
        name = type(callback).__name__
        for kind, reason in _REFUSED.items():
            if isinstance(callback, kind):
                drop_tuner(trainer)
                raise UserError(
                    f"{name}{' (Tuner)' * ('Finder' in name)} cannot work with lit-rlhf: {reason}"
                )
        require(
            trainer.loggers
            or not isinstance(callback, callbacks.LearningRateMonitor | callbacks.DeviceStatsMonitor),
            f"{name} writes to a logger, and trainer.logger has none. Add one, or remove the callback.",
        )


def check_sharding(trainer: Any, sharded: bool, optimizer: str, quantize: str | None) -> None:
    shards = isinstance(trainer.strategy, FSDP2Strategy)
    require(shards or not sharded, "This module is sharded. Load its checkpoint to use it without FSDP.")
    require(
        optimizer_class(optimizer) is not torch.optim.Adafactor or not shards,
        "optimizer adafactor cannot work with strategy fsdp, as its statistics span the shards. Use adamw.",
    )
    require(not shards or quantize in (None, "none"), UNSHARDABLE)


def check_fit(trainer: Any, validates: bool, schedule: str, total_steps: int | None) -> None:
    _check_callbacks(trainer)  # again, with those of `configure_callbacks`
    for callback in filter(monitors_validation, trainer.callbacks):
        require(
            validates,
            f"{type(callback).__name__} monitors {callback.monitor}, and this run has no validation. Set "
            "data.val_size or data.val_path.",
        )
    require(
        schedule == "constant" or total_steps is not None,
        f"schedule {schedule} needs to know when the run ends. Set trainer.max_steps or max_epochs.",
    )
    warnings.filterwarnings("ignore", "The number of training batches")  # we log every step, whatever it says


def _is_everything(limit: object) -> bool:
    """The float 1.0 is Lightning's default. The integer 1 means one batch."""
    return isinstance(limit, float) and limit == 1.0
