"""Split records into training, validation and test parts, with each prompt on one side."""

import json
import random
from collections.abc import Sequence
from typing import TypeVar

from lit_rlhf.common import require
from lit_rlhf.records import Example, Label, Prompt

Record = TypeVar("Record", Example, Label)

_MOST_HELD_OUT = 1 / 5


def prompt_key(prompt: Prompt) -> str:
    """Equal for two prompts that are the same but for the white space around them."""
    if isinstance(prompt, str):
        return prompt.strip()
    if len(prompt) == 1 and prompt[0].get("role") == "user":  # the same question, however it is stored
        return str(prompt[0].get("content")).strip()
    return json.dumps([(turn.get("role"), str(turn.get("content")).strip()) for turn in prompt])


def split_by_prompt(
    records: Sequence[Record], val_size: int | float, test_size: int | float, seed: int
) -> tuple[list[Record], list[Record], list[Record]]:
    """(train, val, test), each in the records' order.

    A size is a number of distinct prompts or, below 1, a share of them. Numbers shrink until together
    they take at most a fifth of the prompts, so that one recipe suits files of any size.
    """
    keys = [prompt_key(record.prompt) for record in records]
    prompts = list(dict.fromkeys(keys))
    val_count, test_count = _held_out_counts(len(prompts), val_size, test_size)
    drawn = random.Random(seed).sample(prompts, val_count + test_count)
    side_of = dict.fromkeys(drawn[:test_count], 2) | dict.fromkeys(drawn[test_count:], 1)
    parts: tuple[list[Record], list[Record], list[Record]] = ([], [], [])
    for key, record in zip(keys, records, strict=True):
        parts[side_of.get(key, 0)].append(record)
    return parts


def _is_size(size: object) -> bool:
    if isinstance(size, float):  # 1.0 could mean one prompt or all of them
        return 0 <= size < 1 or (size > 1 and size.is_integer())
    return type(size) is int and size >= 0


def _held_out_counts(prompts: int, val_size: float, test_size: float) -> tuple[int, int]:
    sizes = {"val_size": val_size, "test_size": test_size}
    for name, size in sizes.items():
        require(
            _is_size(size),
            f"--data.{name} must be a whole number of prompts, or a share below 1, but is {size!r}.",
        )
    shares = sum(size for size in sizes.values() if size < 1)
    require(
        shares < 1,
        f"--data.val_size and --data.test_size add up to {shares:g}, which leaves no training rows.",
    )
    numbers = sum(size for size in sizes.values() if size >= 1)
    room = int(prompts * _MOST_HELD_OUT)

    def count(size: float) -> int:
        wanted = round(size * prompts) if size < 1 else int(size * min(numbers, room) // numbers)
        return max(wanted, 1) if size else 0

    # One prompt always stays for training, and validation is served before the test.
    spare = max(prompts - 1, 0)
    test_count = min(count(test_size), max(spare - bool(val_size), 0))
    return min(count(val_size), spare - test_count), test_count
