"""`sampler: {overlap: n}`: later batches fill the slots, each token is weighted rightly, and no prompt is lost."""

import signal
import threading
from collections import Counter
from copy import deepcopy
from statistics import fmean

import lightning
import pytest
import torch
from torch.testing import assert_close

from lit_rlhf import DistillPolicy, GRPOPolicy, PPOPolicy, PromptDataModule, SCSTPolicy, UserError
from lit_rlhf.fast import slots
from lit_rlhf.models.actor import Sampling
from lit_rlhf.records.requests import Completion, SingleTurns
from lit_rlhf.rollouts.source import RolloutSource
from lit_rlhf.rollouts.streams import MergedRequests, Stream
from tests import tiny
from tests.agents.programs import ask, user
from tests.cases import config_of
from tests.environments.games import ONE_WORD, Chatter, good_turns
from tests.harness import Gradients, cli_job, fit, read_rows, slow, write_config
from tests.models.test_parity import plain_logprobs, plain_model
from tests.models.test_slots import passes_of
from tests.modules.test_vllm import server  # noqa: F401

RAGGED = {"max_new_tokens": 30, "stop": ["so"], "num_samples": 4, "rollout_batch_size": 6, "kl_coef": 0.0}


def data(batch_size=2, rows=40):
    return PromptDataModule(tiny.prompts(rows), batch_size=batch_size, val_size=0)


def prompts_by_step(reports):
    return [Counter(sample.prompt for sample in each.samples) for each in reports.reports if each.samples]


class Versions(lightning.Callback):
    """The weights with which each step began."""

    def __init__(self):
        self.states = []

    def on_train_batch_start(self, trainer, module, *_):
        self.states.append(deepcopy(module.actor.model.state_dict()))


@pytest.mark.parametrize("decoder", ["slots", "shared prompts", "waves"])
def test_each_token_keeps_its_samplers_probability_and_is_weighted_by_it(decoder, model, monkeypatch):
    monkeypatch.setattr(slots, "MIN_SHARED_KEYS", 0 if decoder == "shared prompts" else 10**9)
    monkeypatch.setattr(slots, "PREFILL_TOKENS", 12)
    rollouts, sample = [], RolloutSource.sample
    monkeypatch.setattr(
        RolloutSource, "sample", lambda *a, **k: rollouts.append(sample(*a, **k)) or rollouts[-1]
    )
    options = RAGGED | {"scale_rewards": "none", "fast_paths": decoder != "waves", "lr": 0.01}
    module = GRPOPolicy(
        model("llama"), rewards=tiny.noise, sampler={"overlap": 2, "max_ratio": 1.2}, **options
    )
    reports = fit(module, data(), versions := Versions(), gradients := Gradients(), max_steps=6)

    plains = [plain_model(model("llama"), "llama") for _ in versions.states]
    for plain, state in zip(plains, versions.states, strict=True):
        plain.load_state_dict(state)
    mixed = clamped = 0
    for step, (rollout, report) in enumerate(zip(rollouts, reports.reports[-6:], strict=True)):
        rewards = torch.tensor([each.reward for each in report.samples]).view(2, 4)
        advantages, ages, terms = (rewards - rewards.mean(1, keepdim=True)).flatten(), [], []
        for row, (prompt, actions) in enumerate(zip(rollout.prompts, rollout.action_lists(), strict=True)):
            own = rollout.sampler_logprobs[row, : len(actions)]
            by_age = torch.stack(
                [plain_logprobs(each, prompt.ids, actions, 1) for each in plains[step::-1][:3]]
            )
            gap, age = (by_age - own).abs().min(0)
            assert gap.max() < 3e-5
            ratios = (by_age[0].detach() - own).exp()
            terms.append(-ratios.clamp(max=1.2) * advantages[row] * by_age[0])
            ages += age.tolist()
            mixed, clamped = mixed + (len(age.unique()) > 1), clamped + int((ratios > 1.2).sum())
        assert report.metrics["train/staleness"] == pytest.approx(fmean(ages), abs=0.05)
        named = dict(plains[step].named_parameters())
        expected = torch.autograd.grad(torch.cat(terms).mean(), list(named.values()))
        found = [gradients.steps[step][f"actor.model.{name}"] for name in named]
        assert_close(found, list(expected), atol=2e-5, rtol=1e-3)
    assert (mixed and clamped) or decoder == "waves"


def test_the_slots_are_fuller_and_the_steps_train_on_their_own_prompts(model):
    found = {}
    for overlap in (0, 2):
        options = RAGGED | {"rollout_batch_size": 8, "num_samples": 8, "max_new_tokens": 50, "lr": 1e-6}
        module = GRPOPolicy(model("llama"), rewards=tiny.noise, sampler={"overlap": overlap}, **options)
        module.build()
        shapes = passes_of(module.actor)
        reports = fit(module, data(4, 14), max_steps=10)  # through several epochs, with short last batches
        found[overlap] = fmean(rows for rows, width in shapes if width == 1), prompts_by_step(reports)
    assert found[2][0] > 1.25 * found[0][0]
    assert found[0][1] == found[2][1] and max(reports.series("train/staleness_max")) == 2


def test_a_later_batch_starts_only_once_a_quarter_of_the_earlier_rows_are_left():
    requests = MergedRequests()
    requests.streams = [Stream(step, SingleTurns([(step,)] * 8, range(8), [1] * 8)) for step in (1, 2, 3)]
    requests.step, requests.due = 1, requests.streams[:1]

    def steps_after(finished):
        for request in finished:
            requests.finish(Completion(request, [5], [0.0], [0.0]))
        taken = requests.take(wait=False)
        return taken, [request.prompt[0] for request in taken]

    first, steps = steps_after([])
    assert steps == [1] * 8 and requests.size == 10
    assert steps_after(first[:5])[1] == []
    second, steps = steps_after(first[5:6])
    assert steps == [2] * 8
    assert steps_after(second[:7])[1] == []  # two rows of the first batch and one of the second are left
    assert steps_after(first[6:7])[1] == [3] * 8


@pytest.mark.parametrize(("longest", "written_ahead"), [(14, 0), (15, 0), (16, 1), (21, 6)])
def test_the_decoder_runs_ahead_once_a_response_is_half_as_long_again_as_the_median(
    longest, written_ahead, model
):
    (module := GRPOPolicy(model("llama"))).build()
    actor = module.actor
    actor.has_ended = lambda actions: False
    requests = MergedRequests()
    due, later = requests.streams = [
        Stream(step, SingleTurns([(3, 4)] * 4, range(4), limits))
        for step, limits in enumerate([[10, 10, 10, longest], [30] * 4])
    ]
    requests.due = [due]
    actor.serve(requests, Sampling())
    assert due.requests.is_over and [len(each.written) for each in later.waiting] == [written_ahead] * 4


def test_responses_of_one_length_have_no_tail_and_train_as_without_overlap(model):
    found = {}
    for overlap in (0, 2):
        options = {"max_new_tokens": 5, "num_samples": 4, "lr": 0.01, "sampler": {"overlap": overlap}}
        (module := GRPOPolicy(model("llama"), rewards=tiny.noise, **options)).build()
        module.actor.has_ended = lambda actions: False
        reports = fit(module, data(), max_steps=4)
        found[overlap] = module.actor.model.state_dict()
    assert reports.series("train/staleness_max") == [0] * 4
    assert_close(found[2], found[0], atol=1e-3, rtol=0)


@pytest.mark.parametrize("kind", [GRPOPolicy, PPOPolicy, slow(SCSTPolicy)])
def test_it_learns(kind, model):
    options = RAGGED | {"max_new_tokens": 8, "lr": 0.01}
    reports = fit(
        kind(model("llama"), rewards=tiny.goodness, sampler={"overlap": 2}, **options), data(4), max_steps=30
    )
    rewards = reports.series("train/reward")
    assert (
        fmean(rewards[:2]) < 0.3 and fmean(rewards[-5:]) > 0.7 and max(reports.series("train/staleness")) > 0
    )


def test_a_student_learns(model):
    teacher, options = model("llama", seed=1), RAGGED | {"max_new_tokens": 8, "lr": 0.01}
    del options["kl_coef"]
    module = DistillPolicy(model("llama"), teacher=teacher, sampler={"overlap": 1}, **options)
    gaps = fit(module, data(4), max_steps=30).series("train/teacher_kl")
    assert fmean(gaps[-3:]) < 0.5 * gaps[0]


@pytest.mark.parametrize("kind", ["environment", "agent"])
@pytest.mark.parametrize("on_server", [False, True])
def test_a_slow_episode_does_not_leave_the_decoder_idle(kind, on_server, model, request):
    """One episode of the first batch is answered only once all of the second batch's have had both their turns."""
    prompts, lock, ended, released = tiny.prompts(4), threading.Lock(), [], threading.Event()
    waited = []

    def work(prompt):
        with lock:
            is_slow = prompt == prompts[0] and not waited
            waited.extend([None] * is_slow)
        if is_slow:
            waited[0] = released.wait(30)

    def end(prompt):
        ended.append(prompt)
        if ended.count(prompts[1]) == 3:
            released.set()

    class Slow:
        def reset(self, prompt, **_):
            self.prompt, self.turns = prompt, 0

        def step(self, text):
            self.turns += 1
            return end(self.prompt) if self.turns == 2 else work(self.prompt) or " so"

    def agent(base_url, api_key, prompt):
        first = ask(base_url, api_key, user(prompt))
        work(prompt)
        ask(base_url, api_key, user(prompt), first, user("so"))
        end(prompt)

    sampler = {"overlap": 1} | ({"vllm": request.getfixturevalue("server")().url} if on_server else {})
    task = {"agent": agent} if kind == "agent" else {"environment_factory": Slow}
    options = {"rewards": tiny.noise, "num_samples": 3, "stop": ONE_WORD, "max_new_tokens": 8, "lr": 1e-4}
    module = GRPOPolicy(model("llama"), sampler=sampler, **task, **options)
    reports = fit(module, PromptDataModule(prompts, batch_size=1, val_size=0, shuffle=False), max_steps=4)
    assert waited == [True] and Counter(ended) == dict.fromkeys(prompts, 3)
    assert prompts_by_step(reports) == [{prompt: 3} for prompt in prompts]
    assert reports.series("train/staleness")[:2] == [0, 1]


def test_no_episode_reads_keys_that_earlier_weights_have_written(model, monkeypatch):
    rollouts, sample = [], RolloutSource.sample
    monkeypatch.setattr(
        RolloutSource, "sample", lambda *a, **k: rollouts.append(sample(*a, **k)) or rollouts[-1]
    )
    options = {
        "max_new_tokens": 16,
        "stop": ["so", "a"],
        "num_samples": 4,
        "rollout_batch_size": 4,
        "lr": 0.02,
    }
    module = GRPOPolicy(
        model("llama"),
        rewards=[good_turns, tiny.noise],
        environment_factory=Chatter,
        sampler={"overlap": 2},
        **options,
    )
    reports = fit(module, data(), versions := Versions(), max_steps=6)
    assert max(reports.series("train/staleness")) > 0
    plain, rows = plain_model(model("llama"), "llama"), []
    for step, rollout in enumerate(rollouts):
        for row, (prompt, actions) in enumerate(zip(rollout.prompts, rollout.action_lists(), strict=True)):
            for state in versions.states[step::-1][:3]:
                plain.load_state_dict(state)
                rows.append(plain_logprobs(plain, prompt.ids, actions, 1))
            gaps = (torch.stack(rows) - rollout.sampler_logprobs[row, : len(actions)]).abs().amin(0)
            assert gaps[rollout.loss_mask[row, : len(actions)]].max() < 3e-5
            rows.clear()


@pytest.mark.parametrize(
    ("case", "strategy"), [("ppo-episodes", "single"), ("grpo-agent", "ddp"), slow("grpo-tasks", "fsdp")]
)
def test_after_a_kill_each_prompt_of_an_episode_trains_once(case, strategy, model):
    config = config_of(case, model)
    config["val_every"], config["trainer"]["callbacks"] = 5, config["trainer"]["callbacks"][-1:]
    fit = ["fit", "--config", write_config("toy.yaml", **config)]
    cli_job("single", *fit, "--run_dir", "plain").succeed()
    fit += ["--run_dir", "run", "--model.sampler", "{overlap: 2}"]
    assert cli_job(strategy, *fit, SIGNAL_AT=f"3,{signal.SIGKILL},0").wait()[0] == -signal.SIGKILL
    cli_job(strategy, *fit, "--ckpt_path", "last").succeed()
    plain, overlapped = (
        [(row["step"], row["split"], row["prompt"]) for row in read_rows(f"{run}/samples.jsonl")]
        for run in ("plain", "run")
    )
    assert plain == overlapped and len(read_rows("run/metrics.jsonl")) == 7


@pytest.mark.parametrize(
    ("kind", "sampler", "message"),
    [("t5", {"overlap": 1}, "only with causal models"), ("llama", {"overlap": -1}, "sampler.overlap")],
)
def test_what_cannot_overlap_is_refused(kind, sampler, message, model):
    with pytest.raises(UserError, match=message):
        fit(GRPOPolicy(model(kind), rewards=tiny.noise, sampler=sampler), data(), max_steps=1)
