"""PPO's offline mode: a fixed corpus of responses in place of sampling."""

from dataclasses import asdict, replace
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from lit_rlhf.modules.policy import Scored
from lit_rlhf.records import Batch
from lit_rlhf.records.rollout import Rollout, Scores, stack_rows

if TYPE_CHECKING:
    from lit_rlhf.modules.ppo import PPOPolicy

_ROWS_AT_ONCE = 1024


class OfflineCorpus:
    """Scores each response once, and refreshes the old log-probabilities and values as each period begins.

    A period is `epochs` passes over the training rows. The cache holds one number per token, never logits.
    """

    def __init__(self, policy: "PPOPolicy", epochs: int, save_periods: bool) -> None:
        self.policy = policy
        self.epochs = epochs
        self.save_periods = save_periods
        self.cache: dict[str, Tensor] = {}

    def identity(self) -> dict[str, Any]:
        """The cache is only good for the same tokens and periods."""
        options = {"epochs": self.epochs, **asdict(self.policy.actor.settings)}
        return {f"model.{name}": value for name, value in options.items()}

    def forget_policy(self) -> None:
        """The weights have jumped, so the old log-probabilities are no longer theirs."""
        self.cache.pop("temperature", None)

    def recall(self, batch: Batch) -> Scored:
        policy = self.policy
        period_steps = self.epochs * policy.steps_per_epoch
        period, done = divmod(policy.global_step, period_steps)
        same_temperature = float(self.cache.get("temperature", 0)) == policy.controls.temperature
        if done == 0 or not same_temperature:
            with policy.phase("refresh"):
                self._refresh(with_reference=not same_temperature)
        if self.save_periods and done + 1 == period_steps:
            policy.report.milestone = f"period_{period + 1}"
        policy.record({"period": period + 1})

        rollout = policy.replay(batch.records)
        policy.record({"truncated_responses": int((~rollout.stopped).sum())})
        logprobs, values, reference = (
            self.cache[name][batch.indices, : rollout.mask.shape[1]]
            for name in ("logprobs", "values", "reference")
        )
        scores = Scores(policy.panel.names, self.cache["scores"][batch.indices])
        rewards = policy.mixed(scores, rollout, policy.controls.weights)
        return Scored(replace(rollout, logprobs=logprobs, values=values), scores, rewards, reference)

    def _refresh(self, *, with_reference: bool) -> None:
        policy, temperature = self.policy, self.policy.controls.temperature
        examples = policy.data.splits["train"]
        parts: dict[str, list[Tensor]] = {}
        for start in range(0, len(examples), _ROWS_AT_ONCE):
            some = examples[start : start + _ROWS_AT_ONCE]
            rollout: Rollout = policy.with_values(
                policy.rescored(policy.actor, policy.replay(some), temperature)
            )
            fresh = {"logprobs": rollout.logprobs, "values": rollout.values}
            if with_reference or policy.reference is None:
                fresh["reference"] = policy.reference_logprobs(rollout, temperature)
            if "scores" not in self.cache:
                fresh["scores"] = policy.reward_scores(some, rollout).values
            for name, tensor in fresh.items():
                parts.setdefault(name, []).append(tensor)
        self.cache |= {name: stack_rows(tensors) for name, tensors in parts.items()}
        self.cache["temperature"] = torch.tensor(temperature, dtype=torch.float64)
