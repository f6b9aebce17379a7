"""PPO with the steps before its update overridden, online and offline."""

from dataclasses import replace

from running import POLICY, train

from lit_rlhf import PPOPolicy


class Meddling(PPOPolicy):
    def roll_out(self, batch, *, with_greedy=False):
        rollout = super().roll_out(batch, with_greedy=with_greedy)
        return replace(rollout, texts=[text + " good" * (row % 2) for row, text in enumerate(rollout.texts)])

    def with_values(self, rollout):
        rollout = super().with_values(rollout)
        return replace(rollout, values=rollout.values + 0.25 * rollout.mask)

    def score_rollout(self, batch, rollout):
        scored = super().score_rollout(batch, rollout)
        return replace(scored, rewards=scored.rewards + 1)

    def reward_scores(self, examples, rollout):
        scores = super().reward_scores(examples, rollout)
        return replace(scores, values=scores.values.square())

    def mixed(self, scores, rollout, weights):
        return 3 * super().mixed(scores, rollout, weights)

    def reference_logprobs(self, rollout, temperature):
        return 1.5 * super().reference_logprobs(rollout, temperature)

    def rescored(self, actor, rollout, temperature):
        return super().rescored(actor, rollout, temperature and 1.1 * temperature)

    def replay(self, examples):
        return super().replay([replace(each, response=" good" + each.response) for each in examples])

    def conclude(self, batch, scored, *, with_greedy=False):
        super().conclude(batch, scored, with_greedy=with_greedy)
        self.record({"concluded": len(batch)})


online = train(Meddling("gpt2", epochs=1, critic="separate", **POLICY))
offline = train(Meddling("gpt2", epochs=1, offline=True, **POLICY))
RESULT = online | {f"offline {name}": value for name, value in offline.items()}
