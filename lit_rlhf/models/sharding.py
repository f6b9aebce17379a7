"""Saving memory: FSDP2 sharding and gradient checkpointing, both a block at a time."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import FSDPModule, fully_shard, register_fsdp_forward_method
from torch.utils.checkpoint import checkpoint

from lit_rlhf.models.layers import blocks


def shard(network: nn.Module, mesh: DeviceMesh) -> None:
    """Shard an actor or a scorer. Embeddings and heads stay in one unit, which keeps tied weights tied."""
    for block in blocks(network):
        fully_shard(block, mesh=mesh)
    fully_shard(network, mesh=mesh, reshard_after_forward=True)
    if hasattr(network, "sample"):
        register_fsdp_forward_method(network, "sample")


@contextmanager
def unsharded(network: nn.Module) -> Iterator[None]:
    """Hold the whole network on every rank, so that each can make as many passes as it needs."""
    units = [module for module in network.modules() if isinstance(module, FSDPModule)]
    for unit in units:
        unit.set_reshard_after_forward(False, recurse=False)
        unit.unshard()
    try:
        yield
    finally:
        for unit in units:
            unit.set_reshard_after_forward(True, recurse=False)
            unit.reshard()


def _recomputed(forward: Callable[..., Any], *arguments: Any, **options: Any) -> Any:
    if not torch.is_grad_enabled():
        return forward(*arguments, **options)
    return checkpoint(forward, *arguments, use_reentrant=False, preserve_rng_state=False, **options)


def checkpoint_blocks(network: nn.Module) -> None:
    """Recompute each block in the backward pass. transformers' own switch needs train mode, and so dropout."""
    for block in blocks(network):
        block.forward = partial(_recomputed, block.forward)
