"""Refusing, by name, the Trainer settings that would make a run wrong."""

from typing import Any

from lightning.pytorch.strategies import DDPStrategy, SingleDeviceStrategy

from lit_rlhf.common import require
from lit_rlhf.training.plugins import FSDP2Strategy

PRECISIONS = ("32-true", "bf16-mixed", "bf16-true", "16-mixed")


def check_trainer(trainer: Any) -> None:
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
            "check_val_every_n_epoch": (trainer.check_val_every_n_epoch == 1, "val_every"),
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


def _is_everything(limit: object) -> bool:
    """The float 1.0 is Lightning's default. The integer 1 means one batch."""
    return isinstance(limit, float) and limit == 1.0
