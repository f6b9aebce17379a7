"""SCST with its weights and its loss overridden."""

from running import POLICY, train

from lit_rlhf import SCSTPolicy
from lit_rlhf.modules.policy import Scored


class PerToken(SCSTPolicy):
    def estimate(self, scored, prompts):
        doubled = Scored(scored.rollout, scored.scores, 2 * scored.rewards, scored.reference_logprobs)
        return super().estimate(doubled, prompts) / scored.rollout.lengths

    def update(self, rollout, weights):
        super().update(rollout, weights.clamp(min=0))

    def loss_terms(self, rollout, weights, tokens, rows):
        terms = super().loss_terms(rollout, weights, tokens, rows)
        return terms | {"loss": terms["loss"] - 0.1 * terms["entropy"]}


# With a KL penalty, rounding would decide whether a response that ties with the greedy one counts.
RESULT = train(PerToken("t5", num_samples=3, baseline="greedy", **POLICY | {"kl_coef": 0}))
