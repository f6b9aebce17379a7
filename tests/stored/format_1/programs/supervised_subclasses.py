"""The two modules that learn from given data, with their losses overridden."""

from running import train

from lit_rlhf import LabelDataModule, RewardModel, SupervisedPolicy


class Smoothed(SupervisedPolicy):
    def loss_terms(self, rollout, tokens, rows):
        entropy = self.actor(rollout.select(rows)).entropy.sum() / tokens
        return {"loss": super().loss_terms(rollout, tokens, rows)["loss"] - 0.3 * entropy}


class Scaled(RewardModel):
    def loss_terms(self, labels, seen, rows):
        loss = super().loss_terms(labels, seen, rows)["loss"]
        return {"loss": self.gain * loss, "plain": loss}


labels = LabelDataModule("labels.jsonl", batch_size=4, val_size=2)
judged = train(Scaled("bert", lr=0.01, normalize_samples=8, normalize_check=True), data=labels)
RESULT = train(Smoothed("gpt2", lr=0.02, max_new_tokens=8))
RESULT |= {f"reward model {name}": value for name, value in judged.items()}
