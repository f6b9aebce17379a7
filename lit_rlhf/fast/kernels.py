"""Faster kernels for a model's layers. Its parameters and results stay as they are.

A layer is known by what it computes in a trial, whatever its class. A patch is bound to the layer's parts and not to
the layer, as a cycle would keep a dropped model in memory.
"""

from collections.abc import Callable
from contextlib import suppress
from copy import copy
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional
from transformers.activations import NewGELUActivation
from transformers.pytorch_utils import Conv1D

from lit_rlhf.fast import products
from lit_rlhf.fast.native import layers as native
from lit_rlhf.fast.native.library import serves
from lit_rlhf.fast.rotation import fuse_rotation
from lit_rlhf.fast.switch import is_enabled

# Each activation, and its derivative times an upstream gradient.
_ACTIVATIONS: dict[str, tuple[Callable[..., Tensor], Callable[..., Tensor]]] = {
    "silu": (functional.silu, torch.ops.aten.silu_backward),
    "gelu": (
        partial(functional.gelu, approximate="tanh"),
        partial(torch.ops.aten.gelu_backward, approximate="tanh"),
    ),
}


def use_fast_kernels(model: Any) -> None:
    if not is_enabled(model):
        return
    for layer in list(model.modules()):
        for name, child in layer.named_children():
            if type(child) is NewGELUActivation:  # eight tensor operations, for which torch has one kernel
                setattr(layer, name, nn.GELU(approximate="tanh"))
        if "forward" in vars(layer):
            continue
        if products.HAS_AVX and type(layer) in (nn.Linear, Conv1D):
            layer.forward = partial(_linear, layer._parameters, type(layer) is Conv1D)
        elif forward := _as_rms_norm(layer) or _as_gated_mlp(layer):
            layer.forward = forward
    fuse_rotation(model)
    if any(hasattr(layer, "lora_A") for layer in model.modules()):
        from lit_rlhf.fast.lora import use_fast_lora

        use_fast_lora(model)


def _linear(parameters: dict[str, Any], transposed: bool, hidden: Tensor) -> Tensor:
    weight = parameters["weight"]
    return products.linear(hidden, weight.T if transposed else weight, parameters["bias"])


@torch.no_grad()
def _agrees(layer: nn.Module, parts: dict[str, Any], forward: Callable[[Tensor], Tensor], width: int) -> bool:
    """Whether the layer's own code, with these parts in place of its own, is `forward`. Large values expose a clamp."""
    code = getattr(type(layer).forward, "__code__", None)
    if code is None or code.co_argcount != 2:
        return False
    vars(twin := copy(layer)).update(parts)
    hidden = torch.linspace(-40, 60, 3 * width).view(1, width, 3).mT * torch.tensor([[1], [0.05], [1e-5]])
    with suppress(AttributeError, TypeError, RuntimeError):  # it needs more of its parts
        found = type(layer).forward(twin, hidden)
        return isinstance(found, Tensor) and torch.allclose(found, forward(hidden), rtol=1e-5, atol=1e-6)
    return False


def _as_rms_norm(layer: Any) -> Callable[[Tensor], Tensor] | None:
    eps = getattr(layer, "variance_epsilon", getattr(layer, "eps", None))
    weight = layer._parameters.get("weight")
    if not type(layer).__name__.endswith("RMSNorm") or eps is None or weight is None or weight.dim() != 1:
        return None
    probe = {"weight": torch.linspace(0.5, 2, len(weight))}
    for adds_one in (False, True):  # Gemma's weights are counted from 1
        if _agrees(layer, {"_parameters": probe}, partial(_rms_norm, probe, eps, adds_one), len(weight)):
            return partial(_rms_norm, layer._parameters, eps, adds_one)
    return None


def _rms_norm(parameters: dict[str, Any], eps: float, adds_one: bool, hidden: Tensor) -> Tensor:
    weight, dtype = parameters["weight"], hidden.dtype
    if adds_one:
        weight = weight.float() + 1
    else:
        dtype = torch.promote_types(dtype, weight.dtype)
    if serves(hidden, weight) and hidden.shape[-1] == len(weight):
        return native.rms_norm(hidden, weight, eps)
    if hidden.is_cpu and not torch.compiler.is_compiling():
        return _RMSNorm.apply(hidden, weight.float(), eps).to(dtype)
    if weight.dtype != hidden.dtype:
        hidden, weight = hidden.float(), weight.float()
    return functional.rms_norm(hidden, weight.shape, weight, eps).to(dtype)


class _RMSNorm(torch.autograd.Function):
    """torch has a kernel for a GPU alone. This saves only its input, and borrows LayerNorm's backward kernel."""

    @staticmethod
    def forward(ctx: Any, hidden: Tensor, weight: Tensor, eps: float) -> Tensor:
        norms = torch.linalg.vector_norm(hidden, dim=-1, keepdim=True, dtype=torch.float32)
        scale = norms.square_().div_(len(weight)).add_(eps).rsqrt_()
        ctx.save_for_backward(hidden, weight, scale)
        return (hidden * scale).mul_(weight)

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        hidden, weight, scale = ctx.saved_tensors
        wanted = [True, ctx.needs_input_grad[1], False]
        to_hidden, to_weight, _ = torch.ops.aten.native_layer_norm_backward(
            upstream,
            hidden.float(),
            weight.shape,
            torch.zeros_like(scale),
            scale.contiguous(),
            weight,
            None,
            wanted,
        )
        # LayerNorm also takes off the gradient's mean, which its centring causes.
        with torch.autocast("cpu", enabled=False):
            return (
                to_hidden.add_((upstream @ weight)[..., None] * scale / len(weight)).to(hidden.dtype),
                to_weight,
                None,
            )


def _as_gated_mlp(layer: Any) -> Callable[[Tensor], Tensor] | None:
    if layer._modules.keys() != {"gate_proj", "up_proj", "down_proj", "act_fn"} or list(
        layer.act_fn.parameters()
    ):
        return None
    probe = {"gate_proj": nn.Identity(), "up_proj": nn.Softshrink(1e-4), "down_proj": nn.LeakyReLU(0.3)}
    for name in _ACTIVATIONS:
        if _agrees(layer, {"_modules": layer._modules | probe}, partial(_gated_mlp, probe, name), 32):
            return partial(_gated_mlp, layer._modules, name)
    return None


def _gated_mlp(parts: dict[str, Any], activation: str, hidden: Tensor) -> Tensor:
    gate, up = parts["gate_proj"](hidden), parts["up_proj"](hidden)
    if serves(gate, up) and gate.shape == up.shape:
        product = native.gated(gate, up, is_gelu=activation == "gelu")
    elif torch.is_grad_enabled():
        product = _Gate.apply(gate, up, activation)
    else:
        product = _ACTIVATIONS[activation][0](gate).mul_(up)
    return parts["down_proj"](product)


class _Gate(torch.autograd.Function):
    """activation(gate) × up, which saves two tensors of the MLP's width in place of three."""

    @staticmethod
    def forward(ctx: Any, gate: Tensor, up: Tensor, activation: str) -> Tensor:
        ctx.save_for_backward(gate, up)
        ctx.activation = activation
        return _ACTIVATIONS[activation][0](gate).mul_(up)

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        (gate, up), (activation, derivative) = ctx.saved_tensors, _ACTIVATIONS[ctx.activation]
        return derivative(upstream * up, gate), activation(gate).mul_(upstream), None
