"""The loop that PPO and SCST share: generate, score, and measure the distance from the reference."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from lit_rlhf.common import require, require_choice, require_range
from lit_rlhf.common.seeding import derive_seed
from lit_rlhf.functional.kl import adapted_kl_coef, sequence_kl
from lit_rlhf.models.actor import Actor
from lit_rlhf.models.loading.pretrained import open_pretrained
from lit_rlhf.models.reference import SharedReference, load_reference
from lit_rlhf.modules.acting import ActorModule
from lit_rlhf.records import Batch, Controls, Evaluation, Example, Sample
from lit_rlhf.records.rollout import Rollout, Scores
from lit_rlhf.rewards.calling import TrainerState
from lit_rlhf.rewards.mix import Mix, mix_scores
from lit_rlhf.rewards.reward import Reward, as_list, to_spec
from lit_rlhf.rewards.reward_set import RewardSet


@dataclass(frozen=True)
class Scored:
    """A rollout with all that is known of it before the update. Each prompt's rows are consecutive."""

    rollout: Rollout
    scores: Scores
    rewards: Tensor  # [N], the mixed score
    reference_logprobs: Tensor  # [N, T]

    @property
    def kl(self) -> Tensor:
        return sequence_kl(self.rollout.logprobs, self.reference_logprobs, self.rollout.mask)


@dataclass
class _Frozen:
    """Not a module, so that what it holds is no part of the policy."""

    reference: Actor | SharedReference | None = None
    panel: RewardSet | None = None


class Policy(ActorModule):
    """Callbacks may also replace `controls`, and read `rewards`."""

    def __init__(
        self,
        *args: Any,
        rewards: Any = None,
        mix: Mix = "sum",
        no_stop_score: float | None = None,
        reference: bool | str | Path | None = None,
        kl_coef: float = 0.05,
        kl_target: float | None = None,
        kl_horizon: int = 10_000,
        temperature: float = 1.0,
        num_samples: int = 1,
        val_greedy: bool = False,
        recompute_logprobs: bool | None = None,
        shard_reference: bool = True,
        **kwargs: Any,
    ) -> None:
        """Options of every policy that learns from rewards.

        Args:
            rewards: A reward or a list of them: built-ins, reward models, functions or their import paths.
            mix: How several rewards become one.
            no_stop_score: The reward of a response that runs into max_new_tokens. Default: its own.
            reference: What KL is measured against: a model with the policy's vocabulary. Default: the starting
                model. With kl_coef 0, false loads none.
            kl_coef: β, the reward lost per nat of KL.
            kl_target: Adapt β to hold the KL per response near this many nats.
            kl_horizon: Responses over which β adapts.
            temperature: Of the sampling, and of every log-probability.
            num_samples: Responses per prompt.
            val_greedy: Validate and test on greedy responses, not on samples.
            recompute_logprobs: Take the old log-probabilities from a full pass. Default: below 32 bits.
            shard_reference: Under FSDP, shard the reference too.
        """
        super().__init__(*args, **kwargs)
        require_choice("mix", mix, Mix)
        require_range("no_stop_score", no_stop_score, -1e30, 1e30)
        require_range("kl_coef", kl_coef, 0)
        require_range("kl_target", kl_target, 0, above=True)
        require_range("kl_horizon", kl_horizon, 1)
        require_range("temperature", temperature, 0, above=True)
        require_range("num_samples", num_samples, 1)
        require(
            kl_target is None or kl_coef > 0,
            "kl_target adapts kl_coef by a factor, so kl_coef must be above 0.",
        )
        require(
            reference is not False or kl_coef == 0,
            "reference false leaves no KL to penalise. Set kl_coef to 0.",
        )
        self._reward_specs = as_list(rewards)
        self.hparams["rewards"] = [to_spec(reward) for reward in self._reward_specs]
        self.mix, self.no_stop_score = mix, no_stop_score
        named = self.pretrained if reference in (None, True) else str(reference)
        self.reference_name = None if reference is False else named
        self.kl_coef = self.configured_kl_coef = kl_coef
        self.kl_target, self.kl_horizon = kl_target, kl_horizon
        self.temperature, self.num_samples, self.val_greedy = temperature, num_samples, val_greedy
        self.recompute_logprobs, self.shard_reference = recompute_logprobs, shard_reference
        self.controls = Controls(temperature, ())
        self._frozen = _Frozen()

    @property
    def panel(self) -> RewardSet:
        if self._frozen.panel is None:
            self._frozen.panel = RewardSet(self._reward_specs)
        return self._frozen.panel

    @property
    def rewards(self) -> list[Reward]:
        """As configured. `controls.weights` holds the weights that training uses now."""
        return self.panel.rewards

    @property
    def reference(self) -> Actor | SharedReference | None:
        return self._frozen.reference

    def _prepare(self) -> None:
        responses = self.data.batch_size * self.num_samples
        require(
            self.kl_target is None or responses < 5 * self.kl_horizon,
            f"kl_horizon {self.kl_horizon} is too short for {responses} responses an iteration: β could turn negative.",
        )
        self.panel.use_columns(self.data.column_names)
        if len(self.controls.weights) != len(self.rewards):
            self.controls = replace(self.controls, weights=self.panel.weights)
        self.sources.resolve(self.pretrained)
        source = None if self.reference_name is None else self.sources.resolve(self.reference_name)
        self.panel.load(self.sources, self.ranks.device)
        super()._prepare()
        if source is not None and self.reference is None:
            pretrained = replace(open_pretrained(source), quantize=self.quantize)
            self._frozen.reference = load_reference(pretrained, self.actor, self.weights_dtype)

    def configure_model(self) -> None:
        was_sharded = self.sharded
        super().configure_model()
        if isinstance(self.reference, Actor):
            if self.sharded and self.shard_reference and not was_sharded:
                self._shard(self.reference)
            self.reference.to(self.ranks.device)

    # The shared steps of an iteration

    def roll_out(self, batch: Batch, *, with_greedy: bool = False) -> Rollout:
        """`num_samples` responses to each prompt, each group followed by the greedy one if asked."""
        with self.phase("generate"):
            draws = [*range(self.num_samples), *([None] if with_greedy else [])]
            contexts = [context for context in self._encode(batch.records) for _ in draws]
            seeds = [
                None if draw is None else derive_seed(self.seed, "sample", self.report.step, row, draw)
                for row in range(len(batch))
                for draw in draws
            ]
            return self._draw(contexts, seeds, self.controls.temperature)

    def score_rollout(self, batch: Batch, rollout: Rollout) -> Scored:
        with self.phase("reward"):
            scores = self.reward_scores(batch.records, rollout)
        with self.phase("reference"):
            reference_logprobs = self.reference_logprobs(rollout, self.controls.temperature)
        return Scored(rollout, scores, self.mixed(scores, rollout, self.controls.weights), reference_logprobs)

    def conclude(self, batch: Batch, scored: Scored, *, with_greedy: bool = False) -> None:
        """Fill the report, and adapt β for the next iteration."""
        self.report.samples = samples = self._samples(batch.records, scored, greedy_last=with_greedy)
        rows = [row for row, sample in enumerate(samples) if not sample.greedy]
        metrics = self._metrics(scored, rows, per_prompt=self.num_samples)
        self.record({name: value for name, value in metrics.items() if "/" not in name})
        self.record({"kl_coef": self.kl_coef, "temperature": self.controls.temperature})
        self.report.metrics.update({name: value for name, value in metrics.items() if "/" in name})
        weights = zip(self.panel.names, self.controls.weights, strict=True)
        self.report.metrics.update({f"weight/{name}": weight for name, weight in weights})
        if seconds := self.report.metrics.get("time/generate"):
            self.report.metrics["time/responses_per_second"] = len(samples) / seconds
        if self.kl_target is not None:
            self.kl_coef = adapted_kl_coef(
                self.kl_coef, metrics["kl"], self.kl_target, len(rows), self.kl_horizon
            )

    def _draw(self, contexts: Sequence[Any], seeds: Sequence[int | None], temperature: float) -> Rollout:
        rollout = self._sample(contexts, seeds, temperature)
        # In 16 bits, cached decoding and a full pass round differently enough to move the first ratio.
        narrow = self.trainer.precision != "32-true"
        recompute = narrow if self.recompute_logprobs is None else self.recompute_logprobs
        return self.rescored(self.actor, rollout, temperature) if recompute else rollout

    def reference_logprobs(self, rollout: Rollout, temperature: float) -> Tensor:
        return (
            rollout if self.reference is None else self.rescored(self.reference, rollout, temperature)
        ).logprobs

    def reward_scores(self, examples: Sequence[Example], rollout: Rollout) -> Scores:
        """Each rank scores whole groups, so that a reward sees all of a prompt's responses together."""
        size, ids = len(rollout) // len(examples), rollout.action_lists()
        rows = [
            group * size + draw for group in self.ranks.share(range(len(examples))) for draw in range(size)
        ]
        step = self.global_step
        state = TrainerState(step, self.total_steps or 0, step / self.steps_per_epoch, self.ranks.rank == 0)
        own = (
            [examples[row // size] for row in rows],
            [rollout.texts[row] for row in rows],
            [ids[row] for row in rows],
        )
        return Scores.concat(self.ranks.gather(lambda: self.panel.score(*own, state, min(rows, default=0))))

    def mixed(self, scores: Scores, rollout: Rollout, weights: Sequence[float]) -> Tensor:
        mixed = mix_scores(scores.values, self.rewards, weights, self.mix)
        return (
            mixed if self.no_stop_score is None else torch.where(rollout.stopped, mixed, self.no_stop_score)
        )

    def _metrics(self, scored: Scored, rows: list[int], per_prompt: int = 1) -> dict[str, float]:
        rollout = scored.rollout.select(rows)
        size = per_prompt if per_prompt > 1 else len(rows)
        groups = [rollout.texts[start : start + size] for start in range(0, len(rows), size)]
        return {
            "reward": float(scored.rewards[rows].mean()),
            **({} if self.reference is None else {"kl": float(scored.kl[rows].mean())}),
            "diversity": sum(len(set(group)) for group in groups) / len(rows),
            **self._shape_metrics(rollout),
            **self.actor.diagnostics(rollout),
            **replace(scored.scores, values=scored.scores.values[rows]).means(),
        }

    @staticmethod
    def _samples(examples: Sequence[Example], scored: Scored, *, greedy_last: bool) -> list[Sample]:
        size, scores = len(scored.rollout) // len(examples), scored.scores
        return [
            Sample(
                group=row // size,
                prompt=examples[row // size].prompt,
                response=text,
                reward=reward,
                scores=scores.row(row),
                columns=examples[row // size].columns,
                extras=scores.extras[row] if scores.extras else {},
                greedy=greedy_last and row % size == size - 1,
            )
            for row, (text, reward) in enumerate(
                zip(scored.rollout.texts, scored.rewards.tolist(), strict=True)
            )
        ]

    def _evaluate(self, records: Sequence[Example], split: str) -> Evaluation:
        """Under the configured temperature, weights and β, so that a callback's move never looks like progress."""
        seeds = [
            None if self.val_greedy else derive_seed(self.seed, split, row) for row in range(len(records))
        ]
        rollout = self._draw(self._encode(records), seeds, self.temperature)
        scores = self.reward_scores(records, rollout)
        rewards = self.mixed(scores, rollout, self.panel.weights)
        scored = Scored(rollout, scores, rewards, self.reference_logprobs(rollout, self.temperature))
        metrics = self._metrics(scored, list(range(len(records))))
        score = metrics["reward"] - self.configured_kl_coef * metrics.get("kl", 0.0)
        return Evaluation(
            {"score": score, **metrics}, self._samples(records, scored, greedy_last=self.val_greedy)
        )

    # State

    def snapshot(self) -> dict[str, Any]:
        return super().snapshot() | {"kl_coef": self.kl_coef}

    def restore(self, snapshot: dict[str, Any]) -> None:
        super().restore(snapshot)
        self.kl_coef = snapshot["kl_coef"]

    def _identity(self) -> dict[str, Any]:
        reference = self.reference_name and self.sources.resolve(self.reference_name).fingerprint
        return super()._identity() | {
            "the reference (model.reference)": reference,
            "model.rewards": self.panel.names,
            "the reward model (model.rewards)": self.panel.pool.fingerprints(),
        }

    def _state(self) -> dict[str, Any]:
        controls = {
            "temperature": float(self.controls.temperature),
            "weights": list(map(float, self.controls.weights)),
        }
        return (
            super()._state()
            | controls
            | {"kl_coef": self.kl_coef, "configured_weights": list(self.panel.weights)}
        )

    def _load_state(self, state: dict[str, Any], changed: set[str]) -> None:
        super()._load_state(state, changed)
        if "kl_coef" not in changed:
            self.kl_coef = state["kl_coef"]
        if "temperature" not in changed:
            self.controls = replace(self.controls, temperature=state["temperature"])
        if self._frozen.panel and list(self.panel.weights) == state["configured_weights"]:
            self.controls = replace(self.controls, weights=tuple(state["weights"]))
