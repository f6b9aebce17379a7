"""The thread in which one episode's own code runs, so that a slow call delays no other episode."""

import ctypes
import inspect
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import suppress
from queue import SimpleQueue
from typing import Any

from lit_rlhf.rewards import event_loop
from lit_rlhf.rewards.threads import start_daemon
from lit_rlhf.rewards.watchdog import TimedOut


class Worker:
    """It is a daemon, as a call that hangs must not keep the process alive."""

    def __init__(self) -> None:
        self._calls: SimpleQueue[tuple[Callable[[], Any], Future[Any]] | None] = SimpleQueue()
        self._awaited: Future[Any] | None = None
        self._thread = start_daemon(self._run)

    def submit(self, function: Callable[[], Any]) -> "Future[Any]":
        """If the function is async, the future is of what it returns in the end."""
        future: Future[Any] = Future()
        self._calls.put((function, future))
        return future

    def end(self) -> None:
        """After the calls that it has been given."""
        self._calls.put(None)

    def abandon(self) -> None:
        """An async call is cancelled, and Python code is interrupted. Compiled code runs on until it returns."""
        if self._awaited is not None:
            self._awaited.cancel()
            event_loop.replace_if_blocked()
        else:
            ctypes.pythonapi.PyThreadState_SetAsyncExc(
                ctypes.c_ulong(self._thread.ident or 0), ctypes.py_object(TimedOut)
            )
        self.end()

    def _run(self) -> None:
        with suppress(TimedOut):
            for function, future in iter(self._calls.get, None):
                try:
                    result = self._finished(function())
                except BaseException as error:
                    future.set_exception(error)
                else:
                    future.set_result(result)

    def _finished(self, result: Any) -> Any:
        if not inspect.iscoroutine(result):
            return result

        async def boxed() -> list[Any]:
            return [await result]

        self._awaited = event_loop.submit(boxed())
        try:
            outcome, _ = self._awaited.result()
        finally:
            self._awaited = None
        if isinstance(outcome, BaseException):
            raise outcome
        return outcome[0]
