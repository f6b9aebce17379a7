"""Find a user's own function or class from its name in a config."""

import hashlib
import importlib
import importlib.util
import re
import sys
from pathlib import Path
from types import ModuleType
from typing import Any

from lit_rlhf.common.errors import UserError, first_line, require


def import_object(path: str) -> Any:
    """The object named by `package.module.name`, `package.module:name` or `file.py:name`."""
    home, colon, name = path.strip().rpartition(":")
    if not colon:
        home, _, name = name.rpartition(".")
    is_file = bool(colon) and home.endswith(".py")
    require(
        (is_file or _is_dotted(home)) and _is_dotted(name) and (colon or name != "py"),
        f"{path!r} is not an import path. Write it as module.name, module:name or file.py:name.",
    )
    make_importable(Path.cwd())
    try:
        found: Any = _import_file(Path(home).expanduser()) if is_file else importlib.import_module(home)
    except ModuleNotFoundError as error:
        if not is_file and f"{home}.".startswith(f"{error.name}."):
            raise UserError(
                f"Cannot import {path}: there is no module {error.name!r} installed or in {Path.cwd()}."
            ) from error
        raise UserError(f"Cannot import {path}: {home} needs {error.name!r}, which is missing.") from error
    except UserError:
        raise
    except (Exception, SystemExit) as error:
        raise UserError(f"Cannot import {path}: running {home} raised {first_line(error)}") from error
    for attribute in name.split("."):
        require(hasattr(found, attribute), f"Cannot import {path}: {home} has no {name!r}.")
        found = getattr(found, attribute)
    return found


def require_extra(package: str, needed_by: str) -> None:
    """Refuse with an install hint unless an optional package is there. Our extra has the package's name."""
    require(
        importlib.util.find_spec(package), f"{needed_by} needs {package}: pip install 'lit-rlhf[{package}]'"
    )


def _is_dotted(name: str) -> bool:
    return all(part.isidentifier() for part in name.split("."))


def make_importable(folder: Path) -> None:
    # Last on the path, so that a user's file can never stand in for a library that we import later.
    if (entry := str(folder.resolve())) not in sys.path:
        sys.path.append(entry)
    importlib.invalidate_caches()


def _import_file(file: Path) -> ModuleType:
    require(file.is_file(), f"Cannot import from {file}: there is no such file.")
    file = file.resolve()
    # Named after its whole path: two files called rewards.py are two modules, and each runs once.
    name = f"{file.stem}_{hashlib.sha256(bytes(file)).hexdigest()[:8]}"
    if name not in sys.modules:
        make_importable(file.parent)
        spec = importlib.util.spec_from_file_location(name, file)
        assert spec is not None and spec.loader is not None
        sys.modules[name] = importlib.util.module_from_spec(spec)
        try:
            spec.loader.exec_module(sys.modules[name])
        except BaseException:
            del sys.modules[name]
            raise
    return sys.modules[name]


def is_hub_name(name: str) -> bool:
    return bool(re.fullmatch(r"\w[\w.-]*(/\w[\w.-]*)?", name))
