"""Writing files so that a kill or a full disk leaves the old file whole."""

import errno
import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO

from filelock import FileLock, Timeout

from lit_rlhf.common.errors import UserError


@contextmanager
def explaining_failure(path: Path) -> Iterator[None]:
    """Turn a failed write to `path` into a message that says what to do."""
    try:
        yield
    except OSError as error:
        full = error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
        cause = f"the disk is full or over a limit ({error.strerror})" if full else error.strerror or error
        advice = " What was saved before is still good. Free some space and start again." if full else ""
        raise UserError(f"Cannot write {path}: {cause}.{advice}") from error


def _partial(path: Path) -> Path:
    return path.with_name(f".{path.name}.partial")


@contextmanager
def _renaming(path: Path) -> Iterator[Path]:
    """Yield a temporary name beside `path`, and move it into place once it is complete."""
    partial = _partial(path)
    with explaining_failure(path):
        path.parent.mkdir(parents=True, exist_ok=True)
        # A leftover may be a hard link to a good file, so it is removed, never written into.
        partial.unlink(missing_ok=True)
        try:
            yield partial
            partial.replace(path)
        finally:
            partial.unlink(missing_ok=True)
    with suppress(OSError):  # not every file system can sync a folder
        folder = os.open(path.parent, os.O_RDONLY)
        try:
            os.fsync(folder)
        finally:
            os.close(folder)


@contextmanager
def replacing(path: Path) -> Iterator[IO[bytes]]:
    """Yield a file that replaces `path` only when it is complete and on disk."""
    with _renaming(path) as partial, partial.open("wb") as file:
        yield file
        file.flush()
        os.fsync(file.fileno())


def write_text(path: Path, text: str) -> Path:
    with replacing(path) as file:
        file.write(text.encode())
    return path


def link(source: Path, path: Path) -> None:
    """Make `path` a second name of `source`, or a copy where the file system has no hard links."""
    with _renaming(path) as partial:
        try:
            partial.hardlink_to(source)
        except OSError:
            shutil.copyfile(source, partial)


@contextmanager
def replacing_folder(path: Path) -> Iterator[Path]:
    """Yield an empty folder that replaces `path` when it is complete."""
    partial, old = _partial(path), path.with_name(f".{path.name}.old")
    with explaining_failure(path):
        for leftover in (partial, old):
            shutil.rmtree(leftover, ignore_errors=True)
        partial.mkdir(parents=True)
        try:
            yield partial
            if path.exists():
                path.rename(old)
            partial.rename(path)
        finally:
            shutil.rmtree(partial, ignore_errors=True)
        shutil.rmtree(old, ignore_errors=True)


@contextmanager
def locking(path: Path, refusal: str) -> Iterator[None]:
    """Hold a lock that the system frees however the process ends."""
    lock = FileLock(path, blocking=False, thread_local=False)
    with explaining_failure(path.parent):
        path.parent.mkdir(parents=True, exist_ok=True)
        try:
            lock.acquire()
        except Timeout:
            raise UserError(refusal) from None
    try:
        yield
    finally:
        lock.release()
