"""Optimizers, schedules and clipping."""

import inspect
import math
from collections.abc import Iterable, Sequence
from typing import Any, Literal

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor
from torch.optim import Optimizer

from lit_rlhf.common import UserError, first_line, import_object, require
from lit_rlhf.models.sharding import local, placed_like
from lit_rlhf.training.ranks import Ranks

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
    optimizer.register_load_state_dict_pre_hook(_only_moments)
    return optimizer


def _only_moments(optimizer: Optimizer, stored: dict[str, Any]) -> dict[str, Any]:
    """Load the moments, sharded as the parameters now are, and keep the settings that this run was given."""
    parameters = [parameter for group in optimizer.param_groups for parameter in group["params"]]
    state = {
        index: {
            name: value if isinstance(value, int | float | None) else placed_like(value, parameters[index])
            for name, value in moments.items()
        }
        for index, moments in stored["state"].items()
    }
    return {"state": state, "param_groups": optimizer.state_dict()["param_groups"]}


def rate_factor(schedule: Schedule, step: int, warmup_steps: int, total_steps: int | None) -> float:
    """The share of the full rate for the iteration after `step` finished ones. It reaches 0 as the run ends."""
    if step < warmup_steps:
        return (step + 1) / (warmup_steps + 1)
    if schedule == "constant" or total_steps is None:
        return 1.0
    progress = (step - warmup_steps) / max(total_steps - warmup_steps, 1)
    return 1 - progress if schedule == "linear" else (1 + math.cos(math.pi * progress)) / 2


def clip_by_norm(parameters: Iterable[Tensor], limit: float | None, ranks: Ranks) -> float:
    """Scale the gradients so that their joint norm is at most `limit`, and return the norm before."""
    gradients = [parameter.grad for parameter in parameters if parameter.grad is not None]
    shards: Sequence[Tensor] = [local(gradient) for gradient in gradients]
    squares = torch.nn.utils.get_total_norm(shards).float().square()
    if any(isinstance(gradient, DTensor) for gradient in gradients):
        squares = ranks.sum(squares)
    norm = math.sqrt(float(squares))
    if limit and limit < norm < math.inf:
        torch._foreach_mul_(list(shards), limit / norm)
    return norm
