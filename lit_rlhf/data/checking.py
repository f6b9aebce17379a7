"""Finding, before the first step, the rows that a step would refuse."""

import time
from collections.abc import Callable, Generator, Sequence
from typing import Any

from rich.console import Console
from rich.progress import Progress

from lit_rlhf.common import UserError

Check = Callable[[Sequence[Any]], None]

_AT_ONCE = 256
_SECONDS_WITHOUT_A_BAR = 2.0


def refused(records: Sequence[Any], check: Check, *, show: bool) -> Generator[tuple[int, str], None, None]:
    """The index of each record for which `check` raises, and why."""
    began = time.monotonic()
    bar = Progress(console=Console(stderr=True), transient=True)
    task = bar.add_task("Checking the rows", total=len(records))
    try:
        for start in range(0, len(records), _AT_ONCE):
            if _problem(check, some := records[start : start + _AT_ONCE]):
                problems = enumerate((_problem(check, [record]) for record in some), start)
                yield from ((index, problem) for index, problem in problems if problem)
            bar.advance(task, len(some))
            if show and time.monotonic() - began > _SECONDS_WITHOUT_A_BAR and bar.console.is_terminal:
                bar.start()
    finally:
        if bar.live.is_started:
            bar.stop()


def _problem(check: Check, records: Sequence[Any]) -> str | None:
    try:
        check(records)
    except UserError as error:
        return str(error)
    return None
