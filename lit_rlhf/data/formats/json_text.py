"""JSON Lines, a JSON array, and objects written one after another."""

import json
import re
from collections.abc import Collection
from typing import Any

from lit_rlhf.common import UserError, require
from lit_rlhf.data.formats.decoding import split_lines
from lit_rlhf.data.formats.frames import frame_rows
from lit_rlhf.data.rows import (
    MAX_NESTING,
    MAX_ROW_CHARACTERS,
    TOO_DEEP,
    TOO_LONG,
    BadRow,
    NumberedRows,
    Row,
    Table,
    as_row,
    listed,
)
from lit_rlhf.data.rules import first_rules
from lit_rlhf.data.values import is_blank
from lit_rlhf.records import column_key

_DECODER = json.JSONDecoder(strict=False)  # not strict: a raw tab in a string is harmless
_COMMENTS = re.compile(r"(\s*+(#|//).*+)++")
_CONTENT = re.compile(r"\S")


def json_rows(text: str, table: Table, field: str | None, names: Collection[str]) -> NumberedRows:
    """Tell the forms apart by content, since .json and .jsonl are often mixed up."""
    start = _next_content(text, comments.end() if (comments := _COMMENTS.match(text)) else 0)
    if text.startswith("[", start) and not _is_first_of_many_lines(text, start):
        table.format = "JSON array"
        return _values_in_turn(text, start + 1, table, in_array=True)
    table.format = "JSON Lines"
    first, end = _value_at(text, start)
    if isinstance(first, BadRow):
        # A document spread over lines cannot be read line by line, so show the error of the whole.
        spread = re.compile(r"\{[ \t]*\n").match(text, start)
        return _values_in_turn(text, start, table) if spread else _lines(text, table)
    is_whole_file = _next_content(text, end) == len(text)
    is_document = isinstance(first, dict) and is_whole_file
    if is_document and field is None and not first_rules() and (rows := frame_rows(first, names)) is not None:
        table.format, table.unit = "JSON table", "item"
        return _filled(rows, table)
    if is_document and (key := _key_of_rows(first, field, names, table)):
        table.format, table.unit = f"JSON, under {listed([key])}", "item"
        return ((number, as_row(item)) for number, item in enumerate(first[key], 1))
    require(field is None, f"{table.name} is not one JSON object, so file_options' field does not apply.")
    return _values_in_turn(text, start, table) if text.find("\n", start, end) >= 0 else _lines(text, table)


def _filled(rows: list[Any], table: Table) -> NumberedRows:
    for number, row in enumerate(rows, 1):
        if isinstance(row, dict) and all(map(is_blank, row.values())):
            table.left_out["empty row"] += 1
        else:
            yield number, as_row(row)


def starts_with_json_object(text: str) -> bool:
    start = re.match(r"\s*(\[\s*)?(?=\{)", text)
    first = start and _value_at(text, start.end())[0]
    return isinstance(first, dict) and bool(first)


def _value_at(text: str, start: int) -> tuple[Any, int]:
    """The JSON value at `start` and where it ends, or a `BadRow` and where the error is."""
    try:
        return _DECODER.raw_decode(text, start)
    except json.JSONDecodeError as error:
        problem = f"is not valid JSON ({error.msg.removesuffix(' at')} at column {error.colno})"
        return BadRow(problem), error.pos
    except RecursionError:
        return BadRow(TOO_DEEP), start
    except ValueError:
        return BadRow("holds a number with too many digits"), start


def _next_content(text: str, position: int) -> int:
    found = _CONTENT.search(text, position)
    return found.start() if found else len(text)


def _is_first_of_many_lines(text: str, start: int) -> bool:
    end = text.find("\n", start)
    has_more_lines = end >= 0 and _next_content(text, end) < len(text)
    return has_more_lines and not isinstance(_parse_line(text[start:end].rstrip()), BadRow)


def _key_of_rows(document: Row, field: str | None, names: Collection[str], table: Table) -> str | None:
    """The key of the rows in a document such as {"version": 2, "data": [...]}. None if it is itself a row."""
    lists = [key for key, value in document.items() if isinstance(value, list)]
    if field is not None:
        require(field in lists, f"{table.name} has no list under {field!r}. Its keys are {listed(document)}.")
        return field
    if any(column_key(key) in names for key in document):
        return None
    require(
        len(lists) <= 1,
        f"{table.name} holds several lists: {listed(lists)}. Say which has the rows, "
        "with --data.file_options '{field: NAME}'.",
    )
    # Beside other keys, a list of plain values is more likely one cell of a lone row, such as its tags.
    holds_rows = lists and (len(document) == 1 or all(isinstance(item, dict) for item in document[lists[0]]))
    return lists[0] if holds_rows else None


def _lines(text: str, table: Table) -> NumberedRows:
    for number, line in enumerate(map(str.strip, split_lines(text)), 1):
        if line and not line.startswith(("#", "//")):
            yield number, _parse_line(line)
        else:
            table.left_out["comment line" if line else "blank line"] += 1


def _parse_line(line: str) -> Row | BadRow:
    if len(line) > MAX_ROW_CHARACTERS:
        return BadRow(TOO_LONG)
    value, end = _value_at(line, 0)
    if isinstance(value, BadRow):
        return value
    if end < len(line) and line[end:] != ",":
        return BadRow(f"has more after its JSON value, at column {end + 1}. Put each row on its own line")
    # Counting brackets is much quicker than walking every row.
    may_be_deep = end > 2 * MAX_NESTING and line.count("[") + line.count("{") > MAX_NESTING
    return as_row(value, check_depth=may_be_deep)


def _values_in_turn(text: str, position: int, table: Table, in_array: bool = False) -> NumberedRows:
    """Decode one value at a time, so that each knows its line."""
    line, counted, item = 1, 0, 0
    while (position := _next_content(text, position)) < len(text):
        line, counted, item = line + text.count("\n", counted, position), position, item + 1
        if in_array and text[position] == "]":
            rest = _next_content(text, position + 1)
            require(rest == len(text), f"{table.name}, line {line}: there is more after the array's end.")
            return
        value, end = _value_at(text, position)
        if isinstance(value, BadRow):
            line += text.count("\n", position, end)
            raise UserError(f"{table.name}, line {line}: {value}. Fix it: the rows after it cannot be found.")
        if item == 1 and in_array and text.find("\n", position, end + 3) < 0 and len(text) > end + 3:
            table.unit = "item"  # all on one line, where a line number would not help
        place = line if table.unit == "line" else item
        yield place, as_row(value) if end - position <= MAX_ROW_CHARACTERS else BadRow(TOO_LONG)
        position = _next_content(text, end)
        position += text.startswith(",", position)
    require(not in_array, f"{table.name}, line {line}: the array is never closed. Was the file cut short?")
