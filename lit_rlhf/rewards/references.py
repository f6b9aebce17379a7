"""The texts that a response is compared with: those in a column, or else the prompt."""

from collections.abc import Sequence
from typing import Any

from lit_rlhf.records import Prompt, spelled_list


def source_text(prompt: Prompt) -> str:
    """The text that a response answers. Of a conversation, that is the user's last turn."""
    if isinstance(prompt, str):
        return prompt
    return next((turn for turn in reversed(prompt) if turn["role"] == "user"), prompt[-1])["content"]


def texts_in(cell: Any) -> list[str]:
    """A cell's texts, without the blank ones. It holds one, a list of them, or a reply as messages."""
    # Only a list of texts is taken apart: "[1, 2]" is more likely an answer than two.
    items = spelled_list(cell) if isinstance(cell, str) else None
    if items is not None and all(isinstance(item, str) for item in items):
        cell = items
    if isinstance(cell, dict):
        return texts_in(cell.get("content", cell.get("text")))
    if isinstance(cell, list | tuple):
        is_dialogue = all(isinstance(item, dict) and "role" in item for item in cell)
        return [text for item in (cell[-1:] if is_dialogue else cell) for text in texts_in(item)]
    is_blank = cell is None or cell != cell or not str(cell).strip()  # NaN is a table's empty cell
    return [] if is_blank else [str(cell)]


def references(prompts: Sequence[Prompt], cells: Sequence[Any] | None = None) -> list[list[str]]:
    """For each row, the texts in its cell, or its prompt if no column is named."""
    if cells is None:
        return [[source_text(prompt)] for prompt in prompts]
    return [texts_in(cell) for cell in cells]
