"""Private resident memory of each rank while PPO trains a random Llama with 1 GB of weights under FSDP, on a CPU.

From the launch through a step, the saves and the export, it reads each process's RssAnon and RssShmem 50 times a
second. Pages of files, which the system shares and can drop, are not counted. Linux only.
"""

import argparse
import json
import os
import re
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path
from tempfile import TemporaryDirectory

ROOT = Path(__file__).parents[1]
sys.path.insert(0, str(ROOT))

from benchmarks.gpu.models import SHAPES, prompts_of, save_llama  # noqa: E402


def private_bytes(process: int) -> int:
    status = Path(f"/proc/{process}/status").read_text()
    return 1024 * sum(map(int, re.findall(r"^Rss(?:Anon|Shmem):\s+(\d+)", status, re.MULTILINE)))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--ranks", type=int, default=4)
    parser.add_argument("--shape", choices=SHAPES, default="1GB")
    parser.add_argument(
        "--cli", type=Path, default=ROOT / "cli.py", help="that of another checkout, to compare"
    )
    options, flags = parser.parse_known_args()
    with TemporaryDirectory() as temporary:
        folder = Path(temporary)
        model = save_llama(options.shape, folder / "model")
        (folder / "prompts.txt").write_text("\n".join(prompts_of(40, 8)))
        config = {
            "model": {
                "pretrained": model,
                "rewards": "distinct",
                "max_new_tokens": 4,
                "epochs": 1,
                "sharded_generation": True,
            },
            "data": {"path": "prompts.txt", "batch_size": 8, "val_size": 4},
            "trainer": {"max_steps": 1, "strategy": "fsdp", "devices": options.ranks, "accelerator": "cpu"},
        }
        (folder / "run.yaml").write_text(json.dumps(config))
        command = [
            sys.executable,
            str(options.cli),
            "fit",
            "--config",
            "run.yaml",
            "--run_dir",
            "run",
            *flags,
        ]
        first, peaks = subprocess.Popen(command, cwd=folder, env=os.environ | {"OMP_NUM_THREADS": "1"}), {}
        while first.poll() is None:
            with suppress(OSError):  # one has just ended
                others = Path(f"/proc/{first.pid}/task/{first.pid}/children").read_text().split()
                for process in (first.pid, *map(int, others)):
                    peaks[process] = max(peaks.get(process, 0), private_bytes(process))
            time.sleep(0.02)
        if first.returncode:
            sys.exit(first.returncode)
        weights, exported = (
            sum(each.stat().st_size for each in (folder / name).glob("*.safetensors"))
            for name in ("model", "run/export")
        )
    largest = ", ".join(f"{size / 1e9:.2f}" for size in sorted(peaks.values(), reverse=True)[: options.ranks])
    print(
        f"Weights: {weights / 1e9:.2f} GB. Export: {exported / 1e9:.2f} GB. Peak private GB of the ranks: {largest}."
    )


if __name__ == "__main__":
    main()
