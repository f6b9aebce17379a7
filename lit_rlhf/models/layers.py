"""Finding a model's parts by their place in it, whatever its architecture calls them."""

import re
from typing import Any

from torch import nn
from transformers.pytorch_utils import Conv1D


def linear_layers(model: nn.Module) -> dict[str, Any]:
    return {name: layer for name, layer in model.named_modules() if isinstance(layer, nn.Linear | Conv1D)}


def replaceable_layers(model: nn.Module) -> dict[str, Any]:
    """The linear layers that can be adapted or quantised: those in the blocks that are called as layers."""

    def is_read_directly(name: str) -> bool:  # as a Mamba mixer, known by its A_log, does with two of them
        parent, _, own = name.rpartition(".")
        return own in ("dt_proj", "out_proj") and hasattr(model.get_submodule(parent), "A_log")

    layers = linear_layers(model).items()
    return {name: layer for name, layer in layers if name_in_block(name) and not is_read_directly(name)}


def name_in_block(name: str) -> str | None:
    """`model.layers.3.mlp.up_proj` gives `mlp.up_proj`, and a name outside the numbered blocks None."""
    match = re.search(r"(?:^|\.)\d+\.(.+)", name)
    return match[1] if match else None


def head_names(model: Any) -> list[str]:
    """The parts of a classifier that pretraining does not give it: those beside its trunk, and a pooler."""
    trunk = model.base_model
    parts = {name: child for name, child in model.named_children() if child is not trunk}
    parts |= {name: child for name, child in trunk.named_children() if name == "pooler"}
    return [name for name, part in parts.items() if list(part.parameters())]


def blocks(model: nn.Module) -> list[nn.Module]:
    """The repeated layers, which are the units of sharding and of gradient checkpointing."""
    found: list[nn.Module] = []
    for child in model.children():
        found += list(child) if isinstance(child, nn.ModuleList) else blocks(child)
    return found
