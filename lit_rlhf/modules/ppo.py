"""Proximal policy optimisation (Schulman et al. 2017) with a KL penalty per token (Ziegler et al. 2019)."""

import heapq
from dataclasses import asdict, dataclass, replace
from typing import Any

import torch
from torch import Tensor

from lit_rlhf.common import Count, NonNegative, Positive, Share, check_options, require
from lit_rlhf.common.privacy import holds_private
from lit_rlhf.functional.advantages import gae, group_advantages, token_rewards
from lit_rlhf.functional.kl import approximate_kl
from lit_rlhf.functional.losses import clipped_surrogate, clipped_value_loss
from lit_rlhf.functional.masked import explained_variance, whiten
from lit_rlhf.models.actor import Actor
from lit_rlhf.models.critic import load_critic
from lit_rlhf.models.loading.loaded import Model
from lit_rlhf.modules.base import Opener
from lit_rlhf.modules.hparams import shareable_hparams
from lit_rlhf.modules.policy import Policy
from lit_rlhf.records import Batch
from lit_rlhf.records.rollout import ActorOutput, Rollout
from lit_rlhf.rollouts.given import demonstrations
from lit_rlhf.rollouts.offline import OfflineCorpus
from lit_rlhf.training.memory import Workload
from lit_rlhf.training.update import Tokens


@dataclass(frozen=True)
class Experience:
    rollout: Rollout
    advantages: Tensor  # [N, T]
    returns: Tensor  # [N, T]


class PPOPolicy(Policy):
    """Proximal policy optimisation, with a learned critic and a KL penalty at each token."""

    critic: Actor
    corpus: OfflineCorpus | None = None
    default_kl_coef = 0.05

    def __init__(
        self,
        pretrained: Model,
        *,
        epochs: Count = 4,
        minibatches: Count = 1,
        clip_range: Positive = 0.2,
        value_clip_range: Positive | None = 0.2,
        vf_coef: NonNegative = 0.1,
        entropy_coef: NonNegative = 0.0,
        gamma: Share = 1.0,
        gae_lambda: Share = 0.95,
        leave_one_out: bool = False,
        whiten_rewards: bool = False,
        whiten_advantages: bool = True,
        early_stop_kl: Positive | None = None,
        critic: Model = "shared",
        critic_lr: NonNegative | None = None,
        offline: bool = False,
        save_periods: bool = True,
        **kwargs: Any,
    ) -> None:
        """Tune a policy against rewards with PPO.

        Args:
            pretrained: The starting model: a hub name, an export, a checkpoint, a run's folder or a loaded model.
            epochs: Passes over each rollout. Offline, passes over the data in each period.
            minibatches: Optimizer steps per pass.
            clip_range: ε, how far a token's probability ratio may move before its gradient stops.
            value_clip_range: The same for a value. null leaves values unclipped.
            vf_coef: The weight of the value loss.
            entropy_coef: The weight of the entropy bonus.
            gamma: The discount per token.
            gae_lambda: λ of GAE. Below 1, advantages lean on the critic; at 1, on the rewards that followed.
            leave_one_out: Subtract the leave-one-out (RLOO) baseline: the mean score of the prompt's other responses.
                It needs num_samples above 1.
            whiten_rewards: Scale token rewards to unit variance, keeping their mean.
            whiten_advantages: Shift and scale advantages to mean 0 and variance 1.
            early_stop_kl: End a rollout's passes after a minibatch whose `approx_kl`, the KL per token to the
                old policy, exceeds this.
            critic: `shared` for a head on the policy's trunk, `separate` for a copy of the starting model, or
                a model to start a separate critic from, such as a reward model.
            critic_lr: The learning rate of a separate critic. Default: lr.
            offline: Learn from the data's own responses, and sample none.
            save_periods: Offline, keep a checkpoint at the end of each period.
        """
        super().__init__(pretrained, **kwargs)
        check_options(PPOPolicy, locals())
        critic = str(critic) if critic in ("shared", "separate") else self.sources.name_of(critic, "critic")
        self._store_options(critic=critic)
        require(
            critic != "shared" or critic_lr is None,
            "critic_lr needs a critic of its own: set critic to separate.",
        )
        require(
            not offline
            or (
                self.kl_controller.target is None
                and self.num_samples == 1
                and not self.sampler_options.is_off_policy
                and not self.tasks.has_episodes
                and not self.tasks.options
            ),
            "offline samples nothing, so kl_target and num_samples do not apply to it, and nor do sampler, tools, "
            "agent or tasks.",
        )
        require(
            not leave_one_out or self.num_samples > 1,
            "leave_one_out compares a prompt's responses with each other. Set num_samples to 2 or more, or "
            "leave_one_out to false.",
        )
        self.epochs, self.minibatches, self.early_stop_kl = epochs, minibatches, early_stop_kl
        self.clip_range, self.value_clip_range = clip_range, value_clip_range
        self.vf_coef, self.entropy_coef = vf_coef, entropy_coef
        self.gamma, self.gae_lambda, self.leave_one_out = gamma, gae_lambda, leave_one_out
        self.whiten_rewards, self.whiten_advantages = whiten_rewards, whiten_advantages
        self.critic_name = {"shared": None, "separate": self.pretrained}.get(critic, critic)
        self.offline = self.needs_responses = offline
        self.save_periods = save_periods
        self._corpus_cache: dict[str, Tensor] = {}
        if critic_lr is not None:
            self.optimization = replace(self.optimization, network_lrs={"critic": critic_lr})

    def training_step(self, batch: Batch, batch_idx: int) -> None:
        if self.corpus is None:
            rollout = self.with_values(self.roll_out(batch))  # sample from π_old, and ask the critic
            rollout = self.score_rollout(batch, rollout)  # the rewards, and log π_ref
        else:
            rollout = self.corpus.recall(batch, self.controls)
        require(
            rollout.by_episode() is rollout,
            "PPO takes episodes of one row. Use GRPO or SCST for this task."
            + " An agent starts a new row when it branches, or edits its history." * bool(self.tasks.agents),
        )
        experience = self.estimate(rollout)  # KL-penalised rewards, then GAE
        self.update(experience, epochs=1 if self.corpus else self.epochs)  # clipped surrogate and value loss
        self.record_rollout(batch, rollout)
        self.adapt_kl_coef(rollout)

    def with_values(self, rollout: Rollout) -> Rollout:
        """A head on the policy's trunk has given its values while sampling. A separate critic needs a pass."""
        if self.critic_name is None:
            return rollout
        with self.phase("critic"):
            return replace(rollout, values=self.passes.logprobs(self.critic, rollout, None).values)

    def estimate(self, scored: Rollout) -> Experience:
        """Advantages and returns [N, T] from the scores, the KL penalty and the critic's values."""
        scores, kept = scored.score, scored.has_score
        if self.leave_one_out:
            groups = scored.groups(self.num_samples)
            table = groups.table(scores.masked_fill(~kept, torch.nan))
            scores = groups.rows(group_advantages(table, "leave_one_out"))
            kept = kept & ((~table.isnan()).sum(1) > 1)[groups.index]
        mask = scored.loss_mask & kept.view(-1, 1)
        scored = replace(scored, missing=~kept)
        if not mask.any():
            return Experience(scored, torch.zeros_like(scored.values), scored.values)
        rewards = token_rewards(scores, scored.old_logprobs - scored.reference_logprobs, mask, self.kl_coef)
        if scored.token_rewards is not None:
            rewards = rewards + scored.token_rewards
        if self.whiten_rewards:
            rewards = whiten(rewards, mask, keep_mean=True)
        advantages, returns = gae(rewards, scored.values, mask, self.gamma, self.gae_lambda)
        self.record({"explained_variance": explained_variance(scored.values, returns, mask)})
        return Experience(scored, whiten(advantages, mask) if self.whiten_advantages else advantages, returns)

    def update(self, experience: Experience, epochs: int) -> None:
        """`epochs` passes over the rollout in shuffled minibatches, each one optimizer step."""
        steps = self.train_on(
            experience.rollout,
            experience.advantages,
            returns=experience.returns,
            epochs=epochs,
            minibatches=self.minibatches,
            early_stop_kl=self.early_stop_kl,
        )
        if steps:
            self.record({"first_ratio": steps[0]["ratio"]})

    def loss_terms(self, tokens: Tokens) -> dict[str, Tensor]:
        """The clipped surrogate, the value loss and the entropy bonus (Schulman et al. 2017, eq. 9)."""
        ratio = tokens.ratio
        policy_loss, clipped = clipped_surrogate(ratio, tokens.advantages, self.clip_range, self.clip_range)
        value_loss = clipped_value_loss(
            tokens.values, tokens.old_values, tokens.returns, self.value_clip_range
        )
        loss = policy_loss + self.vf_coef * value_loss
        if self.entropy_coef:
            loss = loss - self.entropy_coef * tokens.entropy
        return {
            "loss": loss,
            "policy_loss": policy_loss,
            "value_loss": value_loss,
            "entropy": tokens.entropy,
            "clip_fraction": clipped,
            "approx_kl": approximate_kl(tokens.logprobs, tokens.old_logprobs),
            "ratio": ratio,
        }

    def _forward(self, rollout: Rollout) -> ActorOutput:
        output = super()._forward(rollout)
        if self.critic_name is not None:
            output.values = self.critic(rollout, None).values
        return output

    # Loading and state

    def _prepare(self) -> None:
        self._require_responses_for(self.minibatches)
        if self.critic_name is not None:
            self.sources.resolve(self.critic_name)
        super()._prepare()

    def _connect(self) -> None:
        super()._connect()
        if self.offline:
            self.corpus = OfflineCorpus(
                self.data.splits["train"],
                self.actor,
                self.passes,
                self.frozen_reference,
                self.reward_scoring,
                self.progress,
                self.with_values,
                self.epochs,
                self.save_periods,
                self._corpus_cache,
            )

    def _workload(self) -> Workload:
        work = super()._workload()
        if not self.offline:
            return work
        longest = heapq.nlargest(8, self.data.splits["train"], key=lambda row: len(repr(row)))
        return work._replace(
            row_tokens=max(work.row_tokens, *demonstrations(self.actor, longest).total_lengths())
        )

    def _build(self, open_part: Opener, dtype: torch.dtype) -> None:
        super()._build(open_part, dtype)
        if self.critic_name is None:
            self.actor.add_value_head()
        else:
            self.critic = load_critic(open_part("critic"), self.actor, dtype)

    def _source_of(self, part: str) -> str:
        return self.critic_name if part == "critic" and self.critic_name else self.pretrained

    def _stored_models(self) -> dict[str, tuple[str, dict[str, Any]]]:
        models = super()._stored_models()
        return models | {"critic": ("actor" if self.critic_name is None else "critic", models["model"][1])}

    def _identity(self) -> dict[str, Any]:
        # The corpus's cache is only good for the same tokens and periods.
        options = {"epochs": self.epochs, **asdict(self.actor.settings)} if self.offline else {}
        options.pop("tokenizer_bos", None)
        return super()._identity() | {
            f"model.{name}": each for name, each in ({"offline": self.offline} | options).items()
        }

    def _state(self) -> dict[str, Any]:
        return super()._state() | {"corpus": self._corpus_cache if self.offline else None}

    def _load_state(self, state: dict[str, Any], changed: set[str]) -> None:
        super()._load_state(state, changed)
        self._corpus_cache.clear()
        if not {"rewards", "data"} & changed:  # otherwise the corpus is scored anew
            self._corpus_cache.update(
                {name: tensor.clone() for name, tensor in (state["corpus"] or {}).items()}
            )

        # A checkpoint does not show the options of a user's own reward, which may have changed.
        if holds_private(shareable_hparams(self).get("rewards")):
            self._corpus_cache.pop("scores", None)

    def restore(self, snapshot: dict[str, Any]) -> None:
        super().restore(snapshot)
        # Without a temperature, the corpus refreshes its old log-probabilities.
        self._corpus_cache.pop("temperature", None)
