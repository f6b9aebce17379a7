"""`--data.convert`: the user's own function from a row to its records."""

from collections.abc import Callable, Iterable, Mapping
from typing import Any

from lit_rlhf.common import first_line, import_object, require
from lit_rlhf.data.rows import BadRow, Row, as_row
from lit_rlhf.data.writing import record_as_row
from lit_rlhf.records import Example, Label

Converter = Callable[[Row], list[Row] | BadRow]


def load_converter(convert: str | Callable[..., Any]) -> Converter:
    """Wrap the user's function so that it always gives rows, which are then checked like any others."""
    function = import_object(convert) if isinstance(convert, str) else convert
    require(callable(function), f"--data.convert must name a function, but {convert} is not one.")
    name = getattr(function, "__name__", "convert")

    def converted(row: Row) -> list[Row] | BadRow:
        try:
            result = function(dict(row))
            is_one = isinstance(result, str | Mapping | Example | Label) or not isinstance(result, Iterable)
            results = [item for item in ([result] if is_one else result) if item is not None]
        except Exception as error:
            return BadRow(f"made {name} raise {first_line(error)}")
        rows = []
        for item in results:
            if not isinstance(item, str | Mapping | Example | Label):
                return BadRow(f"made {name} return a value of type {type(item).__name__}, not a dict")
            if isinstance(made := as_row(record_as_row(item)), BadRow):
                return made
            rows.append(made)
        return rows

    return converted
