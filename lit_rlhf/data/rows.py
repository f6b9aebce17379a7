"""What the formats hand to the layouts: a table of rows, and the ways a row can fail."""

import re
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from functools import lru_cache
from typing import Any

from lit_rlhf.common import one_line
from lit_rlhf.records import Prompt, column_key

MAX_ROW_CHARACTERS = 10_000_000
MAX_NESTING = 50
TOO_LONG = f"is longer than the limit of {MAX_ROW_CHARACTERS:,} characters"
TOO_DEEP = f"is nested more than the limit of {MAX_NESTING} levels deep"

Row = dict[str, Any]


class BadRow(Exception):
    """A broken row. The reading loop adds the file and the line, or counts it under `skip_bad_rows`."""

    def __init__(self, problem: str, field: object = None) -> None:
        self.field = None if field is None else one_line(str(field), 60)
        super().__init__(f"the row {problem}" if field is None else f"field '{self.field}' {problem}")


class Skip(Exception):
    """A valid row that says nothing about which response is better. Its prompt can still be used."""

    def __init__(self, reason: str, prompt: Prompt | None = None) -> None:
        super().__init__(reason)
        self.reason = reason
        self.prompt = prompt


NumberedRows = Iterable[tuple[int, Row | BadRow]]
"""Each row with its place in the source, counted from 1."""


@dataclass(frozen=True)
class Expected:
    """The columns that the layouts will look for. A format uses them to tell a header from a row."""

    names: frozenset[str]
    by_position: bool


@dataclass
class Table:
    """The rows of one source, each with its place, produced once and in order."""

    name: str
    format: str = ""
    rows: NumberedRows = ()
    unit: str = "line"  # what a row's place counts
    decimal: str = "."  # the decimal mark of numbers that are written as text
    rewrites_decimals: bool = False  # whether the rewards get a cell such as 2,5 as 2.5
    rewrites_thousands: bool = False  # the same for 2.400 as 2400, where the decimal comma is certain
    cells_are_text: bool = False  # as in CSV, where an empty cell is the only way to leave a value out
    # Columns in which null stands for an absent key, as in Parquet.
    padded_columns: list[str] = field(default_factory=list)
    remarks: list[str] = field(default_factory=list)  # what was worked out about the file
    left_out: Counter[str] = field(default_factory=Counter)  # things other than whole rows

    def at(self, place: int) -> str:
        """A row's place, for a message: `a.csv, line 3`."""
        return f"{self.name}, {self.unit} {place}"


def split_lines(text: str) -> Iterator[str]:
    """One line at a time. `str.splitlines` would also split at U+2028, which occurs in prompts."""
    return map(re.Match.group, re.finditer(r"^(?!\Z).*", text, re.MULTILINE))


def as_row(value: Any, check_depth: bool = True) -> Row | BadRow:
    """An object is a row. A list is numbered columns or a conversation, and a lone value is a prompt."""
    if check_depth and is_too_deep(value):
        return BadRow(TOO_DEEP)
    if isinstance(value, dict):
        return value
    if not isinstance(value, list | tuple):
        return {"prompt": value}
    if value and isinstance(value[0], dict) and ("role" in value[0] or "from" in value[0]):
        return {"messages": value}
    return {str(position): cell for position, cell in enumerate(value)}


def with_plain_keys(row: Row) -> Row:
    """`row` under the names that `column_key` gives, or `row` itself if it has those already."""
    keys = _plain_keys(tuple(row))
    return row if keys is None else dict(zip(keys, row.values(), strict=True))


@lru_cache(maxsize=256)
def _plain_keys(names: tuple[str, ...]) -> tuple[str, ...] | None:
    keys = tuple(map(column_key, names))
    if keys == names:
        return None
    # Names that differ only in spelling are different columns, and keep their own spelling.
    uses = Counter(keys)
    return tuple(key if uses[key] == 1 else str(name) for key, name in zip(keys, names, strict=True))


def is_too_deep(value: Any) -> bool:
    level = [value]
    for _ in range(MAX_NESTING + 1):
        # By identity, so that a Python object that contains itself is not walked many times over.
        containers = {id(item): item for item in level if isinstance(item, dict | list | tuple)}.values()
        if not containers:
            return False
        level = [
            inner for item in containers for inner in (item.values() if isinstance(item, dict) else item)
        ]
    return True


def listed(names: Iterable[object], most: int = 12) -> str:
    """Names from a user's file, fit for a message."""
    shown = [one_line(str(name), 40) for name in names]
    return ", ".join(shown[:most]) + (f" and {len(shown) - most:,} more" if len(shown) > most else "")
