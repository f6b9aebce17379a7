"""Rewards for text that a frozen language model finds natural. A blank response scores 0."""

from dataclasses import KW_ONLY, dataclass
from pathlib import Path
from typing import Any

from lit_rlhf.common import Count, Positive
from lit_rlhf.models.frozen.likelihood import CausalLikelihood, MaskedLikelihood
from lit_rlhf.models.text import as_sentence
from lit_rlhf.records import Prompt
from lit_rlhf.rewards.builtin import BuiltIn
from lit_rlhf.rewards.pool import Dtype, ModelPool


@dataclass
class CausalFluency(BuiltIn, key="causal_fluency"):
    """max(0, (cap − perplexity) / cap) of the response (Min et al. 2024).

    Every token counts, the first one behind a BOS. A blank response scores 0.

    Args:
        model: A causal language model.
        cap: The perplexity from which the score is 0.
        given_prompt: Read the response behind its prompt, not as a text of its own.
        max_length: Tokens that it reads. Default: the model's limit.
        dtype: The precision of its weights.
    """

    model: str | Path = "distilbert/distilgpt2"
    _: KW_ONLY
    cap: Positive = 50.0
    given_prompt: bool = False
    max_length: Count | None = None
    dtype: Dtype = "float32"

    def load(self, pool: ModelPool) -> None:
        self._likelihood = pool.get(self.model, "causal", CausalLikelihood, self.dtype)

    def score(self, prompts: list[Prompt], responses: list[str], *columns: list[Any]) -> list[float]:
        if not self.given_prompt:
            prompts, responses = [""] * len(responses), [response.strip() for response in responses]
        perplexity = self._likelihood.perplexity(prompts, responses, self.max_length)
        return _zero_if_blank(responses, (1 - perplexity / self.cap).clamp(min=0).tolist())


@dataclass
class MaskedFluency(BuiltIn, key="masked_fluency"):
    """The mean logit that a masked LM gives each token of the unmasked response, over `scale`.

    As in Ghalandari et al. 2022, the special tokens around the text are part of the mean. A blank response scores 0.
    It can leave [0, 1], so give it `transform: clip` for `product` and `logsum`.

    Args:
        model: A masked language model.
        scale: About the largest logit that the model gives.
        max_length: Tokens that it reads. Default: the model's limit.
        dtype: The precision of its weights.
        as_sentence: Read it with a capital and a full stop, which a selection of words often lacks.
    """

    model: str | Path = "distilbert/distilroberta-base"
    _: KW_ONLY
    scale: Positive = 40.0
    max_length: Count | None = None
    dtype: Dtype = "float32"
    as_sentence: bool = False

    def load(self, pool: ModelPool) -> None:
        self._likelihood = pool.get(self.model, "masked", MaskedLikelihood, self.dtype)

    def score(self, prompts: list[Prompt], responses: list[str], *columns: list[Any]) -> list[float]:
        texts = [as_sentence(response) if self.as_sentence else response.strip() for response in responses]
        logits = self._likelihood.mean_logit(texts, self.max_length)
        return _zero_if_blank(texts, (logits / self.scale).tolist())


def _zero_if_blank(responses: list[str], scores: list[float]) -> list[float]:
    """Special tokens and white space are easy to predict, so saying nothing would otherwise score well."""
    return [score if response.strip() else 0.0 for response, score in zip(responses, scores, strict=True)]
