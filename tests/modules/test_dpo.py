"""DPO's updates against each loss written on unpadded rows with plain transformers."""

import json
from pathlib import Path

import pytest
import torch
import transformers
from torch.nn.functional import logsigmoid
from torch.testing import assert_close

from lit_rlhf import DPOPolicy, LabelDataModule, UserError
from lit_rlhf.callbacks import Thermostat
from tests import tiny
from tests.harness import fit, kept_in, run_cli, write_rows
from tests.models import templates

LABELS = [
    {"prompt": "the film", "responses": [" good", " was so bad"], "best": 0},
    {"prompt": "a very good plot is", "responses": [" so", " very good .", " bad bad"], "best": 1},
    {"prompt": "so", "responses": [" a", " the plot", " is"], "ranks": [2, 0, 1]},
]
PAIRS = [[(0, 1)], [(1, 0), (1, 2)], [(1, 0), (1, 2), (2, 0)]]


def data(rows=LABELS, **options):
    return LabelDataModule(rows, **{"val_size": 0} | options)


def by_hand(folder, reference, kind, beta=0.1, margin=None, sft_coef=0):
    model, frozen = (
        transformers.AutoModelForCausalLM.from_pretrained(each).eval() for each in (folder, reference)
    )
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)

    def read(prompt, response):
        start, ids = (
            len(tokenizer(prompt)["input_ids"]),
            torch.tensor([*tokenizer(prompt + response)["input_ids"], tiny.EOS]),
        )
        sums = (
            net(ids[None]).logits[0, start - 1 : -1].log_softmax(1).gather(1, ids[start:, None]).sum()
            for net in (model, frozen)
        )
        return next(sums), next(sums).detach(), len(ids) - start

    loss = nll = tokens = 0
    for label, pairs in zip(LABELS, PAIRS, strict=True):
        for pair in pairs:
            (pw, rw, nw), (pl, rl, nl) = (read(label["prompt"], label["responses"][index]) for index in pair)
            odds = [mean - torch.log(1 - mean.exp()) for mean in (pw / nw, pl / nl)]
            losses = {
                "sigmoid": -logsigmoid(beta * (pw - rw - pl + rl) - (margin or 0)),
                "ipo": ((pw - rw) / nw - (pl - rl) / nl - 1 / (2 * beta)) ** 2,
                "simpo": -logsigmoid(beta * (pw / nw - pl / nl) - 0.5),
                "orpo": -pw / nw - beta * logsigmoid(odds[0] - odds[1]),
            }
            loss, nll, tokens = (
                loss + losses[kind] / len(pairs) / 3,
                nll - pw / len(pairs),
                tokens + nw / len(pairs),
            )
    (loss + sft_coef * nll / tokens).backward()
    return {name: weight.detach() - 0.1 * weight.grad for name, weight in model.named_parameters()}


@pytest.mark.parametrize("micro_batch_size", [None, 1, 2])
@pytest.mark.parametrize(
    ("kind", "options"),
    [
        ("sigmoid", {}),
        ("sigmoid", {"sft_coef": 0.5, "margin": 1.0}),
        ("ipo", {}),
        ("simpo", {"beta": 2.0}),
        ("orpo", {}),
    ],
)
def test_the_weights_after_plain_sgd(kind, options, micro_batch_size, model):
    folder, reference = model("llama"), model("llama", seed=1)
    plain = {"optimizer": "sgd", "lr": 0.1, "max_grad_norm": None, "micro_batch_size": micro_batch_size}
    plain |= {"reference": reference} if kind in ("sigmoid", "ipo") else {}
    fit(module := DPOPolicy(folder, loss_type=kind, **plain, **options), data(), max_steps=1)
    assert (module.reference is None) == (kind in ("simpo", "orpo"))
    assert_close(
        module.actor.model.state_dict(), by_hand(folder, reference, kind, **options), atol=2e-5, rtol=1e-4
    )


def test_a_prompt_is_read_once_and_the_reference_reads_a_row_once_in_a_run(model, monkeypatch):
    rows, read = [{"prompt": " ".join(["very"] * 25), "chosen": " good", "rejected": " bad"}], []
    forward = transformers.LlamaModel.forward

    def counting(self, input_ids, **inputs):
        if input_ids.numel() > 24:  # and not a trial
            read.append((self.norm.weight.requires_grad, input_ids.numel()))
        return forward(self, input_ids, **inputs)

    monkeypatch.setattr(transformers.LlamaModel, "forward", counting)
    fit(DPOPolicy(model("llama")), data(rows), kept_in("run"), max_steps=2)
    fit(DPOPolicy(model("llama")), data(rows), max_steps=3, ckpt_path="run/last.ckpt")
    assert read == [(False, 28)] + [(True, 28)] * 3


def test_it_learns_conversations_with_tool_calls_on_a_quantised_base():
    folder = templates.save_model("m", "tools", hidden_size=64, intermediate_size=64)
    rows = [
        {"prompt": [templates.user(each)], "chosen": [templates.CALL], "rejected": "No."}
        for each in "abcdefgh"
    ]
    module = DPOPolicy(folder, lora=True, quantize="4bit", lr=0.01)
    run = fit(module, data(rows[:6], val_path=rows[6:]), max_steps=4)
    assert run.series("val/accuracy") == [0.5, 1] and run.series("val/margin")[1] > 0.5
    assert run.series("val/chosen_logprob")[1] > run.series("val/chosen_logprob")[0]


@pytest.mark.parametrize("rewards", [[], ["--model.rewards=tests.tiny.goodness", "--model.eval_samples=2"]])
def test_it_is_tested_and_reported_and_generates_if_it_has_rewards(rewards, model):
    path = write_rows("labels.jsonl", tiny.labels(40))
    flags = [
        "--module=DPOPolicy",
        "--model.pretrained",
        model(),
        "--data.path",
        path,
        "--data.test_size=4",
        *rewards,
    ]
    run_cli("fit", *flags, "--run_dir=run", "--trainer.max_steps=2", "--model.max_new_tokens=6")
    summary = json.loads(Path("run/test_summary.json").read_text())
    assert summary["estimates"].keys() == (
        {"reward", "reward/goodness", "pass@1", "pass@2"} if rewards else {"accuracy"}
    )
    assert "accuracy" in summary["metrics"] and "Reward margin" in Path("run/report.html").read_text()


@pytest.mark.parametrize(
    ("options", "rows", "message"),
    [
        ({}, [{"prompt": "so", "response": " good", "score": 1}], "no usable pair.*Ratings"),
        (
            {"max_new_tokens": 1},
            [{"prompt": "so", "chosen": " a good", "rejected": " a bad"}],
            "no usable pair.*Raise",
        ),
        ({"reference": False}, LABELS, "sigmoid needs a reference"),
        ({"kl_coef": 0.1}, LABELS, "kl_coef does not apply"),
        ({"loss_type": "ipo", "margin": 1.0}, LABELS, "margin does not apply"),
    ],
)
def test_bad_input_is_refused_before_any_step(options, rows, message, model):
    with pytest.raises(UserError, match=message):
        fit(DPOPolicy(model(), **options), data(rows), max_steps=1)


def test_a_callback_that_steers_sampling_is_refused(model):
    with pytest.raises(UserError, match="Thermostat needs a policy that learns from rewards"):
        fit(DPOPolicy(model()), data(), Thermostat(), max_steps=1)
