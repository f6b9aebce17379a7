"""The Lightning Trainer that our side runs under."""

from lightning import Callback, Trainer
from lightning.pytorch.callbacks import Checkpoint


def bare_trainer(steps: int, callbacks: list[Callback], device: str = "cpu", bf16: bool = False) -> Trainer:
    """Like TRL's here, it logs, shows and saves nothing unless a callback does."""
    return Trainer(
        accelerator=device,
        devices=1,
        precision="bf16-mixed" if bf16 else "32-true",
        max_steps=steps,
        callbacks=callbacks,
        logger=False,
        enable_checkpointing=any(isinstance(callback, Checkpoint) for callback in callbacks),
        enable_progress_bar=False,
        enable_model_summary=False,
    )
