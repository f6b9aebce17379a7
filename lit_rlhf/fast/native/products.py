"""Matrix products of few rows through `products.c`, which reads each weight from memory once."""

import torch
from torch import Tensor

from lit_rlhf.fast.native.library import call, call_with_scratch, serves


def takes(left: Tensor, right: Tensor) -> bool:
    """Whether `product` can take left [..., K] and right [K, N]."""
    return serves(left, right) and left.shape[-1] == len(right) and not right.shape[1] % call("panel_width")


def product(left: Tensor, right: Tensor) -> Tensor:
    """left [..., K] @ right [K, N], without gradients. Both may have any strides."""
    output, left = left.new_empty(*left.shape[:-1], right.shape[1]), left.reshape(-1, len(right))
    sizes = *left.shape, right.shape[1], torch.get_num_threads()
    call_with_scratch("product", left, *left.stride(), right, *right.stride(), output, *sizes)
    return output


class PackedLinear:
    """A copy of a weight [N, K] and a bias [N] in the kernel's layout. It gives no gradients."""

    def __init__(self, weight: Tensor, bias: Tensor | None) -> None:
        (self.width, self.depth), panel = weight.shape, call("panel_width")
        self.padded = -(-self.width // panel) * panel
        self.panels = weight.new_empty(self.padded * self.depth)
        self.bias = None if bias is None else torch.nn.functional.pad(bias, (0, self.padded - self.width))
        call("pack", weight, self.width, self.depth, *weight.stride(), self.panels)

    def __call__(self, hidden: Tensor) -> Tensor:
        """hidden [..., K] gives [..., N]."""
        if hidden.shape[-1] != self.depth or hidden.dtype != torch.float32:
            raise RuntimeError(
                f"A layer for {self.depth} floats was given {hidden.dtype} {list(hidden.shape)}."
            )
        output, rows = hidden.new_empty(*hidden.shape[:-1], self.padded), hidden.numel() // self.depth
        call(
            "packed_product",
            hidden.contiguous(),
            self.panels,
            self.bias,
            output,
            rows,
            self.depth,
            self.padded,
        )
        return output if self.padded == self.width else output[..., : self.width].contiguous()
