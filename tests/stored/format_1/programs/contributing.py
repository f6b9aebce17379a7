"""The reward, the actor and the callback of the release's CONTRIBUTING.md, in one run."""

from dataclasses import dataclass, replace
from unittest import mock

import torch
from lit_rlhf.models.fast.packing import padded_inputs
from lit_rlhf.types import Rollout
from running import train
from transformers import AutoModelForSequenceClassification, AutoTokenizer

from lit_rlhf import PPOPolicy, PromptDataModule, SupervisedPolicy
from lit_rlhf.callbacks.base import ReportCallback
from lit_rlhf.functional.logprobs import logprobs_from_logits
from lit_rlhf.functional.sampling import choose, seeded_uniforms
from lit_rlhf.models import families
from lit_rlhf.models.actor import Actor
from lit_rlhf.records import Prompt
from lit_rlhf.rewards.builtin import BuiltIn


@dataclass
class EndsWith(BuiltIn, key="ends_with"):
    """1 if the response ends with `text`, and otherwise 0.

    Args:
        text: The ending.
    """

    text: str = "."

    def score(self, prompts: list[Prompt], responses: list[str], *columns: list) -> list[float]:
        return [float(response.rstrip().endswith(self.text)) for response in responses]


class LabelActor(Actor):
    auto_class = AutoModelForSequenceClassification

    @property
    def head(self):
        return self.model.classifier

    def _read(self, contexts):
        inputs = padded_inputs([each.ids for each in contexts], self.model.device)
        output = self.model(**inputs, output_hidden_states=True)
        return output.hidden_states[-1][:, 0], output.logits

    def replay(self, contexts, responses):
        actions = [[self.model.config.label2id[label]] for label in responses]
        return Rollout.unscored(contexts, responses, actions, [True] * len(actions))

    @torch.no_grad()
    def sample(self, contexts, seeds, sampling):
        hidden, logits = self._read(contexts)
        uniforms = seeded_uniforms(seeds, 1)[:, 0].to(logits.device)
        actions, logprobs = choose(
            logits, uniforms, sampling.temperature, top_k=sampling.top_k, top_p=sampling.top_p
        )
        rollout = self.replay(contexts, [self.model.config.id2label[each] for each in actions.tolist()])
        return replace(rollout, logprobs=logprobs[:, None].cpu(), values=self._values(hidden)[:, None].cpu())

    def _score(self, rollout, temperature):
        hidden, logits = self._read(rollout.contexts)
        if temperature is None:  # a critic reads only the hidden states
            return hidden, None, None
        return hidden, *logprobs_from_logits(logits, rollout.actions[:, 0].to(logits.device), temperature)


class SlowDown(ReportCallback):
    def __init__(self, factor: float = 0.5) -> None:
        """Lowers the learning rate at each validation that is no better than the best.

        Args:
            factor: What the rate is multiplied by.
        """
        self.factor, self.best = factor, float("-inf")

    def on_report(self, trainer, module, report) -> None:
        if report.validation is not None:
            score = report.validation.metrics["score"]
            module.lr_scale *= 1 if score > self.best else self.factor
            self.best = max(self.best, score)

    def state_dict(self) -> dict:
        return {"best": self.best}

    def load_state_dict(self, state_dict: dict) -> None:
        self.best = state_dict["best"]


torch.manual_seed(0)
labels = {"id2label": {0: "bad", 1: "good"}, "label2id": {"bad": 0, "good": 1}}
classifier = AutoModelForSequenceClassification.from_pretrained("bert", **labels)
classifier.save_pretrained("classifier")
AutoTokenizer.from_pretrained("bert").save_pretrained("classifier")
with mock.patch.object(families, "actor_class", lambda pretrained: LabelActor):
    policy = PPOPolicy("classifier", rewards={"reward": "ends_with", "text": "good"}, lr=0.02, val_every=1)
    RESULT = train(policy, SlowDown())
    rows = [{"prompt": f"the {word}", "response": "bad"} for word in ("film", "plot", "a", "so")]
    taught = train(SupervisedPolicy("classifier", lr=0.02), data=PromptDataModule(rows, val_size=0))
RESULT |= {f"supervised {name}": value for name, value in taught.items()}
