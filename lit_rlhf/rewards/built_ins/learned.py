"""Rewards from a sequence classifier, which reads text through its own tokenizer."""

from dataclasses import KW_ONLY, dataclass
from pathlib import Path
from typing import Any, Literal

from lit_rlhf.common import Count, UserError, require
from lit_rlhf.models.loading.quantization import Quantize
from lit_rlhf.models.scorer import Reads, Scorer, load_scorer
from lit_rlhf.records import Prompt
from lit_rlhf.rewards.builtin import BuiltIn
from lit_rlhf.rewards.pool import Dtype, ModelPool


def _shared_scorer(pool: ModelPool, reward: "Classifier | LearnedReward") -> Scorer:
    """Rewards that name one model share its weights, and each reads text in its own way."""
    return pool.get(reward.model, "classifier", load_scorer, reward.dtype, reward.quantize).reading(
        reward.reads, reward.max_length
    )


@dataclass
class Classifier(BuiltIn, key="classifier"):
    """The probability or logit of a named label: sentiment, toxicity, entailment or relevance.

    `joined` adds no space, as a causal policy writes its own. For an encoder-decoder or a selector, choose another.

    Args:
        model: A sequence classifier.
        label: The label's name. Needed unless the model has only one.
        output: `probability` or `logit`.
        reads: Prompt and response `joined` as one text, as a `pair` or as a `chat`; or the `response` alone.
        max_length: Tokens that it reads. Default: the model's limit.
        dtype: The precision of its weights.
        quantize: Hold them in `8bit` or `4bit`. Default: as an adapter was trained, or else `none`.
    """

    model: str | Path
    _: KW_ONLY
    label: str | int | None = None
    output: Literal["probability", "logit"] = "probability"
    reads: Reads = "joined"
    max_length: Count | None = None
    dtype: Dtype = "float32"
    quantize: Quantize | None = None

    def load(self, pool: ModelPool) -> None:
        self._scorer = _shared_scorer(pool, self)
        labels = self._scorer.model.config.id2label
        exact = [index for index, name in labels.items() if name == str(self.label)]
        matches = exact or [
            index for index, name in labels.items() if name.lower() == str(self.label).lower()
        ]
        if len(matches) != 1 and not (self.label is None and len(labels) == 1):
            problem = "has several labels" if self.label is None else f"has no label {self.label!r}"
            raise UserError(f"{self.model} {problem}. Set `label` to one of: {', '.join(labels.values())}.")
        self._index = matches[0] if matches else 0

    def check(self, prompts: list[Prompt], *columns: list[Any]) -> None:
        self._scorer.check(prompts)

    def score(self, prompts: list[Prompt], responses: list[str], *columns: list[Any]) -> list[float]:
        logits = self._scorer.score(prompts, responses)
        if self.output == "probability":
            problem_type = self._scorer.model.config.problem_type
            independent = logits.shape[1] == 1 or problem_type == "multi_label_classification"
            logits = logits.sigmoid() if independent else logits.softmax(1)
        return logits[:, self._index].tolist()


@dataclass
class LearnedReward(BuiltIn, key="reward_model"):
    """The output of a reward model: one of ours, or any sequence classifier with one output.

    Args:
        model: A run folder, checkpoint, export or hub name.
        reads: As for `Classifier`. Default: as it was trained, or else `pair` (`joined` for a decoder).
        max_length: Tokens that it reads. Default: as it was trained, or the model's limit.
        dtype: The precision of its weights.
        quantize: Hold them in `8bit` or `4bit`. Default: as an adapter was trained, or else `none`.
    """

    model: str | Path
    _: KW_ONLY
    reads: Reads | None = None
    max_length: Count | None = None
    dtype: Dtype = "float32"
    quantize: Quantize | None = None

    def load(self, pool: ModelPool) -> None:
        self._scorer = _shared_scorer(pool, self)
        labels = self._scorer.model.config.id2label
        require(
            len(labels) == 1,
            f"{self.model} has several labels ({', '.join(labels.values())}), so it gives no single score. "
            "Name the one that counts: with --label in `score`, --judge_label in `label`, or in a config as "
            f"{{reward: classifier, model: {self.model}, label: {labels[len(labels) - 1]}}}.",
        )

    def check(self, prompts: list[Prompt], *columns: list[Any]) -> None:
        self._scorer.check(prompts)

    def score(self, prompts: list[Prompt], responses: list[str], *columns: list[Any]) -> list[float]:
        return self._scorer.score(prompts, responses)[:, 0].tolist()
