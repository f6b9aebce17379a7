"""Parquet files and Hugging Face datasets. Their libraries are slow to import, so each is imported late."""

import json
from collections.abc import Iterable, Iterator
from datetime import datetime, time
from types import ModuleType
from typing import Any

from lit_rlhf.common import UserError, first_line, require
from lit_rlhf.data.options import FileOptions
from lit_rlhf.data.rows import MAX_ROW_CHARACTERS, TOO_LONG, BadRow, Row, Table, as_row, listed

_BATCH_ROWS = 4096
# Arrow turns JSON text such as "2024-05-01" into a time in seconds, and Parquet into ms.
_TEXT_TIMES = ("s", "ms")
_USUAL_SPLITS = {"train": "train", "val": "validation", "test": "test"}


def parquet_table(data: bytes, name: str, options: FileOptions) -> Table:
    import pyarrow.parquet

    def batches() -> Iterator[Any]:
        yield from pyarrow.parquet.ParquetFile(pyarrow.BufferReader(data)).iter_batches(
            _BATCH_ROWS, use_threads=False
        )

    table = Table(name, "Parquet", unit="row")
    table.rows = enumerate(_arrow_rows(batches(), table, options), 1)
    return table


def dataset_table(dataset: Any, name: str, options: FileOptions) -> Table:
    """The rows of a `datasets.Dataset`, or of one split of a `DatasetDict`."""
    table = Table(name, "Hugging Face dataset", unit="row")
    if isinstance(dataset, dict):
        usual = next(iter(dataset)) if len(dataset) == 1 else _USUAL_SPLITS[options.part]
        split = getattr(options, options.split_key) or usual
        require(
            split in dataset,
            f"{name} has no split {split!r}. Choose from {listed(dataset)}, "
            f"with --data.file_options '{{{options.split_key}: NAME}}'.",
        )
        dataset = dataset[split]
        table.remarks.append(f"split {split}")
    table.rows = enumerate(_arrow_rows(dataset.with_format("arrow").iter(_BATCH_ROWS), table, options), 1)
    return table


def saved_dataset(folder: str, options: FileOptions) -> Table:
    datasets = _datasets(f"{folder} is a saved Hugging Face dataset")
    try:
        dataset = datasets.load_from_disk(folder)
    except Exception as error:
        raise UserError(f"Cannot load the dataset in {folder} ({first_line(error)}).") from error
    return dataset_table(dataset, folder, options)


def hub_dataset(name: str, options: FileOptions) -> Table:
    datasets = _datasets(f"There is no file {name}, so it is taken for a Hugging Face dataset")
    split = getattr(options, options.split_key)
    try:
        dataset = datasets.load_dataset(name, options.subset, split=split, revision=options.revision)
    except Exception as error:  # the hub, the network and each builder have errors of their own
        raise UserError(
            f"There is no file {name}, and it did not load as a Hugging Face dataset ({first_line(error)}). "
            "Check the name. A subset or split is chosen with --data.file_options '{subset: S, split: S}'."
        ) from error
    return dataset_table(dataset, name, options)


def _datasets(why: str) -> ModuleType:
    try:
        import datasets
    except ImportError as error:
        raise UserError(f"{why}. Reading one needs: pip install 'lit-rlhf[datasets]'") from error
    return datasets


def _arrow_rows(batches: Iterable[Any], table: Table, options: FileOptions) -> Iterator[Row | BadRow]:
    import pyarrow

    try:
        for batch in batches:
            changed = (
                {}
                if options.raw
                else {each.name: each.type for each in batch.schema if _may_differ(each.type)}
            )
            if not options.raw:
                table.padded_columns = [each.name for each in batch.schema if each.type != pyarrow.null()]
            may_be_long = batch.nbytes > MAX_ROW_CHARACTERS
            for row in batch.to_pylist():
                row |= {name: _as_written(row[name], kind) for name, kind in changed.items()}
                is_long = may_be_long and _characters(row) > MAX_ROW_CHARACTERS
                yield BadRow(TOO_LONG) if is_long else as_row(row, check_depth=bool(changed))
    except (pyarrow.ArrowException, OSError, ValueError, OverflowError, RecursionError) as error:
        kind = "Parquet file" if table.format == "Parquet" else "dataset"
        raise UserError(
            f"{table.name} is not a valid {kind} ({first_line(error)}). Write or fetch it again."
        ) from error


def _characters(value: Any) -> int:
    """Of the text in a row. The bytes of an image do not count."""
    if isinstance(value, dict | list):
        return sum(map(_characters, value.values() if isinstance(value, dict) else value)) + len(value)
    return 0 if isinstance(value, bytes) else len(str(value))


def _is_json(kind: Any) -> bool:
    return getattr(kind, "extension_name", None) == "arrow.json"


def _may_differ(kind: Any) -> bool:
    return bool(kind.num_fields or _is_json(kind) or getattr(kind, "unit", None) in _TEXT_TIMES)


def _as_written(value: Any, kind: Any) -> Any:
    """A value of the Arrow type `kind`, as the JSON from which it was made had it."""
    if isinstance(value, str):
        return json.loads(value, strict=False) if _is_json(kind) else value
    if isinstance(value, dict) and kind.num_fields:
        # A struct has the keys of all rows, with null for those that one lacks. A key that is always null is meant.
        present = (each for each in kind if value[each.name] is not None or str(each.type) == "null")
        return {each.name: _as_written(value[each.name], each.type) for each in present}
    if isinstance(value, list) and hasattr(kind, "item_type"):  # a map
        return {key: _as_written(item, kind.item_type) for key, item in value}
    if isinstance(value, list) and hasattr(kind, "value_type"):
        return [_as_written(item, kind.value_type) for item in value]
    if isinstance(value, datetime) and kind.unit in _TEXT_TIMES:
        return value.date().isoformat() if value.time() == time() else value.isoformat()
    return value
