"""Read conversations as transformers, OpenAI, ShareGPT and ms-swift write them, into the form for chat templates."""

import json
from contextlib import suppress
from typing import Any

from lit_rlhf.data.marks import with_weight
from lit_rlhf.data.rows import BadRow, is_too_deep, with_plain_keys
from lit_rlhf.data.values import as_list, as_text, is_blank, parse_list, refuse, shown
from lit_rlhf.records import Message
from lit_rlhf.records.conversations import reply_of
from lit_rlhf.records.images import IMAGE_MARK

_ROLES = {"human": "user"} | dict.fromkeys(
    ("gpt", "chatgpt", "bing", "bard", "model", "bot", "ai"), "assistant"
)
_ROLES |= dict.fromkeys(("observation", "function", "function_response", "tool_response", "ipython"), "tool")
_CALL_ROLES = ("function_call", "tool_call")  # a turn whose content is the assistant's call
_TEXT_PARTS = ("text", "input_text", "output_text")
_IMAGE_PARTS = ("image", "image_url", "input_image")
# The image itself goes before its name: `datasets` stores the bytes beside a path that may be long gone.
_IMAGE_KEYS = ("bytes", "base64", "image", "image_url", "url", "path")


def ends_in_reply(turns: Any) -> bool:
    """Whether a cell holds a conversation with a question, and the assistant's turn last."""
    with suppress(BadRow):
        if isinstance(turns, list | tuple):
            return len(turns := as_messages(turns, "")) > 1 and turns[-1]["role"] == "assistant"
    return False


def as_response(value: Any, field: object) -> str:
    """Text, or the assistant's turns with the tool results among them. A whole dialogue gives its last turn."""
    if not isinstance(value, list | tuple | dict):
        return as_text(value, field)
    turns = as_messages([value] if isinstance(value, dict) else value, field)
    if turns[-1]["role"] != "assistant":
        raise BadRow(f"must end in the assistant's turn, not that of {shown(turns[-1]['role'])}", field)
    return reply_of(turns if turns[0]["role"] == "assistant" else turns[-1:])


def as_messages(value: Any, field: object) -> list[Message]:
    turns = parse_list(value)
    if not (turns and all(isinstance(turn, dict) for turn in turns)):
        raise refuse(value, field, "text, or a list of messages with role and content")
    messages: list[Message] = []
    for position, turn in enumerate(map(with_plain_keys, turns)):
        for each in _exchange(turn) if "human" in turn and "role" not in turn else [turn]:
            message = _as_message(each, f"{field}[{position}]")
            if each.get("role") == "tool_call" and messages and _is_same_turn(messages[-1], message):
                messages[-1]["tool_calls"] = messages[-1].get("tool_calls", []) + message["tool_calls"]
            else:
                messages.append(message)
    return messages


def _exchange(pair: dict[str, Any]) -> list[dict[str, Any]]:
    """ms-swift's {"human": …, "assistant": …}, whose last answer may be missing."""
    return [
        {"role": role, "content": pair[role]} for role in ("human", "assistant") if pair.get(role) is not None
    ]


def _is_same_turn(earlier: Message, call: Message) -> bool:
    """ms-swift writes a turn's text and each of its calls as messages of their own."""
    return earlier["role"] == "assistant" and earlier.get("weight", 1) == call.get("weight", 1)


def as_dialogue(value: Any) -> list[Message] | None:
    """The cell's messages, if they are a whole dialogue and not only a reply."""
    with suppress(BadRow):
        if isinstance(value, list | tuple) and (turns := as_messages(value, ""))[0]["role"] != "assistant":
            return turns
    return None


def _as_message(turn: dict[str, Any], field: str) -> Message:
    # Parquet gives every message every key, so an absent key and a null one are the same.
    message = {key: value for key, value in turn.items() if value is not None}
    role = as_text(message.pop("role", None) or message.pop("from", None), f"{field}.role").strip().lower()
    content = message.pop("content") if "content" in message else message.pop("value", None)
    if role in _CALL_ROLES:
        if not (calls := content or message.get("tool_calls")):
            raise refuse(content, f"{field}.content", "a call, as JSON")
        role, content, message["tool_calls"] = "assistant", "", calls
    role = _ROLES.get(role, role)
    if calls := message.pop("tool_calls", None) or message.pop("function_call", None):
        calls = from_json(calls, at := f"{field}.tool_calls")
        message["tool_calls"] = [
            _as_call(each, at) for each in (calls if isinstance(calls, list) else [calls])
        ]
    is_plain = not message and isinstance(content, str)
    message = {"role": role, "content": content, **message}
    if not is_plain:
        message = with_weight(message, field)
    if role == "tool" and isinstance(content, dict | list) and not _are_parts(content):
        content = json.dumps(content, ensure_ascii=False)
    if isinstance(content, list):
        content, images = _text_and_images(content, f"{field}.content")
        message |= {"images": images} if images else {}
    elif content is None and "tool_calls" in message:
        content = ""
    if "images" in message and (images := as_list(message.pop("images"), f"{field}.images")):
        if role != "user":
            raise BadRow("holds an image, which only the user's messages may", field)
        message["images"] = images
    return message | {"content": as_text(content, f"{field}.content")}


def has_image_parts(cell: Any) -> bool:
    """Whether a cell holds messages with an image in them, or a list of such conversations."""
    if isinstance(cell, list):
        return any(map(has_image_parts, cell))
    if not (isinstance(cell, dict) and ("role" in cell or "from" in cell)):
        return False
    parts = content if isinstance(content := cell.get("content"), list) else []
    return bool(cell.get("images")) or any(
        isinstance(each, dict) and each.get("type") in _IMAGE_PARTS for each in parts
    )


def image_in(holder: dict[str, Any]) -> Any:
    """The image that a message's part or a cell's mapping holds, as the file gives it, or None."""
    return next((holder[key] for key in _IMAGE_KEYS if holder.get(key) is not None), None)


def _text_and_images(parts: list[Any], field: str) -> tuple[str, list[Any]]:
    """The images are still as the file gives them. None is the place of one that a column of the row holds."""
    text, images = "", []
    for part in parts:
        if isinstance(part, dict) and part.get("type") in _IMAGE_PARTS:
            images.append(image_in(part))
            text += IMAGE_MARK
        elif _are_parts([part]):
            text += as_text(part.get("text"), field)
        else:
            raise BadRow("holds parts that are not text or images", field)
    return text, images


def _are_parts(content: Any) -> bool:
    return isinstance(content, list) and all(
        isinstance(part, dict) and part.get("type") in _TEXT_PARTS for part in content
    )


def _as_call(call: Any, field: str) -> dict[str, Any]:
    """Templates take the arguments as a mapping, and would quote OpenAI's JSON text a second time."""
    call = _as_function(call, field)
    arguments = call["function"].get("arguments")
    arguments = {} if is_blank(arguments) else from_json(arguments, f"{field}.arguments")
    if not isinstance(arguments, dict):
        raise refuse(arguments, f"{field}.arguments", "a JSON object")
    return call | {"function": call["function"] | {"arguments": arguments}}


def _as_function(item: Any, field: str) -> dict[str, Any]:
    """A call or a schema, which may come bare or wrapped as {"type": "function", "function": …}."""
    if isinstance(item, dict):
        item = {key: value for key, value in item.items() if value is not None}
        if "function" not in item:
            own = {key: item.pop(key) for key in ("type", "id") if key in item}
            item = own | {"function": item}
        if isinstance(item["function"], dict) and isinstance(item["function"].get("name"), str):
            return {"type": "function"} | item
    raise refuse(item, field, "a function with a name")


def as_tools(value: Any, field: str) -> list[dict[str, Any]] | None:
    """None if the cell holds no schemas. A column may be called `tools` for other reasons."""
    items = parse_list(value)
    with suppress(BadRow):
        items = items and [from_json(item, field) for item in items]
    if not (items and all(isinstance(item, dict) for item in items)):
        return None
    marks = {"function", "parameters", "description"}
    if not any(item.keys() & marks or item.keys() - {"type"} == {"name"} for item in items):
        return None
    return [_as_function(item, field) for item in items]


def as_history(value: Any, field: object) -> list[Message]:
    """Alpaca's earlier exchanges, [[question, answer], …], or else messages."""
    items = as_list(value, field)
    if items and isinstance(items[0], dict):
        return as_messages(items, field)
    if not all(isinstance(pair, list | tuple) and len(pair) == 2 for pair in items):
        raise refuse(value, field, "a list of [question, answer] pairs")
    turns = (turn for pair in items for turn in zip(("user", "assistant"), pair, strict=True))
    return [{"role": role, "content": as_text(text, field)} for role, text in turns]


def from_json(value: Any, field: str) -> Any:
    """A value, or the one that a text spells in JSON or, as pandas writes it, in Python."""
    if not isinstance(value, str):
        return value
    items = parse_list(f"[{value}]")
    if items is None or len(items) != 1 or is_too_deep(items):
        raise refuse(value, field, "valid JSON")
    return items[0]
