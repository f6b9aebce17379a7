"""Gradient checkpointing in eval mode. transformers' own switch needs train mode, and so dropout."""

from collections.abc import Callable, Iterable
from functools import partial
from typing import Any

import torch
from torch.utils.checkpoint import checkpoint

from lit_rlhf.fast.casting import slots, swapped


def checkpoint_blocks(blocks: Iterable[torch.nn.Module]) -> None:
    """Recompute each block in the backward pass. `gradient_checkpointing` alone decides this, not `fast_paths`."""
    for block in blocks:
        block.forward = partial(_recomputed, block, block.forward)


def _recomputed(block: torch.nn.Module, forward: Callable[..., Any], *arguments: Any, **options: Any) -> Any:
    if not torch.is_grad_enabled():
        return forward(*arguments, **options)
    casts = [slot for slot in slots(block) if not isinstance(slot[2], torch.nn.Parameter)]

    def with_same_casts(*arguments: Any, **options: Any) -> Any:
        with swapped(casts):  # by the backward pass, the fp32 weights are back in place
            return forward(*arguments, **options)

    return checkpoint(with_same_casts, *arguments, use_reentrant=False, preserve_rng_state=False, **options)
