"""Labels for a reward model."""

from typing import Any

from lit_rlhf.common import require
from lit_rlhf.data.module import SplitDataModule
from lit_rlhf.data.reading import ReadOptions, ReadResult, read_labels
from lit_rlhf.records import Label


class LabelDataModule(SplitDataModule):
    """Choices, rankings, ratings or comparisons. The kind follows from the data."""

    def _read(self, source: Any, options: ReadOptions) -> ReadResult[Label]:
        return read_labels(source, options)

    def setup(self, stage: str | None = None) -> None:
        super().setup(stage)
        kinds = {split: labels[0].kind for split, labels in self.splits.items() if labels}
        require(
            len(set(kinds.values())) <= 1 or set(kinds.values()) == {"best", "ranking"},
            f"The splits hold different kinds of label: {kinds}. Only best and ranking go together.",
        )
