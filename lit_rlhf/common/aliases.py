"""Second names for attributes and methods: a part's state on its owner, and the names of earlier releases."""

from collections.abc import Callable
from functools import wraps
from operator import attrgetter
from typing import Any, TypeVar

F = TypeVar("F", bound=Callable[..., Any])


def delegated(path: str) -> Any:
    """A property that reads and sets an attribute of a part, as in `delegated("learner.lr_scale")`."""
    part, _, name = path.rpartition(".")
    return property(attrgetter(path), lambda self, value: setattr(attrgetter(part)(self), name, value))


def formerly(old: str) -> Callable[[F], F]:
    """For a renamed method. Both names call it, and a subclass may override either."""

    class Renamed:
        def __init__(self, method: Any) -> None:
            self.method = method

        def __set_name__(self, owner: type, name: str) -> None:
            setattr(owner, old, self.method)
            by_old_name = lambda self, *args, **kwargs: getattr(self, old)(*args, **kwargs)  # noqa: E731
            setattr(owner, name, wraps(self.method)(by_old_name))

    return Renamed  # type: ignore[return-value]
