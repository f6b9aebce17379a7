"""What `generate`, `score` and `label` share: the device, and writing rows without losing a file."""

import argparse
import sys
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from lit_rlhf.errors import UserError, first_line, require
from lit_rlhf.files import json_line, replacing
from lit_rlhf.terminal import printable


def add_model_options(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--model", required=True, help="a hub name, an export, a checkpoint or a run's folder"
    )
    parser.add_argument(
        "--device", default="auto", help="cpu, cuda, cuda:1 and so on (default: a GPU if there is one)"
    )
    parser.add_argument("--dtype", default="float32", choices=("float32", "bfloat16", "float16"))
    parser.add_argument(
        "--quantize", choices=("8bit", "4bit", "none"), help="default: as an adapter was trained, or none"
    )
    parser.add_argument("--batch_size", type=int, default=32, help="rows per pass")
    parser.add_argument("--trust_remote_code", action="store_true", help="run code that comes with a model")


def choose_device(name: str) -> Any:
    import torch

    if name == "auto":
        return torch.accelerator.current_accelerator(check_available=True) or torch.device("cpu")
    try:
        return torch.empty(0, device=name).device
    except (RuntimeError, AssertionError) as error:
        raise UserError(f"--device {name} cannot be used: {first_line(error)}") from error


def require_distinct(source: str | None, output: Path | None) -> None:
    if output is not None:
        require(not output.is_dir(), f"--output {output} is a folder. Name a .jsonl file.")
        same = source is not None and Path(source).exists() and output.exists() and output.samefile(source)
        require(not same, f"--output {output} is the input, which would be lost. Name another file.")
        require(
            output.suffix.lower() not in (".csv", ".tsv", ".parquet", ".ckpt", ".yaml", ".gz"),
            f"--output {output} would hold JSON Lines. Name a .jsonl file.",
        )


def write_rows(rows: Iterable[dict[str, Any]], output: Path | None) -> None:
    """To standard output, or to a file that appears only once it is complete."""
    if output is None:
        for row in rows:
            # JSON escapes only some control characters, and a terminal acts on the others.
            line = json_line(row).decode()
            print(printable(line) if sys.stdout.isatty() else line, end="")
        return
    count = 0
    with replacing(output) as file:
        for count, row in enumerate(rows, 1):  # noqa: B007 (it is reported below)
            file.write(json_line(row))
    print(printable(f"Wrote {count:,} rows to {output}."), file=sys.stderr)
