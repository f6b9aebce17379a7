"""Running a benchmark's parts as processes of their own, several at once, and never the same one twice."""

import os
import shlex
import subprocess
import sys
import time
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]


def environment(threads: int = 1) -> dict[str, str]:
    """For a process that imports this checkout, computes on `threads` threads and reports to no service."""
    pools = ("OMP_NUM_THREADS", "MKL_NUM_THREADS", "RAYON_NUM_THREADS")
    return {
        "TRANSFORMERS_VERBOSITY": "error",
        **os.environ,
        **dict.fromkeys(pools, str(threads)),
        "PYTHONPATH": os.pathsep.join(filter(None, [str(ROOT), os.environ.get("PYTHONPATH")])),
        "PYTHONUNBUFFERED": "1",
        "HF_HUB_DISABLE_PROGRESS_BARS": "1",
        "HF_HUB_DISABLE_TELEMETRY": "1",
        "HF_DATASETS_DISABLE_PROGRESS_BARS": "1",
        "WANDB_MODE": "offline",
    }


@dataclass(frozen=True)
class Job:
    """A command, and the folder that gets its output as `job.log`, and `job.done` once it has succeeded."""

    folder: Path
    command: Sequence[str | Path]
    variables: Mapping[str, str] = field(default_factory=dict)  # added to its environment

    @property
    def log(self) -> Path:
        return self.folder / "job.log"

    @property
    def finished(self) -> bool:
        return (self.folder / "job.done").exists()

    def start(self, threads: int) -> subprocess.Popen[bytes]:
        self.folder.mkdir(parents=True, exist_ok=True)
        with self.log.open("a") as log:
            print("$", shlex.join(map(str, self.command)), file=log, flush=True)
            variables = {**environment(threads), **self.variables}
            return subprocess.Popen(
                self.command, stdin=subprocess.DEVNULL, stdout=log, stderr=log, env=variables
            )


def run_jobs(jobs: Iterable[Job], at_once: int = 1, threads: int = 1) -> None:
    """Run the unfinished jobs in order. A failure stops no other job, and ends the program once all have run."""
    waiting = [job for job in jobs if not job.finished]
    running: dict[subprocess.Popen[bytes], tuple[Job, float]] = {}
    failed = []
    try:
        while waiting or running:
            while waiting and len(running) < max(at_once, 1):
                job = waiting.pop(0)
                running[job.start(threads)] = job, time.monotonic()
            time.sleep(0.1)
            for process in [each for each in running if each.poll() is not None]:
                job, start = running.pop(process)
                seconds = time.monotonic() - start
                if process.returncode:
                    failed.append(job)
                else:
                    (job.folder / "job.done").write_text(f"{seconds:.1f}\n")
                outcome = "failed" if process.returncode else "finished"
                print(f"{job.folder} {outcome} in {seconds:.0f} s; {len(waiting)} to start", file=sys.stderr)
    finally:
        for process in running:
            process.terminate()
            process.wait()
    if failed:
        sys.exit("\n".join(f"{job.folder} failed. The end of {job.log}:\n{tail(job.log)}" for job in failed))


def tail(log: Path, lines: int = 20) -> str:
    return "\n".join(log.read_text(errors="replace").splitlines()[-lines:])
