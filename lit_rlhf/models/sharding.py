"""Sharding a network with FSDP2, a block at a time, and moving sharded tensors."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import FSDPModule, MixedPrecisionPolicy, fully_shard, register_fsdp_forward_method
from torch.distributed.tensor import DTensor, Replicate, Shard
from torch.utils._pytree import tree_map_only

from lit_rlhf.fast.casting import slots
from lit_rlhf.models.layers import blocks
from lit_rlhf.run.shards import spool


def shard(
    network: nn.Module,
    mesh: DeviceMesh,
    dtype_of: Callable[[Tensor], torch.dtype],
    compute: torch.dtype | None,
) -> None:
    """Shard an actor or a scorer on the meta device, and then read this rank's rows of each weight.

    The weights that it comes with are mapped from disk, so the rank never holds the others' rows. Embeddings and heads
    stay in one unit, which keeps tied weights tied. Gathers are in `compute`, and gradients are reduced in fp32.
    """
    stored = dict(network.named_parameters())
    buffers = [(owner, *each) for owner in network.modules() for each in owner.named_buffers(recurse=False)]
    twins: dict[Tensor, Tensor] = {
        each: nn.Parameter(torch.empty(each.shape, dtype=dtype_of(each), device="meta"), each.requires_grad)
        for each in stored.values()
    }
    for holder, name, each in slots(network):
        holder[name] = twins[each]
    # Our records and rotary tables are no inputs to be cast.
    policy = MixedPrecisionPolicy(compute, compute and torch.float32, cast_forward_inputs=False)
    for block in blocks(network):
        fully_shard(block, mesh=mesh, mp_policy=policy)
    fully_shard(network, mesh=mesh, mp_policy=policy, reshard_after_forward=True)
    network.to_empty(device=mesh.device_type)
    for owner, name, buffer in buffers:
        setattr(owner, name, buffer.to(mesh.device_type))
    with torch.no_grad():
        for name, each in network.named_parameters():
            local(each).copy_(stored[name][slice(*own_rows(len(each), mesh))])
    if hasattr(network, "sample"):
        register_fsdp_forward_method(network, "serve" if hasattr(network, "serve") else "sample")


def own_rows(count: int, mesh: DeviceMesh) -> tuple[int, int]:
    """The rows of a weight that FSDP gives this rank. It shards over the mesh's last axis."""
    size = -(-count // mesh.size(mesh.ndim - 1))
    start = min(size * mesh.get_local_rank(mesh.ndim - 1), count)
    return start, min(start + size, count)


def from_rows(read: Callable[[int, int], Tensor], shape: torch.Size, mesh: DeviceMesh) -> Tensor:
    """A sharded tensor on the CPU, of which `read(start, stop)` gives this rank's rows."""
    placements = [*[Replicate()] * (mesh.ndim - 1), Shard(0)]
    stride, rows = torch.empty(shape, device="meta").stride(), read(*own_rows(shape[0], mesh))
    return DTensor.from_local(rows, mesh, placements, shape=shape, stride=stride).cpu()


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
    return from_rows(lambda start, stop: tensor[start:stop].clone(), tensor.shape, template.device_mesh).to(
        template.device
    )


def gathered(tree: Any, keep: bool) -> Any:
    """Nested containers with every sharded tensor made whole on the CPU. Every rank must call it.

    Ranks that do not `keep` the result get None in its place. Tied tensors stay one tensor.
    """

    @cache
    def whole(tensor: DTensor) -> Tensor | None:
        full = tensor.detach().to(tensor.device_mesh.device_type).full_tensor()  # type: ignore[attr-defined]
        return spool(full.shape, full.dtype).copy_(full) if keep else None

    return tree_map_only(DTensor, whole, tree)
