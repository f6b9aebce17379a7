"""Mixed precision as FSDP has it: fp32 weights are cast to 16 bits for a pass, and their gradients come back in fp32.

Autocast alone would cast every weight again for every token, and would keep the residual stream in fp32, so that a
policy and its own 16-bit copy, the reference, would disagree.
"""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

Slot = tuple[dict[str, Any], str, Tensor]  # a module's parameters, a name among them, and a tensor for it


def slots(network: nn.Module) -> list[Slot]:
    return [
        (module._parameters, name, each)
        for module in network.modules()
        for name, each in module._parameters.items()
        if each is not None
    ]


@contextmanager
def swapped(replacements: list[Slot]) -> Iterator[None]:
    before = [holder[name] for holder, name, _ in replacements]
    try:
        for holder, name, tensor in replacements:
            holder[name] = tensor
        yield
    finally:
        for (holder, name, _), tensor in zip(replacements, before, strict=True):
            holder[name] = tensor


@contextmanager
def cast_weights(network: nn.Module) -> Iterator[None]:
    """Inside, a network that was given a `compute_dtype` has all its weights in it. An inner use costs nothing."""
    dtype = getattr(network, "compute_dtype", None)
    wanted = [slot for slot in slots(network) if slot[2].dtype == torch.float32] if dtype else []
    casts = {each: each.to(dtype) for each in {slot[2] for slot in wanted}}  # tied weights stay one tensor
    if not torch.is_grad_enabled():  # a CUDA graph takes only parameters to have fixed addresses
        casts = {each: nn.Parameter(cast, requires_grad=False) for each, cast in casts.items()}
    with swapped([(holder, name, casts[each]) for holder, name, each in wanted]):
        yield


def compute_in(network: Any, dtype: torch.dtype | None) -> None:
    """Cast the weights around each call of the network from now on or, with None, no longer."""
    if not hasattr(network, "compute_dtype"):
        network.register_forward_pre_hook(_enter)
        network.register_forward_hook(_leave, always_call=True)
    network.compute_dtype = dtype


def compute_in_fp32(head: nn.Linear) -> None:
    """For a scalar head. In bf16, outputs between 4 and 8 would move in steps of 0.03, and tie."""
    head.forward = partial(_linear_in_fp32, head._parameters)  # type: ignore[method-assign]


def _linear_in_fp32(parameters: dict[str, Any], hidden: Tensor) -> Tensor:
    weight, bias = parameters["weight"], parameters["bias"]
    with torch.autocast(hidden.device.type, enabled=False):
        return nn.functional.linear(hidden.float(), weight.float(), None if bias is None else bias.float())


def _enter(network: Any, _: Any) -> None:
    vars(network).setdefault("_casts", []).append(stack := ExitStack())
    stack.enter_context(cast_weights(network))


def _leave(network: Any, *_: Any) -> None:
    network._casts.pop().close()
