"""PPO's offline mode: a fixed corpus of responses in place of sampling."""

from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass, field, replace
from typing import Any

import torch
from torch import Tensor

from lit_rlhf.common import require
from lit_rlhf.functional.padding import stack_rows
from lit_rlhf.records import Batch, Example
from lit_rlhf.records.rollout import Rollout, Scores
from lit_rlhf.rollouts.collector import Collector

_ROWS_AT_ONCE = 1024


@dataclass
class OfflineCorpus:
    """Scores each response once, and refreshes the old log-probabilities and values as each period begins.

    A period is `epochs` passes over the training rows. The cache holds one number per token, never logits.
    """

    collector: Collector
    with_values: Callable[[Rollout], Rollout]
    epochs: int
    save_periods: bool
    examples: Sequence[Example] = ()
    cache: dict[str, Tensor] = field(default_factory=dict)

    def identity(self) -> dict[str, Any]:
        """The cache is only good for the same tokens and periods."""
        options = {"epochs": self.epochs, **asdict(self.collector.actor.settings)}
        del options["tokenizer_bos"]
        return {f"model.{name}": value for name, value in options.items()}

    def forget_policy(self) -> None:
        """The weights have jumped, so the old log-probabilities are no longer theirs."""
        self.cache.pop("temperature", None)

    def recall(self, batch: Batch) -> Rollout:
        """The batch's responses, scored."""
        collector, progress = self.collector, self.collector.progress
        period_steps = self.epochs * progress.steps_per_epoch
        period, done = divmod(progress.step, period_steps)
        same_temperature = float(self.cache.get("temperature", 0)) == collector.controls.temperature
        if done == 0 or not same_temperature:
            with progress.phase("refresh"):
                self._refresh(collector.controls.temperature, with_reference=not same_temperature)
        if self.save_periods and done + 1 == period_steps:
            progress.report.milestone = f"period_{period + 1}"
        progress.record({"period": period + 1})

        rollout = collector.teacher_force(batch.records)
        progress.record({"truncated_responses": int((~rollout.stopped).sum())})
        logprobs, values, reference = (
            self.cache[name][batch.indices, : rollout.actions.shape[1]]
            for name in ("logprobs", "values", "reference")
        )
        rollout = replace(rollout, old_logprobs=logprobs, values=values, reference_logprobs=reference)
        failed = self.cache.get("failed", torch.zeros(1, dtype=torch.bool).expand(self.cache["scores"].shape))
        scores = Scores(
            collector.reward_set.names, self.cache["scores"][batch.indices], failed=failed[batch.indices]
        )
        return collector.with_scores(rollout, scores, collector.controls.weights)

    def _refresh(self, temperature: float, *, with_reference: bool) -> None:
        collector = self.collector
        parts: dict[str, list[Tensor]] = {}
        for start in range(0, len(self.examples), _ROWS_AT_ONCE):
            some = self.examples[start : start + _ROWS_AT_ONCE]
            rollout = collector.compute_logprobs(collector.actor, collector.teacher_force(some), temperature)
            rollout = self.with_values(rollout)
            fresh = {"logprobs": rollout.old_logprobs, "values": rollout.values}
            if with_reference or collector.reference is None:
                fresh["reference"] = collector.reference_logprobs(rollout, temperature)
            if "scores" not in self.cache:
                scores = collector.reward_scores(some, rollout)
                require(
                    not any(scores.dense),
                    "offline keeps one score a response, so no reward may give tokens or spans.",
                )
                fresh |= {"scores": scores.values, "failed": scores.failed}
            for name, tensor in fresh.items():
                parts.setdefault(name, []).append(tensor)
        self.cache |= {name: stack_rows(tensors) for name, tensors in parts.items()}
        self.cache["temperature"] = torch.tensor(temperature, dtype=torch.float64)
