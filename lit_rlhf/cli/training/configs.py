"""Finding and reading the configs and flags of `fit`, `validate` and `test`, before Lightning parses them."""

import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import yaml

from lit_rlhf.common import UserError, make_importable, require
from lit_rlhf.run import runs

_PACKAGE = Path(__file__).parents[2]
# Inside the package once installed, and beside it in a checkout.
SHIPPED = next(
    (path for path in (_PACKAGE / "configs", _PACKAGE.parent / "configs") if path.is_dir()), _PACKAGE
)

Flag = tuple[str, str | None]


def split_flags(arguments: list[str]) -> list[Flag]:
    """`--a 1 --b=2 --help` as (name, value) pairs."""
    flags: list[Flag] = []
    for argument in arguments:
        if re.match(r"--[A-Za-z]|-[ch]$", argument):
            name, equals, value = argument.partition("=")
            flags.append(({"-c": "config", "-h": "help"}.get(name, name[2:]), value if equals else None))
        else:
            require(
                flags and flags[-1][1] is None,
                f"{argument!r} follows no option. A config goes after --config.",
            )
            flags[-1] = (flags[-1][0], argument)
    return flags


def join_flags(flags: list[Flag]) -> list[str]:
    return [f"--{name}" if value is None else f"--{name}={value}" for name, value in flags]


def shipped_names() -> str:
    return ", ".join(
        sorted(str(path.relative_to(SHIPPED).with_suffix("")) for path in SHIPPED.rglob("*.yaml"))
    )


@dataclass(frozen=True)
class Config:
    path: Path
    content: dict[str, Any]

    @property
    def run(self) -> Path | None:
        """The run whose config.yaml this is."""
        return (
            self.path.parent
            if (self.path.parent / runs.MANIFEST).exists() and self.path.name == runs.CONFIG
            else None
        )

    @property
    def name(self) -> str:
        """What its runs are filed under."""
        folder = self.path.resolve().parent
        return (
            self.path.stem
            if self.run is None
            else (folder.parent if folder.name.startswith("version_") else folder).name
        )


def read_config(name: str | None) -> Config:
    """A path, or the name of a shipped config. Files beside it become importable."""
    require(name, "--config needs a file or a name.")
    short = str(name).removeprefix("configs/").removesuffix(".yaml")
    candidates = (Path(str(name)), SHIPPED / f"{short}.yaml", SHIPPED / "overlays" / f"{short}.yaml")
    path = next((each for each in candidates if each.is_file()), None)
    if path is None:
        raise UserError(f"There is no config {name}. Name a YAML file, or one of: {shipped_names()}.")
    try:
        content = yaml.safe_load(path.read_bytes())
    except (yaml.YAMLError, OSError, ValueError, RecursionError) as error:
        raise UserError(f"Cannot read the config {path}: {error}") from error
    require(isinstance(content, dict), f"The config {path} must hold options such as `model:` and `data:`.")
    make_importable(path.parent)
    return Config(path, content)
