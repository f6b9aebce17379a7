"""Calling a module's function in a fresh process, which may be of another environment. JSON goes both ways."""

import json
import sys
from collections.abc import Callable, Mapping
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from benchmarks.jobs import Job, tail

REQUEST, RESULT = "request.json", "result.json"


def worker_job(
    folder: Path,
    module: str,
    request: Any,
    python: str | Path = sys.executable,
    variables: Mapping[str, str] | None = None,
) -> Job:
    """A job for a module that ends in `serve`. It leaves `RESULT` in its folder."""
    folder.mkdir(parents=True, exist_ok=True)
    (folder / REQUEST).write_text(json.dumps(request))
    return Job(folder, [python, "-m", module, folder], variables or {})


def call(
    module: str,
    request: Any,
    threads: int,
    python: str | Path = sys.executable,
    variables: Mapping[str, str] | None = None,
) -> Any:
    """Run a worker now and return its result. Its failure ends the program."""
    with TemporaryDirectory(prefix="lit-rlhf-benchmark-") as folder:
        job = worker_job(Path(folder), module, request, python, variables)
        process = job.start(threads)
        try:
            if process.wait():
                sys.exit(f"{module} ended with status {process.returncode}:\n{tail(job.log, 30)}")
        finally:
            process.kill()
        return json.loads((job.folder / RESULT).read_text())


def serve(work: Callable[[Any], Any]) -> None:
    folder = Path(sys.argv[1])
    (folder / RESULT).write_text(json.dumps(work(json.loads((folder / REQUEST).read_text()))))
