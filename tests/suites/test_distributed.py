"""Two gloo ranks: the same maths as one process, real sharding, and no way to hang."""

import signal
import time
from pathlib import Path

import pytest
import torch
import transformers
from torch.testing import assert_close

from lit_rlhf import PPOPolicy
from lit_rlhf.training.ranks import Ranks
from tests import probes, tiny
from tests.cases import config_of, write_case
from tests.harness import (
    Job,
    assert_same_run,
    cli_job,
    load,
    read_rows,
    run_cli,
    slow,
    untimed,
    write_config,
    write_rows,
)

both = pytest.mark.parametrize("strategy", ["ddp", "fsdp"])


@pytest.mark.parametrize("limit", [None, 1, 2])
@pytest.mark.parametrize(("rows", "size"), [(1, 3), (5, 2), (7, 4), (8, 2)])
def test_ranks_get_equally_many_micro_batches_and_each_row_once(rows, size, limit):
    plans = [Ranks(rank, size).micro_batches(range(rows), limit) for rank in range(size)]
    assert len({len(plan) for plan in plans}) == 1
    assert [row for plan in plans for piece in plan if piece.real for row in piece.rows] == list(range(rows))
    assert all(1 <= len(piece.rows) <= (limit or rows) for plan in plans for piece in plan)


def test_a_token_budget_groups_rows_of_like_length():
    lengths = [3, 9, 2, 4, 20, 3, 5, 1, 1, 1]
    first, second = (Ranks(rank, 2).within_tokens(range(10), lengths, 4, 12, sort=True) for rank in range(2))
    assert first == [([4], True), ([1], True), ([0, 2, 3], True)]
    assert second == [([5, 6], True), ([7, 8, 9], True), ([7], False)]
    pieces = Ranks().within_tokens(range(5), [1] * 5, 2, 100, sort=True)
    assert [len(piece.rows) for piece in pieces] == [2, 2, 1]


def test_unsorted_pieces_fit_the_token_budget_once_padded():
    pieces = Ranks().within_tokens(range(10), [3, 9, 2, 4, 20, 3, 5, 1, 1, 1], 4, 12, sort=False)
    assert [piece.rows for piece in pieces] == [[0], [1], [2, 3], [4], [5, 6], [7, 8, 9]]


@pytest.mark.parametrize(
    ("strategy", "split"),
    [
        slow("ddp", {}),
        ("ddp", {"micro_batch_size": 2}),
        slow("fsdp", {}),
        ("fsdp", {"micro_batch_tokens": 20}),
    ],
)
def test_two_ranks_give_the_gradient_and_the_statistics_of_one(strategy, split, model):
    policy = {"rewards": "tests.probes.by_length", "max_new_tokens": 9, "reference": model(seed=1)}
    mixture = model("mixtral", output_router_logits=True, router_aux_loss_coef=0.5)
    cases = [
        (
            "PPOPolicy",
            model(),
            {**policy, "epochs": 1, "critic": "separate", "entropy_coef": 0.1, "whiten_rewards": True},
        ),
        ("SCSTPolicy", model(), {**policy, "num_samples": 3}),
        *(
            ("GRPOPolicy", model(), {**policy, "loss_type": kind, "kl_coef": 0.1})
            for kind in ("dapo", "grpo")
        ),
        ("GRPOPolicy", model(), {**policy, "reference": None, "mask_truncated_completions": True}),
        ("DPOPolicy", model("llama"), {"reference": model("llama", seed=1), "sft_coef": 0.5}),
        ("DPOPolicy", model("t5"), {"loss_type": "orpo", "max_new_tokens": 8}),
        ("DistillPolicy", model("llama"), {"teacher": model("gemma2"), "max_new_tokens": 9}),
        ("DistillPolicy", model(), {"teacher": model(seed=1), "estimator": "sampled", "max_new_tokens": 9}),
        ("KTOPolicy", model("llama"), {"reference": model("llama", seed=1, initializer_range=0.5)}),
        ("SupervisedPolicy", mixture, {}),
        ("SupervisedPolicy", model("t5"), {"max_new_tokens": 8}),
        ("RewardModel", model("bert"), {}),
        ("SCSTPolicy", model("bert"), {"rewards": policy["rewards"], "num_samples": 3, "lora": True}),
    ]
    job = Job(probes.first_gradients, strategy, cases, split, ranks=2)
    probes.first_gradients("single", cases, {})
    job.succeed()
    for rank in (0, 1):
        results = zip(load("single-0.pt"), load(f"{strategy}-{rank}.pt"), strict=True)
        for (gradient, metrics), (shared_gradient, shared_metrics) in results:
            assert_close(shared_gradient, gradient, atol=1e-5, rtol=0)
            assert untimed([shared_metrics])[0] == pytest.approx(untimed([metrics])[0], abs=1e-4)


def test_fsdp_really_shards_and_changes_no_result(model):
    Job(probes.sharding_facts, model(), model("t5"), ranks=2).succeed()
    prompts = tiny.prompts(4)
    greedy = [
        PPOPolicy(each, max_new_tokens=5).generate(prompts, greedy=True) for each in (model(), "gpt2/export")
    ]
    assert greedy[0] != greedy[1]
    for facts in (load("facts0.pt"), load("facts1.pt")):
        assert [facts[name] for name in ("actor", "critic", "reference", "moments")] == pytest.approx(
            [0.5] * 4, abs=0.01
        )
        assert facts["greedy"] == greedy
        assert facts["step"] == pytest.approx([-0.6, -0.8], abs=1e-3)
        assert facts["gpt2 untied by"] == facts["t5 untied by"] == 0
    for name, loader in (
        ("gpt2", transformers.AutoModelForCausalLM),
        ("t5", transformers.AutoModelForSeq2SeqLM),
    ):
        exported = loader.from_pretrained(f"{name}/export")
        assert exported.get_input_embeddings().weight is exported.get_output_embeddings().weight


@pytest.mark.parametrize(
    ("strategy", "stops", "sharded_generation", "whole_blocks"),
    [
        ("ddp", [5, 1], False, 2),
        ("fsdp", [2, 5], False, 2),
        ("fsdp", [2, 5], True, 0),
        ("fsdp", [5, 1], True, 0),
    ],
)
def test_ranks_with_unequal_work_end_together(strategy, stops, sharded_generation, whole_blocks, model):
    Job(probes.unequal_lengths, strategy, model(), stops, sharded_generation, ranks=2).succeed()
    first, second = load("unequal0.pt"), load("unequal1.pt")
    assert first[:3] == second[:3] == (3, stops, whole_blocks)
    assert_close(first[3], second[3], atol=0, rtol=0)


@pytest.mark.parametrize(
    ("strategy", "case"), [("ddp", "ppo-causal"), ("fsdp", "ppo-critic"), ("fsdp", "reward-encoder")]
)
def test_fewer_rows_than_ranks(strategy, case, model):
    config = config_of(case, model)
    config["data"] |= {"path": write_rows("one.jsonl", read_rows("train.jsonl")[:1])}
    config["data"] |= {"val_path": write_rows("other.jsonl", read_rows("train.jsonl")[1:2])}
    flags = ["fit", "--config", write_config("toy.yaml", **config), "--trainer.max_steps", 2, "--model.lr", 0]
    job = cli_job(strategy, *flags, "--run_dir", "two")
    cli_job("single", *flags, "--run_dir", "one").succeed()
    job.succeed()
    for one, two in zip(*(untimed(read_rows(f"{run}/metrics.jsonl")) for run in ("one", "two")), strict=True):
        same = [name for name in one if name.split("/")[-1] in ("length", "labels", "goodness", "accuracy")]
        assert same and [two[name] for name in same] == [one[name] for name in same]


@both
def test_a_reward_that_raises_on_one_rank_ends_all_with_its_message(strategy, model):
    job = cli_job(
        strategy,
        "fit",
        "--config",
        write_case("ppo-causal", model),
        "--model.rewards",
        "tests.probes.fails_on_rank_one",
        "--run_dir",
        "run",
    )
    assert job.wait() == [2, 2]
    assert time.time() - Path("run/metrics.jsonl").stat().st_mtime < 10
    assert job.output.count("fails_on_rank_one raised ConnectionError: the judge is down") == 1
    assert "Traceback" not in job.output and not job.outputs[1].read_text()
    assert load("run/last.ckpt")["global_step"] == 2  # it failed in the third


@pytest.mark.parametrize(
    ("strategy", "number", "rank"),
    [("single", signal.SIGINT, 0), ("ddp", signal.SIGTERM, 1), ("fsdp", signal.SIGTERM, 0)],
)
def test_a_signal_to_one_rank_finishes_the_iteration_and_saves(strategy, number, rank, model):
    fit = ["fit", "--config", write_case("ppo-causal", model), "--save_every", 100, "--trainer.max_steps", 4]
    job = cli_job(strategy, *fit, "--run_dir", "broken", SIGNAL_AT=f"3,{number},{rank}")
    assert set(job.wait()) == {128 + number}, job.output
    assert load("broken/last.ckpt")["global_step"] == 3
    cli_job(strategy, *fit, "--run_dir", "broken", "--ckpt_path", "auto").succeed()
    cli_job(strategy, *fit, "--run_dir", "whole").succeed()
    assert_same_run("whole", "broken")


def test_settings_that_cannot_work_together_are_refused(model):
    with pytest.raises(
        ValueError, match=r"trainer\.precision 16-mixed cannot work with trainer\.strategy fsdp"
    ):
        run_cli(
            "fit",
            "--config",
            write_case("ppo-causal", model),
            "--config",
            "overlays/fsdp",
            "--trainer.precision",
            "16-mixed",
        )
    assert not Path("checkpoints").exists() and not torch.distributed.is_initialized()


def test_ranks_with_different_seeds_are_refused(model):
    job = Job(probes.seeded_by_rank, model(), ranks=2)
    assert job.wait() == [1, 1]
    assert job.output.count("UserError: Ranks 0 and 1 differ in seed_everything") == 2
