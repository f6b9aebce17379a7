"""Where the modules of earlier releases have gone, so that their imports keep working."""

import sys
from importlib import import_module
from importlib.abc import Loader, MetaPathFinder
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

_MOVED = {
    **{
        name: f"common.{name}"
        for name in ("errors", "files", "imports", "seeding", "strict_json", "terminal")
    },
    **{f"callbacks.{name}": f"run.{name}" for name in ("journal", "signals", "store")},
    **{
        f"models.fast{name}": f"fast{name}"
        for name in ("", ".cache", ".compiled", ".head", ".kernels", ".passes")
    },
    **{f"report{name}": f"run.report{name}" for name in ("", ".charts", ".findings", ".page", ".reading")},
    "allocator": "fast.allocator",
    "cells": "records.cells",
    "checkpoint": "run.checkpoint",
    "distributed": "training.ranks models.sharding",
    "models.fast.packing": "fast.packing functional.padding",
    **dict.fromkeys(("modules.acting", "modules.engine", "modules.resumable"), "modules.base"),
    "internals": "training.loop",
    "modules.judging": "rewards.labels",
    "modules.offline": "rollouts.offline",
    "rewards.options": "common.options rewards.pool",
    "rewards.panel": "rewards.reward_set",
    "runs": "run.runs",
    "strategy": "training.plugins",
    "types": "records records.rollout functional.padding",
}
_RENAMED = {"RewardPanel": "RewardSet", "Context": "TokenizedPrompt", "Reading": "ModelOutput"}
_RENAMED |= dict.fromkeys(("ActorModule", "Engine", "Resumable"), "TuningModule")


class Forwards(MetaPathFinder, Loader):
    """Makes an old module on demand, as importing the new ones ahead would import torch."""

    def find_spec(self, name: str, *_: Any) -> ModuleSpec | None:
        moved = name.startswith("lit_rlhf.") and name.removeprefix("lit_rlhf.") in _MOVED
        return ModuleSpec(name, self, is_package=True) if moved else None

    def exec_module(self, module: ModuleType) -> None:
        for home in _MOVED[module.__name__.removeprefix("lit_rlhf.")].split():
            found = vars(import_module(f"lit_rlhf.{home}"))
            vars(module).update({name: each for name, each in found.items() if not name.startswith("__")})
            vars(module).update({old: found[new] for old, new in _RENAMED.items() if new in found})


def install() -> None:
    sys.meta_path.insert(0, Forwards())  # first, as a checkout may keep an old folder for its __pycache__
