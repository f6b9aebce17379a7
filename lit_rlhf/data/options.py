"""`--data.file_options`."""

import codecs
from collections.abc import Mapping
from dataclasses import dataclass, fields
from typing import Any, Literal, get_args

from lit_rlhf.common import UserError, check_options, checked_mapping, require

Format = Literal["jsonl", "json", "csv", "tsv", "parquet", "txt"]
FORMATS = get_args(Format)


@dataclass(frozen=True)
class FileOptions:
    """Settles what a file leaves open. None means "work it out"."""

    format: Format | None = None
    encoding: str | None = None
    delimiter: str | None = None
    header: bool | None = None
    quotes: bool | None = None  # whether a quote opens a quoted cell, or is just text
    decimal: Literal[".", ","] | None = None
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
        if settings.get("delimiter") in ("tab", "\\t"):
            settings["delimiter"] = "\t"
        return cls(**settings, part=part)

    @property
    def split_key(self) -> str:
        """The option that names the dataset's split for these rows."""
        return "split" if self.part == "train" else f"{self.part}_split"

    def __post_init__(self) -> None:
        check_options(FileOptions, vars(self), "--data.file_options: ", types=True)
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
