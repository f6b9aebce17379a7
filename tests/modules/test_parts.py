"""What a rollout keeps apart, a sampler of one's own, and overrides that must not be lost."""

from dataclasses import replace

import pytest
import torch
from torch import tensor
from torch.testing import assert_close

from lit_rlhf import PPOPolicy, PromptDataModule, SCSTPolicy, UserError
from lit_rlhf.functional.advantages import gae, token_rewards
from lit_rlhf.models.families import load_actor
from lit_rlhf.models.loading.pretrained import open_model
from lit_rlhf.records.rollout import Rollout, TokenizedPrompt
from lit_rlhf.rollouts.sampler import LocalSampler
from tests import tiny
from tests.harness import fit

GAPS = tensor([[True, False, False, True, False]])


def data():
    return PromptDataModule(tiny.prompts(20), batch_size=4)


def test_the_score_lands_on_the_last_trained_token():
    rewards = token_rewards(tensor([2.0]), torch.ones(1, 5), GAPS, 0.1)
    assert_close(rewards, tensor([[-0.1, 0, 0, 1.9, 0]]))


def test_gae_steps_over_tokens_that_are_not_trained():
    # δ₃ = 2 − 0.5 = 1.5, δ₀ = 1 + 0.9 × 0.5 − 0.2 = 1.25, and A₀ = 1.25 + 0.9 × 0.8 × 1.5.
    advantages, returns = gae(tensor([[1.0, 9, 9, 2, 9]]), tensor([[0.2, 9, 9, 0.5, 9]]), GAPS, 0.9, 0.8)
    assert_close(advantages, tensor([[2.33, 0, 0, 1.5, 0]]))
    assert_close(returns, tensor([[2.53, 0, 0, 2, 0]]))


def scored(**fields):
    rollout = Rollout.unscored([TokenizedPrompt((4, 5))] * 2, ["a", "b"], [[6, 7, 8], [9, 10]], [True, True])
    zeros = torch.zeros(2, 3)
    return replace(rollout, **{"reference_logprobs": zeros, "score": tensor([1.0, 3.0]), **fields})


def test_the_kl_counts_trained_tokens_and_the_length_all():
    rollout = scored(
        old_logprobs=torch.ones(2, 3), loss_mask=tensor([[True, False, True], [True, True, False]])
    )
    assert rollout.kl.tolist() == [2, 2] and rollout.lengths.tolist() == [3, 2]
    again = Rollout.concat([rollout.select([0]), rollout.select([1])])
    assert torch.equal(again.loss_mask, rollout.loss_mask) and again.score.tolist() == [1, 3]


def test_token_rewards_reach_both_methods():
    rollout = scored(token_rewards=tensor([[0, 4.0, 0], [0, 0, 0]]))
    returns = PPOPolicy("unused", gae_lambda=1).estimate(rollout).returns
    assert returns.tolist() == [[5, 5, 1], [3, 3, 0]]
    # Each return less the other row's, over two rows
    assert SCSTPolicy("unused", num_samples=2).estimate(rollout, prompts=1).tolist() == [
        [1, 1, -1],
        [-1, -1, 0],
    ]


@pytest.mark.parametrize("method", [PPOPolicy, SCSTPolicy])
def test_a_token_outside_the_loss_mask_is_read_but_not_trained(method, model):
    module = method(model(), **({"clip_range": 1} if method is PPOPolicy else {}))
    module.build()
    rollout, outputs = scored(loss_mask=tensor([[True, False, True], [False, True, False]])), []
    module.actor.register_forward_hook(lambda *call: outputs.append(call[2].logprobs))
    estimate = (module.estimate(rollout),) if method is PPOPolicy else (rollout, tensor([1.0, -1]))
    (gradient,) = torch.autograd.grad(module.loss_terms(*estimate, 3, [0, 1])["loss"], outputs[0])
    assert torch.equal(gradient != 0, rollout.loss_mask)
    assert torch.equal(outputs[0], module.actor(scored()).logprobs)


def test_another_sampler_keeps_its_logprobs_apart(model):
    class Borrowing(PPOPolicy):
        def configure_sampler(self):
            self.sampler = LocalSampler(load_actor(open_model(self.sources, model(seed=1)), max_new_tokens=4))
            return self.sampler

        def estimate(self, scored):
            assert_close(scored.sampler_logprobs, self.sampler.actor(scored).logprobs, atol=1e-5, rtol=0)
            self.record({"gap": (scored.sampler_logprobs - scored.old_logprobs).abs().max()})
            return super().estimate(scored)

    run = fit(Borrowing(model(), rewards=tiny.noise, lr=0.01), data(), max_steps=2)
    assert min(run.series("train/gap")) > 0.1 and run.series("train/first_ratio") == pytest.approx(
        [1, 1], abs=1e-5
    )


@pytest.mark.parametrize("name", ["iteration", "_publish", "_rate_of", "_draw", "_metrics", "reference"])
def test_an_override_that_would_be_ignored_is_refused(name):
    with pytest.raises(UserError, match=f"Old overrides {name}, which is no longer called"):
        type("Old", (PPOPolicy,), {name: lambda self: None})("unused")


def test_a_released_attribute_still_steers(model):
    module = PPOPolicy(model(), rewards=tiny.noise, max_new_tokens=2)
    module.lr, module.no_stop_score = 0.25, -3
    run = fit(module, data(), max_steps=1)
    assert run.series("train/lr") == [0.25] and run.series("train/reward")[0] < -1
