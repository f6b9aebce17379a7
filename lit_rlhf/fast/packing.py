"""Running a decoder over ragged continuations of shared prefixes.

Packed, a prefix appears once with its continuations after it, and an attention mask lets each continuation
see only the prefix and itself. That spares both the padding and the repeated prefixes, in one forward pass.
"""

import heapq
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from lit_rlhf.fast.attention import skip_padding_check, unmasked
from lit_rlhf.fast.head import trunk_of
from lit_rlhf.fast.rotary import rotate_each_row_alone
from lit_rlhf.fast.switch import need, takes, trial
from lit_rlhf.functional.padding import Ids, padded_inputs, upload

# Attention costs the square of a row's width, so rows are filled only to where that is still negligible.
_ROW_WIDTH = 192
# At this width attention takes about as long as the rest of a layer.
_ATTENTION_BREAK_EVEN = 2000
# A mask rules out flash attention, so packing must save at least this share of the tokens.
_MIN_SAVING, _MIN_SAVING_ON_DEVICE = 0.08, 0.3


class ModelInputs(NamedTuple):
    inputs: dict[str, Tensor]
    # For each sequence in turn: the flat positions of its prefix's last token and of its continuation.
    positions: Tensor


class Packing(NamedTuple):
    rows: list[list[list[int]]]  # of groups of sequence numbers; a group shares one prefix
    width: int


def padded(
    prefixes: Sequence[Ids], continuations: Sequence[Ids], device: torch.device, unscored: int = 0
) -> ModelInputs:
    """One sequence a row, padded on the right, which every causal model reads correctly.

    A row's last `unscored` tokens are read, but are not among the positions.
    """
    rows = [[*prefix, *rest] for prefix, rest in zip(prefixes, continuations, strict=True)]
    width = max(map(len, rows))
    positions = [
        index * width + position
        for index, (row, prefix) in enumerate(zip(rows, prefixes, strict=True))
        for position in range(len(prefix) - 1, len(row) - unscored)
    ]
    return ModelInputs(padded_inputs(rows, device), upload(torch.tensor(positions), device))


def _arrange(prefixes: Sequence[Ids], continuations: Sequence[Ids]) -> Packing:
    groups: list[list[int]] = []
    sizes: list[int] = []
    open_group: dict[tuple[int, ...], int] = {}
    for index, (prefix, rest) in enumerate(zip(prefixes, continuations, strict=True)):
        group = open_group.get(tuple(prefix))
        if group is None or sizes[group] + len(rest) > max(2 * _ROW_WIDTH, 4 * len(prefix)):
            group = open_group[tuple(prefix)] = len(groups)
            groups.append([])
            sizes.append(len(prefix))
        groups[group].append(index)
        sizes[group] += len(rest)
    # Narrow rows spare attention, and wide ones are easier to fill evenly.
    widths = [max(sizes) * times / 4 for times in (4, 5, 6, 8)] + [max(*sizes, _ROW_WIDTH)]
    counts = {
        min(len(groups), max(int(sum(sizes) / width) + extra, 1)) for width in widths for extra in (0, 1)
    }
    return min(
        (_spread(groups, sizes, count) for count in sorted(counts)),
        key=lambda packing: len(packing.rows) * packing.width * (1 + packing.width / _ATTENTION_BREAK_EVEN),
    )


def _spread(groups: list[list[int]], sizes: list[int], count: int) -> Packing:
    """The largest group first, each into the emptiest of `count` rows."""
    rows: list[list[list[int]]] = [[] for _ in range(count)]
    loads = [(0, row) for row in range(count)]
    for group in sorted(range(len(groups)), key=lambda group: -sizes[group]):
        load, row = loads[0]
        rows[row].append(groups[group])
        heapq.heapreplace(loads, (load + sizes[group], row))
    return Packing(rows, max(loads)[0])


def additive_mask(visible: Tensor, model: Any) -> Tensor:
    """Which keys each query sees [B, Q, K], as attention adds it to its scores [B, 1, Q, K]."""
    device = visible.device.type
    dtype = torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else model.dtype
    return torch.zeros_like(visible, dtype=dtype).masked_fill_(~visible, torch.finfo(dtype).min)[:, None]


def _packed(
    model: Any, prefixes: Sequence[Ids], continuations: Sequence[Ids], packing: Packing
) -> ModelInputs:
    (rows, width), device = packing, model.device
    wanted: list[list[int]] = [[] for _ in prefixes]
    # Each token's id, position, group and sequence. A prefix has sequence −1, and padding group −1.
    table = torch.tensor([0, 0, -1, -1]).repeat(len(rows), width, 1)
    for row, groups in enumerate(rows):
        tokens: list[tuple[int, int, int, int]] = []
        for group, members in enumerate(groups):
            prefix = prefixes[members[0]]
            tokens += [(token, position, group, -1) for position, token in enumerate(prefix)]
            prefix_end = row * width + len(tokens) - 1
            for member in members:
                start, rest = row * width + len(tokens), continuations[member]
                wanted[member] = [prefix_end, *range(start, start + len(rest))]
                tokens += [
                    (token, position, group, member) for position, token in enumerate(rest, len(prefix))
                ]
        table[row, : len(tokens)] = torch.tensor(tokens)
    ids, position_ids, group_of, sequence_of = upload(table, device).permute(2, 0, 1).contiguous()
    related = (sequence_of[:, None, :] == -1) | (sequence_of[:, None, :] == sequence_of[:, :, None])
    visible = (related & (group_of[:, None, :] == group_of[:, :, None])).tril()
    inputs = {"input_ids": ids, "position_ids": position_ids, "attention_mask": additive_mask(visible, model)}
    return ModelInputs(
        inputs, upload(torch.tensor([position for each in wanted for position in each]), device)
    )


class Packer:
    """Lays out batches for one decoder: packed where that is right for it and pays, otherwise padded."""

    def __init__(self, model: Any) -> None:
        self.rotary_limit = rotate_each_row_alone(model)
        self.fits = takes(model, "sequence packing", lambda: _check_packing(model))
        self.plain_layers = self.fits
        self.needs_no_mask = takes(
            model, "attention without a mask", lambda: _check_unmasked(model, self.plain_layers)
        )

    def depends_on_length(self, longest: int) -> bool:
        return self.rotary_limit is not None and longest > self.rotary_limit

    def __call__(self, model: Any, prefixes: Sequence[Ids], continuations: Sequence[Ids]) -> ModelInputs:
        longest = max(len(a) + len(b) for a, b in zip(prefixes, continuations, strict=True))
        if self.depends_on_length(longest):
            return padded(prefixes, continuations, model.device)
        if self.fits:
            packing = _arrange(prefixes, continuations)
            saving = _MIN_SAVING if model.device.type == "cpu" else _MIN_SAVING_ON_DEVICE
            if len(packing.rows) * packing.width <= (1 - saving) * len(prefixes) * longest:
                return _packed(model, prefixes, continuations, packing)
        inputs, positions = padded(prefixes, continuations, model.device)
        return ModelInputs(
            unmasked(inputs, plain_layers=self.plain_layers) if self.needs_no_mask else inputs, positions
        )


def need_full_attention(config: Any) -> None:
    """A window shows only on long inputs, so a short trial cannot rule it out."""
    config = config.get_text_config(decoder=True)
    layer_types = getattr(config, "layer_types", None)
    windowed = getattr(config, "sliding_window", None) or getattr(config, "attention_chunk_size", None)
    is_full = set(layer_types) == {"full_attention"} if layer_types else not windowed
    need(is_full, "not all of its layers have full attention")


def _check_packing(model: Any) -> None:
    need(not getattr(model, "_is_stateful", False), "it is recurrent")
    need_full_attention(model.config)
    is_sdpa = model.config.get_text_config()._attn_implementation == "sdpa"
    need(
        is_sdpa and getattr(model, "_supports_attention_backend", False),
        "its attention takes no mask of ours",
    )
    prefixes, continuations = [(1, 2, 3), (1, 2, 3), (3,)], [(2, 1), (0, 3, 2), (1, 1)]

    trial(
        lambda: _hidden(model, *_packed(model, prefixes, continuations, Packing([[[0, 1], [2]]], 11))),
        lambda: _hidden(model, *padded(prefixes, continuations, model.device)),
    )


def _check_unmasked(model: Any, plain_layers: bool) -> None:
    skip_padding_check(model)
    inputs, positions = padded([(1, 2, 3), (3,)], [(2, 1), ()], model.device)
    trial(
        lambda: _hidden(model, unmasked(inputs, plain_layers=plain_layers), positions),
        lambda: _hidden(model, inputs, positions),
    )


def _hidden(model: Any, inputs: dict[str, Tensor], positions: Tensor) -> list[Tensor]:
    return [trunk_of(model)(**inputs, use_cache=False)[0].flatten(0, 1)[positions]]
