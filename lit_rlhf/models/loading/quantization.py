"""Frozen weights in 8 or 4 bits, as bitsandbytes stores them."""

import importlib.util
import logging
import sys
from functools import partial
from typing import Any, Literal

import torch
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from lit_rlhf.common import require_choice, require_extra
from lit_rlhf.fast.products import linear, product
from lit_rlhf.models.layers import linear_layers, replaceable_layers

Quantize = Literal["8bit", "4bit", "none"]


def require_quantize(quantize: str | None) -> None:
    require_choice("quantize", quantize or "none", Quantize)
    if quantize not in (None, "none"):
        require_extra("bitsandbytes", f"quantize {quantize}")


def import_bitsandbytes() -> None:
    """If it is installed, import it before transformers or peft do.

    On some CPUs its import downloads a kernel from the hub and runs it. We use no such kernel.
    """
    if "bitsandbytes" in sys.modules or not importlib.util.find_spec("bitsandbytes"):
        return
    modules: dict[str, Any] = sys.modules
    logger, kernels = logging.getLogger("bitsandbytes.backends.cpu.ops"), modules.get("kernels")
    modules["kernels"], logger.disabled = None, True
    try:
        importlib.import_module("bitsandbytes")
    finally:
        logger.disabled = False
        del modules["kernels"]
        modules.update({"kernels": kernels} if kernels else {})


def loading_options(
    shell: Any, quantize: Quantize, dtype: torch.dtype, device: torch.device
) -> dict[str, Any]:
    """What `from_pretrained` needs to quantise the blocks of a model like `shell`. Heads stay as they are."""
    require_quantize(quantize)
    import_bitsandbytes()
    from transformers import BitsAndBytesConfig

    config = BitsAndBytesConfig(
        load_in_8bit=quantize == "8bit",
        load_in_4bit=quantize == "4bit",
        bnb_4bit_quant_type="nf4",
        bnb_4bit_compute_dtype=dtype,
        llm_int8_skip_modules=[
            f"{name}$" for name in linear_layers(shell).keys() - replaceable_layers(shell)
        ],
    )
    return {"quantization_config": config, "device_map": {"": device}}


def quantized_layers(model: nn.Module) -> dict[str, Any]:
    kinds = ("Linear4bit", "Linear8bitLt")
    return {
        name: layer
        for name, layer in linear_layers(model).items()
        if type(layer).__name__ in kinds and type(layer).__module__.startswith("bitsandbytes")
    }


def use_exact_products(model: nn.Module) -> None:
    """Make each quantised layer multiply by its dequantised weight.

    bitsandbytes' own products depend on the batch (8 bits: the inputs are rounded too) or, in eval mode on
    some CPUs, pass no gradient (4 bits). A policy must give a response one probability in every pass.
    """
    for layer in quantized_layers(model).values():
        layer.forward = partial(_forward, layer._parameters)
        if hasattr(layer.weight, "CB"):
            layer.weight.CB = (
                None  # a second name for the weight, which would not follow it to another device
            )


@torch.no_grad()
def copy_rounding(quantized: nn.Module, plain: nn.Module) -> None:
    """Give `plain` the weights that `quantized` computes with."""
    for name, layer in quantized_layers(quantized).items():
        target: Any = plain.get_submodule(name)
        weight = _dequantized(layer.weight, target.weight.dtype)
        target.weight.copy_(weight.T if isinstance(target, Conv1D) else weight)


def _dequantized(weight: Any, dtype: torch.dtype) -> Tensor:
    """The weight [out, in] in floating point."""
    from bitsandbytes import functional

    if weight.dtype == torch.int8:
        return functional.int8_vectorwise_dequant(weight.data, weight.SCB.to(weight.device)).to(dtype)
    # The CPU's kernel adds a leading axis to some shapes.
    return (
        functional.dequantize_4bit(weight.data, weight.quant_state).view(weight.quant_state.shape).to(dtype)
    )


def _forward(parameters: dict[str, Any], hidden: Tensor) -> Tensor:
    device, bias = hidden.device.type, parameters["bias"]
    if torch.is_autocast_enabled(device):
        hidden = hidden.to(torch.get_autocast_dtype(device))
    output = _Product.apply(hidden, parameters["weight"])
    return output if bias is None else output + bias.to(output.dtype)


class _Product(torch.autograd.Function):
    """hidden [..., in] gives [..., out]. Each pass dequantises anew, so one wide weight exists at a time."""

    @staticmethod
    def forward(ctx: Any, hidden: Tensor, weight: Any) -> Tensor:
        ctx.weight = weight
        return linear(hidden, _dequantized(weight, hidden.dtype))

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor, None]:
        flat = upstream.reshape(-1, upstream.shape[-1]).contiguous()
        return product(flat, _dequantized(ctx.weight, flat.dtype)).view(*upstream.shape[:-1], -1), None
