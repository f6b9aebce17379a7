"""The files of one run. Only rank 0 has a store."""

import json
import logging
import shutil
from contextlib import ExitStack, suppress
from logging.handlers import MemoryHandler
from pathlib import Path
from typing import Any

from lit_rlhf.common import UserError, explaining_failure, locking, printable, require, write_text
from lit_rlhf.common.secrets import scrubbed
from lit_rlhf.run import runs
from lit_rlhf.run.checkpoint import link_checkpoint, read_checkpoint, same_checkpoint
from lit_rlhf.run.journal import Journal

_LOCK = ".lock"
log = logging.getLogger("lit_rlhf")


class _LogFile(logging.FileHandler):
    def handleError(self, record: logging.LogRecord) -> None:
        """A full disk is reported by the next write that matters, in better words than logging's."""


class RunStore:
    def __init__(self, folder: Path, is_new: bool) -> None:
        """Take the folder for this process."""
        runs.require_readable(folder)
        self.folder = folder
        self._is_new = is_new or not folder.exists()
        self.metrics, self.samples = Journal(folder / runs.METRICS), Journal(folder / runs.SAMPLES)
        self._log_file: logging.Handler | None = None
        self._held = ExitStack()
        refusal = (
            f"Another process is running in {folder}. Wait for it, stop it, or choose another --run_dir."
        )
        self._lock = self._held.enter_context(locking(folder / _LOCK, refusal))
        # Without a target it keeps all: what is logged as the models load comes before log.txt is opened.
        self._handler = MemoryHandler(0)
        log.setLevel(logging.INFO)
        log.addHandler(self._handler)

    def close(self) -> None:
        """A run that failed before it began leaves no folder behind."""
        if self._log_file is not None:
            with suppress(OSError):
                self._log_file.close()
        log.removeHandler(self._handler)
        self._held.close()
        with suppress(OSError):
            if {path.name for path in self.folder.iterdir()} <= {_LOCK}:
                (self.folder / _LOCK).unlink(missing_ok=True)
                if self._is_new:
                    self.folder.rmdir()

    def note(self, message: str) -> None:
        """Write to log.txt alone."""
        if self._log_file is not None:
            self._log_file.handle(logging.makeLogRecord({"msg": printable(scrubbed(message))}))

    def start(self) -> None:
        runs.require_free(self.folder)
        self._open()
        self.metrics.start()
        self.samples.start()

    def resume(self, checkpoint: Path, step: int, state: dict[str, Any]) -> bool:
        """Make the folder what it was when `checkpoint` was written. Returns whether its best is still to be had."""
        origin, last = checkpoint.parent, self.folder / runs.LAST
        if not origin.samefile(self.folder):
            runs.require_free(self.folder)
        elif not same_checkpoint(last, checkpoint):
            self._keep_superseded()
        self._open()
        self.metrics.start(origin / runs.METRICS, state.get("metrics_lines", 0))
        self.samples.start(origin / runs.SAMPLES, state.get("samples_lines", 0))
        best = checkpoint if state.get("best_step") == step else origin / runs.BEST
        found = best == checkpoint or _step_of(best) == state.get("best_step", -1)
        link_checkpoint(checkpoint, last)
        link_checkpoint(best if found else checkpoint, self.folder / runs.BEST)
        return found

    def _keep_superseded(self) -> None:
        """Going back to an earlier checkpoint loses nothing: what came after it is set aside."""
        aside = runs.claim_next(self.folder, "superseded")
        for path in self.folder.iterdir():
            if path.suffix == ".ckpt":
                link_checkpoint(path, aside / path.name)
            elif path.name in (runs.CONFIG, runs.METRICS, runs.SAMPLES):
                with explaining_failure(aside):
                    shutil.copyfile(path, aside / path.name)
        log.info(f"The run's later state is kept in {aside}.")

    def _open(self) -> None:
        write_text(self.folder / runs.MANIFEST, json.dumps({"format_version": runs.FORMAT_VERSION}) + "\n")
        self._log_file = _LogFile(self.folder / runs.LOG, encoding="utf-8", errors="backslashreplace")
        self._handler.setTarget(self._log_file)
        self._handler.flush()

    def require_ours(self) -> None:
        require(
            self._lock.is_in_place(),
            f"The run's folder {self.folder} was moved or deleted while the run was writing to it.",
        )
        require(
            not self._lock.lost, f"Another process has taken over {self.folder}, as this one stood still."
        )

    def follow(self) -> None:
        """If the folder was moved, go on in its new place."""
        if not self._lock.is_in_place() and (moved := self._lock.follow()):
            self.folder = moved.parent
            self.metrics.path, self.samples.path = self.folder / runs.METRICS, self.folder / runs.SAMPLES

    def sync(self) -> Path:
        """Before a checkpoint, which counts the journals' lines. Returns the folder for it."""
        self.require_ours()
        self.metrics.sync()
        self.samples.sync()
        return self.folder

    def keep_last_as(self, names: list[str]) -> None:
        """last.ckpt lands first, so that no other checkpoint is ever ahead of it. The others are hard links."""
        for name in names:
            link_checkpoint(self.folder / runs.LAST, self.folder / name)


def _step_of(path: Path) -> int | None:
    try:
        return read_checkpoint(path)["global_step"]
    except UserError:
        return None
