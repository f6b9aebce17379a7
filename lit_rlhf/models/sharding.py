"""Saving memory: FSDP2 sharding and gradient checkpointing, both a block at a time."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import FSDPModule, fully_shard, register_fsdp_forward_method
from torch.distributed.tensor import DTensor, distribute_tensor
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


def local(tensor: Tensor) -> Tensor:
    """The part of a tensor that this rank holds, as a view."""
    return tensor.to_local() if isinstance(tensor, DTensor) else tensor


@dataclass
class Stashed:
    """A copy of this rank's shard of a tensor, kept on the CPU."""

    shard: Tensor
    template: DTensor

    def restored(self) -> DTensor:
        like = self.template
        shard = self.shard.to(like.device, copy=True)
        return DTensor.from_local(
            shard, like.device_mesh, like.placements, shape=like.shape, stride=like.stride()
        )


def stash(tensor: Tensor) -> Tensor | Stashed:
    """A copy on the CPU that `placed_like` puts back. A sharded tensor stays sharded."""
    copy = local(tensor.detach()).to("cpu", copy=True)
    return Stashed(copy, tensor) if isinstance(tensor, DTensor) else copy


def placed_like(tensor: Tensor | Stashed, template: Tensor) -> Tensor:
    """A copy of a stash, or of a whole tensor that every rank has, sharded the way `template` is."""
    if isinstance(tensor, Stashed):
        return tensor.restored()
    if not isinstance(template, DTensor) or tensor.shape != template.shape:
        return tensor.clone()
    return distribute_tensor(tensor, template.device_mesh, template.placements, src_data_rank=None).clone()


def gathered(tree: Any, keep: bool, seen: dict[int, Tensor | None] | None = None) -> Any:
    """Nested containers with every sharded tensor made whole on the CPU. Every rank must call it.

    Ranks that do not `keep` the result get None in its place. Tied tensors stay one tensor.
    """
    seen = {} if seen is None else seen
    if isinstance(tree, dict):
        return {key: gathered(value, keep, seen) for key, value in tree.items()}
    if isinstance(tree, list):
        return [gathered(value, keep, seen) for value in tree]
    if not isinstance(tree, DTensor | Stashed):
        return tree
    if id(tree) not in seen:
        whole = (tree.restored() if isinstance(tree, Stashed) else tree).full_tensor().detach()
        seen[id(tree)] = whole.to("cpu", copy=True) if keep else None
    return seen[id(tree)]
