"""From prompts and conversations to token ids: templates, one BOS, and cutting content to fit."""

from bisect import bisect_left
from collections.abc import Callable
from typing import Any, Literal

from jinja2 import TemplateError

from lit_rlhf.common import UserError, one_line
from lit_rlhf.records import Message, Prompt

Side = Literal["start", "end"]

_CHARACTERS_A_TOKEN = 6  # a first guess, on the high side


def window(tokenizer: Any, text: str, limit: int | None, side: Side = "end") -> str:
    """`text`, or if it has far more than `limit` tokens, a part that has too, cut at `side`.

    A tokenizer takes hundreds of bytes a character, so a huge text is never given to it whole.
    """
    size = len(text) if limit is None else _CHARACTERS_A_TOKEN * (enough := 2 * limit + 64)
    while size < len(text):
        part = text[-size:] if side == "start" else text[:size]
        if len(tokenizer(part, add_special_tokens=False, verbose=False)["input_ids"]) > enough:
            return part
        size *= 2
    return text


def text_ids(tokenizer: Any, text: str, *, special: bool = True, limit: int | None = None) -> list[int]:
    """The tokenizer's ids, with one BOS even if the text spells out its own. Far past `limit` they may break off."""
    ids: list[int] = tokenizer(window(tokenizer, text, limit), add_special_tokens=special, verbose=False)[
        "input_ids"
    ]
    doubled = special and len(ids) > 1 and ids[0] == ids[1] == tokenizer.bos_token_id
    return ids[1:] if doubled else ids


def rendered(tokenizer: Any, conversations: list[list[Message]], *, open_turn: bool) -> list[str]:
    try:
        return tokenizer.apply_chat_template(conversations, tokenize=False, add_generation_prompt=open_turn)
    except (TemplateError, TypeError, LookupError) as error:
        roles = one_line(", ".join(message["role"] for message in conversations[0]), 120)
        raise UserError(f"The model's chat template refuses a conversation of {roles}: {error}") from error


def chat_ids(
    tokenizer: Any, messages: list[Message], *, open_turn: bool, limit: int | None = None
) -> list[int]:
    """The ids of a conversation in the model's own template, with the BOS that either of them asks for."""
    return with_bos(
        tokenizer, window(tokenizer, rendered(tokenizer, [messages], open_turn=open_turn)[0], limit)
    )


def with_bos(tokenizer: Any, text: str) -> list[int]:
    ids = text_ids(tokenizer, text, special=False)
    bos = [tokenizer.bos_token_id]
    return bos + ids if ids[:1] != bos and text_ids(tokenizer, "")[:1] == bos else ids


def cut_text(tokenizer: Any, text: str, tokens: int, side: Side, limit: int | None = None) -> str:
    """`text` without `tokens` tokens at one side, or without all that lies far past `limit`.

    The rest keeps its own characters.
    """
    if (part := window(tokenizer, text, limit, side)) is not text:
        return part
    encoded = tokenizer(
        text, add_special_tokens=False, return_offsets_mapping=tokenizer.is_fast, verbose=False
    )
    ids = encoded["input_ids"]
    if tokens >= len(ids):
        return ""
    if not tokenizer.is_fast:
        lost = max(1, len(text) * tokens // len(ids))
        return text[lost:] if side == "start" else text[:-lost]
    offsets = encoded["offset_mapping"]
    # Tokens can share a character; always losing one keeps callers' loops finite.
    if side == "start":
        return text[max(offsets[tokens - 1][1], 1) :]
    return text[: min(offsets[-tokens - 1][1], len(text) - 1)]


def shortened(
    tokenizer: Any, prompt: Prompt, length: Callable[[Prompt], int], limit: int, side: Side
) -> Prompt:
    """A prompt that is too long, with less content until its `length` is within `limit`, or none is left.

    A conversation loses its oldest exchanges first, then text from its last turn, then from its system prompt.
    """
    if isinstance(prompt, str):
        while prompt and (excess := length(prompt) - limit) > 0:
            prompt = cut_text(tokenizer, prompt, excess, side, limit)
        return prompt
    system = prompt[:1] if prompt[0]["role"] == "system" else []
    turns = list(prompt)
    if starts := [index for index in range(len(system) + 1, len(turns)) if turns[index]["role"] == "user"]:
        fitting = bisect_left(starts, True, key=lambda start: length(system + turns[start:]) <= limit)
        turns = system + turns[starts[min(fitting, len(starts) - 1)] :]
    for index in reversed(range(len(turns))):
        while content := turns[index]["content"]:
            if (excess := length(turns) - limit) <= 0:
                return turns
            turns[index] = {**turns[index], "content": cut_text(tokenizer, content, excess, side, limit)}
    return turns


def context_length(config: Any, tokenizer: Any) -> int | None:
    """The most tokens that the model can read, if it has a limit."""
    positions = getattr(config.get_text_config(), "max_position_embeddings", None)
    if not positions or positions < 0:
        return None
    # RoBERTa's kin spend two positions on padding, which only the tokenizer's limit shows.
    return positions - 2 if tokenizer.model_max_length == positions - 2 else positions


def reading_limit(config: Any, tokenizer: Any, max_length: int | None) -> int:
    """The tokens to read of one text: `max_length`, as far as the model allows, or 512 if neither sets a limit."""
    return min(filter(None, (max_length, context_length(config, tokenizer))), default=512)
