"""Finding the trainable parameters that no gradient reaches."""

import logging
from typing import Any

from lightning import Trainer

from lit_rlhf.callbacks.base import ReportCallback
from lit_rlhf.callbacks.protocol import Tunable
from lit_rlhf.common import Count, check_options
from lit_rlhf.models.sharding import local
from lit_rlhf.records import Report

log = logging.getLogger("lit_rlhf")


class GradientCheck(ReportCallback):
    def __init__(self, *, steps: Count = 3) -> None:
        """Lists the trainable parameters whose gradient is missing or zero throughout the first iterations.

        Args:
            steps: Iterations to watch. In the first, nothing passes through a layer that starts at zero.
        """
        check_options(GradientCheck, locals(), "GradientCheck's ")
        self.steps = steps
        self.missing: list[str] = []
        self.zero: list[str] = []
        self._moved: dict[str, bool] = {}  # of the parameters that had a gradient: whether it was ever not 0
        self._until: int | None = None

    def on_train_start(self, trainer: Trainer, pl_module: Tunable) -> None:
        self._moved, self._until = {}, trainer.global_step + self.steps

    def on_before_optimizer_step(self, trainer: Trainer, pl_module: Tunable, optimizer: Any) -> None:
        if self._until is None:
            return
        for name, parameter in pl_module.named_parameters():
            if parameter.grad is not None and not self._moved.get(name):
                self._moved[name] = bool(local(parameter.grad).any())

    def on_report(self, trainer: Trainer, module: Tunable, report: Report) -> None:
        if self._until is None or (report.step < self._until and not report.final):
            return
        self._until = None
        seen = module.ranks.gather(lambda: self._moved)  # under FSDP each rank has seen its shards only
        names = [name for name, parameter in module.named_parameters() if parameter.requires_grad]
        had = [name for name in names if any(name in moved for moved in seen)]
        self.missing = [name for name in names if name not in had]
        self.zero = [name for name in had if not any(moved.get(name) for moved in seen)]
        if not trainer.is_global_zero:
            return
        if not had:
            log.warning("Gradient check: no update was made. Do the rewards tell the responses apart?")
        elif self.missing or self.zero:
            lines = [f"  missing  {name}" for name in self.missing] + [
                f"  zero     {name}" for name in self.zero
            ]
            title = f"Gradient check: {len(lines)} of {len(names)} trainable parameters are not learning."
            log.warning("\n".join([title, *lines]))
        else:
            log.info(f"Gradient check: all {len(names)} trainable parameters have a gradient.")
