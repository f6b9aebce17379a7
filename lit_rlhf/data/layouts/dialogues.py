"""Split two whole texts or conversations into the prompt that they share and the responses that differ."""

import re
from collections.abc import Sequence
from itertools import takewhile
from typing import Any

from lit_rlhf.data.messages import as_dialogue, as_messages, as_response
from lit_rlhf.data.rows import BadRow
from lit_rlhf.data.values import as_text
from lit_rlhf.records import Message, Prompt
from lit_rlhf.records.conversations import reply_of

HH_TURN = "\n\nAssistant:"


def split_sides(
    prompt: Prompt | None, sides: Sequence[Any], fields: Sequence[object]
) -> tuple[Prompt, list[str]]:
    """`prompt` is the row's own, if it has one. `sides` are two texts or two conversations."""
    named = list(zip(sides, fields, strict=True))
    if all(isinstance(side, list | tuple) for side in sides):
        first_turns, second_turns = (as_messages(side, field) for side, field in named)
        if first_turns[0]["role"] != second_turns[0]["role"] == "assistant":
            # One side is a dialogue, and the other is another last reply.
            second_turns = first_turns[:-1] + second_turns
        return _split_conversations(prompt, [first_turns, second_turns], fields)
    if prompt is None and (dialogue := as_dialogue(sides[0])):
        prompt = dialogue[:-1]
    if prompt is not None:
        return prompt, [as_response(side, field) for side, field in named]
    first, second = (as_text(side, field) for side, field in named)
    end = _end_of_shared_prompt(first, second)
    return first[:end], [first[end:], second[end:]]


def _shared_length(first: Sequence[Any], second: Sequence[Any]) -> int:
    return sum(1 for _ in takewhile(lambda pair: pair[0] == pair[1], zip(first, second, strict=False)))


def _end_of_shared_prompt(first: str, second: str) -> int:
    shared = _shared_length(first, second)
    # The last marker that both share: a reply may itself contain the marker.
    if (turn := first.rfind(HH_TURN, 0, shared)) >= 0:
        return turn + len(HH_TURN)
    if all(side[shared : shared + 1].isspace() or len(side) == shared for side in (first, second)):
        return len(first[:shared].rstrip())
    # Never split inside a word, and leave the space to the responses, where tokenizers expect it.
    backwards = re.match(r"\S*\s+", first[:shared][::-1])
    if backwards:
        return shared - backwards.end()
    return 0 if first[:shared].isascii() else shared  # scripts without spaces split anywhere


def _split_conversations(
    prompt: Prompt | None, sides: list[list[Message]], fields: Sequence[object]
) -> tuple[Prompt, list[str]]:
    shared = min(_shared_length(*sides), min(map(len, sides)) - 1)
    opening = sides[0][:shared]
    for side, field in zip(sides, fields, strict=True):
        if side[shared]["role"] != "assistant":
            raise BadRow("must first differ from the other side in a turn of the assistant", field)
    responses = [_as_transcript(side[shared:]) for side in sides]
    if not opening:
        return prompt or "", responses
    if isinstance(prompt, list) and opening[-len(prompt) :] != prompt and opening[: len(prompt)] != prompt:
        return prompt + opening, responses
    return opening, responses


def _as_transcript(turns: list[Message]) -> str:
    """The reply, followed by any later turns: the judgement was made on all of them."""
    later = (f"\n\n{turn['role'].capitalize()}: {turn['content']}" for turn in turns[1:])
    return reply_of(turns, turns[0]["content"] + "".join(later))
