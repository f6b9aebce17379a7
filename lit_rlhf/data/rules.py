"""The version of the rules by which a file is read. A run keeps those that it began with.

Version 1, of release 0.1, left out system prompts, histories, tools and reasoning, and took a prefill for a response.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

NEWEST = 2
_version = ContextVar("rules", default=NEWEST)


def first_rules() -> bool:
    return _version.get() == 1


@contextmanager
def reading_by(version: int) -> Iterator[None]:
    token = _version.set(version)
    try:
        yield
    finally:
        _version.reset(token)
