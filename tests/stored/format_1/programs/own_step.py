"""A method with a training step of its own, on the class that PPO and SCST share."""

from running import POLICY, train

from lit_rlhf.modules.policy import Policy


class Reinforce(Policy):
    def training_step(self, batch, batch_idx):
        with self.iteration():
            scored = self.score_rollout(batch, self.roll_out(batch))
            rollout, weights = scored.rollout, (scored.rewards - self.kl_coef * scored.kl).float()
            hot = self.rescored(self.actor, self.replay(batch.records), 2.0)
            self.record({"hot": hot.logprobs.sum()})

            def terms(rows):
                logprobs = self.actor(rollout.select(rows), self.controls.temperature).logprobs
                return {"loss": -(weights[rows] * logprobs.sum(1)).sum() / len(rollout)}

            with self.phase("update"):
                self.record(self.optimize(range(len(rollout)), terms, rollout.total_lengths()))
            self.conclude(batch, scored)


RESULT = train(Reinforce("gpt2", num_samples=2, kl_target=1.0, kl_horizon=20, **POLICY))
