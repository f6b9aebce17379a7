"""Ragged rows of token ids as padded tensors."""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn.functional import pad
from torch.nn.utils.rnn import pad_sequence

Ids = Sequence[int]


def pad_right(rows: Sequence[Ids], value: int = 0) -> Tensor:
    tensors = [torch.tensor(row, dtype=torch.long) for row in rows]
    return pad_sequence(tensors, batch_first=True, padding_value=value)


def padded_inputs(rows: Sequence[Ids], device: torch.device, pad_id: int | None = 0) -> dict[str, Tensor]:
    mask = pad_right([[1] * len(row) for row in rows])
    return {"input_ids": pad_right(rows, pad_id or 0).to(device), "attention_mask": mask.to(device)}


def stack_rows(parts: Sequence[Tensor]) -> Tensor:
    """Join [n, t] tensors of different widths into one [N, T], padded with zeros on the right."""
    width = max(part.shape[1] for part in parts)
    return torch.cat([pad(part, (0, width - part.shape[1])) for part in parts])
