"""Reading a class's arguments from its source, as importing it would load torch, which takes seconds."""

import ast
import re
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cache
from importlib.util import find_spec
from pathlib import Path


@dataclass(frozen=True)
class Argument:
    name: str
    kind: str
    default: str | None  # as Python source. None means required.
    description: str


def arguments_of(path: str) -> list[Argument]:
    """Of the class at `package.module.Name`, after those that its `**kwargs` pass on to its first base."""
    module, _, name = path.rpartition(".")
    module, node = _definition(module, name)
    if not isinstance(node, ast.ClassDef):
        raise LookupError(f"{path} is not a class.")
    init = next((f for f in node.body if isinstance(f, ast.FunctionDef) and f.name == "__init__"), None)
    passes_on = init is None or init.args.kwarg is not None
    inherited = arguments_of(f"{module}.{ast.unparse(node.bases[0])}") if passes_on else []
    found = {argument.name: argument for argument in inherited}
    for own in _own_arguments(module, init) if init else ():
        described = own if own.description else found.get(own.name, own)
        found[own.name] = replace(own, description=described.description)
    return list(found.values())


def _own_arguments(module: str, init: ast.FunctionDef) -> Iterator[Argument]:
    section = (ast.get_docstring(init) or "").partition("Args:\n")[2]
    # An entry's first paragraph: its first line, and those below that are indented further.
    descriptions = dict(re.findall(r"^    (\w+):(.*(?:\n     +\S.*)*)", section, re.MULTILINE))
    signature = init.args
    defaults = [None] * (len(signature.args) - len(signature.defaults)) + signature.defaults
    pairs = zip(signature.args + signature.kwonlyargs, defaults + signature.kw_defaults, strict=True)
    for each, default in list(pairs)[1:]:
        yield Argument(
            each.arg,
            _spelled_out(module, each.annotation) if each.annotation else "Any",
            _spelled_out(module, default) if default else None,
            " ".join(descriptions.get(each.arg, "").split()),
        )


def _spelled_out(module: str, expression: ast.expr) -> str:
    """With aliases and constants replaced by what they stand for, so that a type shows its choices."""

    def meaning(match: re.Match[str]) -> str:
        home, node = _definition(module, match[0])
        return _spelled_out(home, node.value) if isinstance(node, ast.Assign) else match[0]

    return re.sub(r"'[^']*'|\w+", meaning, ast.unparse(expression))


def _definition(module: str, name: str) -> tuple[str, ast.stmt | None]:
    """The module and the statement that define `name`, following imports within the package."""
    package = module.partition(".")[0]
    for node in _statements(module):
        if isinstance(node, ast.ClassDef) and node.name == name:
            return module, node
        if isinstance(node, ast.Assign) and ast.unparse(node.targets[0]) == name:
            return module, node
        if isinstance(node, ast.ImportFrom) and str(node.module).startswith(f"{package}."):
            for alias in node.names:
                if (alias.asname or alias.name) == name:
                    return _definition(str(node.module), alias.name)
    return module, None


@cache
def _statements(module: str) -> list[ast.stmt]:
    """Those at the top level, and those under a condition such as TYPE_CHECKING."""
    package, *parts = module.split(".")
    spec = find_spec(package)  # of a dotted name, it would import the package
    if spec is None or spec.origin is None:
        raise LookupError(f"There is no package {package}.")
    path = Path(spec.origin).parent.joinpath(*parts)
    tree = ast.parse((path / "__init__.py" if path.is_dir() else path.with_suffix(".py")).read_bytes())
    return [each for node in tree.body for each in (node.body if isinstance(node, ast.If) else [node])]
