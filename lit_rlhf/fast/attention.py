"""Letting attention take the flash kernels, which accept no mask."""

from typing import Any

import torch
from torch import Tensor
from transformers.cache_utils import Cache, DynamicLayer
from transformers.modeling_outputs import CausalLMOutputWithPast

# The argument and the output that hold the KV cache. transformers has renamed them.
CACHE = "cache" if "cache" in CausalLMOutputWithPast.__dataclass_fields__ else "past_key_values"


class _Forgetful(DynamicLayer):
    def update(self, key_states: Tensor, value_states: Tensor, *_: Any, **__: Any) -> tuple[Tensor, Tensor]:
        return key_states, value_states


def unmasked(inputs: dict[str, Any], *, plain_layers: bool) -> dict[str, Any]:
    """Inputs for rows that are padded on the right, where causal attention never sees the padding.

    Given neither a mask nor a cache, transformers asks the device whether the rows are packed. For a model with
    `plain_layers`, a cache that keeps nothing spares that wait.
    """
    cache = {CACHE: Cache(layer_class_to_replicate=_Forgetful)} if plain_layers else {}
    return {"input_ids": inputs["input_ids"], **cache}


def skip_padding_check(model: Any) -> None:
    """Given no mask, some models wait for the device to look for padding, and warn of it."""
    model.base_model.warn_if_padding_and_no_attention_mask = _nothing


def _nothing(*_: Any) -> None:
    pass


def avoid_cudnn_attention() -> None:
    """torch picks it for masked rows on an H100, where it plans anew for each shape and has given NaN gradients."""
    torch.backends.cuda.enable_cudnn_sdp(False)
