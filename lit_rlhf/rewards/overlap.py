"""How much of a response is in its references. Each measure lies in [0, 1], and takes one or more of them."""

from collections import Counter
from collections.abc import Sequence
from functools import cache, lru_cache
from types import SimpleNamespace
from typing import Any, Literal

from rapidfuzz.distance import LCSseq, Levenshtein

from lit_rlhf.rewards.words import spaced, terms, tokens

RougeVariant = Literal["rouge1", "rouge2", "rougeL"]


@cache
def _stemming_tokenizer() -> Any:
    from rouge_score.tokenizers import DefaultTokenizer

    return DefaultTokenizer(use_stemmer=True)


@lru_cache(maxsize=2**16)
def _stem(term: str) -> str:
    return _stemming_tokenizer().tokenize(term)[0] if term.isascii() else term


def _stems(text: str) -> list[str]:
    return [_stem(term) for term in terms(text)]


def rouge(response: str, references: Sequence[str], variant: RougeVariant, stem: bool = True) -> float:
    """The best F1 over the references (Lin 2004)."""
    from rouge_score.rouge_scorer import RougeScorer

    split = _stems if stem else terms
    if variant == "rougeL":  # rouge_score's table in Python would take a tenth of a second on a long response
        own, others = split(response), map(split, references)
        return max(2 * LCSseq.similarity(own, other) / max(len(own) + len(other), 1) for other in others)
    # Its own tokenizer drops all but a-z and 0-9, and would give 0 to any Russian or Chinese text.
    scorer = RougeScorer([variant], tokenizer=SimpleNamespace(tokenize=split))
    return float(scorer.score_multi(references, response)[variant].fmeasure)


@cache
def _sentence_bleu(lowercase: bool) -> Any:
    from sacrebleu.metrics import BLEU

    return BLEU(lowercase=lowercase, effective_order=True)


def bleu(response: str, references: Sequence[str], lowercase: bool = False) -> float:
    """SacreBLEU's smoothed sentence BLEU against all the references at once, over 100."""
    result = _sentence_bleu(lowercase).sentence_score(spaced(response), [spaced(each) for each in references])
    return min(result.score / 100, 1.0)  # a perfect match rounds to just above 100


def token_f1(response: str, references: Sequence[str]) -> float:
    """2 × shared tokens / (the response's + the reference's), with repeats counted, at its best."""
    own, others = Counter(tokens(response)), [Counter(tokens(each)) for each in references]
    return max(2 * (own & other).total() / max(own.total() + other.total(), 1) for other in others)


def edit_rate(response: str, references: Sequence[str]) -> float:
    """Tokens inserted, deleted or replaced to reach the nearest reference, over the longer text's tokens."""
    own = tokens(response)
    return min(Levenshtein.normalized_distance(own, tokens(each)) for each in references)
