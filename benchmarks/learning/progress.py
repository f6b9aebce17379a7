"""A run's validations over time, and when it stops."""

import time
from functools import cached_property
from typing import Any

import torch

from benchmarks.learning.task import Run


class Progress:
    """`seconds` run from the launch of the process and leave out validation, which is neither side's work."""

    def __init__(self, run: Run) -> None:
        self.run = run
        self.points: list[dict[str, float]] = []
        self.reached = False
        self._started, self._validating = run.started or time.time(), 0.0
        self._start_up = 0.0

    @cached_property
    def _judge(self) -> Any:
        from benchmarks.learning.judge import Judge  # late, so that its imports shorten no side's start-up

        return Judge(self.run.task, self.run.seed)

    @property
    def seconds(self) -> float:
        return time.time() - self._started - self._validating

    def stops_after(self, step: int, policy: Any) -> bool:
        """Call it with 0 before the first update, and then after each step."""
        run, seconds = self.run, self.seconds
        late = run.most_seconds is not None and seconds > run.most_seconds
        if step == 0:
            self._start_up = seconds
        if late or step % run.val_every == 0 or step == run.steps:
            with torch.random.fork_rng(devices=[]):
                point = {"step": step, "seconds": seconds, **self._judge.measure(policy)}
            self._validating = time.time() - self._started - seconds
            self.points.append(point)
            print(point, flush=True)
            if run.target and step > 0:  # TRL's trainer cannot stop before its first step
                self.reached = point["reward"] >= run.target[0] and point["kl"] <= run.target[1]
        return late or self.reached

    def result(self) -> dict[str, Any]:
        times = {"start_up": self._start_up, "validating": self._validating}
        return {"points": self.points, "reached": self.reached, **times}
