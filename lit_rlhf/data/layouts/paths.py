"""Find a cell by name (`text`), path (`scores.overall`, `summaries[].text`) or position (`3`)."""

import re
from functools import lru_cache
from itertools import islice
from typing import Any

from lit_rlhf.data.rows import Row, with_plain_keys
from lit_rlhf.data.values import parse_list
from lit_rlhf.records import column_key

Path = str | int


def find(row: Row, path: Path) -> Any:
    """The value at `path`, or None. The row's keys are already plain."""
    if isinstance(path, str) and path in row:  # nearly every call, so it comes first
        return row[path]
    key = column_of(row, path)
    if key is None:
        return None
    is_whole_path = isinstance(path, int) or key == column_key(path)
    return row[key] if is_whole_path else _descend(row[key], _steps(str(path))[1:])


def column_of(row: Row, path: Path) -> str | None:
    """The row's own column in which `path` lies."""
    if isinstance(path, str):
        # A flattened table has a column that is itself called `scores.overall`.
        for key in (path, column_key(path), first_step(path)):
            if key in row:
                return key
    position = first_step(path)
    if position in row:
        return position
    return next(islice(row, int(position), None), None) if _is_position(position) else None


def first_step(path: Path) -> str:
    return _steps(str(path))[0]


def is_nested(path: Path) -> bool:
    return len(_steps(str(path))) > 1


def _is_position(step: str) -> bool:
    return step.isdecimal() and len(step) < 9


@lru_cache(maxsize=1024)
def _steps(path: str) -> tuple[str, ...]:
    dotted = re.sub(r"\[(-?\d+)\]", r".\1", path.replace("[]", ".*"))
    return tuple(step if re.fullmatch(r"-\d+", step) else column_key(step) for step in dotted.split("."))


def _descend(value: Any, steps: tuple[str, ...]) -> Any:
    for taken, step in enumerate(steps, 1):
        if isinstance(value, dict):
            value = with_plain_keys(value).get(step)
            continue
        items = parse_list(value)
        if items is not None and step == "*":
            return [_descend(item, steps[taken:]) for item in items]
        if not (items and _is_position(step.removeprefix("-")) and -len(items) <= int(step) < len(items)):
            return None
        value = items[int(step)]
    return value
