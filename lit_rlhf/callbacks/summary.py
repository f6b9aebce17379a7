"""What a person reads of a run: how it starts, a line per validation, and a summary at the end."""

import logging
import re
from datetime import timedelta
from typing import Any

import rich.console
from lightning import Trainer
from rich.text import Text

from lit_rlhf.callbacks.base import ReportCallback, improves, scored_alike
from lit_rlhf.callbacks.protocol import Tunable
from lit_rlhf.callbacks.run_folder import RunFolder
from lit_rlhf.common import (
    counted,
    one_line,
    printable,
)
from lit_rlhf.records import Evaluation, Prompt, Report
from lit_rlhf.run import diagnosis, runs

log = logging.getLogger("lit_rlhf")

_HEADLINE = {
    "reward": "reward",
    "kl": "KL",
    "loss": "loss",
    "accuracy": "accuracy",
    "length_accuracy": "(longer wins)",
    "pearson": "Pearson",
    "length_pearson": "(length alone)",
}
_TRUNCATIONS = {
    "truncated_prompts": "Some prompts are over the length limit, and were cut.",
    "truncated_responses": "Some of the data's responses are over the length limit, and were cut.",
    "dropped_labels": "Some labels were dropped, as their responses are identical within the length limit.",
}
_SHOWN_SAMPLES = 3


def headline(metrics: dict[str, float], prefix: str = "") -> dict[str, float]:
    shown = {label: metrics[prefix + name] for name, label in _HEADLINE.items() if prefix + name in metrics}
    if "reward" in shown:
        shown.pop("loss", None)  # a policy's loss says nothing of progress
    return shown


def metrics_line(metrics: dict[str, float]) -> str:
    return "  ".join(f"{printable(name)} {round(value, 3) + 0.0:.3f}" for name, value in metrics.items())


def _pass_line(metrics: dict[str, float]) -> str:
    def interval(name: str) -> str:
        return (
            f" ({metrics[f'{name}_low']:.2f} to {metrics[f'{name}_high']:.2f})"
            if f"{name}_low" in metrics
            else ""
        )

    names = [name for name in metrics if re.fullmatch(r"pass@\d+", name)]
    return "".join(f"  {name} {metrics[name]:.3f}{interval(name)}" for name in names)


def _prompt_line(prompt: Prompt) -> str:
    """A conversation is shown by its last turn, which is what the response answers."""
    return one_line(prompt if isinstance(prompt, str) else str(prompt[-1]["content"]))


def _summary(evaluation: Evaluation) -> dict[str, Any]:
    """What the closing summary compares, as plain values."""
    metrics = evaluation.metrics
    rewards = {
        name.removeprefix("reward/"): value for name, value in metrics.items() if name.startswith("reward/")
    }
    firsts = {sample.group: sample for sample in reversed(evaluation.samples)}
    answers = [firsts[group] for group in sorted(firsts)[:_SHOWN_SAMPLES]] if "length" in metrics else []
    return {
        "metrics": headline(metrics) | (rewards if len(rewards) > 1 else {}),
        "samples": [[_prompt_line(each.prompt), one_line(each.response)] for each in answers],
    }


def _comparison(first: dict[str, Any], best: dict[str, Any], last: Evaluation | None) -> list[str]:
    if best["step"] == 0:
        why = _outweighed_gain(first["metrics"], last.metrics) if last else []
        return ["No validation beat the first, so the best model is the one that the run started from.", *why]
    lines = [f"Validation, before → best (step {best['step']}):"]
    for name, after in best["metrics"].items():
        lines.append(
            f"  {printable(name):<16}{first['metrics'].get(name, float('nan')):z8.3f} → {after:z.3f}"
        )
    for (prompt, before), (_, after) in zip(first["samples"], best["samples"], strict=False):
        lines += [f"\n  prompt  {prompt}", f"  before  {before.strip()}", f"  after   {after.strip()}"]
    return lines


def _outweighed_gain(first: dict[str, float], last: dict[str, float]) -> list[str]:
    """Why a run whose reward rose may still have its best score at the start."""
    if "reward" not in first.keys() & last.keys() or last["reward"] <= max(first["reward"], last["score"]):
        return []
    return [
        f"The reward rose from {first['reward']:z.3f} to {last['reward']:z.3f}, but val/score subtracts kl_coef × KL, "
        f"which came to {last['reward'] - last['score']:.3f}. The last checkpoint holds the trained model."
    ]


class _Printer(logging.Handler):
    """Prints above the bar, and as plain text: users' text is never read as markup."""

    def __init__(self, console: rich.console.Console) -> None:
        super().__init__()
        self.console = console

    def emit(self, record: logging.LogRecord) -> None:
        self.console.print(Text(printable(record.getMessage())), soft_wrap=True)


class Summary(ReportCallback):
    """`Console` without its bar, to go beside another progress bar.

    It shows on rank 0 whatever is logged to the `lit_rlhf` logger, which `RunFolder` also writes to log.txt.
    """

    def __init__(self) -> None:
        super().__init__()
        self._summaries: dict[str, Any] = {}  # "first", and "best" with its step and score
        self._printer: _Printer | None = None
        self._warned: set[str] = set()
        self._history: dict[str, list[float]] = {}

    @property
    def state_key(self) -> str:
        return "Console" if type(self) is Summary else super().state_key  # a run may resume with another bar

    def state_dict(self) -> dict[str, Any]:
        return dict(self._summaries)

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self._summaries = dict(state_dict)

    def setup(self, trainer: Trainer, pl_module: Tunable, stage: str) -> None:
        if trainer.is_global_zero and self._printer is None:
            self._printer = _Printer(rich.console.Console())
            log.addHandler(self._printer)
            log.setLevel(logging.INFO)
            log.propagate = False  # or each line would show twice once a library configures logging

    def on_train_start(self, trainer: Trainer, pl_module: Tunable) -> None:
        if not scored_alike(self._summaries.get("scoring", {}), pl_module):
            self._summaries.pop("best", None)
        self._summaries["scoring"] = pl_module.scoring()
        if self._printer is None:
            return
        for summary in pl_module.data.summaries:
            log.info(summary)
        sizes = ", ".join(f"{len(rows):,} {split}" for split, rows in pl_module.data.splits.items() if rows)
        devices = f"{trainer.world_size} × {trainer.strategy.root_device.type}"
        log.info(f"{type(pl_module).__name__} from {pl_module.pretrained}, on {devices}. Rows: {sizes}.")
        if pl_module.lora is not None:
            trainable = sum(
                weight.numel() for _, weight in pl_module.named_parameters() if weight.requires_grad
            )
            log.info(f"LoRA: {trainable:,} parameters train.")
        if trainer.global_step:
            log.info(f"Resuming at step {trainer.global_step}.")

    def on_report(self, trainer: Trainer, module: Tunable, report: Report) -> None:
        if report.validation is not None:
            summary, score = _summary(report.validation), report.validation.metrics["score"]
            self._summaries.setdefault("first", summary)
            if improves(score, self._summaries.get("best", {}).get("score")):
                self._summaries["best"] = summary | {"step": report.step, "score": score}
        if self._printer is None:
            return
        if report.validation is not None:
            log.info(f"step {report.step} validation: {metrics_line(summary['metrics'])}")
            if passes := _pass_line(report.validation.metrics):
                log.info(passes)
        self._diagnose(report)
        for name, consequence in _TRUNCATIONS.items():  # once each, as the counts are in every step's metrics
            if report.metrics.get(f"train/{name}") and name not in self._warned:
                self._warned.add(name)
                log.warning(f"{consequence} train/{name} counts them.")

    def _diagnose(self, report: Report) -> None:
        for name in (name for name in report.metrics if name.startswith(diagnosis.METRICS)):
            values = self._history.setdefault(name, [])
            values.append(report.metrics[name])
            del values[diagnosis.WINDOW : -diagnosis.WINDOW]
        for fault, words in diagnosis.diagnose(self._history, is_over=report.final).items():
            if fault not in self._warned:
                self._warned.add(fault)
                log.warning(f"Warning: {words}")

    def on_fit_end(self, trainer: Trainer, pl_module: Tunable) -> None:
        if self._printer is None:
            return
        if pl_module.report.step == 0 < trainer.global_step:
            log.info(
                f"The run has already reached its limit, at step {trainer.global_step}. Raise the limit to go on."
            )
        took = timedelta(seconds=round(pl_module.elapsed))
        lines = [f"\nFinished {counted(trainer.global_step, 'step')} in {took}."]
        if "best" in self._summaries:
            first, best = self._summaries["first"], self._summaries["best"]
            lines += _comparison(first, best, pl_module.report.validation)
        if folder := RunFolder.path_of(trainer):
            lines += [f"\nRun folder: {folder}", f"Best model: {folder / runs.EXPORT}"]
        log.info("\n".join(lines))

    def teardown(self, trainer: Trainer, pl_module: Tunable, stage: str) -> None:
        if self._printer is not None:
            log.removeHandler(self._printer)
            log.propagate = True
            self._printer = None

    def on_exception(self, trainer: Trainer, pl_module: Tunable, exception: BaseException) -> None:
        self.teardown(trainer, pl_module, "")
