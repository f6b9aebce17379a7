"""From records back to rows that JSON can hold, and that read back as the same records."""

from collections.abc import Mapping
from typing import Any

from lit_rlhf.data.layouts.context import prompt_columns
from lit_rlhf.data.rows import Row
from lit_rlhf.records import Example, Label, Reply


def record_as_row(record: Any) -> Any:
    """The row that stands for a record. Anything else is returned as it is."""
    if isinstance(record, Example):
        response = {} if record.response is None else {"response": _written(record.response)}
        own = {"prompt": record.prompt, **response, **prompt_columns(record.prompt)}
        return own | record.columns | own
    if isinstance(record, Label):
        return _label_as_row(record) | prompt_columns(record.prompt)
    return dict(record) if isinstance(record, Mapping) else record


def _written(response: str) -> Any:
    return response.messages if isinstance(response, Reply) else response


def _label_as_row(label: Label) -> Row:
    if label.score is not None:
        return {"prompt": label.prompt, "response": _written(label.responses[0]), "score": label.score}
    row: Row = {"prompt": label.prompt, "responses": list(map(_written, label.responses))}
    if label.best is not None:
        return row | {"best": label.best}
    return row | ({"difference": label.difference} if label.ranks is None else {"ranks": list(label.ranks)})
