"""Read one cell as text, a number, a list or a conversation. `field` names it in the error."""

import json
import math
import numbers
import re
from contextlib import suppress
from decimal import Decimal
from typing import Any

from lit_rlhf.common import one_line
from lit_rlhf.data.rows import MAX_ROW_CHARACTERS, TOO_LONG, BadRow, is_too_deep
from lit_rlhf.records import spelled_list

_TRUTHS = dict.fromkeys(("true", "yes", "1", "1.0"), True) | dict.fromkeys(("false", "no", "0", "0.0"), False)
_GROUPED_OR_DECIMAL = re.compile(r"[+-]?[1-9]\d{0,2}[.,]\d{3}")
_NUMBER_WITH = {
    mark: re.compile(rf"[+-]?(\d{{1,3}}([{other} ']\d{{3}})+|\d*)([{mark}]\d*)?([eE][+-]?\d+)?", re.ASCII)
    for mark, other in (".,", ",.")
}


def shown(value: Any) -> str:
    return one_line(repr(value[:60] if isinstance(value, str | list) else value), 60)


def is_blank(value: Any) -> bool:
    if isinstance(value, str):
        return not value or value.isspace()
    return value is None or (isinstance(value, float) and math.isnan(value))


def refuse(value: Any, field: object, wanted: str) -> BadRow:
    if is_blank(value):
        return BadRow(f"is missing or empty. It must be {wanted}", field)
    return BadRow(f"must be {wanted}, but is {shown(value)}", field)


def as_text(value: Any, field: object) -> str:
    if isinstance(value, str):
        if len(value) > MAX_ROW_CHARACTERS:
            raise BadRow(TOO_LONG, field)
        if not value.isascii():
            try:
                value.encode()
            except UnicodeEncodeError:
                raise BadRow("holds half of a Unicode character, which no tokenizer takes", field) from None
        return value
    if isinstance(value, int | float) and not is_blank(value):
        return json.dumps(value)
    if isinstance(value, Decimal):
        return str(value)
    raise refuse(value, field, "text")


def parse_list(value: Any) -> list[Any] | None:
    """The list that a cell holds, or spells as text within the nesting limit. None if there is none."""
    if not isinstance(value, str):
        return list(value) if isinstance(value, list | tuple) else None
    items = spelled_list(value)
    return None if items is None or is_too_deep(items) else items


def as_list(value: Any, field: object) -> list[Any]:
    if (items := parse_list(value)) is None:
        raise refuse(value, field, "a list")
    return items


def decimal_mark_shown(text: str) -> str | None:
    """The decimal mark of a number that can be read in one way only, such as 3,5 or 1,234.5."""
    text = text.strip()
    if len(text) > 40 or not text[-1:].isdigit() or _GROUPED_OR_DECIMAL.fullmatch(text):
        return None
    fitting = [mark for mark, pattern in _NUMBER_WITH.items() if mark in text and pattern.fullmatch(text)]
    return fitting[0] if fitting else None


def as_number(value: Any, field: object, decimal: str = ".") -> float:
    number = math.nan
    with suppress(ValueError, OverflowError):
        if isinstance(value, numbers.Real | Decimal):
            number = float(value)
        elif isinstance(value, str) and len(value) < 100:
            number = _parse_number(value, field, decimal)
    if not math.isfinite(number):
        raise refuse(value, field, "a finite number")
    return number


def _parse_number(text: str, field: object, decimal: str) -> float:
    text = re.sub(r"\s", " ", text).strip().replace("−", "-")
    if _GROUPED_OR_DECIMAL.fullmatch(text) and decimal not in text:
        raise BadRow(
            f"is {text!r}, which may be a fraction or thousands. Write thousands without a separator, "
            f"or name the decimal mark with --data.file_options '{{decimal: \"{text[-4]}\"}}'",
            field,
        )
    mark = decimal_mark_shown(text) or decimal
    if not _NUMBER_WITH[mark].fullmatch(text):
        return math.nan
    return float(re.sub(rf"[^\deE+{mark}-]", "", text).replace(",", "."))


def as_whole_number(value: Any, field: object) -> int:
    if type(value) is int:
        return value
    # True and false do not say which side they mean.
    if isinstance(value, bool) or not (number := as_number(value, field)).is_integer():
        raise refuse(value, field, "a whole number")
    return int(number)


def truth_of(value: Any) -> bool | None:
    return _TRUTHS.get(str(value).strip().lower()) if isinstance(value, str | int | float) else None
