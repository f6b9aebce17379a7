"""Read a source into records, accounting for every row."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from itertools import chain
from typing import Any

from lit_rlhf.common import UserError, as_json, require
from lit_rlhf.data.converting import Converter, load_converter
from lit_rlhf.data.formats.sources import Source, open_table
from lit_rlhf.data.layouts.choosing import Wanted, choose_layout, expected_columns
from lit_rlhf.data.layouts.columns import Columns, value_key
from lit_rlhf.data.layouts.context import Context, Layout
from lit_rlhf.data.layouts.token_ids import TokenDecoder
from lit_rlhf.data.memory import collector_paused
from lit_rlhf.data.options import FileOptions
from lit_rlhf.data.result import Reading
from lit_rlhf.data.rows import BadRow, Row, Skip, Table, with_plain_keys
from lit_rlhf.data.values import is_blank, shown
from lit_rlhf.records import Example, Label

__all__ = ["FORMAT_VERSION", "ReadOptions", "Reading", "Source", "read", "read_examples", "read_labels"]

FORMAT_VERSION = 1
"""Of the rows that the `label` command writes."""

_SAMPLE_ROWS = 100
_PROBLEMS_KEPT = 5
_HOW_TO_SKIP = "To leave such rows out, add --data.skip_bad_rows true."

# A row's place, the row as stored, and the rows to read from it: itself, or what `convert` made of it.
Entry = tuple[int, Any, list[Row] | BadRow]


@dataclass(frozen=True)
class ReadOptions:
    """`--data.columns`, `--data.convert`, `--data.skip_bad_rows` and `--data.file_options`."""

    columns: dict[str, Any] | None = None
    convert: str | Callable[..., Any] | None = None
    skip_bad_rows: bool = False
    file_options: dict[str, Any] | None = None
    part: str = "train"  # what the rows are for, which picks the split of a dataset

    def __post_init__(self) -> None:
        Columns.parse(self.columns)
        FileOptions.parse(self.file_options)
        require(
            self.convert is None or isinstance(self.convert, str) or callable(self.convert),
            f"--data.convert must name a function, as in my_file.py:convert, but is {self.convert!r}.",
        )
        require(
            isinstance(self.skip_bad_rows, bool),
            f"--data.skip_bad_rows must be true or false, but is {self.skip_bad_rows!r}.",
        )


_DEFAULTS = ReadOptions()


def read_examples(
    source: Source, options: ReadOptions = _DEFAULTS, *, need_response: bool = False, keep_rows: bool = False
) -> Reading[Example]:
    """Prompts, with their responses where the source has them. A file of labels gives its best responses."""
    return read(source, options, "demonstrations" if need_response else "prompts", keep_rows=keep_rows)


def read_labels(source: Source, options: ReadOptions = _DEFAULTS) -> Reading[Label]:
    return read(source, options, "labels")


def read(source: Source, options: ReadOptions, wanted: Wanted, *, keep_rows: bool = False) -> Reading[Any]:
    """With `wanted="any"`, the records are labels if the source holds labels, and otherwise examples."""
    columns, file_options = (
        Columns.parse(options.columns),
        FileOptions.parse(options.file_options, options.part),
    )
    convert = None if options.convert is None else load_converter(options.convert)
    with collector_paused():
        table = open_table(source, file_options, expected_columns(columns))
        entries = _Entries(table, convert)
        file = Context(
            table, columns, TokenDecoder(file_options.tokenizer), entries.sample(), entries.all_rows
        )
        if file.sample:
            _refuse_newer_format(file.sample[0], table)
        layout = choose_layout(file, wanted) if file.sample else Layout("no", lambda row: [])
        reading = _collect(entries, layout, table, options.skip_bad_rows, keep_rows)
    reading.spellings = list(entries.spellings)
    if not reading.records:
        require(reading.rows, f"{table.name} is empty: it has no rows.")
        raise UserError(" ".join([f"No row can be used. {reading.summary()}", *reading.problems[:1]]))
    return reading


class _Entries:
    """The table's rows, read once, with the means to look ahead."""

    def __init__(self, table: Table, convert: Converter | None) -> None:
        self.ahead: list[Entry] = []
        self.spellings: dict[str, None] = {}
        self.rest = self._prepared(table, convert)

    def _prepared(self, table: Table, convert: Converter | None) -> Iterator[Entry]:
        plain_keys = None  # of the last row that needed no renaming, which the next most likely shares
        for place, row in table.rows:
            if isinstance(row, BadRow):
                yield place, None, row
            elif convert is not None:
                made = convert(row)
                yield place, row, made if isinstance(made, BadRow) else list(map(self._renamed, made))
            elif row.keys() == plain_keys:
                yield place, row, [row]
            else:
                plain = self._renamed(row)
                plain_keys = set(row) if plain is row else None
                yield place, row, [plain]

    def _renamed(self, row: Row) -> Row:
        plain = with_plain_keys(row)
        if plain is not row:
            self.spellings.update((name, None) for name in row if name not in plain and isinstance(name, str))
        return plain

    def __iter__(self) -> Iterator[Entry]:
        return chain(self.ahead, self.rest)

    def sample(self) -> list[Row]:
        rows: list[Row] = []
        for entry in self.rest:
            self.ahead.append(entry)
            rows += () if isinstance(entry[2], BadRow) else entry[2]
            if len(rows) >= _SAMPLE_ROWS:
                break
        return rows

    def all_rows(self) -> Iterator[Row]:
        """Every row, provided that the loop has not yet gone past the sample."""
        self.ahead += self.rest
        return (row for _, _, rows in self.ahead if not isinstance(rows, BadRow) for row in rows)


def _collect(
    entries: Iterable[Entry], layout: Layout, table: Table, lenient: bool, keep_rows: bool
) -> Reading[Any]:
    reading: Reading[Any] = Reading(table.name, layout.name, remarks=table.remarks, left_out=table.left_out)
    records = reading.records
    for place, original, rows in entries:
        reading.rows += 1
        try:
            if isinstance(rows, BadRow):
                raise rows
            made = _read_row(rows, layout, table)
            if type(made[0]) is Label:
                _require_one_family(
                    records[0] if records else made[0], made, f"{table.name}, {table.unit} {place}"
                )
        except Skip as skip:
            reading.skipped[skip.reason] += 1
        except BadRow as error:
            problem = f"{table.name}, {table.unit} {place}: {error}."
            if not lenient:
                raise UserError(f"{problem} {_HOW_TO_SKIP}") from None
            reading.skipped["broken" if error.field is None else f"bad {error.field}"] += 1
            if len(reading.problems) < _PROBLEMS_KEPT:
                reading.problems.append(problem)
        else:
            records += made
            if keep_rows:
                stored = as_json(original)
                reading.originals += [dict(stored) for _ in made]
    reading.format = table.format
    return reading


def _read_row(rows: list[Row], layout: Layout, table: Table) -> list[Any]:
    """The records in one stored row. Raises `Skip` if there are none."""
    if len(rows) == 1 and "format_version" not in rows[0]:  # nearly every row, so it takes the short way
        made = layout.read(rows[0])
        if type(made) is not list:
            return [made]
    else:
        made = [item for row in rows for item in _read_or_skip(row, layout, table)]
    skips = [item for item in made if isinstance(item, Skip)]
    records = [item for item in made if not isinstance(item, Skip)]
    if skips and len(made) > 1:
        table.left_out.update(f"label ({skip.reason})" for skip in skips)
    if records:
        return records
    raise skips[0] if len(skips) == 1 else Skip("no label left" if skips else "dropped by convert")


def _read_or_skip(row: Row, layout: Layout, table: Table) -> list[Any]:
    _refuse_newer_format(row, table)
    try:
        made = layout.read(row)
    except Skip as skip:
        return [skip.with_traceback(None)]
    return made if isinstance(made, list) else [made]


def _refuse_newer_format(row: Row, table: Table) -> None:
    version = row.get("format_version")
    if not (version == FORMAT_VERSION or is_blank(version) or value_key(version) == str(FORMAT_VERSION)):
        raise UserError(
            f"{table.name} has format_version {shown(version)}, and this lit-rlhf reads only "
            f"version {FORMAT_VERSION}. Upgrade lit-rlhf to read it."
        )


def _require_one_family(first: Label, labels: list[Label], where: str) -> None:
    """Choices and rankings share a scale, and so may share a file. The other kinds each have their own."""
    for label in labels:
        if label.kind != first.kind and {label.kind, first.kind} != {"best", "ranking"}:
            raise UserError(
                f"{where}: this label's kind is {label.kind}, but the first one's is {first.kind}. "
                "Only best and ranking can share a file. Put each kind in its own."
            )
