"""Running a model over ragged rows in several passes, with little padding and bounded memory."""

from collections.abc import Callable, Sequence
from typing import TypeVar

import torch
from torch import Tensor

from lit_rlhf.functional.padding import upload

Row = TypeVar("Row")
TOKENS_PER_PASS = 4096
# On a CPU, this much padding costs about what another pass does.
_PADDING_PER_PASS = {"cpu": 128}


def in_passes(
    run: Callable[[list[Row]], Tensor],
    rows: Sequence[Row],
    lengths: Sequence[int],
    device: torch.device,
    *,
    groups: Sequence[int] | None = None,
    tokens_per_pass: int = TOKENS_PER_PASS,
) -> Tensor:
    """`run(rows)` [N, …], computed on rows of like length at a time, in the rows' own order.

    Give `groups` where `run` packs instead of padding: rows of one group are then kept together.
    """
    order = sorted(range(len(rows)), key=(lengths if groups is None else groups).__getitem__)
    passes: list[list[Row]] = [[]]
    tokens = 0
    for index in order:
        padding = len(passes[-1]) * lengths[index] - tokens if groups is None else 0
        if passes[-1] and (
            tokens + lengths[index] > tokens_per_pass
            or padding > _PADDING_PER_PASS.get(device.type, tokens_per_pass)
        ):
            passes.append([])
            tokens = 0
        passes[-1].append(rows[index])
        tokens += lengths[index]
    return torch.cat([run(part) for part in passes])[upload(torch.tensor(order).argsort(), device)]
