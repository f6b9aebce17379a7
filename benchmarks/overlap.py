"""What `sampler: {overlap: n}` gains. Run it alone.

tail      The workloads `ragged` and `even` of speed.py, in ms a sampled token. Overlap moves generation between the
          steps, so that counts over the whole run. The rest of the first step is a warm-up, and does not count.
          They run with their own micro-batches of 8, and with those that a run chooses by default.
tools     Training on episodes of two turns, on four layers of SmolLM2-135M's shape. One call in eight takes a second.
learning  The `grpo` recipe with and without overlap, on one thread, validated every four steps. Seconds leave the
          validations out. `--flags` changes the recipe for both, as in --flags="--model.max_new_tokens 256".
"""

import argparse
import random
import shlex
import sys
import time
from dataclasses import asdict, replace
from pathlib import Path
from statistics import fmean
from typing import Any

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

import torch

from benchmarks.command_line import benchmark_parser, fit_job, folder_for, read_rows
from benchmarks.console import machine, table
from benchmarks.harness import make_trainer
from benchmarks.harness.settings import Training
from benchmarks.harness.workers import call
from benchmarks.jobs import run_jobs
from benchmarks.learning.curves import first_at
from benchmarks.seeds import interval, plus_minus, ratio_interval
from benchmarks.timing.models import RandomLlama, prepared
from benchmarks.timing.sizes import SIZES, chat_workload
from benchmarks.timing.workloads import text_hash
from lit_rlhf.cli.quiet import quieten

_TARGET = 0.65  # of held-out answers
_DEPTHS = 0, 2  # of the part `learning`
_STEPS, _AHEAD = 12, 4  # of the part `tools`


def tail(_: argparse.Namespace) -> None:
    def ms_a_token(name: str, overlap: int, micro_batch: int | None) -> float:
        workload = chat_workload(name, SIZES["cpu"], 7 if overlap else 3, None)
        request = replace(workload, micro_batch=micro_batch, options={"sampler": {"overlap": overlap}})
        laps = call("timing.sides:ours", asdict(request), torch.get_num_threads())["laps"]
        tokens = [sum(lap["sampled"]) for lap in laps]
        generating = [lap["phases"]["generate"] for lap in laps]
        rest = sum(lap["seconds"] for lap in laps[1:]) - sum(generating[1:])
        parts = 1000 * sum(generating) / sum(tokens), 1000 * rest / sum(tokens[1:])
        print(
            f"{name}, overlap {overlap}, micro-batches of {micro_batch or 'any size'}: tokens {tokens}. "
            f"A token takes {parts[0]:.2f} ms to generate, and {parts[1]:.2f} ms in the rest."
        )
        return sum(parts)

    runs, lines = [("even", 0), ("ragged", 3), ("ragged", 0)], []
    for micro_batch in (SIZES["cpu"].samples, None):
        found = [ms_a_token(*run, micro_batch) for run in runs]
        lines += [
            [*run, micro_batch or "default", f"{ms:.2f}", f"{ms / found[0]:.2f}"]
            for run, ms in zip(runs, found, strict=True)
        ]
    print(table(["Workload", "overlap", "micro_batch_size", "ms a token", "Over even"], lines))


def tools(_: argparse.Namespace) -> None:
    folder = str(prepared(RandomLlama(layers=4, width=576, vocabulary=8192), "chat"))

    def seconds_a_step(wait: float, overlap: int) -> float:
        generator, times = random.Random(0), []

        class Slow:
            is_answered = False

            def step(self, text: str) -> str | None:
                if self.is_answered:
                    return None
                self.is_answered = True
                time.sleep(wait * (generator.random() < 1 / 8))
                return "w5 w6"

        options = {"environment_factory": Slow, "sampler": {"overlap": overlap}}
        training = Training("grpo", folder, 1e-6, _STEPS + 2 * _AHEAD, 2, 8, 40, options=options)
        rows = [{"prompt": f"w{row} w3 w4"} for row in range(64)]
        side = make_trainer(
            "ours",
            training,
            rows,
            lambda completions: text_hash([""] * len(completions), [*map(str, completions)]),
        )
        side.module.build()
        side.module.actor.has_ended = lambda actions: len(actions) == 16
        side.train(lambda *_: times.append(time.perf_counter()))
        return (times[_AHEAD + _STEPS] - times[_AHEAD]) / _STEPS

    runs = [(0, 0), (1, 0), (1, 1), (1, _AHEAD)]
    print(
        table(
            ["A slow call, s", "overlap", "Seconds a step"],
            ([*run, f"{seconds_a_step(*run):.2f}"] for run in runs),
        )
    )


def _curve(folder: Path) -> list[dict[str, Any]]:
    rows = read_rows(folder / "metrics.jsonl")
    return [
        {
            "correct": row["val/reward/correct"],
            "seconds": sum(each.get("time/step", 0) for each in rows[: at + 1]),
            "staleness": fmean([each.get("train/staleness", 0) for each in rows[1 : at + 1]] or [0]),
        }
        for at, row in enumerate(rows)
        if "val/reward/correct" in row
    ]


def learning(options: argparse.Namespace) -> None:
    flags = shlex.split(options.flags)
    jobs = {
        (depth, seed): fit_job(
            folder_for(options.output, f"overlap{depth}-seed{seed}", *flags),
            "grpo",
            *("--seed_everything", seed, "--val_every", 4, "--model.sampler", f"{{overlap: {depth}}}"),
            *flags,
        )
        for seed in options.seeds
        for depth in _DEPTHS
    }
    run_jobs(jobs.values(), options.jobs)
    plain, ahead = ([_curve(jobs[depth, seed].folder) for seed in options.seeds] for depth in _DEPTHS)
    lines, reached = [], []
    for depth, curves in zip(_DEPTHS, (plain, ahead), strict=True):
        reached.append([first_at(each, "correct", _TARGET, "seconds") for each in curves])
        by_step = " → ".join(
            f"{fmean(each['correct'] for each in points):.2f}" for points in zip(*curves, strict=True)
        )
        ends = ", ".join(f"{each[0]['correct']:.2f} → {each[-1]['correct']:.2f}" for each in curves)
        seconds = ", ".join("never" if each is None else f"{each:.0f}" for each in reached[-1])
        staleness = f"{fmean(each[-1]['staleness'] for each in curves):.2f}"
        in_all = plus_minus([each[-1]["seconds"] for each in curves], 0)
        lines.append([depth, staleness, by_step, ends, in_all, seconds])
    columns = ["overlap", "Staleness", "Correct, mean by step", "By seed", "Seconds in all"]
    print(table([*columns, f"Seconds to {_TARGET}"], lines))
    for name, part in {"at the last step": slice(-1, None), "over the validations": slice(1, None)}.items():
        gains = [
            fmean(
                ours["correct"] - theirs["correct"]
                for ours, theirs in zip(own[part], other[part], strict=True)
            )
            for own, other in zip(ahead, plain, strict=True)
        ]
        print(f"Overlap's gain {name}: {interval(gains)}.")
    if both := [(own, other) for other, own in zip(*reached, strict=True) if own and other]:
        ratio = ratio_interval(*zip(*both, strict=True))
        print(f"Its share of the time to the target, on the {len(both)} seeds where both reach it: {ratio}.")


def main() -> None:
    parts = {part.__name__: part for part in (tail, tools, learning)}
    parser = benchmark_parser("overlap", __doc__, has_data=False)
    parser.add_argument("--parts", nargs="+", choices=parts, default=list(parts))
    parser.add_argument("--seeds", nargs="+", type=int, default=[0, 1, 2], help="of the part `learning`")
    parser.add_argument("--flags", default="", help="further flags of `fit`, for the part `learning`")
    options = parser.parse_args()
    quieten()
    for name in options.parts:
        parts[name](options)
    print(f"{machine(torch.get_num_threads())}.")


if __name__ == "__main__":
    main()
