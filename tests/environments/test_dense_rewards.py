"""Rewards for tokens, spans and turns."""

import random
import re
from statistics import fmean

import pytest
import torch
from torch.testing import assert_close

from lit_rlhf import GRPOPolicy, PPOPolicy, PromptDataModule, SCSTPolicy, UserError
from lit_rlhf.functional.advantages import token_advantages
from lit_rlhf.records.rollout import Rollout
from lit_rlhf.rewards.dense import dense_reward
from lit_rlhf.rollouts.placing import placed
from tests import tiny
from tests.environments.games import play
from tests.environments.test_training import keeping
from tests.harness import fit, slow
from tests.models.templates import actor_for


def test_spans_land_on_the_bytes_of_their_characters():
    actor, rng = actor_for("plain"), random.Random(0)
    for _ in range(60):
        text = "".join(rng.choices("ab é日本😀", k=rng.randint(1, 12)))
        start, end = sorted(rng.sample(range(len(text) + 1), 2))
        actions = actor.tokenizer.encode(text) + actor.end_tokens[:1]
        rollout = Rollout.unscored([actor.encode("Ω")], [text], [actions], [True])
        first, last = (len(text[:at].encode()) for at in (start, end))  # a token a byte
        expected = torch.zeros(len(actions), dtype=torch.float64)
        expected[first:last] = 6 / (last - first)
        assert_close(
            placed(actor, rollout, 0, dense_reward({"spans": [(start, end, 6)]}, text, len(actions))),
            expected,
        )


def test_in_an_episode_nothing_lands_on_a_reply():
    actor = actor_for("plain")
    rollout = play(actor, ["é calc(1)", "ab"], factory="calculator")
    messages, mask = rollout.texts[0].messages, rollout.loss_mask[0]

    def own(**given):
        rewards = placed(actor, rollout, 0, dense_reward(given, messages, len(mask)))
        assert not rewards[~mask].any()
        return {place: value for place, value in enumerate(rewards[mask].tolist()) if value}

    assert own(turns=[2, 3]) == {10: 2, 13: 3}
    assert own(spans=[(1, 2, 5), (0, 0, 1, 4), (-1, 2, 2, 1)]) == {0: 2, 1: 2, 12: 5, 13: 1}
    assert own(tokens=(~mask).float()) == {10: int((~mask).sum())}


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ({"span": []}, "keys are score, spans, turns, tokens"),
        ({"spans": [(0, 99, 1)]}, "does not lie in a text"),
        ({"spans": [(0.5, 1, 1)]}, "whole numbers"),
        ({"spans": (0, 0, 1)}, r"A span is \(start, end, value\)"),
        ({"turns": [1, 2]}, "turns must be a list of 1"),
        ({"tokens": [1] * 99}, "tokens must be a list of"),
        ({"score": float("nan")}, "finite number"),
        ([1, 2], "Rewards by token go in a mapping"),
    ],
)
def test_a_wrong_form_names_the_sample(given, message, model):
    module = GRPOPolicy(model(), rewards=lambda completions: [given] * len(completions), max_new_tokens=4)
    with pytest.raises(UserError, match=f"for sample 0.*{message}"):
        fit(module, PromptDataModule(["so"], val_size=0), max_steps=1)


def test_they_mix_with_other_rewards_and_keep_their_total(model):
    def ones(completion_ids):
        return [{"score": 10, "tokens": [1] * len(ids)} for ids in completion_ids]

    rewards = [
        {"reward": ones, "weight": 3, "direction": "lower"},
        lambda completions: [2] * len(completions),
    ]
    rollouts = keeping(
        module := PPOPolicy(model(), rewards=rewards, mix="mean", max_new_tokens=6, num_samples=8)
    )
    reports = fit(module, PromptDataModule(["so"], val_size=0), max_steps=1)
    assert_close(rollouts[0].token_rewards, -0.75 * rollouts[0].loss_mask)
    assert_close(rollouts[0].score, torch.full((8,), (2 - 30) / 4).double())
    assert reports.series("reward/ones") == [pytest.approx(10 + reports.series("train/length")[0])]
    with pytest.raises(UserError, match="mix must be sum or mean"):
        module = PPOPolicy(
            model(), rewards=lambda completions: [{"turns": [1]}] * len(completions), mix="product"
        )
        fit(module, PromptDataModule(["so"], val_size=0), max_steps=1)


def test_returns_to_go_by_hand():
    """The totals tie. The returns are (1, 0, 0) and (1, 1), and after its end the second has 0 to come."""
    mask = torch.tensor([[True, False, True, True], [True, True, False, False]])
    tokens, totals = torch.tensor([[1.0, 9, 0, 0], [0, 1, 9, 9]]), torch.ones(1, 2)
    expected = torch.tensor([[0.0, 0, -1, 0], [0, 1, 0, 0]])
    assert_close(token_advantages(totals, tokens, mask, "leave_one_out"), expected)
    assert_close(token_advantages(totals, tokens, mask, "mean", "group"), expected / 2 / (0.5**0.5 + 1e-4))
    assert_close(token_advantages(totals, tokens, mask, "greedy"), expected * torch.tensor([[1], [0]]))


@pytest.mark.parametrize(
    ("kind", "options"), [(GRPOPolicy, {}), slow(SCSTPolicy, {}), slow(PPOPolicy, {"epochs": 1})]
)
def test_a_reward_on_a_span_is_learned_faster_than_on_the_response(kind, options, model):
    """Only the first of 24 words is judged, which the total does not tell."""

    def mean_reward(on_the_span):
        def judge(completions):
            words = [re.search(r"\S+|\Z", text) for text in completions]
            spans = [(*word.span(), float(word[0] in tiny.WORDS[:3])) for word in words]
            return [{"spans": [span]} if on_the_span else span[2] for span in spans]

        module = kind(
            model("llama"), rewards=judge, max_new_tokens=24, num_samples=8, lr=0.01, kl_coef=0, **options
        )
        module.build()
        module.actor.end_tokens = []
        data = PromptDataModule(tiny.prompts(40), batch_size=4, val_size=0)
        return fmean(fit(module, data, max_steps=20).series("train/reward")[10:])

    assert mean_reward(on_the_span=True) > mean_reward(on_the_span=False) + 0.1
