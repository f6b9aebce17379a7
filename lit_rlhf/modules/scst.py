"""Self-critical sequence training (Rennie et al. 2017), with k samples a prompt (Laban et al. 2021)."""

from functools import partial
from typing import Any, Literal

import torch
from torch import Tensor

from lit_rlhf.common import require, require_choice
from lit_rlhf.functional.advantages import Baseline, group_advantages
from lit_rlhf.functional.masked import masked_sum
from lit_rlhf.modules.policy import Policy, Scored
from lit_rlhf.records import Batch
from lit_rlhf.records.rollout import Rollout

Aggregate = Literal["mean", "max"]
# Cached decoding and a full pass round differently, so a policy seems this far from itself at most, in nats.
_KL_ROUNDING = 1e-3


class SCSTPolicy(Policy):
    def __init__(
        self,
        *args: Any,
        num_samples: int = 8,
        baseline: Baseline = "leave_one_out",
        aggregate: Aggregate = "mean",
        normalize_advantages: bool = False,
        **kwargs: Any,
    ) -> None:
        """Tune a policy against rewards by comparing its own responses to each prompt.

        Args:
            num_samples: k, the responses per prompt.
            baseline: What a response must beat: the greedy response, the mean of the k, or of the other k − 1.
            aggregate: Learn from all k (mean), or from each prompt's best alone (max).
            normalize_advantages: Divide by the standard deviation of the prompt's k rewards.
        """
        super().__init__(*args, num_samples=num_samples, **kwargs)
        require_choice("baseline", baseline, Baseline)
        require_choice("aggregate", aggregate, Aggregate)
        require(
            num_samples > 1 or baseline == "greedy",
            f"baseline {baseline} compares a prompt's responses with each other, so num_samples must be at least 2.",
        )
        self.baseline, self.aggregate, self.normalize_advantages = baseline, aggregate, normalize_advantages

    def training_step(self, batch: Batch, batch_idx: int) -> None:
        with self.iteration():
            with_greedy = self.baseline == "greedy"
            scored = self.score_rollout(batch, self.roll_out(batch, with_greedy=with_greedy))
            weights = self.estimate(scored, prompts=len(batch))
            self.update(scored.rollout, weights)
            self.conclude(batch, scored, with_greedy=with_greedy)

    def estimate(self, scored: Scored, prompts: int) -> Tensor:
        """Each row's advantage over the number of rows learned from, [N]. Other rows get zero.

        The KL penalty comes off the reward before the baseline does, which makes the loss's gradient that of
        reward − β KL. Added to the loss, it would not be.
        """
        k = self.num_samples
        plain, kl = scored.rewards.view(prompts, -1), scored.kl.view(prompts, -1)
        # Where only rounding tells a prompt's responses apart, Adam would scale it up to a full step.
        is_tied = ((plain == plain[:, :1]) & (kl.abs() < _KL_ROUNDING)).all(1, keepdim=True)
        rewards = plain - self.kl_coef * kl.masked_fill(is_tied, 0)
        greedy = rewards[:, k] if self.baseline == "greedy" else None
        advantages = group_advantages(
            rewards[:, :k], self.baseline, greedy, normalize=self.normalize_advantages
        )
        self.record(
            {
                "best_reward": float(plain[:, :k].amax(1).mean()),
                "beat_baseline": float((advantages > 0).float().mean()),
            }
        )
        if greedy is not None:
            self.record({"greedy_reward": float(plain[:, k].mean())})
        weights = torch.zeros_like(rewards)
        if self.aggregate == "mean":
            weights[:, :k] = advantages / k
        else:
            best = rewards[:, :k].argmax(1, keepdim=True)
            weights.scatter_(1, best, advantages.gather(1, best))
        return weights.flatten().float() / prompts

    def update(self, rollout: Rollout, weights: Tensor) -> None:
        """Rows of weight zero have no gradient and are left out. With none left, no step is taken."""
        rows = weights.nonzero()[:, 0].tolist()
        self.record({"loss": 0.0, "updates": int(bool(rows))})
        if rows:
            tokens = int(rollout.mask[rows].sum())
            with self.phase("update"):
                loss_terms = partial(self.loss_terms, rollout, weights, tokens)
                self.record(self.optimize(rows, loss_terms, rollout.total_lengths()))

    def loss_terms(
        self, rollout: Rollout, weights: Tensor, tokens: int, rows: list[int]
    ) -> dict[str, Tensor]:
        """These rows' share of −mean(advantage × Σ_t log π)."""
        part = rollout.select(rows)
        output = self.actor(part, self.controls.temperature)
        device = output.logprobs.device
        return {
            "loss": -(weights[rows].to(device) * output.logprobs.sum(1)).sum(),
            "entropy": masked_sum(output.entropy, part.mask.to(device)) / tokens,
        }
