"""All the rewards of a run, called together."""

import asyncio
import inspect
import os
import threading
from collections.abc import Collection, Sequence
from concurrent.futures import Future
from copy import deepcopy
from dataclasses import replace
from functools import cache
from itertools import count
from typing import Any

import torch

from lit_rlhf.common import as_list, require
from lit_rlhf.models.loading.sources import Sources
from lit_rlhf.records import Example, cell
from lit_rlhf.records.rollout import Scores
from lit_rlhf.rewards.builtin import BuiltIn
from lit_rlhf.rewards.calling import TrainerState, accepted, blaming, checked, is_async, require_columns
from lit_rlhf.rewards.pool import ModelPool
from lit_rlhf.rewards.reward import from_spec


@cache
def _event_loop(process: int) -> asyncio.AbstractEventLoop:
    """One loop for the life of a process, as async clients bind to the loop that first uses them."""
    loop = asyncio.new_event_loop()
    threading.Thread(target=loop.run_forever, daemon=True).start()
    return loop


class RewardSet:
    def __init__(self, rewards: Any) -> None:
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

    @property
    def names(self) -> list[str]:
        return [reward.name for reward in self.rewards]

    @property
    def weights(self) -> tuple[float, ...]:
        return tuple(float(reward.weight) for reward in self.rewards)

    def use_columns(self, columns: Collection[str]) -> None:
        """`columns` are all that the data has, in every spelling. A row without one gives None for it."""
        for reward in self.rewards:
            require_columns(reward, columns)
        self.columns = list(columns)

    def load(self, sources: Sources, device: torch.device) -> None:
        built_ins = [reward.function for reward in self.rewards if isinstance(reward.function, BuiltIn)]
        for name in (name for built_in in built_ins for name in built_in.model_names()):
            sources.resolve(name)
        self.pool = ModelPool(sources, device, self.pool.models)
        for built_in in built_ins:
            built_in.prepare(self.pool)

    def score(
        self,
        examples: Sequence[Example],
        texts: Sequence[str],
        ids: Sequence[list[int]],
        state: TrainerState,
        first: int = 0,
    ) -> Scores:
        """Score one response an example. `async` rewards run while the others do."""
        metrics: dict[str, list[float]] = {}
        extras: list[dict[str, Any]] = [{} for _ in texts]
        if not texts:
            return Scores(self.names, torch.zeros(0, len(self.rewards), dtype=torch.float64))

        def log_metric(name: str, value: float) -> None:
            metrics.setdefault(name, []).append(float(value))

        def log_extra(column: str, values: Sequence[Any]) -> None:
            require(
                len(values) == len(texts), f"log_extra got {len(values)} values for {len(texts)} completions."
            )
            for extra, value in zip(
                extras, values.tolist() if hasattr(values, "tolist") else values, strict=True
            ):
                extra[column] = value

        prompts = [example.prompt for example in examples]
        data = {name: [cell(example.columns, name) for example in examples] for name in self.columns}
        data["prompts"], data["completion_ids"] = prompts, list(ids)
        data["completions"] = [
            text if isinstance(prompt, str) else [{"role": "assistant", "content": text}]
            for prompt, text in zip(prompts, texts, strict=True)
        ]
        hooks = {"trainer_state": state, "log_metric": log_metric, "log_extra": log_extra}

        def call(index: int) -> Any:
            reward = self.rewards[index]
            # A function gets copies, so that it cannot change the data or what the next reward sees.
            own = data if isinstance(reward.function, BuiltIn) else deepcopy(accepted(reward, data))
            with blaming(reward), torch.no_grad(), torch.autocast(self.pool.device.type, enabled=False):
                return reward.function(**{**own, **accepted(reward, hooks)})

        results: dict[int, Any] = {}
        pending: dict[int, Future[Any]] = {}
        try:
            for index in sorted(range(len(self.rewards)), key=lambda each: not is_async(self.rewards[each])):
                results[index] = result = call(index)
                if inspect.iscoroutine(result):
                    pending[index] = asyncio.run_coroutine_threadsafe(result, _event_loop(os.getpid()))
            for index, future in pending.items():
                with blaming(self.rewards[index]):
                    results[index] = future.result()
        finally:
            for future in pending.values():
                future.cancel()
        columns = []
        for index, reward in enumerate(self.rewards):
            column = torch.tensor(checked(reward, results[index], prompts, texts, first), dtype=torch.float64)
            if reward.transform is not None:
                column = column.sigmoid() if reward.transform == "sigmoid" else column.clamp(0, 1)
            columns.append(column)
        return Scores(self.names, torch.stack(columns, 1), metrics, extras)
