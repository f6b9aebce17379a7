"""Micro-batches, for gradient accumulation and for passes without gradients."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import TypeVar

from lit_rlhf.training.ranks import MicroBatch, Ranks

T = TypeVar("T")


@dataclass
class MicroBatcher:
    """Shares rows over the ranks, in pieces of at most `size` rows and `tokens` tokens."""

    size: int | None = None
    tokens: int | None = None
    ranks: Ranks = field(default_factory=Ranks)

    def split(
        self, rows: Sequence[int], lengths: Sequence[int], limit: int | None = None
    ) -> list[MicroBatch]:
        """This rank's pieces. `lengths[row]` is a row's tokens, and `limit` replaces `size`."""
        if self.tokens is None:
            return self.ranks.micro_batches(rows, limit or self.size)
        return self.ranks.by_length(rows, lengths, limit or self.size, self.tokens)

    def each_row(
        self, work: Callable[[list[int]], Iterable[T]], lengths: Sequence[int], limit: int
    ) -> list[T]:
        """`work`'s result for every row, in order and on every rank."""
        pieces = self.split(range(len(lengths)), lengths, limit)
        parts = self.ranks.over(lambda rows: dict(zip(rows, work(rows), strict=True)), pieces)
        results = {row: result for part in parts for row, result in part.items()}
        return [results[row] for row in range(len(lengths))]
