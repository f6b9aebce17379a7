"""LongRoPE for each row by its own length. This patch stays on, as results depend on it.

transformers switches a whole batch to the long frequencies once one row passes the original context. Dynamic NTK
scaling needs nothing, as it acts only beyond the context, which we never pass.
"""

from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from lit_rlhf.fast.attention import CACHE


def rotate_each_row_alone(model: nn.Module) -> int | None:
    """Returns the length past which the frequencies change, or None if they never do."""
    limit = None
    for owner in model.modules():
        for rotary in owner.children():
            if "longrope" not in str(getattr(rotary, "rope_type", "")):
                continue
            settings = rotary.config.rope_parameters  # type: ignore[union-attr]
            kinds: Any = [each for each in settings.values() if isinstance(each, dict)] or [settings]  # type: ignore[operator]
            limit = min(
                each["original_max_position_embeddings"] for each in kinds if each["rope_type"] == "longrope"
            )
            if "forward" not in vars(rotary):
                rotary.forward = partial(_by_row, rotary.forward, limit)
                owner.register_forward_pre_hook(_own_positions, with_kwargs=True)
    return limit


def _by_row(
    forward: Any, limit: int, hidden: Tensor, position_ids: Tensor, *more: Any, **options: Any
) -> Any:
    is_long = position_ids.amax(-1, keepdim=True) >= limit
    short, long = (
        forward(hidden, each, *more, **options) for each in (position_ids * ~is_long, position_ids)
    )
    return tuple(torch.where(is_long[..., None], one, other) for one, other in zip(long, short, strict=True))


def _own_positions(_: nn.Module, arguments: Any, inputs: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
    """Padding gets position 0, so that it does not count as length."""
    mask = inputs.get("attention_mask")
    if mask is not None and mask.dim() == 2 and inputs.get("position_ids") is inputs.get(CACHE) is None:
        inputs["position_ids"] = (mask.cumsum(1) - 1) * mask
    return arguments, inputs
