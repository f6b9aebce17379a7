"""Reading each row by its own columns, and noting the columns that nothing reads."""

from collections.abc import Callable
from typing import Any

from lit_rlhf.data.layouts.choosing import Wanted, choose_layout
from lit_rlhf.data.layouts.context import CONTEXT_NAMES, with_context
from lit_rlhf.data.layouts.file_info import (
    EXAMPLE_LAYOUTS,
    PASSAGE_NAMES,
    PROMPT_NAMES,
    RESPONSE_NAMES,
    FileInfo,
)
from lit_rlhf.data.rows import Row
from lit_rlhf.data.rules import first_rules

_DECISIVE = frozenset((*PROMPT_NAMES, *RESPONSE_NAMES, *PASSAGE_NAMES))
_ROWS_WATCHED, _MOST_FORMS = 100, 1000


class _Watched(dict[str, Any]):
    def __init__(self, row: Row, looked_at: set[str]) -> None:
        super().__init__(row)
        self.looked_at = looked_at

    def __getitem__(self, name: str) -> Any:
        self.looked_at.add(name)
        return super().__getitem__(name)

    def get(self, name: str, default: Any = None) -> Any:
        self.looked_at.add(name)
        return super().get(name, default)


class RowReader:
    """The layout is chosen from the first rows. A later row with further columns gets one of its own."""

    def __init__(self, file: FileInfo, wanted: Wanted) -> None:
        self.file, self.layout = file, choose_layout(file, wanted)
        reads_examples = self.layout.name in EXAMPLE_LAYOUTS
        self.wanted: Wanted = wanted if wanted != "any" else "prompts" if reads_examples else "labels"
        self.names: dict[str, None] = {}
        self._used: set[str] = set()
        self._readers: dict[tuple[str, ...], Callable[[Row], Any]] = {}
        self._watch = 0

    @property
    def unused(self) -> list[str]:
        return [name for name in self.names if name not in self._used]

    def read(self, row: Row) -> Any:
        if (reader := self._readers.get(form := tuple(row))) is None:
            reader, self._watch = self._reader(form), _ROWS_WATCHED
            self.names |= dict.fromkeys(form)
            if len(self._readers) < _MOST_FORMS:
                self._readers[form] = reader
        if self._watch:
            self._watch, row = self._watch - 1, _Watched(row, self._used)
        return reader(row)

    def _reader(self, names: tuple[str, ...]) -> Callable[[Row], Any]:
        read, columns = self.layout.read, self.file.columns
        if first_rules():
            return read
        if further := _DECISIVE.intersection(names) - self.file.names.keys():
            read = choose_layout(self.file.widened(sorted(further)), self.wanted).read
        if (
            CONTEXT_NAMES.intersection(names).difference(self.file.prompt_paths)
            or columns.system
            or columns.history
        ):
            return lambda row: with_context(read(row), row, columns)
        return read
