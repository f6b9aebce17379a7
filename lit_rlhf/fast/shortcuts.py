"""Work that a pass can leave out without changing what we read from it."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from lit_rlhf.fast.switch import need


@contextmanager
def last_mlp_only_at(last: nn.Module, positions: Tensor) -> Iterator[None]:
    """Run the last block's MLP on these flat positions [M] alone. The hidden states elsewhere become wrong.

    Nothing attends to its output, so a reward model needs it for one token of each response.
    """
    # A checkpointed block runs again in the backward pass, when these hooks are gone.
    if not isinstance(mlp := getattr(last, "mlp", None), nn.Module) or "forward" in vars(last):
        yield
        return
    # Finding the distinct ones would wait for the device, which costs more than it saves.
    if not positions.is_cpu:
        yield
        return
    positions, shapes = positions.unique(), []

    def pick(_: nn.Module, arguments: tuple[Tensor, ...]) -> Tensor:
        need(len(arguments) == 1, "its MLP takes more than the hidden states")
        shapes.append(arguments[0].shape)
        return arguments[0].flatten(0, 1).index_select(0, positions)[None]

    def spread(_: nn.Module, __: Any, output: Tensor) -> Tensor:
        need(isinstance(output, Tensor), "its MLP gives more than the hidden states")
        rows, width, size = shapes.pop()
        return (
            output.new_zeros(rows * width, size).index_copy_(0, positions, output[0]).view(rows, width, size)
        )

    with mlp.register_forward_pre_hook(pick), mlp.register_forward_hook(spread):
        yield


@contextmanager
def sparse_tied_lookups(model: Any) -> Iterator[None]:
    """Add the embedding's gradient row by row to that of the LM head which shares its weight.

    The LM head must take part in the loss, or the sum would stay sparse. The dense way fills and adds a
    second vocabulary × width tensor. On a GPU that is cheap, and the sparse sum would not repeat exactly.
    """
    weight = model.get_output_embeddings().weight
    wanted = weight.is_cpu and weight.requires_grad and torch.is_grad_enabled()
    tied = [
        layer
        for layer in (model.modules() if wanted else ())
        if isinstance(layer, nn.Embedding) and layer.weight is weight and not layer.sparse
    ]
    try:
        for layer in tied:
            layer.sparse = True
        yield
    finally:
        for layer in tied:
            layer.sparse = False
