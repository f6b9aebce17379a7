"""Quantised layers that multiply by their dequantised weight. This patch stays on, as results depend on it.

bitsandbytes' own products depend on the batch (8 bits: the inputs are rounded too) or, in eval mode on some CPUs,
pass no gradient (4 bits). A policy must give a response one probability in every pass.
"""

from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from lit_rlhf.fast.products import linear, product


def dequantize_on_use(layer: Any, fast: bool) -> None:
    layer.forward = partial(_forward, layer._parameters, fast)
    # CB is a second name for the weight, which would not follow it to another device.
    if hasattr(layer.weight, "CB"):
        layer.weight.CB = None


def dequantized(weight: Any, dtype: torch.dtype) -> Tensor:
    """The weight [out, in] in floating point."""
    from bitsandbytes import functional

    if weight.dtype == torch.int8 and dtype != torch.float32:  # bitsandbytes would go through fp32
        return weight.data.to(dtype) * (weight.SCB.to(weight.device) / 127).to(dtype)[:, None]
    if weight.dtype == torch.int8:
        return functional.int8_vectorwise_dequant(weight.data, weight.SCB.to(weight.device)).to(dtype)
    # The CPU's kernel adds a leading axis to some shapes.
    return (
        functional.dequantize_4bit(weight.data, weight.quant_state).view(weight.quant_state.shape).to(dtype)
    )


def _forward(parameters: dict[str, Any], fast: bool, hidden: Tensor) -> Tensor:
    device, bias = hidden.device.type, parameters["bias"]
    if torch.is_autocast_enabled(device):
        hidden = hidden.to(torch.get_autocast_dtype(device))
    output = _Product.apply(hidden, parameters["weight"], fast)
    return output if bias is None else output + bias.to(output.dtype)


class _Product(torch.autograd.Function):
    """hidden [..., in] gives [..., out]. Each pass dequantises anew, so one full-precision weight exists at a time."""

    @staticmethod
    def forward(ctx: Any, hidden: Tensor, weight: Any, fast: bool) -> Tensor:
        ctx.weight, ctx.product = weight, product if fast else torch.matmul
        return (linear if fast else nn.functional.linear)(hidden, dequantized(weight, hidden.dtype))

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor, None, None]:
        flat = upstream.reshape(-1, upstream.shape[-1]).contiguous()
        return (
            ctx.product(flat, dequantized(ctx.weight, flat.dtype)).view(*upstream.shape[:-1], -1),
            None,
            None,
        )
