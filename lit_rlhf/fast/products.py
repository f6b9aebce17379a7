"""Matrix products by the fastest library at hand.

For fp32 on a CPU torch calls MKL, which leaves AVX-512 unused on AMD's processors. oneDNN, which torch also holds, is
up to twice as fast there. With AVX2 alone it is the slower, except with packed weights. There our own kernel beats MKL
on products of few rows, in which laying out the weights takes much of the time. The choice rests on the CPU's
instructions and on shapes, never on a timing, so runs repeat exactly.
"""

from typing import Any

import torch
from torch import Tensor, nn

from lit_rlhf.fast.native import products as native

# Below these, setting oneDNN up for a new shape costs more than it saves.
MIN_ROWS, MIN_WEIGHTS = 8, 2**16
# Above these, MKL is as fast as our kernel. The second is for a left factor that is transposed.
_MOST_ROWS, _MOST_STRIDED_ROWS = 512, 64
_CAPABILITY = torch.backends.cpu.get_cpu_capability() if torch.backends.mkldnn.is_available() else ""
HAS_AVX, HAS_AVX512 = _CAPABILITY.startswith("AVX"), _CAPABILITY == "AVX512"


def suits_packing(weight: Tensor) -> bool:
    return HAS_AVX and _is_plain_fp32(weight) and weight.numel() >= MIN_WEIGHTS


def suits_onednn(weight: Tensor) -> bool:
    return HAS_AVX512 and suits_packing(weight)


def _is_plain_fp32(tensor: Tensor) -> bool:
    return (
        not torch.compiler.is_compiling()
        and type(tensor) in (Tensor, nn.Parameter)
        and tensor.is_cpu
        and tensor.dtype == torch.float32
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
    """Whether `_fast_linear` beats torch on inputs [..., K] and a weight [N, K]."""
    rows = inputs.shape[:-1].numel()
    if not (suits_packing(weight) and rows >= MIN_ROWS and inputs.dtype == weight.dtype):
        return False
    most = _MOST_ROWS if inputs.stride(-1) == 1 else _MOST_STRIDED_ROWS
    return HAS_AVX512 or (rows <= most and native.takes(inputs, weight.T))


def _fast_linear(inputs: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    if HAS_AVX512:
        return onednn_linear(inputs, weight, bias)
    output = native.product(inputs, weight.T)
    return output if bias is None else output.add_(bias)


def product(left: Tensor, right: Tensor) -> Tensor:
    """left [M, K] @ right [K, N], without gradients. Either may be the large one."""
    is_long = left.shape[1] >= MIN_ROWS <= right.shape[1] and left.dtype == right.dtype and suits_onednn(left)
    if not (is_long or _pays(left, right.T)):
        return left @ right
    return _fast_linear(_row_major(left) if HAS_AVX512 else left, right.T)


def plain_linear(inputs: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """`linear`, without gradients."""
    return (_fast_linear if _pays(inputs, weight) else nn.functional.linear)(inputs, weight, bias)


def weight_gradient(upstream: Tensor, inputs: Tensor, weight: Tensor) -> Tensor:
    """From [M, out] and [M, in]. It is laid out as the weight is, or autograd would copy it."""
    return product(upstream.T, inputs) if weight.is_contiguous() else product(inputs.T, upstream).T


def linear(inputs: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """`torch.nn.functional.linear`: inputs [..., K], weight [N, K] and bias [N] give [..., N]."""
    if not _pays(inputs, weight):
        return nn.functional.linear(inputs, weight, bias)
    return (
        _Linear.apply(inputs, weight, bias) if torch.is_grad_enabled() else _fast_linear(inputs, weight, bias)
    )


class _Linear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, inputs: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        # A frozen layer needs no inputs for its backward pass, which is most of what adapters save.
        ctx.save_for_backward(inputs if ctx.needs_input_grad[1] else None, weight)
        return _fast_linear(inputs, weight, bias)

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        inputs, weight = ctx.saved_tensors
        flat = upstream.reshape(-1, upstream.shape[-1]).contiguous()
        to_inputs = to_weight = to_bias = None
        if ctx.needs_input_grad[0]:
            to_inputs = product(flat, weight).view(*upstream.shape[:-1], -1)
        if ctx.needs_input_grad[1]:
            to_weight = weight_gradient(flat, inputs.reshape(len(flat), -1).contiguous(), weight)
        if ctx.needs_input_grad[2]:
            to_bias = flat.sum(0)
        return to_inputs, to_weight, to_bias
