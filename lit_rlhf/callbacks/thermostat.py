"""Keeping a policy's samples varied by moving its temperature (Laban et al. 2021)."""

from dataclasses import replace

from lightning import Trainer

from lit_rlhf.callbacks.base import ReportCallback, require_policy
from lit_rlhf.callbacks.protocol import Steerable
from lit_rlhf.common import (
    Positive,
    PositiveShare,
    check_options,
    require,
)
from lit_rlhf.records import Report


class Thermostat(ReportCallback):
    def __init__(
        self, *, threshold: PositiveShare = 0.7, increment: Positive = 0.1, max_temperature: Positive = 2.0
    ) -> None:
        """Raises the sampling temperature while the samples repeat each other, and lowers it when they do not.

        Args:
            threshold: The share of distinct responses at or below which the temperature rises.
            increment: How far it moves after each iteration. It never falls below model.temperature.
            max_temperature: The highest that it goes.
        """
        check_options(Thermostat, locals(), "Thermostat's ")
        self.threshold, self.increment, self.max_temperature = threshold, increment, max_temperature

    def setup(self, trainer: Trainer, pl_module: Steerable, stage: str) -> None:
        if stage != "fit":
            return
        require_policy(self, pl_module)
        require(
            not pl_module.needs_responses,
            "Thermostat cannot work with model.offline, which samples nothing. Remove one of them.",
        )
        require(
            self.max_temperature > pl_module.temperature,
            f"Thermostat's max_temperature {self.max_temperature:g} leaves no room above model.temperature "
            f"{pl_module.temperature:g}. Raise it.",
        )
        compared = pl_module.num_samples if pl_module.num_samples > 1 else pl_module.data.batch_size
        require(
            1 / compared <= self.threshold,
            f"Thermostat could never act: the diversity of {compared} response(s) is at least {1 / compared:.2g}, "
            f"above its threshold {self.threshold:g}. Raise model.num_samples or the threshold.",
        )

    def on_report(self, trainer: Trainer, module: Steerable, report: Report) -> None:
        if (diversity := report.metrics.get("train/diversity")) is None:
            return
        move = self.increment if diversity <= self.threshold else -self.increment
        moved = round(module.controls.temperature + move, 10)  # or 1.1 + 0.1 would not be 1.2
        temperature = max(module.temperature, min(moved, self.max_temperature))
        module.controls = replace(module.controls, temperature=temperature)
