"""Micro-batches, for gradient accumulation and for passes without gradients."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import TypeVar

from lit_rlhf.common.seeding import permutation
from lit_rlhf.training.memory import Budgets
from lit_rlhf.training.ranks import MicroBatch, Ranks, even_split

T = TypeVar("T")


@dataclass(frozen=True)
class MicroBatcher:
    """Shares rows over the ranks, in pieces of at most `size` rows and `tokens` tokens."""

    size: int | None = None
    tokens: int | None = None
    ranks: Ranks = field(default_factory=Ranks)
    budgets: Budgets | None = None  # what fits the device
    keeps_order: bool = False  # for a model that reads no padding, and a shared prompt once in each piece

    @property
    def update_tokens(self) -> int | None:
        """The user's `micro_batch_tokens`, or else what fits."""
        return self.tokens or (self.budgets.update if self.budgets else None)

    def split(self, rows: Sequence[int], lengths: Sequence[int]) -> list[MicroBatch]:
        """This rank's pieces for a pass with gradients. `lengths[row]` is a row's tokens."""
        return self._split(rows, lengths, self.size, self.update_tokens)

    def split_for_scoring(self, lengths: Sequence[int], limit: int) -> list[MicroBatch]:
        """A pass without gradients saves no activations, so under a budget it takes several times the tokens."""
        if self.budgets is None or self.ranks.device.type == "cpu":  # where larger pieces are no faster
            limit = min(limit, self.size or limit)
        tokens = self.budgets and min(self.budgets.scoring, 8 * (self.tokens or self.budgets.scoring))
        return self._split(range(len(lengths)), lengths, limit, tokens or self.tokens)

    def _split(
        self, rows: Sequence[int], lengths: Sequence[int], size: int | None, tokens: int | None
    ) -> list[MicroBatch]:
        """Rows stay in order while they fit, as neighbours share a prompt. Otherwise sorting may save padding."""
        most_rows = min(size or len(rows), -(-len(rows) // self.ranks.size))
        if tokens is None or most_rows * max(lengths[row] for row in rows) <= tokens:
            return self.ranks.micro_batches(rows, size)
        return self.ranks.within_tokens(rows, lengths, size, tokens, sort=not self.keeps_order)

    def each_row(
        self, work: Callable[[list[int]], Iterable[T]], lengths: Sequence[int], limit: int
    ) -> list[T]:
        """`work`'s result for every row, in order and on every rank."""
        pieces = self.split_for_scoring(lengths, limit)
        parts = self.ranks.over(lambda rows: dict(zip(rows, work(rows), strict=True)), pieces)
        results = {row: result for part in parts for row, result in part.items()}
        return [results[row] for row in range(len(lengths))]


def shuffled_minibatches(
    rows: Sequence[int], epochs: int, count: int, seed: int, step: int
) -> list[list[int]]:
    """For each epoch in turn, `rows` in a new order and in `count` parts."""
    orders = (
        [rows[at] for at in permutation(len(rows), seed, "minibatch", step, epoch)] for epoch in range(epochs)
    )
    return [part for order in orders for part in even_split(order, count) if part]
