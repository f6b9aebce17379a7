"""Calling a reward in TRL's convention, and checking what it returns."""

import inspect
import math
import traceback
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from numbers import Real
from pathlib import Path
from typing import Any

from lit_rlhf.common import UserError, first_line, one_line, require
from lit_rlhf.records import Prompt, transcript
from lit_rlhf.rewards.builtin import BuiltIn
from lit_rlhf.rewards.reward import Reward

PROVIDED = ("prompts", "completions", "completion_ids", "trainer_state", "log_metric", "log_extra")
_BY_NAME = (inspect.Parameter.POSITIONAL_OR_KEYWORD, inspect.Parameter.KEYWORD_ONLY)


@dataclass(frozen=True)
class TrainerState:
    """The fields of transformers' TrainerState that rewards written for TRL read."""

    global_step: int = 0
    max_steps: int = 0
    epoch: float = 0.0
    is_world_process_zero: bool = True


def is_async(reward: Reward) -> bool:
    function = getattr(reward.function, "func", reward.function)
    return any(
        map(inspect.iscoroutinefunction, (inspect.unwrap(function), function, type(function).__call__))
    )


def require_columns(reward: Reward, columns: Collection[str]) -> None:
    if isinstance(reward.function, BuiltIn):
        needed = reward.function.needs()
    else:
        parameters = inspect.signature(reward.function).parameters.values()
        needed = [each.name for each in parameters if each.kind in _BY_NAME and each.default is each.empty]
    for name in needed:
        require(
            name in PROVIDED or name in columns,
            f"The reward {reward.name} needs {name!r}, which the data has no column for. Rewards are "
            "called by keyword, with prompts, completions and the data's other columns "
            f"({', '.join(columns) or 'none'}).",
        )


def accepted(reward: Reward, offered: Mapping[str, Any]) -> dict[str, Any]:
    """The arguments that the reward takes. Options from its config are not overridden by a column."""
    parameters = inspect.signature(reward.function).parameters
    takes_all = any(each.kind is each.VAR_KEYWORD for each in parameters.values())
    fixed = getattr(reward.function, "keywords", {})
    return {
        name: value
        for name, value in offered.items()
        if (takes_all or name in parameters) and name not in fixed
    }


@contextmanager
def blaming(reward: Reward) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        if isinstance(error, UserError):
            raise UserError(f"The reward {reward.name} failed: {error}") from error
        frames = traceback.extract_tb(error.__traceback__)
        package = str(Path(__file__).parents[1])
        theirs = [
            frame
            for frame in frames
            if not frame.filename.startswith(package) and "/lib/python" not in frame.filename
        ]
        place = (theirs or frames)[-1]
        raise UserError(
            f"The reward {reward.name} raised {first_line(error)}\n(at {place.filename}, line {place.lineno})"
        ) from error


def checked(
    reward: Reward, result: Any, prompts: Sequence[Prompt], texts: Sequence[str], first: int
) -> list[float]:
    """The result as floats, with NaN for None. `first` is the first row's number in the whole batch."""
    values = result.tolist() if hasattr(result, "tolist") else result
    require(
        isinstance(values, list | tuple),
        f"The reward {reward.name} must return a list of scores, but returned {one_line(repr(result), 60)}.",
    )
    require(
        len(values) == len(texts),
        f"The reward {reward.name} returned {len(values)} scores for {len(texts)} completions.",
    )
    scores = []
    for row, value in enumerate(values):
        if hasattr(value, "item") and math.prod(value.shape) == 1:
            value = value.item()
        if value is not None and not (isinstance(value, Real) and abs(float(value)) < 1e38):
            raise UserError(
                f"The reward {reward.name} returned {one_line(repr(value), 60)} for sample {first + row}. "
                "A score must be a finite number, or None where the reward does not apply.\n"
                f"  prompt: {one_line(transcript(prompts[row]))}\n  response: {one_line(texts[row])}"
            )
        scores.append(math.nan if value is None else float(value))
    return scores
