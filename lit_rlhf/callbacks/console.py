"""A progress bar, around the run's summary."""

import logging
import time
from datetime import timedelta

from lightning import Trainer
from lightning.pytorch.callbacks import ProgressBar
from rich.progress import BarColumn, Progress, TextColumn

from lit_rlhf.callbacks.protocol import Tunable
from lit_rlhf.callbacks.summary import Summary, headline, metrics_line
from lit_rlhf.records import Report

log = logging.getLogger("lit_rlhf")

_SECONDS_BETWEEN_LINES = 15  # where there is no terminal to draw a bar in


class Console(Summary, ProgressBar):
    def __init__(self, *, bar: bool = True) -> None:
        """Shows the run at the terminal.

        Args:
            bar: Show progress between validations too.
        """
        super().__init__()
        self.bar = bar
        self._progress: Progress | None = None
        self._line_at = 0.0
        self._began = (0, 0.0)  # the step and the time, for the pace

    def disable(self) -> None:
        self.bar = False

    def enable(self) -> None:
        self.bar = True

    def setup(self, trainer: Trainer, pl_module: Tunable, stage: str) -> None:
        ProgressBar.setup(self, trainer, pl_module, stage)  # type: ignore[arg-type]
        super().setup(trainer, pl_module, stage)

    def on_train_start(self, trainer: Trainer, pl_module: Tunable) -> None:
        super().on_train_start(trainer, pl_module)
        self._began = (trainer.global_step, time.monotonic())
        if self.bar and self._printer and self._printer.console.is_terminal:
            columns = (
                TextColumn("{task.fields[position]}"),
                BarColumn(),
                TextColumn("{task.description}", markup=False),
            )
            self._progress = Progress(*columns, console=self._printer.console, transient=True)
            self._progress.add_task(
                "starting", total=pl_module.total_steps, completed=trainer.global_step, position=""
            )
            self._progress.start()

    def on_report(self, trainer: Trainer, module: Tunable, report: Report) -> None:
        if "time/step" not in report.metrics:
            self._began = (report.step, time.monotonic())
        elif self._printer is not None:
            self._show_progress(trainer, module, report)
        super().on_report(trainer, module, report)

    def _show_progress(self, trainer: Trainer, module: Tunable, report: Report) -> None:
        now, total = time.monotonic(), module.total_steps
        pace = (now - self._began[1]) / max(report.step - self._began[0], 1)
        left = [] if total is None else [pace * (total - report.step)]
        timers = [each.time_remaining() for each in trainer.callbacks if hasattr(each, "time_remaining")]  # type: ignore[attr-defined]
        left += [max(seconds, 0) for seconds in timers if seconds is not None]
        status = metrics_line(headline(report.metrics, "train/"))
        status += f"  {timedelta(seconds=round(min(left)))} left" if left else ""
        position = f"step {report.step}" + (f"/{total}" if total else "")
        if self._progress is not None:
            self._progress.update(
                self._progress.task_ids[0], completed=report.step, description=status, position=position
            )
        elif self.bar and now - self._line_at > _SECONDS_BETWEEN_LINES:
            self._line_at = now
            log.info(f"{position}: {status}")

    def on_train_end(self, trainer: Trainer, pl_module: Tunable) -> None:
        if self._progress is not None:
            self._progress.stop()
            self._progress = None

    def teardown(self, trainer: Trainer, pl_module: Tunable, stage: str) -> None:
        self.on_train_end(trainer, pl_module)
        super().teardown(trainer, pl_module, stage)
