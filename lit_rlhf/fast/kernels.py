"""Faster kernels for a model's layers. Its classes, parameters and results stay as they are."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from transformers.activations import NewGELUActivation
from transformers.pytorch_utils import Conv1D

from lit_rlhf.fast.products import HAS_ONEDNN, linear, onednn_linear, suits_onednn
from lit_rlhf.fast.switch import fits, is_enabled, need, takes

# Above this, a packed copy of the weights would cost too much memory.
_MAX_PACKED_WEIGHTS = 2**29


def use_fast_kernels(model: Any) -> None:
    if not is_enabled(model):
        return
    if fits(model, "oneDNN's matrix products", lambda: need(HAS_ONEDNN, "they need a CPU with AVX2")):
        for layer in _linear_layers(model):
            # Bound to the parameters and not the layer, as a cycle would keep a dropped model in memory.
            layer.__dict__.setdefault("forward", partial(_linear, layer._parameters, type(layer) is Conv1D))
    for module in model.modules():
        for name, child in module.named_children():
            if type(child) is NewGELUActivation:  # eight tensor operations, for which torch has one kernel
                setattr(module, name, nn.GELU(approximate="tanh"))


def _linear_layers(model: nn.Module) -> list[Any]:
    return [layer for layer in model.modules() if type(layer) in (nn.Linear, Conv1D)]


def _linear(parameters: dict[str, Any], transposed: bool, hidden: Tensor) -> Tensor:
    weight = parameters["weight"]
    return linear(hidden, weight.T if transposed else weight, parameters["bias"])


@contextmanager
def packed_weights(model: Any, rows: int, obstacle: str | None) -> Iterator[None]:
    """Give the linear layers weights in oneDNN's blocked layout, for passes without gradients.

    A plain product lays the weights out anew on each call, which dominates when a batch has few rows.
    """
    layers = [layer for layer in _linear_layers(model) if suits_onednn(layer.weight)]
    if sum(layer.weight.numel() for layer in layers) > _MAX_PACKED_WEIGHTS:
        obstacle = "a second copy of its weights would be too large"
    if layers and not takes(model, "weights packed for decoding", lambda: need(not obstacle, str(obstacle))):
        layers = []
    before = [layer.__dict__.get("forward") for layer in layers]
    try:
        for layer in layers:
            weight = layer.weight.detach()
            packed = torch.ops.mkldnn._reorder_linear_weight(
                weight.T if type(layer) is Conv1D else weight, rows
            )
            layer.forward = partial(onednn_linear, weight=packed, bias=layer.bias)
        yield
    finally:
        for layer, forward in zip(layers, before, strict=True):
            layer.__dict__.pop("forward", None)
            if forward is not None:
                layer.forward = forward
