"""Frozen weights in 8 or 4 bits, as bitsandbytes stores them."""

import importlib.util
import logging
import sys
from typing import Any, Literal

import torch
from torch import nn
from transformers.pytorch_utils import Conv1D

from lit_rlhf.common import require_extra
from lit_rlhf.fast.dequantizing import dequantized
from lit_rlhf.models.layers import linear_layers, replaceable_layers

Quantize = Literal["8bit", "4bit", "none"]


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
    require_extra("bitsandbytes", f"quantize {quantize}")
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


@torch.no_grad()
def copy_rounding(quantized: nn.Module, plain: nn.Module) -> None:
    """Give `plain` the weights that `quantized` computes with."""
    for name, layer in quantized_layers(quantized).items():
        target: Any = plain.get_submodule(name)
        weight = dequantized(layer.weight, target.weight.dtype)
        target.weight.copy_(weight.T if isinstance(target, Conv1D) else weight)
