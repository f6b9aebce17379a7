"""Sharding a network with FSDP2, a block at a time, and moving sharded tensors."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any

from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import FSDPModule, fully_shard, register_fsdp_forward_method
from torch.distributed.tensor import DTensor, distribute_tensor
from torch.utils._pytree import tree_map_only

from lit_rlhf.models.layers import blocks


def shard(network: nn.Module, mesh: DeviceMesh) -> None:
    """Shard an actor or a scorer. Embeddings and heads stay in one unit, which keeps tied weights tied."""
    for block in blocks(network):
        fully_shard(block, mesh=mesh)
    fully_shard(network, mesh=mesh, reshard_after_forward=True)
    if hasattr(network, "sample"):
        register_fsdp_forward_method(network, "sample")


def is_sharded(network: nn.Module) -> bool:
    return isinstance(network, FSDPModule)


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


def local(tensor: Tensor) -> Tensor:
    """The part of a tensor that this rank holds, as a view."""
    return tensor.to_local() if isinstance(tensor, DTensor) else tensor


def stash(tensor: Tensor) -> Tensor:
    """A copy on the CPU that `placed_like` puts back. A sharded tensor stays sharded."""
    return tensor.detach().to("cpu", copy=True)


def placed_like(tensor: Tensor, template: Tensor) -> Tensor:
    """A copy of a stash, or of a whole tensor that every rank has, sharded the way `template` is."""
    if isinstance(tensor, DTensor):
        return tensor.to(template.device, copy=True)
    if not isinstance(template, DTensor) or tensor.shape != template.shape:
        return tensor.clone()
    return distribute_tensor(tensor, template.device_mesh, template.placements, src_data_rank=None).clone()


def gathered(tree: Any, keep: bool) -> Any:
    """Nested containers with every sharded tensor made whole on the CPU. Every rank must call it.

    Ranks that do not `keep` the result get None in its place. Tied tensors stay one tensor.
    """

    @cache
    def whole(tensor: DTensor) -> Tensor | None:
        full = tensor.detach().to(tensor.device_mesh.device_type).full_tensor()  # type: ignore[attr-defined]
        return full.to("cpu", copy=True) if keep else None

    return tree_map_only(DTensor, whole, tree)
