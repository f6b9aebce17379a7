"""The thread in which `async` rewards run."""

import asyncio
import os
import time
from collections.abc import Coroutine
from concurrent.futures import Future
from contextlib import suppress
from functools import cache
from typing import Any

from lit_rlhf.rewards.threads import start_daemon


@cache
def _loop(process: int) -> asyncio.AbstractEventLoop:
    """One for the life of a process, as async clients bind to the loop that first uses them."""
    loop = asyncio.new_event_loop()

    def run() -> None:
        while not loop.is_closed():
            with suppress(BaseException):  # a reward may stop the loop, or exit in one of its tasks
                loop.run_forever()

    start_daemon(run)
    return loop


def submit(coroutine: Coroutine[Any, Any, Any]) -> "Future[tuple[Any, float]]":
    """A future of what it returns or raises, and of the time at which it did."""

    async def outcome() -> tuple[Any, float]:
        try:
            return await coroutine, time.monotonic()
        except BaseException as error:
            return error, time.monotonic()

    return asyncio.run_coroutine_threadsafe(outcome(), _loop(os.getpid()))


def replace_if_blocked() -> None:
    """A reward that blocks, where it should await, cannot be cancelled. It keeps its loop, and we take a new one."""
    try:
        submit(asyncio.sleep(0)).result(1)
    except TimeoutError:
        _loop.cache_clear()
