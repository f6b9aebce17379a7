"""Memory at a real model's shape, on fake tensors, and what a run says when it runs out."""

import sys
from pathlib import Path

import pytest
import torch

from lit_rlhf import GRPOPolicy, PPOPolicy, PromptDataModule, UserError
from tests import tiny
from tests.harness import Job, fit, load


def count_8b(devices, lora):
    from benchmarks.gpu import counting

    torch.save(counting.count(counting.Job("8B", "bf16-mixed", devices, lora)), "found.pt")


@pytest.mark.slow
@pytest.mark.parametrize(("devices", "lora", "at_rest"), [(1, True, 2 * 8.03e9), (8, False, 14 * 8.03e9 / 8)])
def test_an_8b_model_fits_80_gb_and_the_estimate_is_near(devices, lora, at_rest):
    job = Job(count_8b, devices, lora)
    assert job.wait(300) == [0], job.output
    counted, expected = load("found.pt").values()
    assert at_rest < min(counted.values()) and max(counted.values()) < 80e9
    assert expected == pytest.approx(counted, rel=0.2)


@pytest.mark.parametrize("packs", [True, False])
def test_a_token_budget_keeps_a_prompts_responses_together_unless_padding_would_cost(packs, model):
    options = {"num_samples": 4, "max_new_tokens": 30, "micro_batch_tokens": 140, "fast_paths": packs}
    module, pieces = GRPOPolicy(model(), rewards=tiny.noise, **options), []
    module.build()
    module.actor.register_forward_pre_hook(lambda _, inputs: pieces.append(inputs[0]))
    fit(module, PromptDataModule(tiny.prompts(12), batch_size=6, val_size=0), max_steps=1)
    assert len(pieces) > 2 and all(len(each) * max(each.total_lengths()) <= 140 for each in pieces)
    prompts_read = sum(len({prompt.ids for prompt in each.prompts}) for each in pieces)
    # In order, each border between two pieces parts at most one group.
    assert (prompts_read <= 6 + len(pieces) - 1) == packs


@pytest.mark.parametrize(
    ("method", "message"),
    [
        ("loss_terms", "phase `update`. Lower model.micro_batch_tokens"),
        ("_seeds", "phase `generate`. Lower model.rollout_batch_tokens"),
    ],
)
@pytest.mark.parametrize("error", ["gpu", "cpu"])
def test_running_out_of_memory_names_the_phase_and_the_option(method, message, error, model):
    def fails(*_):
        if error == "gpu":
            raise torch.OutOfMemoryError("CUDA out of memory.")
        torch.empty(2**60, dtype=torch.uint8)

    module = PPOPolicy(model(), rewards=tiny.noise)
    setattr(module, method, fails)
    with pytest.raises(UserError, match=message):
        fit(module, PromptDataModule(tiny.prompts(4), val_size=0), max_steps=1)


def check_gpu(*flags):
    from benchmarks import check_gpu

    sys.argv = ["check_gpu.py", *flags]
    check_gpu.main()


@pytest.mark.slow
def test_the_gpu_check_runs_on_a_cpu():
    Job(check_gpu, "--device", "cpu").succeed()
    rows = [line.split(" | ") for line in Path("gpu_check.md").read_text().splitlines()[4:]]
    assert [row[2] for row in rows] == ["yes", "yes", "n/a", "n/a", "yes", "yes", "yes", "n/a", "n/a"]
    assert "skipped" in rows[-1][1]
