"""Sampling on a server, against a stand-in that runs a real tiny model in another process."""

import json
import os
import signal
import threading
import time
from pathlib import Path
from statistics import fmean

import lightning
import pytest
import torch
from torch.testing import assert_close

from lit_rlhf import DPOPolicy, GRPOPolicy, PPOPolicy, PromptDataModule, SCSTPolicy, UserError
from lit_rlhf.common.http import Client, ServerError
from lit_rlhf.functional.importance import ImportanceSampling
from lit_rlhf.functional.policy_losses import GroupLoss
from lit_rlhf.rollouts import vllm
from lit_rlhf.rollouts.options import SamplerOptions
from lit_rlhf.rollouts.server_checks import cause_of_gap, least_gap
from tests import tiny, vllm_server
from tests.cases import config_of
from tests.environments.games import ONE_WORD
from tests.harness import (
    Gradients,
    Job,
    cli_job,
    fit,
    free_port,
    kept_in,
    load,
    read_rows,
    slow,
    write_config,
)
from tests.test_own_method import example

RECORDED = Path(os.environ.get("LIT_RLHF_DATA", "none")).parent / "cases" / "vllm_exchanges.jsonl"


class Running:
    def __init__(self, folder, **options):
        self.folder, self.port = folder, free_port()
        self.url = f"http://127.0.0.1:{self.port}"
        self.start(**options)

    def start(self, **options):
        self.job = Job(vllm_server.serve, self.folder, self.port, options)

    def stop(self):
        self.job.kill()
        self.job.wait()


@pytest.fixture
def server(model, monkeypatch):
    monkeypatch.setattr(vllm, "PAUSE", 0.05)
    started = []
    yield (
        lambda folder=None, **options: (
            started.append(Running(folder or model("llama"), **options)) or started[-1]
        )
    )
    for each in started:
        each.stop()


def policy(model, url, kind=GRPOPolicy, sampler=None, **options):
    options = {
        "rewards": tiny.goodness,
        "max_new_tokens": 4,
        "num_samples": 4,
        "lr": 0.02,
        "kl_coef": 0.0,
    } | options
    return kind(model("llama"), sampler={"vllm": url, **(sampler or {})}, **options)


def data(batch_size=4, **options):
    return PromptDataModule(tiny.prompts(40), batch_size=batch_size, **{"val_size": 0} | options)


def asked(path):
    return [row["body"] for row in read_rows("requests.jsonl") if row["path"] == path]


class At(lightning.Callback):
    def __init__(self, step, action):
        self.step, self.action = step, action

    def on_before_optimizer_step(self, trainer, module, optimizer):
        if self.step in (None, trainer.global_step + 1):
            self.action()


@pytest.mark.parametrize(
    ("mode", "loss"),
    [
        ("token_truncate", -0.459455),
        ("token_mask", 0.020545),
        ("sequence_truncate", -0.551418),
        ("sequence_mask", 0.290517),
    ],
)
def test_the_worked_values_of_importance_sampling(mode, loss):
    new, old, engine = (
        torch.tensor(each)
        for each in (
            [[-0.7, -2.1, 0], [-0.9, -1.4, -1]],
            [[-1, -2, 0], [-0.5, -1.5, -1]],
            [[-1.9, -2.4, -9], [-0.5, -1.4, -1.1]],
        )
    )
    mask, dapo = torch.tensor([[True, True, False], [True] * 3]), GroupLoss("dapo", "token", 0.2, 0.2)
    terms, _ = dapo.policy_term(new, dapo.ratio(new, old, mask), torch.tensor([[1], [-0.5]]))
    weights, _ = ImportanceSampling(mode, max_ratio=2)(old, engine, mask)
    assert float((weights * terms)[mask].mean()) == pytest.approx(loss, abs=1e-6)


@pytest.mark.parametrize("kind", [GRPOPolicy, SCSTPolicy, PPOPolicy])
def test_the_weights_scale_each_methods_policy_gradient(kind, model, server, monkeypatch):
    url, options = server().url, {"epochs": 1, "vf_coef": 0} if kind is PPOPolicy else {}

    def gradient(weight):
        monkeypatch.setattr(ImportanceSampling, "__call__", lambda _, old, __, mask: (mask * weight, ~mask))
        fit(policy(model, url, kind, **options), data(), found := Gradients(), max_steps=1)
        return found.steps[0]

    whole, half = gradient(1.0), gradient(0.5)
    assert max(each.abs().max() for each in whole.values()) > 1e-3
    assert_close({name: 2 * each for name, each in half.items()}, whole, atol=1e-6, rtol=1e-4)


@pytest.mark.parametrize(
    ("kind", "lora", "sampler"),
    [
        (GRPOPolicy, False, {}),
        slow(SCSTPolicy, True, {"overlap": True, "importance_sampling": "token_truncate"}),
    ],
)
def test_it_learns_on_rounded_weights_and_across_a_restart(kind, lora, sampler, model, server):
    # Adapters leave the head frozen, and under so small a one no token can have much over half the probability.
    start = tiny.make_model("llama")
    start.model.norm.weight.data *= 2 if lora else 1
    start.save_pretrained(folder := tiny.save_model("start", "llama"))
    running = server(folder, bf16=True, dies_at=150)  # in the middle of a batch

    def supervise():
        running.job.wait()
        running.start(bf16=True)

    (supervisor := threading.Thread(target=supervise)).start()
    module = policy(lambda _: folder, running.url, kind, sampler | {"folder": "exchange"}, lora=lora)
    reports = fit(module, data(), max_steps=30)
    supervisor.join()
    rewards, gaps = reports.series("train/reward"), reports.series("train/sampler_gap")
    assert fmean(rewards[:2]) < 0.3 and fmean(rewards[-5:]) > 0.75
    # With the starting weights the gap would be several nats.
    assert min(gaps) > 0 and (sampler or max(gaps) < 0.05)
    assert all(body.keys() >= vllm_server._SAMPLING for body in asked("/v1/completions"))
    if lora:
        loaded, unloaded = (
            {body["lora_name"] for body in asked(f"/v1/{each}_lora_adapter")} for each in ("load", "unload")
        )
        assert loaded == unloaded and len(loaded) > 20
    else:
        assert len(asked("/reset_prefix_cache")) == len(asked("/collective_rpc")) > 30
    assert not any(Path("exchange").iterdir())


@pytest.mark.parametrize(
    ("strategy", "case"), [("ddp", "ppo-lora"), ("fsdp", "grpo-steered"), ("fsdp", "ppo-lora")]
)
def test_under_ddp_and_fsdp_the_server_has_each_steps_weights(strategy, case, model, server):
    config = config_of(case, model)
    config["model"] |= {
        "sampler": {"vllm": server().url, "folder": "exchange"},
        "stop": ["so"],
        "stop_after": 1,
    }
    config["trainer"]["max_steps"] = 4
    cli_job(strategy, "fit", "--config", write_config("toy.yaml", **config), "--run_dir", "run").succeed()
    rows = read_rows("run/metrics.jsonl")[1:]
    assert max(row["train/sampler_gap"] for row in rows) < 1e-4 < max(abs(row["train/kl"]) for row in rows)
    assert not any(Path("exchange").iterdir())


def test_the_manuals_own_method_learns_through_a_server(model, server):
    module = policy(model, server(bf16=True).url, example("Reinforce", 10), lr=0.01)
    reports = fit(module, data(), max_steps=20)
    rewards = reports.series("train/reward")
    assert fmean(rewards[:2]) < 0.3 and fmean(rewards[-4:]) > 0.6
    assert all(0 < abs(weight - 1) < 0.05 for weight in reports.series("train/importance")[:2])


@pytest.mark.parametrize("lora", [True, False])
def test_under_overlap_the_server_samples_during_the_update(lora, model, server):
    counts = []

    def await_the_next_batch():
        """The first 16 requests check the server, and a batch has 4."""
        deadline, wanted = time.monotonic() + 30, 16 + 4 * min(len(counts) + 2, 5)
        while len(asked("/v1/completions")) < wanted and time.monotonic() < deadline:
            time.sleep(0.01)
        counts.append(len(asked("/v1/completions")) - 16)

    options = {"rewards": tiny.noise, "lora": lora, "rollout_batch_size": 2}
    module = policy(model, server().url, sampler={"overlap": True, "max_gap": 9}, **options)
    reports = fit(module, data(1), At(None, await_the_next_batch), max_steps=5)
    assert counts == [8, 12, 16, 20, 20]
    assert reports.series("train/staleness") == [0, 1, 1, 1, 1]
    first, *later = reports.series("train/sampler_gap")
    assert first < 1e-4 and min(later) > 1e-3
    assert len(asked("/pause?mode=keep")) == len(asked("/resume")) == len(asked("/collective_rpc"))
    assert len(asked("/v1/load_lora_adapter")) == len(asked("/v1/unload_lora_adapter")) == 5 * lora


@pytest.mark.parametrize(
    ("flags", "options", "message"),
    [
        ({"raw": True}, {}, "--logprobs-mode processed_logprobs"),
        ({"dev": False}, {}, "VLLM_SERVER_DEV_MODE=1"),
        ({"lora": False}, {"lora": True}, "VLLM_ALLOW_RUNTIME_LORA_UPDATING=1, --enable-lora"),
        ({"seed": 1}, {"lora": True}, "does not seem to serve this model"),
        ({}, {"max_new_tokens": 58}, "--max-model-len"),
        ({}, {"temperature": 2.5}, "temperature of at most 2"),
    ],
)
def test_what_the_server_lacks_is_named_at_the_start(flags, options, message, model, server):
    running = server(model("llama", **flags)) if "seed" in flags else server(**flags)
    with pytest.raises(UserError, match=message):
        fit(module := policy(model, running.url, **options), data(), max_steps=1)
    assert module.global_step == 0


@pytest.mark.parametrize(
    ("ignored", "options", "cause"),
    [
        ("mlp", {"lora": True}, "skips adapter weights"),
        ("lm_head", {}, "only part of the weights"),
        slow("mlp", {"lora": True, "sampler": {"overlap": True}}, "skips adapter weights"),
    ],
)
def test_weights_that_the_server_ignores_stop_the_run_with_a_save(ignored, options, cause, model, server):
    module = policy(model, server(ignores=ignored).url, rewards=tiny.noise, **options)
    with pytest.raises(UserError, match=f"does not sample from the weights that it was sent.*{cause}"):
        fit(module, data(), kept_in("run"), max_steps=20)
    assert load("run/last.ckpt")["global_step"] == module.global_step > 0


def test_the_cause_of_a_gap_names_tied_embeddings():
    assert "tied embeddings" in cause_of_gap(tiny.make_model("llama", tie_word_embeddings=True))


def test_the_least_gap_by_hand():
    """The gaps are 1 and 3. Their mean is 2, and its standard error is √2 / √2."""
    ours, mask = torch.tensor([[-1.0, -4, -9]]), torch.tensor([[True, True, False]])
    assert least_gap(ours, torch.tensor([[-2.0, -1, 0]]), mask) == pytest.approx(2 - 2 * 1, abs=1e-6)
    assert least_gap(ours, ours + 0.3, mask) == pytest.approx(0.3, abs=1e-6)


class TwoTurns:
    def step(self, text):
        return "so"


@pytest.mark.parametrize("unversioned", [False, True])
def test_a_restart_between_two_turns_is_noticed(unversioned, model, server):
    """The probe takes 16 requests and a step 32, so the server forgets in the third step's second turns."""
    url = server(forgets_at=16 + 2 * 32 + 20, unversioned=unversioned).url
    options = {"environment_factory": TwoTurns, "max_turns": 2, "stop": ONE_WORD, "rewards": tiny.noise}
    reports = fit(policy(model, url, lr=0.05, **options), data(), max_steps=3)
    assert max(reports.series("train/sampler_gap_max")) < 1e-3
    assert len(asked("/collective_rpc")) == 3 + 1


def test_a_reply_is_cut_to_the_servers_context_where_that_is_the_shorter(model, server):
    class Talker:
        def step(self, text):
            return "so " * 100

    options = {"environment_factory": Talker, "max_turns": 2, "stop": ONE_WORD, "num_samples": 2}
    reports = fit(policy(model, server().url, rewards=tiny.noise, **options), data(1), max_steps=1)
    assert reports.series("train/turns") == [2] and reports.series("train/truncated_results") == [1]
    assert 56 < max(len(body["prompt"]) + body["max_tokens"] for body in asked("/v1/completions")) <= 60


def test_a_full_queue_a_held_cache_and_many_stop_strings(model, server):
    url, stop = server(busy_at=range(20, 30), held_cache=True).url, ["<1", "<2", "<3", "<4", *ONE_WORD]
    reports = fit(policy(model, url, stop=stop), data(), max_steps=2)
    assert reports.series("train/length") == [1, 1]
    assert len(asked("/collective_rpc")) == len(asked("/reset_prefix_cache?reset_running_requests=true")) == 2


def test_a_later_prompt_that_is_too_long_for_the_server_is_named_at_the_start(model, server):
    module = policy(model, server().url, max_new_tokens=30)
    rows = PromptDataModule(["so", "a", "good " * 31], batch_size=1, val_size=0, shuffle=False)
    with pytest.raises(UserError, match=r"takes 60 tokens, but a prompt has 3\d .* --max-model-len"):
        fit(module, rows, max_steps=3)
    assert module.global_step == 0


def test_by_default_a_long_response_with_a_small_gap_keeps_its_weight():
    """Over 200 tokens a gap of 0.012 has the product e^2.4 = 11, which is over the bound of 3."""
    correction, ours = SamplerOptions("http://127.0.0.1:1").correction, torch.zeros(1, 200)
    weights, _ = correction(ours, ours - 0.012, torch.ones(1, 200, dtype=torch.bool))
    assert_close(weights, torch.full((1, 200), 1.012072))


@pytest.mark.parametrize(
    ("lora", "cause"),
    [
        ({"use_dora": True}, "DoRA"),
        ({"modules_to_save": ["lm_head"]}, "whole modules"),
        ({"trainable_token_indices": [3]}, "rows of the embeddings"),
    ],
)
def test_an_adapter_that_vllm_cannot_load_is_refused_with_the_cause(lora, cause, model):
    with pytest.raises(UserError, match=f"The adapter trains {cause}.*vLLM cannot load"):
        fit(policy(model, "http://127.0.0.1:1", lora=lora), data(), max_steps=1)  # the server is never asked


def test_a_server_that_stays_away_ends_the_run_with_a_save_and_it_resumes(model, server):
    running = server()
    module = policy(model, running.url)

    def stop():
        running.stop()
        module.source.sampler.server.patience = 0.3

    with pytest.raises(UserError, match=r"has been away for 0\.3 s"):
        fit(module, data(), kept_in("run"), At(2, stop), max_steps=5)
    assert load("run/last.ckpt")["global_step"] == 2
    running.start()
    reports = fit(policy(model, running.url), data(), kept_in("run"), ckpt_path="run/last.ckpt", max_steps=3)
    assert reports.series("train/sampler_gap")[0] < 1e-4


def test_a_signal_ends_the_wait_for_a_server(model, server, monkeypatch):
    monkeypatch.setattr("lit_rlhf.training.stopping.GRACE", 0.2)
    running = server()

    def stop():
        running.stop()
        threading.Timer(1, os.kill, (os.getpid(), signal.SIGTERM)).start()

    with pytest.raises(SystemExit, match="143"):
        fit(policy(model, running.url), data(), kept_in("run"), At(1, stop), max_steps=5)
    assert load("run/last.ckpt")["global_step"] == 1


def test_wrong_options(model):
    url = "http://127.0.0.1:1"  # never asked
    for sampler, message in [
        ({"vlm": url}, "Did you mean 'vllm'"),
        ({"vllm": "localhost"}, "needs the server's URL"),
        ({"vllm": url, "importance_sampling": "tokens"}, "sampler.importance_sampling cannot be"),
        ({"vllm": url, "max_ratio": 0.5}, "at least 1"),
    ]:
        with pytest.raises(UserError, match=message):
            GRPOPolicy(model(), sampler=sampler)
    with pytest.raises(UserError, match="sampler does not apply"):
        DPOPolicy(model(), sampler={"vllm": url})
    with pytest.raises(UserError, match="only with causal models"):
        fit(GRPOPolicy(model("t5"), rewards=tiny.noise, sampler={"vllm": url}), data(), max_steps=1)


def is_like(ours, recorded):
    """Whatever the stand-in says, vLLM says in the same place and with the same type."""
    if isinstance(ours, dict):
        return all(name in recorded and is_like(each, recorded[name]) for name, each in ours.items())
    return is_like(ours[0], recorded[0]) if isinstance(ours, list) else type(ours) is type(recorded)


@pytest.mark.skipif(not RECORDED.exists(), reason="needs the recorded exchanges")
def test_the_stand_in_keeps_to_the_recorded_replies(model, server, monkeypatch):
    folder = tiny.save_model("merged", "llama", vocab_size=50000)
    tiny.save_adapter("adapter", folder)
    client = Client(server(folder).url, {}, 60, tries=8)
    client.get("/v1/models")
    for exchange in map(json.loads, RECORDED.read_text().splitlines()[1:]):
        path, recorded = exchange["path"], exchange["response"]
        try:
            reply = (
                client.post(path, exchange["request"]) if exchange["method"] == "POST" else client.get(path)
            )
        except ServerError as error:
            assert error.status == exchange["status"] != 200, exchange["shows"]
            continue
        assert exchange["status"] == 200, exchange["shows"]
        assert (
            reply.decode() == recorded if isinstance(recorded, str) else is_like(json.loads(reply), recorded)
        )
        if path == "/v1/completions":  # and the client reads the real reply
            ours = vllm.Server(SamplerOptions(client.url))
            ours.greet()
            monkeypatch.setattr(ours.client, "post", lambda *_, reply=recorded: json.dumps(reply).encode())
            completion, choice = (
                ours.complete(vllm.Request(0, (1,), 0, 12), 1.0, [], []),
                recorded["choices"][0],
            )
            assert (completion.actions, completion.stopped) == (
                choice["token_ids"],
                choice["finish_reason"] == "stop",
            )
