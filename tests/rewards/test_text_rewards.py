"""The built-ins that need no model."""

import math
import random
import re
from functools import cache

import pytest
from pytest import approx

from lit_rlhf.rewards import (
    BannedWords,
    Bleu,
    CompressionRatio,
    Distinct,
    EditRate,
    Length,
    Matches,
    RequiredWords,
    Rouge,
)
from lit_rlhf.rewards.words import tokens, words
from tests.rewards.helpers import CHAT, one

WORDS = [
    "cats",
    "cat",
    "running",
    "Runs",
    "the",
    "was",
    "U.S.",
    "don't",
    "3.5",
    "snake_case",
    "well-known",
    ",",
]


def sentences(seed, vocabulary=WORDS, shortest=0):
    rng = random.Random(seed)
    while True:
        yield " ".join(rng.choices(vocabulary, k=rng.randint(shortest, 9)))


@pytest.mark.parametrize(
    "text, word_count, expected",
    [
        (" Don't  stop.\n", 2, ["don", "'", "t", "stop", "."]),
        ("Cafe\u0301 CAFÉ!", 2, ["café", "café", "!"]),
        ("हिन्दी भाषा", 2, ["हिन्दी", "भाषा"]),
        ("我爱GPU", 3, ["我", "爱", "gpu"]),
        ("", 0, []),
    ],
)
def test_splitting(text, word_count, expected):
    assert (len(words(text)), tokens(text)) == (word_count, expected)


def test_length_worked_value():
    eight = "one two three four five six seven eight."
    assert one(Length(11, sigma=4.4), eight) == approx(0.79260, abs=1e-5)
    assert one(Length(11), eight) == approx(0.79260, abs=1e-5)
    assert one(Length(11, sigma=2, unit="tokens"), eight) == approx(math.exp(-0.5))
    assert one(Length(1, sigma=1e-200), eight) == 0


def test_compression_ratio_is_against_the_prompt_or_the_last_question():
    assert one(CompressionRatio(0.25, sigma=0.25), "a b", "a b c d") == approx(math.exp(-0.5))
    assert one(CompressionRatio(0.5, sigma=0.1), "a b", CHAT) == 1


@pytest.mark.parametrize("variant, expected", [("rouge1", 6 / 7), ("rouge2", 2 / 5), ("rougeL", 4 / 7)])
def test_rouge_by_hand(variant, expected):
    # Three words against four: all 3 are shared, 1 pair (of 2 and 3), and 2 in order.
    assert one(Rouge(variant=variant), "sat the cats", reference="The cat sat down.") == approx(expected)


@pytest.mark.parametrize("stem", [True, False])
@pytest.mark.parametrize("variant", ["rouge1", "rouge2", "rougeL"])
def test_rouge_on_english_equals_the_standard_scorer(variant, stem):
    from rouge_score.rouge_scorer import RougeScorer

    standard, texts = RougeScorer([variant], use_stemmer=stem), sentences(0, shortest=1)
    for _ in range(50):
        response, references = next(texts), [next(texts), next(texts)]
        expected = max(standard.score(each, response)[variant].fmeasure for each in references)
        assert one(Rouge("gold", variant=variant, stem=stem), response, gold=references) == approx(expected)


@pytest.mark.parametrize(
    "response, reference", [("Привет, мир", "привет всем"), ("我们", "我的"), ("हिन्दी भाषा", "हिन्दी बोलो")]
)
def test_rouge_reads_any_script(response, reference):
    assert one(Rouge(variant="rouge1"), response, reference=reference) == 0.5


def test_bleu_by_hand():
    expected = (4 / 5 * 3 / 4 * 2 / 3 * 1 / 2) ** 0.25 * math.exp(1 - 6 / 5)
    assert one(Bleu(), "a b c d x", reference="a b c d e f") == approx(expected)
    assert one(Bleu(), "一二三四十", reference="一二三四五六") == approx(expected)
    # Each reference holds only some of the n-grams, and together they hold all.
    assert one(Bleu(), "a b c d e", reference=["a b c d x", "x b c d e"]) == 1
    assert (one(Bleu(), "A B", reference="a b"), one(Bleu(lowercase=True), "A B", reference="a b")) == (0, 1)


@pytest.mark.parametrize(
    "cell, expected",
    [
        (["x", "7"], 1),
        ('["x", "7"]', 1),
        ("['x', '7']", 1),
        (7, 1),
        ("[7, 8]", 2 / 3),
        ([{"role": "user", "content": "7"}, {"role": "assistant", "content": "7 8"}], 2 / 3),
        *[(blank, None) for blank in (None, " ", [], "[]", [None, ""], math.nan)],
    ],
)
def test_forms_of_a_reference(cell, expected):
    assert one(Rouge(), "7", reference=cell) == approx(expected)


def test_distinct_by_hand():
    assert [one(Distinct(n), "a b A b c") for n in (1, 2, 3, 6)] == [3 / 5, 3 / 4, 1, 0]


def test_edit_rate_equals_the_recursive_definition():
    @cache
    def distance(a, b):
        if not a or not b:
            return len(a + b)
        return min(distance(a[1:], b) + 1, distance(a, b[1:]) + 1, distance(a[1:], b[1:]) + (a[0] != b[0]))

    texts = sentences(1, "abc")
    for _ in range(100):
        response, prompt = next(texts), next(texts)
        a, b = response.replace(" ", ""), prompt.replace(" ", "")
        assert one(EditRate(), response, prompt) == approx(distance(a, b) / max(len(a), len(b), 1))


def test_edit_rate_takes_the_nearest_reference_or_the_last_question():
    assert one(EditRate("gold"), "a b c d", gold=["x", "a c d"]) == 0.25
    assert one(EditRate(), "the film was bad", CHAT) == 0.25


def test_listed_words_match_whole_words_and_phrases_in_any_case():
    text = "In NEW\nYork, the cats write C++ über alles."
    assert one(RequiredWords(["new york", "cat", "c++", "Über", "york the"]), text) == 3 / 5
    assert [one(BannedWords(each), text) for each in (["cat", "alle"], ["dog", "Alles"])] == [1, 0]


def test_listed_words_from_a_column():
    cells = [["dog", "cat"], "dog, ball, cat, run", '["dog"]', None]
    rows = (["p"] * 4, ["a dog"] * 4)
    assert RequiredWords(column="listed")(*rows, listed=cells) == [0.5, 0.25, 1, 1]
    assert BannedWords(column="listed")(*rows, listed=cells) == [0, 0, 0, 1]


@pytest.mark.parametrize(
    "reward",
    [
        Length(3),
        CompressionRatio(0.5),
        Rouge(None),
        Bleu(None),
        Distinct(),
        EditRate(),
        RequiredWords("é, a"),
    ],
    ids=lambda reward: reward.key,
)
def test_any_text_scores_between_0_and_1_whatever_its_neighbours(reward):
    texts = sentences(
        2, ["a", "é", "\u0301", "字", "İ", "ß", "²", "\U0001f600", "\x00", "\ud800", "\n", "_", "ﬁ"]
    )
    prompts = [f"a {next(texts)}" for _ in range(40)]
    responses = [re.sub(" ", "", next(texts), count=2) for _ in range(30)] + prompts[30:]
    together = reward(prompts, responses)
    assert all(0 <= each <= 1 for each in together)
    assert together == [one(reward, *row) for row in zip(responses, prompts, strict=True)]


def test_matches_searches_for_a_fixed_pattern_or_each_rows_own():
    texts = [" 42\n", "It is 42.", "none"]
    assert Matches(r"^\d+$")(["?"] * 3, texts) == [1, 0, 0]
    assert Matches(column="wanted")(["?"] * 3, texts, wanted=["43", 42, None]) == [0, 1, None]
    with pytest.raises(ValueError, match="is not a regular expression"):
        Matches("(")
    with pytest.raises(ValueError, match="needs either `pattern`, or `column`"):
        Matches()
