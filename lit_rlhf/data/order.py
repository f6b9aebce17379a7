"""Which records make each step's batch: a function of the seed and the step alone."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

from lit_rlhf.common.seeding import permutation
from lit_rlhf.records import Batch


class StepBatches:
    """The rest of the current epoch, from whatever step the run is at. The last batch may be short."""

    def __init__(
        self, records: Sequence[Any], batch_size: int, seed: int | None, step: Callable[[], int]
    ) -> None:
        """With no seed the records keep their order."""
        self.records = records
        self.batch_size = batch_size
        self.seed = seed
        self.step = step

    def __len__(self) -> int:
        return -(-len(self.records) // self.batch_size)

    def __iter__(self) -> Iterator[Batch]:
        return self.after(self.step())

    def after(self, steps: int) -> Iterator[Batch]:
        epoch, done = divmod(steps, len(self))
        count = len(self.records)
        order = range(count) if self.seed is None else permutation(count, self.seed, "order", epoch)
        for start in range(done * self.batch_size, count, self.batch_size):
            indices = [int(index) for index in order[start : start + self.batch_size]]
            yield Batch([self.records[index] for index in indices], indices)
