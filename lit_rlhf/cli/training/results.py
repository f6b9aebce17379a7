"""Showing and writing what `validate` and `test` found."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from lit_rlhf.cli.tested import FORMAT_VERSION, by_test_row, row_numbers
from lit_rlhf.common import (
    as_json,
    counted,
    explaining_failure,
    json_line,
    one_line,
    printable,
    replacing,
    require,
    write_text,
)
from lit_rlhf.records import Evaluation, Sample
from lit_rlhf.rewards.statistics import Estimate, summarize, text_figures
from lit_rlhf.run import runs
from lit_rlhf.run.journal import Journal, sample_row

# The module's own metrics that are worth a line beside the estimates.
_SHOWN = ("kl", "loss", "perplexity", "accuracy", "length_accuracy", "pearson", "length_pearson", "spearman")
# Between tests that differ in these, the rewards are not on one scale.
_REWARD_OPTIONS = ("rewards", "mix", "no_stop_score", "environment_factory")


def show_evaluation(evaluation: Evaluation, split: str) -> None:
    for name, value in evaluation.metrics.items():
        print(printable(f"{split + '/' + name:<32}{value:z10.4f}"))


def require_room_for_test(folder: Path) -> None:
    ours = (folder / runs.MANIFEST).exists() or (folder / runs.TEST_SUMMARY).exists()
    require(
        ours or not (folder / runs.TEST_ROWS).exists(),
        f"{folder} already holds a {runs.TEST_ROWS}, which the results would overwrite. Choose another --run_dir.",
    )


def write_test(
    evaluation: Evaluation,
    data: Any,
    folder: Path,
    checkpoint: Path | None,
    step: int | None = None,
    scoring: Mapping[str, Any] | None = None,
) -> None:
    """Write the test rows and their summary, and show it. With the checkpoint's `step`, also log it to the run."""
    rows = [_row(sample, evaluation, data) for sample in evaluation.samples]
    groups = by_test_row(rows)
    estimates = summarize(map(row_numbers, groups))
    metrics = evaluation.metrics
    # The rows of SFT carry a log-probability, and those of DPO an implicit reward, whose mean says nothing.
    if "perplexity" in metrics or ("margin" in metrics and "reward" not in metrics):
        estimates.pop("reward", None)
    summary = {
        "format_version": FORMAT_VERSION,
        "checkpoint": None if checkpoint is None else str(checkpoint),
        "n": len(groups),
        "estimates": {name: estimate._asdict() for name, estimate in estimates.items()},
        "metrics": evaluation.metrics,
        "rewarded_by": {name: value for name, value in (scoring or {}).items() if name in _REWARD_OPTIONS},
    }
    with replacing(folder / runs.TEST_ROWS) as file:
        file.writelines(map(json_line, rows))
    write_text(folder / runs.TEST_SUMMARY, json.dumps(as_json(summary), indent=2) + "\n")

    title = f"Test of {checkpoint or 'the starting model'} on {counted(len(groups), 'row')}:"
    lines = [
        "",
        title,
        *_table(estimates, evaluation.metrics, len(groups)),
        f"Each row: {folder / runs.TEST_ROWS}",
    ]
    text = printable("\n".join(lines))
    print(text)
    if step is not None:
        means = {name: estimate.mean for name, estimate in estimates.items()} | evaluation.metrics
        Journal(folder / runs.METRICS).append([{"step": step} | {f"test/{k}": v for k, v in means.items()}])
        with (
            explaining_failure(folder / runs.LOG),
            (folder / runs.LOG).open("a", encoding="utf-8") as log,
        ):
            log.write(text + "\n")


def _row(sample: Sample, evaluation: Evaluation, data: Any) -> dict[str, Any]:
    references = (
        data.references_of(data.splits["test"][sample.group]) if hasattr(data, "references_of") else []
    )
    figures = text_figures(sample.prompt, sample.response, references)
    figures |= evaluation.figures[sample.group] if evaluation.figures else {}
    return sample_row(sample) | {"references": references, "figures": figures}


def _table(estimates: Mapping[str, Estimate], metrics: Mapping[str, float], rows: int) -> list[str]:
    shown = {
        **estimates,
        **{
            name: Estimate(metrics[name], None, None, rows)
            for name in _SHOWN
            if name in metrics.keys() - estimates
        },
    }
    width = max((len(one_line(name, 40)) for name in shown), default=0)
    lines = [f"  {'':<{width}}{'mean':>10}   95% interval"]
    for name, (mean, low, high, count) in shown.items():
        interval = "" if low is None else f"   {low:z.4f} to {high:z.4f}"
        remark = "" if count == rows else f"   (n = {count:,})"
        lines.append(f"  {one_line(name, 40):<{width}}{mean:z10.4f}{interval}{remark}")
    return lines
