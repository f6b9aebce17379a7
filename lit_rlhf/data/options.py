"""`--data.file_options`, and the check that all mapping options share."""

import codecs
from collections.abc import Collection, Mapping
from dataclasses import dataclass, fields
from difflib import get_close_matches
from typing import Any

from lit_rlhf.common import UserError, require, require_choice

FORMATS = ("jsonl", "json", "csv", "tsv", "parquet", "txt")


@dataclass(frozen=True)
class FileOptions:
    """Settles what a file leaves open. None means "work it out"."""

    format: str | None = None
    encoding: str | None = None
    delimiter: str | None = None
    header: bool | None = None
    decimal: str | None = None
    field: str | None = None  # the key of a JSON document that holds the rows
    split: str | None = None
    val_split: str | None = None
    test_split: str | None = None
    subset: str | None = None
    revision: str | None = None
    tokenizer: str | None = None  # decodes rows that hold token ids
    part: str = "train"  # set by the reader, not by the user

    @classmethod
    def parse(cls, given: Mapping[str, Any] | None, part: str = "train") -> "FileOptions":
        keys = [option.name for option in fields(cls) if option.name != "part"]
        settings = checked_mapping("--data.file_options", given, keys)
        for name, value in settings.items():
            kind, wanted = (bool, "true or false") if name == "header" else (str, "text")
            require(isinstance(value, kind), f"--data.file_options: {name} must be {wanted}, not {value!r}.")
        if settings.get("delimiter") in ("tab", "\\t"):
            settings["delimiter"] = "\t"
        return cls(**settings, part=part)

    @property
    def split_key(self) -> str:
        """The option that names the dataset's split for these rows."""
        return "split" if self.part == "train" else f"{self.part}_split"

    def __post_init__(self) -> None:
        if self.format is not None:
            require_choice("--data.file_options: format", self.format, FORMATS)
        require(
            self.decimal in (None, ".", ","),
            f'--data.file_options: decimal must be "." or ",", not {self.decimal!r}.',
        )
        require(
            self.delimiter is None or (len(self.delimiter) == 1 and self.delimiter not in '"\r\n'),
            f'--data.file_options: delimiter must be one character, such as ";", not {self.delimiter!r}.',
        )
        if self.encoding is not None:
            try:
                "".encode(codecs.lookup(self.encoding).name)
            except (LookupError, ValueError) as error:
                raise UserError(
                    f"--data.file_options: {self.encoding!r} is not a text encoding. Try utf-8 or cp1252."
                ) from error


def checked_mapping(option: str, given: object, known: Collection[str]) -> dict[str, Any]:
    """The entries of an option's mapping that are set. An unknown key is an error."""
    if given is None:
        return {}
    if not isinstance(given, Mapping):
        raise UserError(f"{option} must be a mapping, written as '{{key: value}}', but is {given!r}.")
    for key in given:
        if key not in known:
            close = get_close_matches(str(key), known, n=1)
            hint = (
                f"Did you mean {close[0]!r}?"
                if close
                else "A colon needs a space after it." * (":" in str(key))
            )
            raise UserError(f"{option} has no key {key!r}. Its keys are {', '.join(known)}. {hint}".strip())
    return {key: value for key, value in given.items() if value is not None}
