"""What the other programs share."""

import lightning

from lit_rlhf import PromptDataModule
from lit_rlhf.callbacks import ReportCallback

REWARDS = [{"reward": "length", "target": 2}, {"reward": "required_words", "words": ["good"]}]
POLICY = {"rewards": REWARDS, "max_new_tokens": 4, "lr": 0.02, "kl_coef": 0.1, "val_every": 2}


class Keep(ReportCallback):
    def __init__(self):
        self.metrics = {}

    def on_report(self, trainer, module, report):
        for name, value in report.metrics.items():
            if not name.startswith("time/"):
                self.metrics[f"{name} at {report.step}"] = value


def train(module, *callbacks, data=None):
    """All that three steps logged."""
    lightning.seed_everything(3, verbose=False)
    quiet = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False}
    callbacks = [*callbacks, keep := Keep()]
    trainer = lightning.Trainer(
        max_steps=3, accelerator="cpu", callbacks=callbacks, enable_checkpointing=False, **quiet
    )
    trainer.fit(module, data or PromptDataModule("demonstrations.jsonl", batch_size=4, val_size=2))
    return keep.metrics
