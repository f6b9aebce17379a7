"""Gradient checkpointing in eval mode. transformers' own switch needs train mode, and so dropout."""

from collections.abc import Callable, Iterable
from functools import partial
from typing import Any

import torch
from torch.utils.checkpoint import checkpoint


def checkpoint_blocks(blocks: Iterable[torch.nn.Module]) -> None:
    """Recompute each block in the backward pass. `gradient_checkpointing` alone decides this, not `fast_paths`."""
    for block in blocks:
        block.forward = partial(_recomputed, block.forward)


def _recomputed(forward: Callable[..., Any], *arguments: Any, **options: Any) -> Any:
    if not torch.is_grad_enabled():
        return forward(*arguments, **options)
    return checkpoint(forward, *arguments, use_reentrant=False, preserve_rng_state=False, **options)
