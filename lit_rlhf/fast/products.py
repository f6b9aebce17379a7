"""Matrix products by the fastest library at hand.

For fp32 on a CPU torch calls MKL, which leaves AVX-512 unused on AMD's processors. oneDNN, which torch also
holds, is over twice as fast there. The choice rests on shapes alone, never on a timing, so runs repeat exactly.
"""

from typing import Any

import torch
from torch import Tensor, nn

# Below these, setting oneDNN up for a new shape costs more than it saves.
MIN_ROWS, MIN_WEIGHTS = 8, 2**16
HAS_ONEDNN = torch.backends.mkldnn.is_available() and torch.backends.cpu.get_cpu_capability().startswith(
    "AVX"
)


def suits_onednn(weight: Tensor) -> bool:
    return (
        not torch.compiler.is_compiling()
        and HAS_ONEDNN
        and type(weight) in (Tensor, nn.Parameter)
        and weight.is_cpu
        and weight.dtype == torch.float32
        and weight.numel() >= MIN_WEIGHTS
        and bool(torch.backends.mkldnn.enabled)
        and not torch.is_autocast_enabled("cpu")
    )


def onednn_linear(inputs: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """inputs [..., K] @ weight [N, K].T + bias [N], without gradients. The weight may be packed."""
    return torch.ops.mkldnn._linear_pointwise(inputs, weight, bias, "none", [], "")


def _row_major(matrix: Tensor) -> Tensor:
    """`contiguous()`. Shuffling channels transposes too, with a kernel that is three times as fast."""
    if matrix.is_contiguous() or not matrix.T.is_contiguous():
        return matrix.contiguous()
    pixel = matrix.T.view(1, 1, 1, -1).permute(0, 3, 1, 2)
    return torch.channel_shuffle(pixel, matrix.shape[1]).view(matrix.shape)


def _pays(inputs: Tensor, weight: Tensor) -> bool:
    return (
        suits_onednn(weight)
        and inputs.numel() >= MIN_ROWS * inputs.shape[-1]
        and inputs.dtype == weight.dtype
    )


def product(left: Tensor, right: Tensor) -> Tensor:
    """left [M, K] @ right [K, N], without gradients."""
    return onednn_linear(_row_major(left), right.T) if _pays(left, right) else left @ right


def linear(inputs: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """`torch.nn.functional.linear`: inputs [..., K], weight [N, K] and bias [N] give [..., N]."""
    if not _pays(inputs, weight):
        return nn.functional.linear(inputs, weight, bias)
    return (
        _Linear.apply(inputs, weight, bias)
        if torch.is_grad_enabled()
        else onednn_linear(inputs, weight, bias)
    )


class _Linear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, inputs: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        # A frozen layer needs no inputs for its backward pass, which is most of what adapters save.
        ctx.save_for_backward(inputs if ctx.needs_input_grad[1] else None, weight)
        return onednn_linear(inputs, weight, bias)

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        inputs, weight = ctx.saved_tensors
        flat = upstream.reshape(-1, upstream.shape[-1]).contiguous()
        to_inputs = to_weight = to_bias = None
        if ctx.needs_input_grad[0]:
            to_inputs = onednn_linear(flat, weight.T).view(*upstream.shape[:-1], -1)
        if ctx.needs_input_grad[1]:
            rows = inputs.reshape(len(flat), -1).contiguous()
            # Laid out as the weight is, or autograd would copy it.
            to_weight = product(flat.T, rows) if weight.is_contiguous() else product(rows.T, flat).T
        if ctx.needs_input_grad[2]:
            to_bias = flat.sum(0)
        return to_inputs, to_weight, to_bias
