"""A table as one JSON object, in the ways that pandas' `to_json` and `to_dict` write it."""

from collections.abc import Collection
from typing import Any

from lit_rlhf.records import column_key


def frame_rows(document: dict[str, Any], names: Collection[str]) -> list[Any] | None:
    """The rows, or None if `document` is no such table. `names` are the columns that a layout looks for."""
    if document.keys() - {"index"} == {"columns", "data"} and isinstance(
        columns := document["columns"], list
    ):
        rows = document["data"]
        if isinstance(rows, list) and all(isinstance(row, list) and len(row) == len(columns) for row in rows):
            return [dict(zip(map(str, columns), row, strict=True)) for row in rows]
    if document.keys() == {"schema", "data"} and "pandas_version" in str(document["schema"]):
        return list(map(_without_index, document["data"])) if isinstance(document["data"], list) else None
    cells = list(document.values())
    if cells and all(isinstance(each, dict) and each.keys() == cells[0].keys() for each in cells):
        if all(map(str.isdecimal, document)):  # by row
            return cells
        if cells[0] and all(map(str.isdecimal, cells[0])):  # by column
            return [{name: column[key] for name, column in document.items()} for key in cells[0]]
    return rows_of_columns(document) if _knows(document, names) else None


def rows_of_columns(document: dict[str, Any]) -> list[Any] | None:
    """{"prompt": […], "answer": […]}. One row may also hold only lists, but then of messages or token ids."""
    columns = list(document.values())
    if not columns or not all(isinstance(each, list) and len(each) == len(columns[0]) for each in columns):
        return None
    if not any(
        column and all(isinstance(cell, str | list | None) for cell in column) for column in columns
    ) or any(
        isinstance(cell, dict) and {"role", "from"} & cell.keys() for column in columns for cell in column[:1]
    ):
        return None
    return [dict(zip(document, row, strict=True)) for row in zip(*columns, strict=True)]


def _knows(keys: Collection[str], names: Collection[str]) -> bool:
    return any(column_key(key) in names for key in keys)


def _without_index(row: Any) -> Any:
    return {name: cell for name, cell in row.items() if name != "index"} if isinstance(row, dict) else row
