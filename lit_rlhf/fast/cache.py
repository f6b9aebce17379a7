"""A KV cache that grows in place. transformers' own copies all that it holds for each new token."""

from typing import Any

from torch import Tensor
from transformers.cache_utils import DynamicLayer

from lit_rlhf.fast.switch import is_enabled

_SPARE_TOKENS = 32


class GrowingLayer(DynamicLayer):
    """`keys` and `values` [B, heads, L, D] are the first L positions of larger tensors."""

    def __init__(self, filled: Any) -> None:
        self.__dict__.update(filled.__dict__)
        self._room: list[Tensor] = [filled.keys, filled.values]

    def update(self, key_states: Tensor, value_states: Tensor, *_: Any, **__: Any) -> tuple[Tensor, Tensor]:
        start = self.get_seq_length()
        end = start + key_states.shape[2]
        for index, new in enumerate((key_states, value_states)):
            room = self._room[index]
            if end > room.shape[2]:
                self._room[index] = room.new_empty(*room.shape[:2], end + _SPARE_TOKENS, room.shape[3])
                self._room[index][:, :, :start] = room[:, :, :start]
            self._room[index][:, :, start:end] = new
        return self._expose(end)

    def reorder_cache(self, beam_idx: Tensor) -> None:
        self._room = [room.index_select(0, beam_idx) for room in self._room]
        self._expose(self.get_seq_length())

    def _expose(self, length: int) -> tuple[Tensor, Tensor]:
        self.keys, self.values = (room[:, :, :length] for room in self._room)
        return self.keys, self.values


def grow_in_place(model: Any, cache: Any) -> None:
    """Convert the plain layers of a cache that has read its prompts. Windows and recurrent states stay."""
    layers = getattr(getattr(cache, "self_attention_cache", cache), "layers", [])
    for index, layer in enumerate(layers if is_enabled(model) else []):
        if type(layer) is DynamicLayer and layer.get_seq_length():
            layers[index] = GrowingLayer(layer)
