"""Peak memory of a device at 1B and 8B, counted on fake tensors, beside the estimate that a run prints.

It needs no GPU, and no figure of it is measured on one. It counts the live bytes of a PPO iteration.
"""

import argparse
import sys
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1]))

from benchmarks.gpu.counting import Job, count

JOBS = {
    "1B whole, one device": ("1B", 1, False),
    "8B with LoRA, one device": ("8B", 1, True),
    "8B whole, FSDP on eight": ("8B", 8, False),
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--precisions", nargs="+", default=["bf16-mixed", "32-true"])
    options = parser.parse_args()
    jobs = {
        (name, precision): Job(shape, precision, devices, lora)
        for name, (shape, devices, lora) in JOBS.items()
        for precision in options.precisions
    }
    print(
        "| Run | Precision | Update: counted, expected | Generating: counted, expected |\n|---|---|---|---|"
    )
    with ProcessPoolExecutor(2, get_context("spawn"), max_tasks_per_child=1) as pool:
        for (name, precision), found in zip(jobs, pool.map(count, jobs.values()), strict=True):
            cells = [
                ", ".join(f"{found[kind][phase] / 1e9:.1f}" for kind in found) for phase in found["counted"]
            ]
            print(f"| {name} | `{precision}` | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
