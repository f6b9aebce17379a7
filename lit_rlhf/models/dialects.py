"""Chat templates that take messages in another form.

Some want content as a list of parts, some a call's arguments as JSON text, and some the calls inside the content.
"""

import json
from collections.abc import Callable
from contextlib import suppress
from functools import lru_cache
from typing import Any

from jinja2 import TemplateError
from transformers.utils.chat_template_utils import render_jinja_template

from lit_rlhf.records import Message
from lit_rlhf.records.images import parts_in

TEMPLATE_ERRORS = (TemplateError, TypeError, LookupError, ValueError, AttributeError)

# Messages with which to find out how a template behaves.
QUESTION = {"role": "user", "content": "?"}
ANSWER = {"role": "assistant", "content": "@answer@"}
TOOL = {
    "type": "function",
    "function": {
        "name": "f",
        "description": "F.",
        "parameters": {"type": "object", "properties": {"x": {"type": "string", "description": "X."}}},
    },
}
CALL: Message = {
    "role": "assistant",
    "content": "",
    "tool_calls": [
        {"type": "function", "id": "call00000", "function": {"name": "f", "arguments": {"x": "@answer@"}}}
    ],
}
RESULT = {"role": "tool", "name": "f", "tool_call_id": "call00000", "content": "@next@"}


def in_dialect(turns: list[Message], template: str) -> list[Message]:
    """Return the messages in the form that this chat template takes."""
    for convert in _conversions(template):
        turns = list(map(convert, turns))
    return turns


def _with_parts(turn: Message) -> Message:
    content = turn["content"]
    return turn | {"content": [{"type": "text", "text": content}]} if isinstance(content, str) else turn


def with_images(turn: Message, template: str, placeholder: str, marker: str) -> Message:
    """Return the message with its images as parts or, for a template that knows only text, as `marker` in the text."""
    if "images" not in turn:
        return turn
    parts, rest = parts_in(turn), {key: value for key, value in turn.items() if key != "images"}
    if not _writes_images(template, placeholder):
        return rest | {"content": "".join(each if isinstance(each, str) else marker for each in parts)}
    typed = [{"type": "text", "text": each} if isinstance(each, str) else {"type": "image"} for each in parts]
    return rest | {"content": typed}


@lru_cache(maxsize=32)
def _writes_images(template: str, placeholder: str) -> bool:
    turn = {"role": "user", "content": [{"type": "image"}, {"type": "text", "text": "?"}]}
    return placeholder in _rendered(template, turn)


def _rendered(template: str, *turns: Message) -> str:
    """The template's text for these messages, which is empty if it refuses them."""
    with suppress(*TEMPLATE_ERRORS):
        return render_jinja_template([list(turns)], chat_template=template, bos_token="", eos_token="")[0][0]
    return ""


def _with_json_arguments(turn: Message) -> Message:
    def converted(function: dict[str, Any]) -> dict[str, Any]:
        return function | {"arguments": json.dumps(function["arguments"], ensure_ascii=False)}

    calls = [call | {"function": converted(call["function"])} for call in turn.get("tool_calls", ())]
    return turn | {"tool_calls": calls} if calls else turn


def _with_calls_in_content(turn: Message) -> Message:
    """SmolLM3's template asks the model for JSON in <tool_call>, but does not write `tool_calls` itself."""
    if not turn.get("tool_calls"):
        return turn
    functions = ({key: call["function"][key] for key in ("name", "arguments")} for call in turn["tool_calls"])
    calls = [f"<tool_call>\n{json.dumps(each, ensure_ascii=False)}\n</tool_call>" for each in functions]
    rest = {key: value for key, value in turn.items() if key != "tool_calls"}
    return rest | {"content": "\n".join(filter(None, [turn["content"], *calls]))}


@lru_cache(maxsize=32)
def _conversions(template: str) -> list[Callable[[Message], Message]]:
    """Return the conversions without which the template would not show an answer or a call."""

    def shows(*turns: Message) -> bool:
        return "@answer@" in _rendered(template, *turns)

    candidates = [(_with_parts, ANSWER), (_with_json_arguments, CALL)]
    if "<tool_call>" in template and "tool_calls" not in template:
        candidates.append((_with_calls_in_content, CALL))
    return [
        convert
        for convert, turn in candidates
        if not shows(QUESTION, turn) and shows(convert(QUESTION), convert(turn))
    ]
