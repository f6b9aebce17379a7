"""What the small commands share on the command line."""

import argparse
from pathlib import Path
from typing import Any, NoReturn

from lit_rlhf.common import UserError, local_path
from lit_rlhf.data.reading import ReadOptions
from lit_rlhf.data.values import truth_of


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise UserError(f"{message}\n{self.prog} --help lists the options.")


class _Formatter(argparse.HelpFormatter):
    def _get_help_string(self, action: argparse.Action) -> str:
        text = action.help or ""
        goes_unsaid = (
            action.default in (None, argparse.SUPPRESS) or action.default is False or "default" in text
        )
        return text if goes_unsaid else f"{text} (default: %(default)s)"


def command_parser(name: str, description: str, add_help: bool = True) -> argparse.ArgumentParser:
    """A parser whose errors are `UserError`s, and that takes no abbreviations."""
    return _Parser(
        prog=f"lit-rlhf {name}",
        description=description,
        allow_abbrev=False,
        formatter_class=_Formatter,
        add_help=add_help,
    )


def output_path(text: str) -> Path:
    try:
        return local_path(text, "it")
    except UserError as error:
        raise argparse.ArgumentTypeError(str(error)) from error


def switch(default: bool | None) -> dict[str, Any]:
    """For `add_argument`: a flag that means true alone, and also takes true or false, as those of `fit` do."""
    return {"type": _truth, "nargs": "?", "const": True, "default": default, "metavar": "true|false"}


def add_read_options(parser: argparse.ArgumentParser) -> None:
    """Each is also spelled as `fit` spells it, so that a command line can be pasted from one to the other."""
    group = parser.add_argument_group("reading the data")

    def add(name: str, **settings: Any) -> None:
        group.add_argument(f"--data.{name}", f"--{name}", dest=name, **settings)

    add(
        "columns",
        type=yaml_value,
        metavar="MAP",
        help="where the parts of a record are, as in '{prompt: title}'",
    )
    add("convert", metavar="FUNCTION", help="your function from a row to its records, as in my.py:convert")
    add("skip_bad_rows", **switch(False), help="count broken rows and go on")
    add(
        "file_options",
        type=yaml_value,
        metavar="MAP",
        help="settles an ambiguous file, as in '{header: false}'",
    )


def read_options(namespace: argparse.Namespace) -> ReadOptions:
    return ReadOptions(namespace.columns, namespace.convert, namespace.skip_bad_rows, namespace.file_options)


def yaml_value(text: str) -> Any:
    import yaml

    try:
        return yaml.safe_load(text)
    except (yaml.YAMLError, ValueError, RecursionError) as error:
        raise argparse.ArgumentTypeError(
            f"{text[:200]!r} is not YAML or JSON ({getattr(error, 'problem', type(error).__name__)}). "
            "Write it as '{key: value}', with double quotes around a value that holds [ ] , or :"
        ) from error


def _truth(text: str) -> bool:
    if (truth := truth_of(text)) is None:
        raise argparse.ArgumentTypeError(
            f"takes true or false, not {text!r}. A file goes before this option."
        )
    return truth
