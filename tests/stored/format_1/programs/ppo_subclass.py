"""PPO with each part of its update overridden."""

from dataclasses import replace

from running import POLICY, train

from lit_rlhf import PPOPolicy
from lit_rlhf.modules.policy import Scored
from lit_rlhf.modules.ppo import Experience


class Shaped(PPOPolicy):
    def __init__(self, pretrained, tau=1.0, **kwargs):
        super().__init__(pretrained, **kwargs)
        self.tau = tau

    def estimate(self, scored: Scored) -> Experience:
        rollout = scored.rollout
        drift = ((rollout.logprobs - scored.reference_logprobs) * rollout.mask).sum(1)
        self.record(
            {"drift": drift.mean(), "scored_kl": scored.kl.mean(), "first": scored.scores.values[0, 0]}
        )
        shaped = replace(scored, rewards=scored.rewards - 0.1 * rollout.lengths)
        damped = replace(shaped, rollout=replace(rollout, values=0.5 * rollout.values))
        experience = super().estimate(damped)
        return Experience(experience.rollout, experience.advantages.clamp(-1, 1), experience.returns)

    def update(self, experience, epochs):
        super().update(experience, epochs + 1)

    def loss_terms(self, experience, tokens, rows):
        terms = super().loss_terms(experience, tokens, rows)
        old = experience.rollout.select(rows)
        new = self.actor(old, self.controls.temperature)
        pull = ((new.logprobs - old.logprobs).square() * old.mask).sum() / tokens
        return terms | {"loss": terms["loss"] + self.tau * self.clip_range * pull, "pull": pull}

    def optimize(self, rows, terms_of, lengths):
        return super().optimize(rows, terms_of, lengths) | {"rows": len(rows)}

    def record(self, metrics):
        super().record(metrics)
        self.report.metrics["recorded"] = self.report.metrics.get("recorded", 0) + len(metrics)


module = Shaped("gpt2", tau=2.0, epochs=1, minibatches=2, kl_target=1.0, kl_horizon=20, **POLICY)
RESULT = train(module) | {"tau": module.hparams["tau"]}
