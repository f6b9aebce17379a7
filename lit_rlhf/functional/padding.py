"""Ragged rows of token ids as padded tensors."""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn.functional import pad
from torch.nn.utils.rnn import pad_sequence

Ids = Sequence[int]


def pad_right(rows: Sequence[Sequence[float]], value: int = 0, dtype: torch.dtype = torch.long) -> Tensor:
    tensors = [torch.tensor(row, dtype=dtype) for row in rows]
    return pad_sequence(tensors, batch_first=True, padding_value=value)


def upload(tensor: Tensor, device: torch.device) -> Tensor:
    """A plain copy to a GPU would first wait for all the work that is queued there."""
    return tensor.to(device, non_blocking=device.type == "cuda")


def places_in(mask: Tensor, device: torch.device) -> Tensor:
    """The flat positions [M] at which a mask on the CPU holds. Indexing by the mask would wait for the device."""
    return upload(mask.flatten().nonzero()[:, 0], device)


def spread(flat: Tensor, places: Tensor, shape: torch.Size) -> Tensor:
    """flat [M, …] at its flat `places` [M] in a tensor of zeros [N, T, …]."""
    return flat.new_zeros(*shape, *flat.shape[1:]).index_put((places // shape[1], places % shape[1]), flat)


def padded_inputs(rows: Sequence[Ids], device: torch.device, pad_id: int | None = 0) -> dict[str, Tensor]:
    mask = pad_right([[1] * len(row) for row in rows])
    return {"input_ids": upload(pad_right(rows, pad_id or 0), device), "attention_mask": upload(mask, device)}


def stack_rows(parts: Sequence[Tensor]) -> Tensor:
    """Join [n, t] tensors of different widths into one [N, T], padded with zeros on the right."""
    width = max(part.shape[1] for part in parts)
    return torch.cat([pad(part, (0, width - part.shape[1])) for part in parts])
