"""What the scripts share on the command line and in their output."""

import argparse
import os
import platform
import re
from collections.abc import Iterable, Sequence
from importlib.metadata import version
from pathlib import Path
from statistics import median
from typing import Any

import yaml


def script_parser(description: str | None) -> argparse.ArgumentParser:
    return argparse.ArgumentParser(
        description=description, formatter_class=argparse.RawDescriptionHelpFormatter
    )


def positive(text: str) -> int:
    if int(text) < 1:
        raise argparse.ArgumentTypeError("must be at least 1")
    return int(text)


def add_threads(parser: argparse.ArgumentParser) -> None:
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    parser.add_argument("--threads", type=positive, default=cores, help="on every side (default: all cores)")


def add_settings(parser: argparse.ArgumentParser, flag: str, help: str) -> None:
    """`FLAG a=1 b=two` gives a list of (name, value) pairs, with values read as YAML."""
    parser.add_argument(flag, type=_setting, nargs="+", default=[], metavar="NAME=VALUE", help=help)


def _setting(text: str) -> tuple[str, Any]:
    name, equals, value = text.partition("=")
    if not equals:
        raise argparse.ArgumentTypeError(f"{text!r} is not NAME=VALUE")
    # YAML takes 1e-4 for text.
    return name, float(value) if re.fullmatch(r"\d+e-?\d+", value) else yaml.safe_load(value)


def machine(threads: int) -> str:
    info = Path("/proc/cpuinfo")
    named = re.search(r"model name\s*: (.+)", info.read_text()) if info.exists() else None
    libraries = ", ".join(f"{name} {version(name)}" for name in ("torch", "transformers", "lightning"))
    return f"{named[1] if named else platform.machine()}, {threads} thread{'s' * (threads > 1)}, {libraries}"


def spread(values: Sequence[float], digits: int = 2) -> str:
    """The median, and the range if there is one."""
    ends = f" ({min(values):.{digits}f} to {max(values):.{digits}f})" * (len(values) > 1)
    return f"{median(values):.{digits}f}{ends}"


def table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    """Markdown, between blank lines."""
    cells = [list(header), *([str(cell) for cell in row] for row in rows)]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    cells.insert(1, ["-" * width for width in widths])
    lines = (" | ".join(cell.ljust(n) for cell, n in zip(row, widths, strict=True)) for row in cells)
    return "\n" + "".join(f"| {line} |\n" for line in lines)
