"""The promise that public names, arguments, defaults and flags stay as they are.

`python -m tests.test_public_surface` records additions in public_surface.txt. It records a removal or a change,
which breaks users' code, only with `--breaking`.
"""

import argparse
import sys
from functools import cache
from pathlib import Path

from lit_rlhf import cli
from tests import surface

ROOT = Path(__file__).parents[1]
LISTING = Path(__file__).with_name("public_surface.txt")
RECORD = "python -m tests.test_public_surface"

_EVERY_MODULE = ("evaluate", "ensure_validation", "snapshot", "restore", "phase")
# What the manual tells users to call, override or read, beside the exported names.
DOCUMENTED = [
    *(f"lit_rlhf.{module}:{name}" for module in surface.MODULES for name in _EVERY_MODULE),
    *(f"lit_rlhf.{module}:generate" for module in ("PPOPolicy", "SCSTPolicy", "SupervisedPolicy")),
    "lit_rlhf.RewardModel:score",
    "lit_rlhf.callbacks.ReportCallback:on_report",
    "lit_rlhf.callbacks.ReportCallback:on_revert",
    *(f"lit_rlhf.rewards.BuiltIn:{name}" for name in ("__call__", "score", "needs")),
    *(f"lit_rlhf.types.{name}" for name in ("Controls", "Evaluation", "Report", "Sample")),
]


def _default(value):
    return "required" if value is surface.REQUIRED else f"default {value!r}"


def python_entries(path, target):
    entries = {path: f"key {target.key}" if hasattr(target, "key") else ""}
    for each in surface.arguments(target):
        place = "keyword" if each.position is None else f"position {each.position}"
        entries[f"{path} {each.name}"] = f"{place}, {_default(each.default)}"
        entries |= {f"{path} {each.name}={choice}": "" for choice in each.choices}
    return entries


def flag_entries(command, actions):
    entries = {}
    positional = [action for action in actions if not action.option_strings]
    for action in actions:
        default = _default(surface.REQUIRED if action.required else action.default)
        takes = {None: "", 0: ", no value"}.get(action.nargs, f", {action.nargs} values")
        for name in action.option_strings or [f"argument {positional.index(action)}"]:
            entries[f"{command} {name}"] = default + takes
            entries |= {f"{command} {name}={choice}": "" for choice in action.choices or ()}
    return entries


@cache
def current():
    entries = {}
    for path in (*surface.exported(), *DOCUMENTED):
        entries |= python_entries(path, surface.find(path))
    for command in cli.COMMANDS:
        entries[f"lit-rlhf {command}"] = ""
        if command not in surface.TRAINING_COMMANDS:
            entries |= flag_entries(f"lit-rlhf {command}", surface.flags(command))
    for module in surface.MODULES:
        entries[f"lit-rlhf fit[{module}]"] = ""
        entries |= flag_entries(f"lit-rlhf fit[{module}]", surface.flags("fit", "--module", module))
    for path in (ROOT / "configs").rglob("*.yaml"):
        entries[f"config:{path.relative_to(ROOT / 'configs').with_suffix('').as_posix()}"] = ""
    for path in (ROOT / "lit_rlhf/data/shipped").iterdir():
        entries |= {f"shipped:{path.stem}": ""} if path.suffix in (".txt", ".jsonl") else {}
    return entries


def stored():
    lines = LISTING.read_text(encoding="utf-8").splitlines() if LISTING.exists() else []
    return dict(line.partition("  ->  ")[::2] for line in lines)


def breaches(promised, now):
    """What would stop a user's code or command from working as it did."""
    found = [f"{name} is gone" for name in promised if name not in now]
    found += [
        f"{name} was '{was}', and is '{now[name]}'"
        for name, was in promised.items()
        if now.get(name, was) != was
    ]
    for name in now.keys() - promised.keys():
        if "required" in now[name] and name.rpartition(" ")[0] in promised:
            found.append(f"{name} is new and required")
    return found


def test_nothing_public_is_removed_or_changed():
    found = breaches(stored(), current())
    assert not found, "\n".join([*found, f"Restore these. To break them on purpose: {RECORD} --breaking"])


def test_additions_are_recorded():
    new = sorted(current().keys() - stored().keys())
    assert not new, "\n".join([*new, f"These are new. To promise them: {RECORD}"])


def test_each_kind_of_breach_is_seen_and_an_addition_is_none():
    def before(a, b=1, *, c=2): ...

    def against(function):
        return sorted(breaches(python_entries("f", before), python_entries("f", function)))

    assert against(lambda a, b=1, d=0, *, e=0, c=2: None) == []
    assert against(lambda a, b=1: None) == ["f c is gone"]
    assert against(lambda a, b=1, *, c=3: None) == [
        "f c was 'keyword, default 2', and is 'keyword, default 3'"
    ]
    assert against(lambda a, d=0, b=1, *, c=2: None) == [
        "f b was 'position 1, default 1', and is 'position 2, default 1'"
    ]
    assert against(lambda a, b=1, *, c=2, d: None) == ["f d is new and required"]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--breaking", action="store_true", help="also record removals and changes")
    breaking = parser.parse_args().breaking
    if (found := breaches(stored(), current())) and not breaking:
        sys.exit("\n".join([*found, "Nothing was recorded. Restore these, or add --breaking."]))
    lines = (f"{name}  ->  {value}" if value else name for name, value in sorted(current().items()))
    LISTING.write_text("\n".join(lines) + "\n", encoding="utf-8")
