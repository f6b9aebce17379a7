"""Parquet files and Hugging Face datasets. Their libraries are slow to import, so each is imported late."""

from collections.abc import Iterable, Iterator
from types import ModuleType
from typing import Any

from lit_rlhf.common import UserError, first_line, require
from lit_rlhf.data.options import FileOptions
from lit_rlhf.data.rows import MAX_ROW_CHARACTERS, TOO_LONG, BadRow, NumberedRows, Row, Table, as_row, listed

_BATCH_ROWS = 4096
_USUAL_SPLITS = {"train": "train", "val": "validation", "test": "test"}


def parquet_rows(data: bytes, table: Table) -> NumberedRows:
    import pyarrow
    import pyarrow.parquet

    table.format, table.unit = "Parquet", "row"
    try:
        file = pyarrow.parquet.ParquetFile(pyarrow.BufferReader(data))
        yield from enumerate(_arrow_rows(file.iter_batches(_BATCH_ROWS, use_threads=False)), 1)
    except (pyarrow.ArrowException, OSError, ValueError, OverflowError) as error:
        raise UserError(
            f"{table.name} is not a valid Parquet file ({first_line(error)}). Write or fetch it again."
        ) from error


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
    table.rows = enumerate(_arrow_rows(dataset.with_format("arrow").iter(_BATCH_ROWS)), 1)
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


def _arrow_rows(batches: Iterable[Any]) -> Iterator[Row | BadRow]:
    for batch in batches:
        nested = any(column.type.num_fields for column in batch.schema)
        may_be_long = batch.nbytes > MAX_ROW_CHARACTERS
        for row in batch.to_pylist():
            is_long = may_be_long and len(str(row)) > MAX_ROW_CHARACTERS
            yield BadRow(TOO_LONG) if is_long else as_row(row, check_depth=nested)
