"""What the methods that learn from rewards share: sample, score, and update on advantages."""

import heapq
import math
import sys
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from itertools import chain, product
from numbers import Integral
from pathlib import Path
from statistics import fmean
from typing import Annotated, Any

import torch
from torch import Tensor

from lit_rlhf.common import (
    Count,
    NonNegative,
    Positive,
    UserError,
    as_list,
    check_options,
    delegated,
    one_line,
    require,
)
from lit_rlhf.common.options import Within
from lit_rlhf.common.secrets import revealed
from lit_rlhf.common.seeding import derive_seed
from lit_rlhf.functional.masked import Average
from lit_rlhf.models.actor import ActorSettings
from lit_rlhf.models.causal import CausalActor
from lit_rlhf.models.generation import Asking
from lit_rlhf.models.loading.loaded import Model
from lit_rlhf.modules.base import TuningModule
from lit_rlhf.modules.reference import Reference
from lit_rlhf.modules.rewarding import Rewarding
from lit_rlhf.modules.tasks import EpisodeLimits, TaskOptions, TaskSet, stored_options
from lit_rlhf.records import Batch, Controls, Evaluation, Example
from lit_rlhf.records.images import bulk_of, pictures_of
from lit_rlhf.records.rollout import ActorOutput, Rollout, TokenizedPrompt
from lit_rlhf.rewards.mix import Mix
from lit_rlhf.rewards.reward import Reward
from lit_rlhf.rewards.reward_set import RewardSet
from lit_rlhf.rewards.state import StateHistory
from lit_rlhf.rollouts.options import SamplerOptions
from lit_rlhf.rollouts.overlap import Order, Overlap
from lit_rlhf.rollouts.remote import ServerSampler
from lit_rlhf.rollouts.sampler import Sampler, as_sampler
from lit_rlhf.rollouts.scoring import Scoring
from lit_rlhf.rollouts.source import RolloutSource
from lit_rlhf.rollouts.summary import (
    episode_totals,
    health_metrics,
    reward_metrics,
    sampler_metrics,
    samples_of,
    staleness_metrics,
    task_metrics,
)
from lit_rlhf.rollouts.tasks import Task
from lit_rlhf.rollouts.validation import Validation
from lit_rlhf.rollouts.vllm import NO_IMAGES
from lit_rlhf.training.batching import MicroBatcher
from lit_rlhf.training.kl_controller import KLController
from lit_rlhf.training.memory import Workload
from lit_rlhf.training.update import TokenLoss, Tokens, Update


class Policy(TuningModule):
    """A method that learns from its own responses. A new one defines `estimate` and `loss_terms`."""

    has_rewards = needs_rewards = needs_old_logprobs = True
    default_kl_coef = 0.0
    source: RolloutSource | None = None
    overlap: Overlap | None = None
    reward_scoring: Scoring
    kl_coef: float = delegated("kl_controller.coef")
    reward_set: RewardSet = delegated("rewarding.reward_set")
    rewards: list[Reward] = delegated("rewarding.reward_set.rewards")  # `controls` has the weights now in use

    def __init__(
        self,
        pretrained: Model,
        *,
        rewards: Any = None,
        mix: Mix = "sum",
        no_stop_score: Annotated[float, Within(ge=-1e30, le=1e30)] | None = None,
        reference: bool | Model | None = None,
        kl_coef: NonNegative | None = None,
        kl_target: Positive | None = None,
        kl_horizon: Count = 10_000,
        temperature: Positive = 1.0,
        num_samples: Count = 1,
        val_greedy: bool = False,
        eval_samples: Count = 1,
        pass_reward: str | None = None,
        pass_score: float = 1.0,
        open_ended: bool = False,
        recompute_logprobs: bool | None = None,
        shard_reference: bool = True,
        sampler: dict[str, Any] | None = None,
        tools: Any = None,
        environment_factory: Any = None,
        agent: Any = None,
        tasks: dict[str, Any] | None = None,
        max_turns: Count | None = None,
        tool_timeout: Positive | None = 60.0,
        max_result_tokens: Count | None = None,
        max_episode_tokens: Count | None = None,
        response_template: dict[str, Any] | None = None,
        **kwargs: Any,
    ) -> None:
        """Options of every policy that learns from rewards.

        Args:
            pretrained: The starting model: a hub name, an export, a checkpoint, a run's folder or a loaded model.
            rewards: A reward or a list of them: built-ins, reward models, functions or their import paths.
            mix: How several rewards become one.
            no_stop_score: The reward for a response that is cut off. Default: what the rewards give it.
            reference: What KL is measured against: a model with the policy's vocabulary. Default: the starting
                model. With kl_coef 0, false loads none.
            kl_coef: β, the reward lost per nat of KL. It holds back reward hacking. Default: 0, and for PPO and SCST
                0.05.
            kl_target: Adaptive KL: move β to hold the KL per response near this many nats.
            kl_horizon: With kl_target, the number of responses over which β adapts. More is slower.
            temperature: The sampling temperature. Log-probabilities are computed at it too.
            num_samples: Responses per prompt.
            val_greedy: Validate and test on greedy responses, not on samples.
            eval_samples: Responses per held-out prompt. Above 1, validation and the test give pass@k.
            pass_reward: The name of the reward that says whether a response passes. Default: the first, or a task's
                own first.
            pass_score: The lowest score of that reward with which a response passes.
            open_ended: Set it if responses are meant to run into max_new_tokens, to turn off the warning about that.
            recompute_logprobs: Compute the old log-probabilities in a further pass, in place of the sampler's own.
                Default: only in 16-bit precision.
            shard_reference: Under FSDP, shard the reference too.
            sampler: `{vllm: URL}` samples on a vLLM server, and `{overlap: n}` up to n steps ahead of training.
                Default: in this process, in step with training.
            tools: Functions that the model may call, plain or async, or their import paths. `python` runs code in a
                sandbox, and `{mcp: command or URL}` offers the tools of an MCP server.
            environment_factory: Makes one environment for each response: a class, a function or its import path.
            agent: Your own agent, which plays each episode through an OpenAI-compatible endpoint: a function, its
                import path or `{command: [...]}`.
            tasks: For a mixture, each task's own rewards, tools, wording and weight, by the task's name.
            max_turns: The most turns that the model has in an episode. Default: as many as max_new_tokens holds, and
                for an agent 100.
            tool_timeout: Seconds after which the model is told that its call has failed.
            max_result_tokens: A longer result or reply is cut. Default: only one that does not fit the context is.
            max_episode_tokens: An episode ends once its turns and replies have this many. Default: the context.
            response_template: How tool calls are parsed, as in transformers. Default: the tokenizer's, or else the
                form that the chat template uses.
        """
        super().__init__(pretrained, **kwargs)
        check_options(Policy, locals())
        self._given_kl_coef = kl_coef
        kl_coef = self.defaults.choose("kl_coef", kl_coef, self.default_kl_coef)
        require(
            kl_target is None or kl_coef > 0,
            "kl_target adapts kl_coef by a factor, so kl_coef must be above 0.",
        )
        require(
            reference is not False or kl_coef == 0,
            "With reference false there is no model to measure KL against. Set kl_coef to 0.",
        )
        if not isinstance(reference, bool | None):
            reference = self.sources.name_of(reference, "reference")
        name = None if reference is False else reference if isinstance(reference, str) else self.pretrained
        self._reference = Reference(name, shard_reference)
        self.sampler_options = SamplerOptions.of(revealed(sampler))
        self._sampled_ahead = StateHistory()
        run = TaskOptions(rewards, tools, environment_factory, agent)
        limits = EpisodeLimits(
            max_turns, tool_timeout, max_result_tokens, response_template, max_episode_tokens
        )
        self.tasks = TaskSet(run, tasks, limits)
        self.rewarding = Rewarding(
            as_list(rewards), mix, no_stop_score, pass_reward, self.tasks, not self.needs_rewards
        )
        self.validation = Validation(temperature, val_greedy, eval_samples, pass_score)
        self.kl_controller = KLController(kl_coef, kl_target, kl_horizon)
        self.controls = Controls(temperature, ())
        self.temperature, self.num_samples, self.open_ended = temperature, num_samples, open_ended
        self.recompute_logprobs = recompute_logprobs
        self._advantages: dict[int, float] = {}  # of this step's episodes, for its samples
        code = {
            "rewards": rewards,
            "tools": tools,
            "environment_factory": environment_factory,
            "agent": agent,
        }
        self._store_options(reference=reference, tasks=self.tasks.stored(), **stored_options(code))

    # What a method defines

    def training_step(self, batch: Batch, batch_idx: int) -> None:
        """Sample, score, and take one optimizer step on the episodes that have a score.

        `estimate` gets scores from which β × KL has been taken, so that `kl_coef` acts on any new method.
        """
        rollout = self.score_rollout(batch, self.roll_out(batch))
        if rows := rollout.has_score.nonzero()[:, 0].tolist():
            scored = rollout.select(rows)
            episodes = scored.by_episode()
            penalised = replace(episodes, score=episodes.score - self.kl_coef * episodes.kl)
            self.train_on(scored, scored.to_rows(self.estimate(penalised)))
        self.record_rollout(batch, rollout)
        self.adapt_kl_coef(rollout)

    def estimate(self, scored: Rollout, *args: Any, **kwargs: Any) -> Any:
        """Return the advantage of each of N responses, [N], or of each of their tokens, [N, T]."""
        raise UserError(f"{type(self).__name__} must define estimate, or a training_step of its own.")

    def loss_terms(self, tokens: Tokens) -> dict[str, Tensor]:
        """Return terms [n, T] by name. `loss` is trained on, and the others are logged. The default is −A log π."""
        return {"loss": -tokens.advantages * tokens.logprobs}

    # The steps of an iteration

    def roll_out(self, batch: Batch, *, with_greedy: bool = False, first_row: int = 0) -> Rollout:
        """Sample `num_samples` episodes for each prompt, followed by the greedy one if that is asked for.

        A step that samples again gives `first_row`, the number of prompts that it has had, and so gets other draws.
        """
        step, temperature, source = self.report.step, self.controls.temperature, self.source
        assert source is not None
        with self.phase("generate"):
            seeds = self._seeds(step, range(first_row, first_row + len(batch)), with_greedy)
            if self.overlap is None or first_row:
                return source.sample(batch.records, seeds, temperature, first_row)
            later = partial(self._order_of, with_greedy=with_greedy)
            finished = self.overlap.finish(
                step, (batch.records, seeds), later, self._last_step_ahead(), temperature
            )
            rollout = source.sample(batch.records, seeds, temperature, finished=finished)
            self.overlap.go_on(temperature)
        self.record(staleness_metrics(finished.staleness))
        return rollout

    def _order_of(self, step: int, *, with_greedy: bool) -> Order:
        batch = next(self.data.train_dataloader().after(step - 1))
        return batch.records, self._seeds(step, range(len(batch)), with_greedy)

    def _last_step_ahead(self) -> int:
        """Episodes do not wait through a validation, whose own episodes may need what they hold."""
        last = self.total_steps or sys.maxsize
        if self.tasks.has_episodes and self.validates:
            return min(last, math.ceil(self.report.step / self.val_every) * self.val_every)
        return last

    def _seeds(self, step: int, rows: range, with_greedy: bool) -> list[list[int | None]]:
        draws, greedy = range(self.num_samples), [None] * with_greedy
        return [
            [*(derive_seed(self.seed, "sample", step, row, draw) for draw in draws), *greedy] for row in rows
        ]

    def score_rollout(self, batch: Batch, rollout: Rollout) -> Rollout:
        """Add the rewards' scores and the reference's log-probabilities."""
        with self.phase("reward"):
            rollout = self.reward_scoring.scored(batch.records, rollout, self.controls.weights)
        with self.phase("reference"):
            reference = self.frozen_reference.logprobs(rollout, self.controls.temperature)
        return replace(rollout, reference_logprobs=reference)

    def train_on(
        self,
        rollout: Rollout,
        advantages: Tensor,
        loss: TokenLoss | None = None,
        *,
        returns: Tensor | None = None,
        average: Average = "tokens",
        epochs: int = 1,
        minibatches: int = 1,
        skip_zero_advantages: bool = False,
        early_stop_kl: float | None = None,
    ) -> list[dict[str, float]]:
        """Train on the rows that have a score, log the means of the terms, and return each optimizer step's.

        Args:
            rollout: N rows of up to T tokens.
            advantages: [N] or [N, T].
            loss: A function from a micro-batch's `Tokens` to its terms. Default: `loss_terms`.
            returns: The critic's targets, [N, T].
            average: How the tokens' losses become one: their mean (`tokens`), the mean of the responses' means
                (`responses`), or the mean of the responses' sums (`sums`).
            epochs: Passes over the rollout.
            minibatches: Optimizer steps in each pass.
            skip_zero_advantages: Run no row whose advantages are all 0. The loss must have no gradient there.
            early_stop_kl: Stop after a step whose term `approx_kl` exceeds this.
        """
        update = Update(
            rollout,
            advantages,
            returns,
            loss or self.loss_terms,
            self._forward,
            average,
            skip_zero_advantages and not self.controls.entropy_bonus,
            self.needs_old_logprobs,
            torch.tensor(list(map(self.tasks.weight_of, rollout.tasks))) if rollout.tasks else None,
            self.controls.entropy_bonus,
            self.controls.entropy_ceiling,
            self.sampler_options.correction if self.weighs_in_update else None,
        )
        steps, lengths = [], rollout.total_lengths()
        with self.phase("update"):
            for rows, terms_of in update.steps(epochs, minibatches, self.seed, self.report.step):
                steps.append(self.optimize(rows, terms_of, lengths))
                if early_stop_kl is not None and steps[-1]["approx_kl"] > early_stop_kl:
                    break
        self.record({name: fmean(step[name] for step in steps) for name in (steps[0] if steps else ())})
        self.record({"updates": len(steps)})
        self._advantages = update.mean_advantages()
        return steps

    @property
    def weighs_in_update(self) -> bool:
        """Whether the update's own pass gives π_old for the importance weights, which spares overlap a pass."""
        options = self.sampler_options
        return bool(options.overlap) and not (options.vllm or self.needs_old_logprobs or self._reference.name)

    def _forward(self, rollout: Rollout) -> ActorOutput:
        return self.actor(rollout, self.controls.temperature)

    def adapt_kl_coef(self, rollout: Rollout) -> None:
        """With `kl_target`, move β by the KL of these episodes."""
        kl = rollout.by_episode().kl
        self.kl_controller.update(float(kl.mean()), len(kl))

    def record_rollout(self, batch: Batch, scored: Rollout, *, with_greedy: bool = False) -> None:
        """Put the samples and their metrics in the report. A greedy baseline counts in no metric."""
        episodes, report, (advantages, self._advantages) = (
            scored.by_episode(),
            self.report,
            (self._advantages, {}),
        )
        report.samples = samples_of(
            batch.records,
            episodes,
            self.actor,
            greedy_last=with_greedy,
            advantages=advantages,
            places=batch.indices,
        )
        sampled = episodes.select([row for row, sample in enumerate(report.samples) if not sample.greedy])
        metrics = reward_metrics(sampled, with_kl=self.reference is not None) | self.actor.diagnostics(
            sampled
        )
        metrics |= {"kl_coef": self.kl_coef, "temperature": self.controls.temperature}
        if self.sampler_options.is_off_policy and not self.weighs_in_update:
            metrics |= sampler_metrics(sampled, self.sampler_options.correction)
        weights = zip(self.rewards, self.controls.weights, strict=True)
        metrics |= {f"weight/{reward.name}": weight for reward, weight in weights}
        metrics |= {
            name: total for name, total in episode_totals(episodes).items() if name.startswith("time/")
        }
        is_mixture = batch.records[0].task is not None and bool(sampled.tasks)
        metrics |= health_metrics(sampled, may_run_on=self.open_ended, is_mixture=is_mixture)
        if is_mixture:
            by_task = task_metrics(sampled, self.validation.pass_score)
            metrics |= {f"train/{name}": value for name, value in by_task.items()}
        if seconds := report.metrics.get("time/generate"):
            metrics["time/responses_per_second"] = len(episodes) / seconds
        report.metrics |= {
            name if "/" in name else f"train/{name}": float(value) for name, value in metrics.items()
        }

    def evaluate_rows(self, records: Sequence[Example], split: str) -> Evaluation:
        """The score is the method's objective under the configured β: the reward less β times the KL."""
        assert self.source is not None
        evaluation, rollout = self.validation.run(
            records, (self.seed, split), self.source, self.reward_scoring, self.frozen_reference
        )
        penalty = self.kl_controller.initial * self.penalised_kl(rollout.by_episode())
        score = evaluation.metrics.get("reward", math.nan) - penalty
        return replace(evaluation, metrics={"score": score, **evaluation.metrics})

    def penalised_kl(self, rollout: Rollout) -> float:
        """The KL that `kl_coef` multiplies in the method's objective, and so in `val/score`. It is per response."""
        return float(rollout.kl.mean())

    # The parts

    def configure_task(self) -> Task:
        """How a row of data becomes an episode."""
        return self.tasks.task(self.actor, self.stopper, self.data.column_names)

    def configure_sampler(self) -> Sampler:
        """Who writes the responses, in training and in validation."""
        if not self.sampler_options.is_off_policy:
            return self._local_sampler()
        if not isinstance(actor := self.actor, CausalActor):
            raise UserError("A vLLM server and overlap work only with causal models. Leave sampler unset.")
        if not self.sampler_options.vllm:
            return self._local_sampler()
        score = partial(self.passes.logprobs, actor)
        return ServerSampler(
            actor,
            self.sampler_options,
            self.stopper,
            self._write_weights,
            score,
            self.rollout_batch_size,
            self._longest_prompts,
        )

    def _write_weights(self, folder: Path) -> None:
        """Export the actor for a server, in the precision that it computes in."""
        dtype = None if self.lora else self.dtypes.compute
        weights = {
            name: each for name, each in self.state_dict(keep_vars=True).items() if name.startswith("actor.")
        }
        # By tensor, so that tied weights stay one.
        casts = {
            each: each.detach().to(dtype) for each in weights.values() if dtype and each.is_floating_point()
        }
        self._export({name: casts.get(each, each) for name, each in weights.items()}, folder)

    def _longest_prompts(self, count: int = 256) -> list[TokenizedPrompt]:
        """Those of each task. Tokenising every row would be slow, so they are first picked by their characters."""
        rows: defaultdict[str | None, list[Example]] = defaultdict(list)
        for row in chain(*self.data.splits.values()):
            rows[row.task].append(row)
        encode = self.configure_task().encode
        return [
            encode(row)
            for own in rows.values()
            for row in heapq.nlargest(
                count, own, key=lambda row: bulk_of(row.prompt) + len(row.response or "")
            )
        ]

    def _connect(self) -> None:
        super()._connect()
        task, sampler = self.configure_task(), as_sampler(self.configure_sampler())
        # In 16 bits, decoding over a KV cache and a full pass round differently enough to move the first ratio.
        # Under LongRoPE, a response that passes the original context changes how its first tokens are read.
        has_long_rope = getattr(getattr(self.actor, "packer", None), "rotary_limit", None)
        recompute = self.recompute_logprobs
        if recompute is None:
            recompute = self.needs_old_logprobs and bool(self.trainer.precision != "32-true" or has_long_rope)
        recompute |= not sampler.is_exact_for(self.actor)
        correction = None if self.weighs_in_update else self.sampler_options.correction
        self.source = RolloutSource(
            task, sampler, self.passes, recompute, correction, not self.weighs_in_update
        )
        if depth := int(self.sampler_options.overlap):
            self.overlap = Overlap(depth, task, sampler, self.stopper, self._sampled_ahead)
        self.reward_scoring = self.rewarding.scoring(task, self.stopper, self.progress)

    def _asking(self, task: str | None) -> Asking:
        known = self.tasks.options
        require(
            task is None or not known or task in known,
            f"There is no task {one_line(str(task), 60)}. The tasks are {', '.join(known)}.",
        )
        setup = self.tasks.setup_of(task)
        return Asking(self.actor.reworded(**setup.wording), setup.player.texts if setup.player else None)

    def _may_chat(self, settings: ActorSettings) -> bool:
        return super()._may_chat(settings) or any("system_prompt" in each.wording for each in self.tasks.used)

    def batch_for_step(self, batch: Batch) -> Batch:
        if (places := self.controls.prompts) is None:
            return batch
        rows = self.data.splits["train"]
        require(
            len(places) and all(isinstance(place, Integral) and 0 <= place < len(rows) for place in places),
            f"controls.prompts must hold places among the {len(rows):,} training rows, counted from 0, but is "
            f"{one_line(repr(places), 80)}.",
        )
        return Batch([rows[place] for place in places], list(map(int, places)))

    def end_step(self) -> None:
        self.controls = replace(self.controls, prompts=None, entropy_bonus=0.0)

    def close(self) -> None:
        if self.overlap is not None:
            self.overlap.close()
        if self.source is not None:
            self.source.close()

    # Loading

    def _choose_defaults(self) -> None:
        super()._choose_defaults()
        kl_coef = self.defaults.choose("kl_coef", self._given_kl_coef, self.default_kl_coef)
        if kl_coef != self.kl_controller.initial:
            self.kl_controller = replace(self.kl_controller, initial=kl_coef)
        for player, name in product(self.tasks.players, ("max_result_tokens", "max_episode_tokens")):
            setattr(player, name, self.defaults.choose(name, self.hparams.get(name), None))
        if self.sampler_options.is_off_policy:
            given = self.hparams["sampler"].get("importance_sampling")
            mode = self.defaults.choose("importance_sampling", given, SamplerOptions.importance_sampling)
            self.sampler_options = replace(self.sampler_options, importance_sampling=mode)

    def scoring(self) -> dict[str, Any]:
        return super().scoring() | {"kl_coef": self.kl_controller.initial}

    def _prepare(self) -> None:
        responses, horizon = self.data.batch_size * self.num_samples, self.kl_controller.horizon
        require(
            self.kl_controller.target is None or responses < 5 * horizon,
            f"kl_horizon {horizon} is too short for {responses} responses an iteration: β could turn negative.",
        )
        for name in (self.pretrained, self._reference.name or self.pretrained):
            self.sources.resolve(name)
        self.tasks.require_known(self.data.tasks)
        self.rewarding.load(self.data.columns_of, self.sources, self.ranks.device)
        for setup in self.tasks.used:
            if setup.agent is not None:
                setup.agent.program.require_arguments(self.data.columns_of(self.tasks.tasks_of(setup)))
        if len(self.controls.weights) != len(self.rewards):
            self.controls = replace(self.controls, weights=self.reward_set.weights)
        super()._prepare()
        for setup in self.tasks.used:
            if setup.player is not None:
                setup.player.columns = self.data.column_names
                setup.player.rules(self.actor.reworded(**setup.wording))

    def _require_responses_for(self, minibatches: int) -> None:
        responses = self.data.batch_size * self.num_samples
        require(
            minibatches <= responses,
            f"minibatches is {minibatches}, but an iteration has only {responses} responses "
            "(data.batch_size × num_samples).",
        )

    def check_rows(self, records: Sequence[Any]) -> None:
        require(
            not (self.sampler_options.vllm and any(pictures_of(each.prompt) for each in records)), NO_IMAGES
        )
        if self.needs_responses:
            self.actor.check([each.prompt for each in records], [each.response for each in records])
        else:
            self.configure_task().check(records)
        self.reward_set.check(records)

    def _frozen_models(self) -> list[torch.nn.Module]:
        return super()._frozen_models() + self.rewarding.models()

    def _stored_models(self) -> dict[str, tuple[str, dict[str, Any]]]:
        attribute, settings = super()._stored_models()["model"]
        return {"model": (attribute, settings | self.tasks.record())}

    def _plan_memory(self) -> MicroBatcher:
        # Sorting by length would part a prompt's responses. On a GPU it also spares the gathers that packing needs.
        packs = isinstance(self.actor, CausalActor) and self.actor.packs_updates
        keeps_order = packs and self.num_samples > 1 and self.ranks.device.type == "cpu"
        return replace(super()._plan_memory(), keeps_order=keeps_order)

    def _workload(self) -> Workload:
        rows = -(-self.data.batch_size * self.num_samples // self.ranks.size)
        # How long tools' replies will be is not known. The estimate gives them as much as the turns.
        factor, actor = 2 if self.tasks.players else 1, self.actor
        tokens = max(
            len(each.ids) + min(factor * actor.limit_of(each), actor.context)
            for each in self._longest_prompts(8)
        )
        return Workload(rows, tokens, samples=not self.sampler_options.vllm)

    # State

    def snapshot(self) -> dict[str, Any]:
        return super().snapshot() | {"kl_coef": self.kl_coef}

    def restore(self, snapshot: dict[str, Any]) -> None:
        super().restore(snapshot)
        self.kl_coef = snapshot["kl_coef"]
        if self.overlap is not None:
            self.overlap.discard(self.progress.step)

    def _identity(self) -> dict[str, Any]:
        return super()._identity() | {
            "model.rewards": self.reward_set.names,
            "the reward model (model.rewards)": self.reward_set.pool.fingerprints(),
        }

    def _state(self) -> dict[str, Any]:
        return super()._state() | {
            "temperature": float(self.controls.temperature),
            "weights": list(map(float, self.controls.weights)),
            "prompts": self.controls.prompts and list(map(int, self.controls.prompts)),
            "entropy": [float(self.controls.entropy_bonus), float(self.controls.entropy_ceiling)],
            "configured_weights": list(self.reward_set.weights),
            "kl_coef": self.kl_coef,
            "sampled_ahead": self._sampled_ahead.at(self.progress.step),
            **self.rewarding.state_dict(self.progress.step),
        }

    def _load_state(self, state: dict[str, Any], changed: set[str]) -> None:
        super()._load_state(state, changed)
        self._sampled_ahead.record(self.progress.step, state.get("sampled_ahead", []))
        if "kl_coef" not in changed or self._given_kl_coef is None:
            self.kl_coef = state["kl_coef"]
        if "temperature" not in changed:
            self.controls = replace(self.controls, temperature=state["temperature"])
        if entropy := state.get("entropy"):
            self.controls = replace(self.controls, entropy_bonus=entropy[0], entropy_ceiling=entropy[1])
        if state.get("prompts") and "data" not in changed:
            self.controls = replace(self.controls, prompts=tuple(state["prompts"]))
        if not self.controls.weights:  # the rewards have not been made, as in load_from_checkpoint
            return
        if list(self.reward_set.weights) == state["configured_weights"]:
            self.controls = replace(self.controls, weights=tuple(state["weights"]))
        self.rewarding.load_state_dict(state, self.progress.step, self.ranks.rank)
