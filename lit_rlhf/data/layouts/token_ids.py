"""Text that is stored as token ids, as in OpenAI's lm-human-preferences."""

from functools import cached_property
from pathlib import Path
from typing import Any

from lit_rlhf.common import UserError, first_line
from lit_rlhf.data.rows import BadRow

_PADDING = 50259  # just outside GPT-2's vocabulary
_GPT2 = "openai-community/gpt2"


class TokenDecoder:
    """Loads its tokenizer only when a row holds ids."""

    def __init__(self, name: str | None) -> None:
        self.name = name or _GPT2

    def text_of(self, value: Any, field: object) -> Any:
        """`value` decoded if it is a list of ids, and otherwise unchanged."""
        if not (isinstance(value, list) and value and all(type(token) is int for token in value)):
            return value
        size = self._vocabulary_size
        ids = [token for token in value if token != _PADDING or token < size]
        if unknown := [token for token in ids if not 0 <= token < size]:
            raise BadRow(
                f"holds the id {unknown[0]}, which {self.name} does not have. "
                "Name the right tokenizer with --data.file_options '{tokenizer: NAME}'",
                field,
            )
        return self._tokenizer.decode(ids, skip_special_tokens=False)

    @cached_property
    def _vocabulary_size(self) -> int:
        return self._tokenizer.get_vocab_size()

    @cached_property
    def _tokenizer(self) -> Any:
        from tokenizers import Tokenizer  # not transformers, which takes seconds to import

        path = Path(self.name).expanduser()
        try:
            if path.exists():
                return Tokenizer.from_file(str(path / "tokenizer.json" if path.is_dir() else path))
            return Tokenizer.from_pretrained(self.name)
        except Exception as error:  # tokenizers raises plain Exception
            raise UserError(
                f"The data holds token ids, but {self.name} did not load ({first_line(error)}). "
                "Name a model or a tokenizer.json with --data.file_options '{tokenizer: NAME}'."
            ) from error
