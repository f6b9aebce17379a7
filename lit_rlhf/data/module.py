"""What the data modules share: reading, splitting by prompt, and the order of batches."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from contextlib import closing, suppress
from dataclasses import replace
from itertools import islice
from pathlib import Path
from typing import Any

from lightning import LightningDataModule

from lit_rlhf.common import Count, NonNegative, UserError, Whole, check_options, counted, require
from lit_rlhf.common.seeding import permutation, run_seed
from lit_rlhf.data.checking import Check, refused
from lit_rlhf.data.order import StepBatches
from lit_rlhf.data.reading import HOW_TO_SKIP, ReadOptions
from lit_rlhf.data.result import ReadResult, fingerprint_of
from lit_rlhf.data.rules import NEWEST, reading_by
from lit_rlhf.data.split import prompt_key, split_by_prompt
from lit_rlhf.training.ranks import Ranks, ranks_of

_RULES = "the rules by which the data is read"
_SPLIT = "the split (data.val_size, data.test_size)"


class SplitDataModule(LightningDataModule, ABC):
    def __init__(
        self,
        path: list[Any] | str | Path,
        *,
        val_path: list[Any] | str | Path | None = None,
        test_path: list[Any] | str | Path | None = None,
        batch_size: Count = 32,
        val_size: Whole | NonNegative = 128,
        test_size: Whole | NonNegative = 0,
        num_train: Count | None = None,
        split_seed: int = 0,
        shuffle: bool = True,
        columns: dict[str, Any] | None = None,
        convert: str | Callable[..., Any] | None = None,
        skip_bad_rows: bool = False,
        file_options: dict[str, Any] | None = None,
        accept_changes: bool = False,
    ) -> None:
        """Rows from a file, split into training, validation and test rows.

        Args:
            path: A file, an fsspec URL, a Hugging Face dataset, or the rows themselves.
            val_path: Validation rows. Default: split off `path`.
            test_path: Test rows. Default: split off `path`.
            batch_size: Rows per iteration, over all devices. An epoch's last batch may be short.
            val_size: Prompts to hold out for validation: a count, or a share below 1.
            test_size: Prompts to hold out for testing: a count, or a share below 1.
            num_train: Train on only this many rows, drawn by `split_seed`.
            split_seed: Seeds the split, so that runs with different seeds validate on the same rows.
            shuffle: Draw a new order each epoch.
            columns: Where the parts of a record are, for a layout that is not recognised.
            convert: Your function from a row to its records.
            skip_bad_rows: Count broken rows and go on.
            file_options: Settles an ambiguous file: its delimiter, header, encoding and the like.
            accept_changes: Resume although rows have been mended, added or removed since the checkpoint.
        """
        super().__init__()
        check_options(SplitDataModule, locals())
        self.sources = {"train": path, "val": val_path, "test": test_path}
        self.batch_size, self.val_size, self.test_size = batch_size, val_size, test_size
        self.num_train, self.split_seed, self.shuffle = num_train, split_seed, shuffle
        self.read_options = ReadOptions(columns, convert, skip_bad_rows, file_options)
        self.splits: dict[str, list[Any]] = {}
        self.summaries: list[str] = []
        self.notices: list[str] = []  # of what a row holds and training would not use
        self.accept_changes = accept_changes
        self._readings: list[ReadResult[Any]] = []
        self._fingerprints: dict[str, str] = {}
        self._rules = NEWEST
        self._trainable_rows = 0  # before num_train, which would hide a change of the split

    @abstractmethod
    def _read(self, source: Any, options: ReadOptions) -> ReadResult[Any]: ...

    def setup(self, stage: str | None = None) -> None:
        if not self.splits and stage != "predict":
            # Through the ranks, so that all stop with the message if one node lacks a file.
            (ranks_of(self.trainer) if self.trainer else Ranks()).gather(self._read_splits)

    def _read_all(self, rules: int) -> dict[str, ReadResult[Any]]:
        require(self.sources["train"] is not None, "There is no data. Set data.path.")
        with reading_by(rules):
            return {
                split: self._read(source, replace(self.read_options, part=split))
                for split, source in self.sources.items()
                if source is not None
            }

    def _read_as_begun(self, identity: dict[str, Any] | None) -> tuple[dict[str, ReadResult[Any]], list[str]]:
        """By the newest rules, unless those change the rows of a run that is resumed. Then also says how."""
        rules = NEWEST if identity is None else identity.get(_RULES, 1)
        then: dict[str, ReadResult[Any]] = {}
        if identity is None or rules == NEWEST:
            return self._read_all(NEWEST), []
        with suppress(UserError):
            then = self._read_all(rules)
        if not then or then["train"].fingerprint != identity["the data"][0]:
            return self._read_all(NEWEST), []
        try:
            now = self._read_all(NEWEST)
            changes = [change for split in then if (change := then[split].difference_from(now[split]))]
        except UserError as error:
            changes = [f"it refuses the file: {str(error).removesuffix(HOW_TO_SKIP).strip(' .')}"]
        if not changes:
            return now, []
        self._rules = rules
        return then, [
            f"This release reads the data otherwise than the one that began the run: {'; '.join(changes)}. The run "
            "keeps its rows as they were. To train on the new reading, start a new run with --model.pretrained."
        ]

    def _read_splits(self) -> None:
        module = self.trainer and self.trainer.lightning_module
        resumed = getattr(module, "resumed", None)
        readings, changes = self._read_as_begun(resumed["identity"] if resumed else None)
        self._readings = list(readings.values())
        self.summaries = [reading.summary() for reading in readings.values()]
        rewards = not readings["train"].holds_labels and getattr(module, "has_rewards", True)
        self.notices = changes + [
            line for each in readings.values() for line in each.notices(rewards=rewards)
        ]
        self._fingerprints = {split: reading.fingerprint for split, reading in readings.items()}
        self.summaries += [
            f"Warning: data.{split}_path holds the same rows as data.path."
            for split in ("val", "test")
            if self._fingerprints.get(split) == self._fingerprints["train"]
        ]
        sizes = (0 if "val" in readings else self.val_size, 0 if "test" in readings else self.test_size)
        train, val, test = split_by_prompt(readings.pop("train").records, *sizes, self.split_seed)
        tested = len({prompt_key(record.prompt) for record in test})
        if 1 <= sizes[1] > tested:
            self.summaries.append(
                f"data.test_size is {sizes[1]:,.0f}, but a count takes at most a fifth of the prompts, with "
                f"val_size, so the test has {tested:,}. A share, such as 0.3, is never cut."
            )
        self._trainable_rows = len(train)
        if self.num_train is not None:
            train = [
                train[index] for index in sorted(permutation(len(train), self.split_seed)[: self.num_train])
            ]
        given = {split: reading.records for split, reading in readings.items()}
        self.splits = {"train": train, "val": val, "test": test, **given}

    def check_rows(self, check: Check, ranks: Ranks) -> bool:
        """Stop at the first row that `check` refuses or, with `skip_bad_rows`, drop them. Returns whether any went."""
        records = [each for split in self.splits.values() for each in split]
        skips = self.read_options.skip_bad_rows

        def own() -> list[tuple[int, str]]:
            share = ranks.share(range(len(records)))
            with closing(refused([records[index] for index in share], check, show=ranks.rank == 0)) as found:
                return [(share[index], problem) for index, problem in islice(found, None if skips else 1)]

        if not (problems := dict(each for part in ranks.gather(own) for each in part)):
            return False
        first = min(problems)
        place = next(filter(None, (each.place_of(records[first]) for each in self._readings)), "A row")
        problem, bad = f"{place}: {problems[first].rstrip('.')}.", {id(records[index]) for index in problems}
        require(skips, f"{problem} {HOW_TO_SKIP}")
        for split in self.splits.values():
            split[:] = [record for record in split if id(record) not in bad]
        require(self.splits["train"], f"No row can be used. {problem}")
        self.summaries.append(
            f"Skipped {counted(len(bad), 'row')} that the model or a reward refuses. {problem}"
        )
        return True

    @property
    def validation_fingerprint(self) -> str:
        return fingerprint_of(self.splits["val"])

    def accepts_change_from(self, trained_on: dict[str, Any]) -> dict[str, Any]:
        """The entries of `identity` that differ from a checkpoint's because the rows do, if that is allowed."""
        now = self.identity()
        if trained_on["the data"] == now["the data"]:
            return {}
        require(
            self.accept_changes,
            "Cannot resume: the data has changed since the checkpoint was written. To carry on with the rows as they "
            "are now, add --data.accept_changes true.",
        )
        same_split = trained_on[_SPLIT] == now[_SPLIT] or self.sources["val"] is not None
        warning = (
            ""
            if same_split
            else " As their number has too, some that are now held out may have been trained on."
        )
        self.summaries.append(f"The data has changed, and the run carries on with the new rows.{warning}")
        return {name: now[name] for name in ("the data", _SPLIT, _RULES)}

    def identity(self) -> dict[str, Any]:
        """All that decides which rows each step and each validation sees. A resumed run must match it."""
        return {
            "the data": [self._fingerprints["train"], self._fingerprints.get("val")],
            "data.batch_size": self.batch_size,
            "data.num_train": self.num_train,
            "data.split_seed": self.split_seed,
            "data.shuffle": self.shuffle,
            _SPLIT: [self._trainable_rows, len(self.splits["val"])],
            _RULES: self._rules,
        }

    def require_unseen(self, trained_on: dict[str, Any], split: str) -> None:
        """Splitting a run's own data anew would hold out rows that it has learned from or was chosen by."""
        now = self.identity()
        if self.sources[split] is None and trained_on["the data"][0] == now["the data"][0]:
            require(
                all(trained_on[name] == now[name] for name in ("data.split_seed", _SPLIT)),
                f"The checkpoint's run split this data otherwise, so it has seen these {split} rows. "
                f"Keep its val_size, test_size and split_seed, or name other rows with data.{split}_path.",
            )

    def train_dataloader(self) -> StepBatches:
        def step() -> int:
            return self.trainer.global_step if self.trainer else 0

        return StepBatches(self.splits["train"], self.batch_size, run_seed() if self.shuffle else None, step)

    def predict_dataloader(self) -> StepBatches:
        """Every row of `path` in its own order, `batch_size` at a time."""
        return StepBatches(
            self._read(self.sources["train"], self.read_options).records, self.batch_size, None, lambda: 0
        )

    def val_dataloader(self) -> StepBatches:
        return self._whole("val")

    def test_dataloader(self) -> StepBatches:
        return self._whole("test")

    def _whole(self, split: str) -> StepBatches:
        records = self.splits[split]
        require(
            records,
            f"There are no {split} rows. Set data.{split}_path, or data.{split}_size before training.",
        )
        return StepBatches(records, len(records), None, lambda: 0)
