"""Prompts and demonstrations for the policies."""

import re
from dataclasses import replace
from functools import cached_property
from itertools import islice
from pathlib import Path
from typing import Any

from lit_rlhf.common import Count, check_options, require
from lit_rlhf.data.module import SplitDataModule
from lit_rlhf.data.reading import ReadOptions, ReadResult, read_examples
from lit_rlhf.data.rows import listed
from lit_rlhf.records import Example, cell, column_key
from lit_rlhf.rewards.references import texts_in

_REFERENCE_COLUMNS = ("references", "reference", "summaries", "summary", "target")


class PromptDataModule(SplitDataModule):
    def __init__(
        self,
        path: list[Any] | str | Path,
        *,
        first_words: Count | None = None,
        references: str | None = None,
        **kwargs: Any,
    ) -> None:
        """Prompts, with their responses where a method learns from given ones.

        Args:
            path: A file, an fsspec URL, a Hugging Face dataset, or the rows themselves.
            first_words: Keep only this many words of each plain prompt, to use documents as openings.
            references: The column that `test` compares responses with. Default: one named like `reference`
                or `summaries`, or else the response.
        """
        super().__init__(path, **kwargs)
        check_options(PromptDataModule, locals())
        self.first_words = first_words
        self.references = references
        self._spellings: list[str] = []

    def _read(self, source: Any, options: ReadOptions) -> ReadResult[Example]:
        learns = self.trainer is not None and not self.trainer.predicting
        need_response = learns and getattr(
            self.trainer and self.trainer.lightning_module, "needs_responses", False
        )
        reading = read_examples(source, options, need_response=need_response)
        self._spellings += reading.spellings
        if self.first_words is not None:
            reading.records[:] = [self._opening(example) for example in reading.records]
        return reading

    def _opening(self, example: Example) -> Example:
        if not isinstance(example.prompt, str):
            return example
        ends = [word.end() for word in islice(re.finditer(r"\S+", example.prompt), self.first_words)]
        return replace(example, prompt=example.prompt[: max(ends, default=0)])

    def setup(self, stage: str | None = None) -> None:
        super().setup(stage)
        require(
            self.references is None
            or stage == "predict"
            or {self.references, column_key(self.references)} & {*self.column_names},
            f"data.references names {self.references!r}, but the columns are: {listed(self.column_names)}.",
        )

    @cached_property
    def column_names(self) -> list[str]:
        """Every column that some row has, besides the prompt: by its plain name, and as the file spells it."""
        examples = (example for split in self.splits.values() for example in split)
        names = dict.fromkeys(name for example in examples for name in example.columns)
        return list(names | dict.fromkeys(name for name in self._spellings if column_key(name) in names))

    def references_of(self, example: Example) -> list[str]:
        """What `test` compares a response with. A row may have none."""
        if self.references is not None:
            return texts_in(cell(example.columns, self.references))
        cells = (*(example.columns.get(name) for name in _REFERENCE_COLUMNS), example.response)
        return next(filter(None, map(texts_in, cells)), [])
