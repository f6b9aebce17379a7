"""A reward that says where in a response it was earned: on tokens, spans or turns."""

from collections.abc import Mapping
from numbers import Integral, Real
from typing import Any

from lit_rlhf.records import Message
from lit_rlhf.records.rollout import DenseReward, Span

_KEYS = ("score", "spans", "turns", "tokens")


def dense_reward(given: Mapping[Any, Any], completion: str | list[Message], tokens: int) -> DenseReward:
    """From a mapping with any of score, spans, turns and tokens. Raises ValueError with what is wrong."""
    messages = [{"role": "assistant", "content": completion}] if isinstance(completion, str) else completion
    said = [index for index, each in enumerate(messages) if each["role"] == "assistant"]
    if not given or given.keys() - set(_KEYS):
        raise ValueError(f"A mapping's keys are {', '.join(_KEYS)}")

    def listed(key: str, length: int | None = None) -> list[Any]:
        values = given.get(key)
        values = [] if values is None else values.tolist() if hasattr(values, "tolist") else values
        if not isinstance(values, list | tuple) or (values and length not in (None, len(values))):
            raise ValueError(
                f"Its {key} must be a list" + f" of {length}, one for each" * (length is not None)
            )
        return list(values)

    def span(parts: Any) -> Span:
        if not isinstance(parts, list | tuple) or len(parts) not in (3, 4):
            raise ValueError("A span is (start, end, value), or (message, start, end, value)")
        message, start, end = (said[-1], *parts[:-1])[-3:]
        if not all(isinstance(each, Integral) for each in (message, start, end)):
            raise ValueError("A span's start and end are whole numbers of characters")
        if (message := message + len(messages) * (message < 0)) not in said:
            raise ValueError(f"A span must lie in one of the assistant's messages, which are {said}")
        if not 0 <= start <= end <= len(text := messages[message]["content"]):
            raise ValueError(
                f"The span from {start} to {end} does not lie in a text of {len(text)} characters"
            )
        return Span(said.index(message), text, int(start), int(end), _number(parts[-1]))

    return DenseReward(
        _number(given.get("score")),
        list(map(span, listed("spans"))),
        list(map(_number, listed("turns", len(said)))),
        list(map(_number, listed("tokens", tokens))),
    )


def _number(value: Any) -> float:
    value = 0.0 if value is None else value.tolist() if hasattr(value, "tolist") else value
    if not (isinstance(value, Real) and abs(value) < 1e38):  # type: ignore[operator]
        raise ValueError("Each value must be a finite number")
    return float(value)
