"""Checking a built-in's options against their annotations, so that a slip is caught before any model loads."""

import math
from dataclasses import fields
from numbers import Integral, Real
from pathlib import Path
from types import NoneType, UnionType
from typing import Annotated, Any, Literal, Union, get_args, get_origin, get_type_hints

from lit_rlhf.common import one_line, require

Positive = Annotated[float, "above 0"]
Count = Annotated[int, "above 0"]
Dtype = Literal["float32", "bfloat16", "float16"]

_NOUNS = {str: "text", Path: "a path", bool: "true or false", int: "a whole number", float: "a number"}


def require_options(name: str, options: Any) -> None:
    """`options` is a dataclass."""
    hints = get_type_hints(type(options), include_extras=True)
    for field in fields(options):
        value = getattr(options, field.name)
        fits, wanted = _judge(value, hints[field.name])
        require(
            fits, f"The reward {name}: {field.name} must be {wanted}, but is {one_line(repr(value), 60)}."
        )


def _judge(value: Any, hint: Any) -> tuple[bool, str]:
    """Whether the value fits the annotation, and the annotation in words. One that we do not know passes."""
    origin, arguments = get_origin(hint), get_args(hint)
    if origin in (Union, UnionType):
        judged = [_judge(value, each) for each in arguments if each is not NoneType]
        fits = any(fits for fits, _ in judged) or (value is None and NoneType in arguments)
        return fits, " or ".join(wanted for _, wanted in judged)
    if hint in (Positive, Count):
        fits, wanted = _judge(value, arguments[0])
        return fits and value > 0, f"{wanted} above 0"
    if origin is Literal:
        return value in arguments, f"one of {', '.join(map(str, arguments))}"
    if origin is list:
        fits = isinstance(value, list | tuple) and all(_judge(item, arguments[0])[0] for item in value)
        return fits, f"a list of {_judge(None, arguments[0])[1]}"
    if hint in (int, float):
        is_number = isinstance(value, Integral if hint is int else Real) and not isinstance(value, bool)
        return is_number and math.isfinite(value), _NOUNS[hint]
    return (isinstance(value, hint), _NOUNS[hint]) if hint in _NOUNS else (True, "anything")
