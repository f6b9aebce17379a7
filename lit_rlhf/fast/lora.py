"""LoRA in two thin products, the second of which adds in place. peft makes three more passes over the output.

It is imported only for a model that has adapters, as peft is slow to import.
"""

from typing import Any

import torch
from peft.tuners import lora
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from lit_rlhf.fast.products import plain_linear, product, weight_gradient


def use_fast_lora(model: nn.Module) -> None:
    for layer in model.modules():
        if type(layer) is lora.Linear and type(layer.base_layer) in (nn.Linear, Conv1D):
            layer.__class__ = FastLora


class FastLora(lora.Linear):
    def low_rank_update(self) -> tuple[Tensor, Tensor, float] | None:
        """A [r, in], B [out, r] and s, if the layer now computes just (W + s B A) x + bias."""
        names = self.active_adapters
        if self.disable_adapters or self.merged or self.training or self.lora_variant or len(names) != 1:
            return None
        if names[0] not in self.lora_B or (up := self.lora_B[names[0]]).bias is not None:
            return None
        return self.lora_A[names[0]].weight, up.weight, self.scaling[names[0]]

    def forward(self, x: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        update, base = self.low_rank_update(), self.base_layer
        dtype = (
            torch.get_autocast_dtype(x.device.type) if torch.is_autocast_enabled(x.device.type) else x.dtype
        )
        if args or kwargs or update is None or not dtype == base.weight.dtype == update[0].dtype:
            return super().forward(x, *args, **kwargs)
        weight = base.weight.T if type(base) is Conv1D else base.weight
        flat = x.reshape(-1, x.shape[-1]).to(dtype)
        output = (
            _Lora.apply(flat, weight, base.bias, *update)
            if torch.is_grad_enabled()
            else _both(flat, weight, base.bias, *update)[0]
        )
        return output.view(*x.shape[:-1], -1)


def _both(
    inputs: Tensor, weight: Tensor, bias: Tensor | None, down: Tensor, up: Tensor, scale: float
) -> tuple[Tensor, Tensor]:
    low = product(inputs, down.T)
    return plain_linear(inputs, weight, bias).addmm_(low, up.T, alpha=scale), low


class _Lora(torch.autograd.Function):
    """inputs [M, in] give [M, out]."""

    @staticmethod
    def forward(
        ctx: Any, inputs: Tensor, weight: Tensor, bias: Tensor | None, down: Tensor, up: Tensor, scale: float
    ) -> Tensor:
        output, low = _both(inputs, weight, bias, down, up, scale)
        ctx.save_for_backward(inputs, weight, down, up, low)
        ctx.scale = scale
        return output

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        inputs, weight, down, up, low = ctx.saved_tensors
        upstream, needs = upstream.contiguous(), ctx.needs_input_grad
        to_low = product(upstream, up).mul_(ctx.scale)
        return (
            product(upstream, weight).addmm_(to_low, down) if needs[0] else None,
            weight_gradient(upstream, inputs, weight) if needs[1] else None,
            upstream.sum(0) if needs[2] else None,
            product(to_low.T, inputs),
            product(low.T, upstream).mul_(ctx.scale).T.contiguous(),
            None,
        )
