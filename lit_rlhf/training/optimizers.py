"""Optimizers, schedules and clipping."""

import inspect
import math
from typing import Any, Literal

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor
from torch.nn.utils import clip_grads_with_norm_, get_total_norm
from torch.optim import Optimizer

from lit_rlhf.common import UserError, first_line, import_object, require
from lit_rlhf.models.sharding import placed_like

Schedule = Literal["constant", "linear", "cosine"]
OPTIMIZERS = {
    "adamw": torch.optim.AdamW,
    "adam": torch.optim.Adam,
    "sgd": torch.optim.SGD,
    "adafactor": torch.optim.Adafactor,
}


def optimizer_class(name: str) -> type[Optimizer]:
    if name.lower() in OPTIMIZERS:
        return OPTIMIZERS[name.lower()]
    require(
        "." in name or ":" in name,
        f"optimizer must be {', '.join(OPTIMIZERS)} or an import path, not {name!r}.",
    )
    found = import_object(name)
    require(
        inspect.isclass(found) and issubclass(found, Optimizer), f"optimizer {name} is not a torch optimizer."
    )
    return found


def build_optimizer(
    name: str, groups: list[dict[str, Any]], options: dict[str, Any], *, fused: bool
) -> Optimizer:
    """`groups` hold `params` and `lr`. Weight decay is 0 unless `options` say otherwise."""
    kind = optimizer_class(name)
    # Fused SGD cannot take sharded parameters.
    fused = fused and kind in (torch.optim.AdamW, torch.optim.Adam)
    defaults = {"weight_decay": 0.0, "fused": fused or None}  # False would turn foreach off too
    known = inspect.signature(kind).parameters
    try:
        optimizer = kind(
            groups, **{**{key: value for key, value in defaults.items() if key in known}, **options}
        )
    except (TypeError, ValueError) as error:
        raise UserError(f"optimizer_args do not suit the optimizer {name}: {first_line(error)}") from error
    optimizer.register_load_state_dict_pre_hook(_only_state)
    return optimizer


def _only_state(optimizer: Optimizer, stored: dict[str, Any]) -> dict[str, Any]:
    """Load the optimizer state, sharded as the parameters now are, and keep the settings that this run was given."""
    parameters = [parameter for group in optimizer.param_groups for parameter in group["params"]]
    state = {
        index: {
            name: value if isinstance(value, int | float | None) else placed_like(value, parameters[index])
            for name, value in each.items()
        }
        for index, each in stored["state"].items()
    }
    return {"state": state, "param_groups": optimizer.state_dict()["param_groups"]}


def lr_factor(schedule: Schedule, step: int, warmup_steps: float, total_steps: int | None) -> float:
    """The share of the full learning rate for the iteration after `step` finished ones."""
    if step < warmup_steps:
        return (step + 1) / (warmup_steps + 1)
    if schedule == "constant" or total_steps is None:
        return 1.0
    progress = (step - warmup_steps) / max(total_steps - warmup_steps, 1)
    return 1 - progress if schedule == "linear" else (1 + math.cos(math.pi * progress)) / 2


def clip_grad_norm(parameters: list[Tensor], limit: float | None) -> float:
    """Scale the gradients, sharded or not, to a joint norm of at most `limit`, and return the norm before."""
    norm = get_total_norm([each.grad for each in parameters if each.grad is not None])
    norm = norm.full_tensor() if isinstance(norm, DTensor) else norm
    value = float(norm)
    if limit and limit < value < math.inf:  # most steps are spared a pass over the gradients
        clip_grads_with_norm_(parameters, limit, norm)
    return value
