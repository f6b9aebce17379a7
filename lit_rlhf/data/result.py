"""What reading a source gives: its records, and an account of its rows."""

import hashlib
import json
from collections import Counter
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, Generic, TypeVar

from lit_rlhf.common import as_json, counted, one_line
from lit_rlhf.data.rows import Row
from lit_rlhf.data.writing import record_as_row
from lit_rlhf.records import Example, Label

Record = TypeVar("Record", Example, Label)

_HASHED_AT_ONCE = 256


@dataclass
class ReadResult(Generic[Record]):
    name: str
    layout: str
    format: str
    remarks: list[str]  # what was worked out about the file
    left_out: Counter[str]  # not whole rows: blank lines, empty cells
    records: list[Record] = field(default_factory=list, repr=False)
    rows: int = 0  # each gave at least one record, or is counted once in `skipped`
    skipped: Counter[str] = field(default_factory=Counter)
    problems: list[str] = field(default_factory=list)  # the first broken rows, under `skip_bad_rows`
    spellings: list[str] = field(default_factory=list)  # the file's own spelling of each renamed column
    unit: str = "line"
    places: list[int] = field(default_factory=list, repr=False)  # of each record's row
    originals: list[Row] = field(default_factory=list, repr=False)  # each record's row, under `keep_rows`

    @property
    def noun(self) -> str:
        """What one record is: a label, a demonstration or a prompt."""
        if not self.records:
            return "record"
        if isinstance(first := self.records[0], Label):
            return "label"
        return "prompt" if first.response is None else "demonstration"

    @cached_property
    def fingerprint(self) -> str:
        """A digest of the records and their order. The file's name, format and column order play no part."""
        return fingerprint_of(self.records)

    def place_of(self, record: Record) -> str | None:
        """Such as `a.csv, line 3`, if it is one of these."""
        places = (place for each, place in zip(self.records, self.places, strict=False) if each is record)
        return next((f"{self.name}, {self.unit} {place}" for place in places), None)

    def summary(self) -> str:
        """One line that accounts for every row."""
        line = f"{self.name}: {counted(len(self.records), self.noun)} from {counted(self.rows, 'row')}"
        if "cp1252 text" in self.remarks:  # a guess, which is wrong for some damaged UTF-8
            line += ", read as Windows-1252"
        if self.skipped:
            reasons = ", ".join(f"{reason}: {count:,}" for reason, count in self.skipped.most_common())
            line += f"; {counted(self.skipped.total(), 'row')} skipped ({reasons})"
        if self.left_out:
            line += "; left out " + ", ".join(counted(count, what) for what, count in self.left_out.items())
        return one_line(line + ".", 2000)


def fingerprint_of(records: list[Any]) -> str:
    digest = hashlib.sha256()
    for start in range(0, len(records), _HASHED_AT_ONCE):
        contents = list(map(_content, records[start : start + _HASHED_AT_ONCE]))
        try:
            text = json.dumps(contents, sort_keys=True, default=as_json)
        except TypeError:  # keys that JSON cannot hold or sort
            text = json.dumps(as_json(contents), sort_keys=True)
        digest.update(text.encode())
    return digest.hexdigest()


def _content(record: Example | Label) -> Any:
    if isinstance(record, Label):
        return record_as_row(record)
    is_bare = record.response is None and not record.columns
    return record.prompt if is_bare else (record.prompt, record.response, record.columns)
