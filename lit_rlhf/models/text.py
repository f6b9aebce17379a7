"""From prompts and conversations to token ids: templates, one BOS, and cutting content to fit."""

from typing import Any, Literal

from jinja2 import TemplateError

from lit_rlhf.common import UserError
from lit_rlhf.records import Message, Prompt

Side = Literal["start", "end"]


def text_ids(tokenizer: Any, text: str, *, special: bool = True) -> list[int]:
    """The tokenizer's ids, with one BOS even if the text spells out its own."""
    ids: list[int] = tokenizer(text, add_special_tokens=special, verbose=False)["input_ids"]
    doubled = special and len(ids) > 1 and ids[0] == ids[1] == tokenizer.bos_token_id
    return ids[1:] if doubled else ids


def chat_ids(tokenizer: Any, messages: list[Message], *, open_turn: bool) -> list[int]:
    """The ids of a conversation in the model's own template, with the BOS that either of them asks for."""
    try:
        text = tokenizer.apply_chat_template(messages, tokenize=False, add_generation_prompt=open_turn)
    except TemplateError as error:
        roles = ", ".join(message["role"] for message in messages)
        raise UserError(f"The model's chat template refuses a conversation of {roles}: {error}") from error
    ids = text_ids(tokenizer, text, special=False)
    bos = [tokenizer.bos_token_id]
    return bos + ids if ids[:1] != bos and text_ids(tokenizer, "")[:1] == bos else ids


def cut_text(tokenizer: Any, text: str, tokens: int, side: Side) -> str:
    """`text` without `tokens` tokens at one side. The rest keeps its own characters."""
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


def shorten(tokenizer: Any, prompt: Prompt, tokens: int, side: Side) -> Prompt | None:
    """A prompt with less content, or None if none is left.

    A conversation loses its oldest exchange first, then text from its last turn, then from its system prompt.
    """
    if isinstance(prompt, str):
        return cut_text(tokenizer, prompt, tokens, side) if prompt else None
    first = 1 if prompt[0]["role"] == "system" else 0
    later_questions = [index for index in range(first + 1, len(prompt)) if prompt[index]["role"] == "user"]
    if later_questions:
        return prompt[:first] + prompt[later_questions[0] :]
    for index in reversed(range(len(prompt))):
        if content := prompt[index]["content"]:
            shorter = {**prompt[index], "content": cut_text(tokenizer, content, tokens, side)}
            return [*prompt[:index], shorter, *prompt[index + 1 :]]
    return None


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
