"""The one error that users can mend themselves."""

from pathlib import Path
from typing import Any, get_args


class UserError(ValueError):
    """A mistake in an option, a file or a reward. The command line shows its message alone and exits 2."""


def require(condition: object, message: str) -> None:
    if not condition:
        raise UserError(message)


def require_range(
    name: str, value: float | None, low: float, high: float = float("inf"), *, above: bool = False
) -> None:
    """Refuse a value outside [low, high], or (low, high] with `above`. None means "not set" and passes."""
    if value is None or (low <= value <= high and value != float("inf") and not (above and value == low)):
        return
    wanted = f"above {low:g}" if above else f"at least {low:g}"
    if high != float("inf"):
        wanted += f" and at most {high:g}"
    raise UserError(f"{name} must be {wanted}, but is {value}.")


def require_choice(name: str, value: object, choices: Any) -> None:
    """`choices` is a `Literal` of names, or a collection of them."""
    names = list(get_args(choices) or choices)
    require(value in names, f"{name} must be one of {', '.join(names)}, but is {value!r}.")


def require_known_format(found: object, newest: int, path: str | Path) -> None:
    require(
        isinstance(found, int) and found <= newest,
        f"{path} has format version {found}, and this lit-rlhf reads up to {newest}. Upgrade lit-rlhf.",
    )


def first_line(error: BaseException) -> str:
    """The gist of another library's error, for quoting in ours."""
    lines = str(error).strip().splitlines()
    return f"{type(error).__name__}: {lines[0][:300]}" if lines else type(error).__name__
