"""Runs at the edges: 16 bits, a model's own generation settings, empty responses, and the best checkpoint."""

import math

import pytest
import torch
import transformers

from lit_rlhf import PPOPolicy, SCSTPolicy
from tests import tiny
from tests.callbacks.steering import data, policy
from tests.harness import fit, kept_in, make_trainer


@pytest.mark.parametrize("precision", ["bf16-mixed", "bf16-true"])
@pytest.mark.parametrize("kind", ["gpt2", "llama", "t5"])
def test_the_first_ratio_is_one_in_16_bits(kind, precision, model):
    run = fit(policy(model(kind), rewards=tiny.noise), data(0), max_steps=2, precision=precision)
    # T5's position bias trains, and torch takes another attention kernel for a bias that needs a gradient.
    tolerance = 2**-8 if kind == "t5" else 1e-6
    assert run.series("train/first_ratio") == pytest.approx([1, 1], abs=tolerance)


def test_a_models_own_generation_settings_change_no_sample():
    runs = []
    for name, settings in (
        ("plain", {}),
        ("planted", {"min_new_tokens": 4, "repetition_penalty": 9.0, "top_k": 1}),
    ):
        tiny.save_model(name, "gpt2")
        transformers.GenerationConfig(do_sample=True, eos_token_id=tiny.EOS, **settings).save_pretrained(name)
        runs.append(fit(policy(name), data(0, batch_size=16), max_steps=1))
    assert runs[0].reports[1].samples == runs[1].reports[1].samples
    assert any(len(sample.response.split()) < 2 for sample in runs[1].reports[1].samples)
    assert runs[1].series("train/first_ratio") == pytest.approx([1], abs=1e-5)


@pytest.mark.parametrize("method", [PPOPolicy, SCSTPolicy])
def test_a_batch_of_only_empty_responses(method):
    network = tiny.make_model("gpt2")
    with torch.no_grad():  # whatever it reads, its last hidden state points at the end token
        network.transformer.ln_f.weight.zero_()
        network.transformer.ln_f.bias.copy_(1000 * network.lm_head.weight[tiny.EOS])
    module = method(network, tokenizer=tiny.make_tokenizer(), rewards=[tiny.noise, "distinct"], num_samples=2)
    run = fit(module, data(), max_steps=2)
    assert {sample.response for sample in run.reports[-1].samples} == {""} and run.series("train/length") == [
        1,
        1,
    ]
    assert all(math.isfinite(value) for report in run.reports for value in report.metrics.values())
    assert all(weight.isfinite().all() for weight in module.parameters())


def test_the_best_checkpoint_validates_to_the_best_score(model):
    def fickle(completions, trainer_state):
        # It teaches the opposite from step 4 on, and validates alike throughout.
        sign = -1 if len(completions) > 8 and trainer_state.global_step >= 4 else 1
        return [sign * each for each in tiny.goodness(completions)]

    scores = fit(
        policy(model(), rewards=fickle, val_every=2, lr=0.02), data(), kept_in("run"), max_steps=12
    ).series("val/score")
    assert scores[0] < max(scores) > scores[-1]
    (again,) = make_trainer().validate(
        policy(model(), rewards=fickle), data(), ckpt_path="run/best.ckpt", verbose=False
    )
    assert again["val/score"] == pytest.approx(max(scores), abs=1e-6)
