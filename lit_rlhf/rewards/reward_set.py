"""All the rewards of a run, called together."""

import logging
from collections import Counter
from collections.abc import Collection, Sequence
from dataclasses import replace
from itertools import count
from typing import Any

import torch

from lit_rlhf.common import UserError, as_list, counted, require
from lit_rlhf.models.loading.sources import Sources
from lit_rlhf.records import Example, cell
from lit_rlhf.records.conversations import Transcript
from lit_rlhf.records.rollout import DenseReward, Scores
from lit_rlhf.rewards.attempts import attempt_all
from lit_rlhf.rewards.builtin import BuiltIn
from lit_rlhf.rewards.calling import Rows, TrainerState, require_columns
from lit_rlhf.rewards.pool import ModelPool
from lit_rlhf.rewards.process_state import ProcessState
from lit_rlhf.rewards.reward import from_spec
from lit_rlhf.rewards.watchdog import Watchdog

log = logging.getLogger("lit_rlhf")

_BATCHES_WITHOUT_A_SCORE = 3


class RewardSet:
    def __init__(self, rewards: Any) -> None:
        self.process_state = ProcessState()
        with self.process_state.lent(tuning=False):  # importing and making them runs their code too
            self.rewards = [from_spec(spec) for spec in as_list(rewards)]
        require(
            self.rewards, "There is no reward. Set `rewards` to a built-in, a reward model or a function."
        )
        require(
            any(reward.weight for reward in self.rewards), "Every reward has weight 0, so none would train."
        )
        for index, reward in enumerate(self.rewards):
            if reward.name in self.names[:index]:
                numbered = (f"{reward.name}_{number}" for number in count(2))
                self.rewards[index] = replace(reward, name=next(n for n in numbered if n not in self.names))
        self.columns: list[str] = []
        self.pool = ModelPool()
        self._scoreless: Counter[str] = Counter()  # batches in a row

    @property
    def names(self) -> list[str]:
        return [reward.name for reward in self.rewards]

    @property
    def weights(self) -> tuple[float, ...]:
        return tuple(float(reward.weight) for reward in self.rewards)

    def use_columns(self, columns: Collection[str], provided: Collection[str] = ()) -> None:
        """`columns` are all that the data has, in every spelling. A row without one gives None for it."""
        for reward in self.rewards:
            require_columns(reward, [*columns, *provided])
        self.columns = list(columns)

    def load(self, sources: Sources, device: torch.device) -> None:
        built_ins = [reward.function for reward in self.rewards if isinstance(reward.function, BuiltIn)]
        for name in (name for built_in in built_ins for name in built_in.model_names()):
            sources.resolve(name)
        self.pool = ModelPool(sources, device, self.pool.models)
        for built_in in built_ins:
            built_in.prepare(self.pool)

    def check(self, examples: Sequence[Example]) -> None:
        """Raise now what a built-in would raise on meeting one of these rows."""
        for reward in self.rewards:
            if isinstance(built_in := reward.function, BuiltIn):
                columns = ([cell(example.columns, name) for example in examples] for name in built_in.needs())
                try:
                    built_in.check([example.prompt for example in examples], *columns)
                except UserError as error:
                    raise UserError(f"The reward {reward.name} cannot take it: {error}") from error

    def score(
        self,
        examples: Sequence[Example],
        texts: Sequence[str],
        ids: Sequence[list[int]],
        state: TrainerState,
        first: int = 0,
        watchdog: Watchdog | None = None,
        environments: list[Any] | None = None,
    ) -> Scores:
        """Score one response an example. `first` is the first one's number in the whole batch."""
        if not texts:
            return Scores(self.names, torch.zeros(0, len(self.rewards), dtype=torch.float64))
        prompts = [example.prompt for example in examples]
        data: dict[str, Any] = {
            name: [cell(each.columns, name) for each in examples] for name in self.columns
        }
        data |= {"prompts": prompts, "completion_ids": list(ids), "trainer_state": state}
        data["completions"] = [
            text.messages
            if isinstance(text, Transcript)
            else text
            if isinstance(prompt, str)
            else [{"role": "assistant", "content": text}]
            for prompt, text in zip(prompts, texts, strict=True)
        ]
        data |= {} if environments is None else {"environments": environments}
        watchdog = watchdog or Watchdog()
        with watchdog.watching(), self.process_state.lent():
            attempts = attempt_all(
                self.rewards,
                Rows(prompts, texts, first, data["completions"], ids),
                data,
                self.pool.device,
                watchdog,
            )

        columns: list[torch.Tensor] = []
        costs = {}
        metrics: dict[str, list[float]] = {}
        extras: list[dict[str, Any]] = [{} for _ in texts]
        dense: list[dict[int, DenseReward]] = [{} for _ in texts]
        for reward, (*earlier, last) in zip(self.rewards, attempts, strict=True):
            column = torch.tensor(last.scores, dtype=torch.float64)
            for row, each in last.dense.items():
                dense[row][len(columns)] = each
            if reward.transform is not None:
                require(
                    not last.dense,
                    f"The reward {reward.name} scores tokens, spans or turns, so it takes no transform.",
                )
                column = column.sigmoid() if reward.transform == "sigmoid" else column.clamp(0, 1)
            columns.append(column)
            for name, logged in last.metrics.items():
                metrics.setdefault(name, []).extend(logged)
            for row, extra in enumerate(extras):
                extra |= {name: values[row] for name, values in last.extras.items()}
            costs[f"failures/{reward.name}"] = len(earlier) + float(any(last.failed))
            costs[f"retries/{reward.name}"] = len(earlier)
            costs[f"time/reward/{reward.name}"] = last.start + last.seconds - [*earlier, last][0].start
            if last.error is not None:
                cause = str(last.error).splitlines()[0]
                log.warning(
                    f"{cause} (on_error is skip: {counted(sum(last.failed), 'response')} left without it)"
                )
        failed = torch.tensor([each[-1].failed for each in attempts]).T
        return Scores(self.names, torch.stack(columns, 1), metrics, extras, failed, costs, dense)

    def warn_of_missing(self, scores: Scores) -> None:
        """Once each time that a reward falls silent."""
        for name, absent in zip(self.names, scores.values.isnan().all(0).tolist(), strict=True):
            self._scoreless[name] = self._scoreless[name] + 1 if absent else 0
            if self._scoreless[name] == _BATCHES_WITHOUT_A_SCORE:
                log.warning(
                    f"The reward {name} has given no score in {_BATCHES_WITHOUT_A_SCORE} batches in a row, so "
                    "nothing is learned from it. It fails, or returns None for every response."
                )
