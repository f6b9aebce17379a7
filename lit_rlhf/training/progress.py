"""Where a run stands, and the report of the iteration in hand."""

import json
import logging
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

import torch
from lightning.pytorch.profilers import PassThroughProfiler, Profiler

from lit_rlhf.common import as_json
from lit_rlhf.common.secrets import scrubbed
from lit_rlhf.records import Evaluation, Report, Sample
from lit_rlhf.records.images import Picture
from lit_rlhf.training.memory import explaining_memory

log = logging.getLogger("lit_rlhf")

_PICTURE = "lit_rlhf.picture"  # the key that marks one in a stored report


@dataclass
class Progress:
    step: int = 0  # finished iterations
    steps_per_epoch: int = 1
    max_steps: int = -1  # the Trainer's limits, where −1 is none
    max_epochs: int = -1
    report: Report = field(default_factory=lambda: Report(0))
    validated_step: int | None = None
    elapsed: float = 0.0
    device: torch.device = field(default_factory=lambda: torch.device("cpu"))
    profiler: Profiler = field(default_factory=PassThroughProfiler)
    mid_update: bool = False  # true while an update is partly applied
    # From a step's update until its report is written: the callbacks that have had the report.
    notified_callbacks: list[str] | None = None
    _clock: float = 0.0

    @property
    def total_steps(self) -> int | None:
        """The step at which the run ends, unless only time limits it."""
        return min(
            (n for n in (self.max_steps, self.max_epochs * self.steps_per_epoch) if n >= 0), default=None
        )

    def start(self) -> None:
        self._clock, self.mid_update = time.perf_counter(), False
        if self.notified_callbacks is None:
            self.report = Report(self.step)

    def tick(self) -> None:
        now = time.perf_counter()
        self.elapsed, self._clock = self.elapsed + now - self._clock, now
        self.report.metrics["time/elapsed"] = self.elapsed

    def record(self, metrics: Mapping[str, Any]) -> None:
        self.report.metrics.update({f"train/{name}": float(value) for name, value in metrics.items()})

    @contextmanager
    def phase(self, name: str) -> Iterator[None]:
        start = time.perf_counter()
        with self.profiler.profile(name), explaining_memory(name):
            yield
            if self.device.type == "cuda":
                torch.cuda.synchronize(self.device)
        metrics = self.report.metrics
        metrics[f"time/{name}"] = metrics.get(f"time/{name}", 0.0) + time.perf_counter() - start

    def state_dict(self) -> dict[str, Any]:
        limits = {self.total_steps: "max_epochs", self.max_steps: "max_steps"}
        return {
            "elapsed": self.elapsed,
            "validated_step": self.validated_step,
            "ended_by": limits.get(self.step, "max_time")
            if self.report.final and self.notified_callbacks is None
            else None,
            "mid_update": self.mid_update,
            "unreported": None if self.notified_callbacks is None else _plain(self.report, self.total_steps),
            "heard": self.notified_callbacks and list(self.notified_callbacks),
        }

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self.elapsed, self.validated_step, self.notified_callbacks = (
            state["elapsed"],
            state["validated_step"],
            None,
        )
        if state.get("unreported"):
            self.report, self.notified_callbacks = _report_from(state["unreported"]), list(state["heard"])
        if state.get("mid_update"):
            log.warning(
                "This checkpoint was saved in the middle of an update, so it may hold a part of that update."
            )


def _plain(report: Report, last_step: int | None) -> str:
    """As JSON, since a sample's columns may hold anything. A picture has its address only where it first appears."""
    written: set[Picture] = set()

    def as_plain(value: Any) -> Any:
        if isinstance(value, Sample | Evaluation):
            return vars(value)
        if not isinstance(value, Picture):
            return as_json(value)
        address = None if value in written else value.address()
        written.add(value)
        return {_PICTURE: [value.digest, address]}

    # A resume may raise the limit.
    fields = vars(report) | {"final": report.final and report.step != last_step}
    return scrubbed(json.dumps(fields, default=as_plain, skipkeys=True))


def _report_from(text: str) -> Report:
    pictures: dict[str, Picture] = {}

    def as_picture(fields: dict[str, Any]) -> Any:
        if _PICTURE not in fields:
            return fields
        digest, address = fields[_PICTURE]
        if address:
            pictures[digest] = Picture.at(address)
        return pictures[digest]

    report = Report(**(fields := json.loads(text, object_hook=as_picture)))
    report.samples = [Sample(**each) for each in fields["samples"]]
    if validation := fields["validation"]:
        samples = [Sample(**each) for each in validation["samples"]]
        report.validation = Evaluation(validation["metrics"], samples)
    return report
