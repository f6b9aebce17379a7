"""Rewards inside a real fit."""

import math
import random
from pathlib import Path

import pytest
import torch
import transformers
from pytest import approx

from lit_rlhf import PromptDataModule, SCSTPolicy, UserError
from lit_rlhf.rewards import LearnedReward, RequiredWords, Reward
from tests import tiny
from tests.harness import fit

PROMPTS = tiny.prompts(4)


def policy(folder, rewards, **options):
    return SCSTPolicy(folder, rewards=rewards, num_samples=2, max_new_tokens=4, lr=0.01, **options)


def test_a_function_written_for_trl_works_unchanged(model):
    calls = []

    def checker(prompts, completions, completion_ids, testCases, trainer_state, **kwargs):
        calls.append((trainer_state.global_step, trainer_state.max_steps))
        assert kwargs["Ground Truth"] == kwargs["ground_truth"] == [text.upper() for text in prompts]
        for text, ids in zip(completions, completion_ids, strict=True):
            assert text.split() == [tiny.WORDS[token - 4] for token in ids if token >= 4]
        kwargs["log_metric"]("checked", len(completions))
        kwargs["log_extra"]("cases", testCases)
        return [None if cases is None else sum(cases) for cases in testCases]

    rows = [{"Prompt": text, "Ground Truth": text.upper(), "Must-Say": ["never"]} for text in PROMPTS]
    rows[1]["testCases"], rows[3]["testCases"] = [1, 2], [5]
    rewards = [Reward(checker, weight=2), tiny.goodness, Reward(RequiredWords(column="Must-Say"), weight=0)]
    recorder = fit(policy(model(), rewards), PromptDataModule(rows, batch_size=4, val_size=0), max_steps=2)

    assert calls == [(0, 2), (1, 2)]
    assert recorder.series("reward/checker") == [4, 4]
    assert recorder.series("reward/required_words") == [0, 0]
    assert recorder.series("logged/checked") == [8, 8]
    samples = recorder.reports[-1].samples
    assert len(samples) == 8
    for sample in samples:
        cases, expected = {1: ([1, 2], 3), 3: ([5], 5)}.get(PROMPTS.index(sample.prompt), (None, None))
        assert (sample.extras["cases"], sample.scores["checker"]) == (cases, expected)
        assert sample.reward == approx(2 * (expected or 0) + tiny.goodness([sample.response])[0])


@pytest.mark.parametrize("convert", [None, lambda row: row], ids=["plain", "converted"])
def test_a_csv_header_keeps_its_spelling(convert):
    Path("rows.csv").write_text("Question,Gold Answer,id\na film,so good,1\n")
    data = PromptDataModule("rows.csv", val_size=0, references="Gold Answer", convert=convert)
    data.setup()
    assert data.column_names == ["gold_answer", "id", "Gold Answer"]
    assert data.references_of(data.splits["train"][0]) == ["so good"]


@pytest.mark.parametrize("bad", [math.nan, math.inf])
def test_a_score_that_is_not_finite_stops_the_run_before_the_update(model, bad):
    module = SCSTPolicy(
        model(), rewards=Reward(lambda: [1, bad, 3], name="judge"), num_samples=3, max_new_tokens=4
    )
    with pytest.raises(UserError, match=f"judge returned {bad} for sample 1"):
        fit(module, PromptDataModule(PROMPTS, batch_size=1, val_size=0), max_steps=1)
    start = transformers.AutoModelForCausalLM.from_pretrained(model())
    torch.testing.assert_close(module.actor.model.state_dict(), start.state_dict(), rtol=0, atol=0)


def test_a_reward_model_with_another_vocabulary_reads_the_text():
    words = tiny.WORDS + [f"w{number}" for number in range(84)]
    writer = tiny.save_model("writer", "gpt2", tokenizer=tiny.make_tokenizer(words=words), vocab_size=100)
    tokenizer = tiny.make_tokenizer("<s> $A </s>", random.Random(0).sample(words, 46))
    head = "AutoModelForSequenceClassification"
    folder = tiny.save_model("judge", "bert", head, tokenizer=tokenizer, vocab_size=50, num_labels=1)
    module = policy(writer, LearnedReward(folder, reads="joined"))
    samples = (
        fit(module, PromptDataModule(PROMPTS, batch_size=4, val_size=0), max_steps=1).reports[-1].samples
    )

    judge = getattr(transformers, head).from_pretrained(folder)
    inputs = [tokenizer(each.prompt + each.response, return_tensors="pt") for each in samples]
    assert len({each.reward for each in samples}) > 4
    assert [each.reward for each in samples] == approx(
        [judge(**each).logits.item() for each in inputs], abs=1e-5
    )
