"""Everything that reaches into Lightning's private parts. Each function has its own test."""

from typing import Any

from lightning import Trainer
from lightning.pytorch.strategies import DDPStrategy


def count_iteration(trainer: Trainer) -> None:
    """Advance `global_step` by one. Left alone it would count optimizer steps, of which PPO takes several."""
    trainer.fit_loop.epoch_loop.manual_optimization.optim_step_progress.increment_completed()


def set_position(trainer: Trainer, step: int, steps_per_epoch: int) -> None:
    """Put the fit loop at `step`, as if it had just begun there.

    Lightning's own restart logic guesses from its counters where a checkpoint fell, and can repeat or drop a
    batch. Ours always fall between iterations, and the batches follow from the step.
    """
    loop = trainer.fit_loop
    loop.epoch_loop.manual_optimization.optim_step_progress.total.completed = step
    loop.epoch_loop._batches_that_stepped = step
    epochs, batches = loop.epoch_progress, loop.epoch_loop.batch_progress
    epoch = step // steps_per_epoch
    if trainer.max_epochs is not None and trainer.max_epochs >= 0:
        epoch = min(epoch, trainer.max_epochs)  # a run past its limit is simply over; Lightning would raise
    trackers: list[tuple[Any, int]] = [(epochs.total, epoch), (epochs.current, epoch), (batches.total, step)]
    for tracker, count in trackers:
        tracker.ready = tracker.started = tracker.processed = tracker.completed = count


def dump_checkpoint(trainer: Trainer) -> dict[str, Any]:
    """What `Trainer.save_checkpoint` would write. Writing it ourselves lets all ranks learn of a failure."""
    return trainer._checkpoint_connector.dump_checkpoint()


def configure_ddp(strategy: DDPStrategy) -> None:
    """Let a model leave weights unused, as poolers and a critic's LM head do.

    It also stops DDP from rearranging its buckets after the first step, which would change the order of
    additions on a resume.
    """
    strategy._ddp_kwargs.setdefault("find_unused_parameters", True)
    strategy._ddp_kwargs.setdefault("broadcast_buffers", False)
