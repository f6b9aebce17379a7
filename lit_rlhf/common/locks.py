"""A lock that never outlives its process.

`flock` serves on one machine. A network file system may lack it, keep it to each node, or keep it for a node that
has died. So the holder also writes its name and a heartbeat into the file, and a lock whose heart stands still is free.
"""

import json
import os
import secrets
import socket
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import psutil

from lit_rlhf.common.errors import require
from lit_rlhf.common.files import explaining_failure

BEAT, LEASE = 1.0, 15.0  # seconds between heartbeats, and without one until the lock is free
_WIDTH = 256  # of the record, so that writing it over an older one is a single step
_open: set[int] = set()


class Lock:
    def __init__(self, path: Path) -> None:
        self.path, self.lost = path.absolute(), False
        self._file = os.open(self.path, os.O_RDWR | os.O_CREAT, 0o666)
        self._name = {"host": socket.gethostname(), "process": os.getpid(), "lock": secrets.token_hex(8)}
        _open.add(self._file)

    def _holder(self) -> dict[str, Any]:
        with suppress(OSError, ValueError, TypeError):
            return dict(json.loads(self.path.read_bytes()))  # opened anew, or NFS would answer from its cache
        return {}

    def _write(self, record: dict[str, Any]) -> None:
        with suppress(OSError):  # a full disk is reported by a write that matters
            os.lseek(self._file, 0, os.SEEK_SET)
            os.write(self._file, json.dumps(record).ljust(_WIDTH).encode())
            os.fsync(self._file)

    def _flock(self) -> bool | None:
        """Whether we have got it, or None where there is no such thing."""
        if sys.platform == "win32":
            return None
        import fcntl

        try:
            fcntl.flock(self._file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except OSError as error:
            return False if isinstance(error, BlockingIOError) else None
        return True

    def acquire(self) -> bool:
        flocked, holder = self._flock(), self._holder()
        is_here = holder.get("host", self._name["host"]) == self._name["host"]
        if is_here and flocked is False:
            return False
        if holder and not (is_here and (flocked or not psutil.pid_exists(holder.get("process", -1)))):
            deadline = time.monotonic() + LEASE
            while time.monotonic() < deadline and (now := self._holder()):
                if now != holder:
                    return False
                time.sleep(BEAT / 4)
        self._write(self._name)
        if not flocked:  # of two that start together, the later writer wins
            time.sleep(BEAT / 4)
        return self._is_ours()

    def _is_ours(self) -> bool:
        return self._holder().get("lock", self._name["lock"]) == self._name["lock"]

    def beat(self, done: threading.Event) -> None:
        while not done.wait(BEAT):
            if not self._is_ours() and self.is_in_place():
                self.lost = True
                return
            self._write(self._name | {"beat": time.time()})

    def is_in_place(self) -> bool:
        with suppress(OSError):
            return os.path.samestat(os.fstat(self._file), self.path.stat())
        return False

    def follow(self) -> Path | None:
        """Where the file has been moved to, if the system tells."""
        for file in psutil.Process().open_files():
            if file.fd == self._file and Path(file.path).name == self.path.name:
                self.path = Path(file.path)
                return self.path
        return None

    def close(self, *, held: bool) -> None:
        if self._file in _open:
            if held and not self.lost:
                self._write({})
            _open.remove(self._file)
            os.close(self._file)


@contextmanager
def locking(path: Path, refusal: str) -> Iterator[Lock]:
    with explaining_failure(path.parent):
        path.parent.mkdir(parents=True, exist_ok=True)
        lock, done, held = Lock(path), threading.Event(), False
    heart = threading.Thread(target=lock.beat, args=(done,), daemon=True)
    try:
        require(held := lock.acquire(), refusal)
        heart.start()
        yield lock
    finally:
        done.set()
        if heart.is_alive():
            heart.join()
        lock.close(held=held)


def _leave_to_parent() -> None:
    """A forked child, such as a reward's worker, would hold the lock for as long as it lives."""
    while _open:
        os.close(_open.pop())


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_leave_to_parent)
