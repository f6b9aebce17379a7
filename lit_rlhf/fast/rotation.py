"""The rotary embedding in one kernel, in place of a dozen tensor operations a layer.

Attention layers call a function of their own Python module for it, which all models of that class share. So that
function is wrapped once, and the wrapper acts only on angles that one of our models has marked.
"""

import inspect
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor, nn

from lit_rlhf.fast.native.layers import rotated
from lit_rlhf.fast.native.library import serves

_FUNCTION, _MARK = "apply_rotary_pos_emb", "lit_rlhf_fuses"


def fuse_rotation(model: nn.Module) -> None:
    for kind in {type(layer) for layer in model.modules()}:
        names = getattr(inspect.unwrap(kind.forward), "__globals__", {})
        own = names.get(_FUNCTION)
        if callable(own) and not isinstance(own, _Fused) and _turns_halves(own):
            names[_FUNCTION] = _Fused(own)
    for layer in model.modules():
        if type(layer).__name__.endswith("RotaryEmbedding") and _mark not in layer._forward_hooks.values():
            layer.register_forward_hook(_mark)


def _mark(_: nn.Module, __: Any, angles: Any) -> None:
    if not torch.compiler.is_compiling() and isinstance(angles, tuple) and isinstance(angles[0], Tensor):
        setattr(angles[0], _MARK, True)


@torch.no_grad()
def _turns_halves(function: Callable[..., Any]) -> bool:
    """Whether it computes what `rotated` does. Some models pair neighbouring entries instead."""
    values = torch.arange(5 * 2 * 3 * 3 * 8, dtype=torch.float32, device="cpu").sin()
    query, key, cos, sin, _ = values.view(5, 2, 3, 3, 8)
    cos, sin = cos[:, 0], sin[:, 0]
    # It may take other arguments.
    with suppress(TypeError, ValueError, RuntimeError, IndexError, AttributeError):
        found = torch.stack(function(query, key, cos, sin))
        return serves(query) and torch.allclose(
            found, torch.stack([rotated(each, cos, sin) for each in (query, key)]), atol=1e-6
        )
    return False


class _Fused:
    def __init__(self, own: Callable[..., Any]) -> None:
        self.own = self.__wrapped__ = own

    def __call__(self, *arguments: Any, **options: Any) -> Any:
        if torch.compiler.is_compiling() or options or len(arguments) != 4 or not _fits(*arguments):
            return self.own(*arguments, **options)
        query, key, cos, sin = arguments
        return rotated(query, cos, sin), rotated(key, cos, sin)


def _fits(query: Tensor, key: Tensor, cos: Tensor, sin: Tensor) -> bool:
    if not (hasattr(cos, _MARK) and serves(query, key, cos, sin) and query.dim() == key.dim() == 4):
        return False
    rows, _, length, width = query.shape
    return (
        cos.shape == sin.shape
        and cos.shape in ((rows, length, width), (1, length, width))
        and (len(key), *key.shape[2:]) == (rows, length, width)
        and not (width % 2 or cos.requires_grad)
    )
