"""Learning a reward from labels (Ziegler et al. 2019)."""

from collections.abc import Sequence
from dataclasses import asdict, replace
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from lit_rlhf.common import require, require_range
from lit_rlhf.models.scorer import Reads, Scorer, ScorerSettings, load_scorer
from lit_rlhf.models.sharding import unsharded
from lit_rlhf.modules.base import TuningModule
from lit_rlhf.modules.engine import Opener
from lit_rlhf.modules.judging import EncodedLabel, label_metrics, label_scale
from lit_rlhf.modules.normalizing import Rows, draw_references, fit_scale, raw_moments
from lit_rlhf.records import Batch, Evaluation, Label, Prompt, Sample
from lit_rlhf.training.optimizers import Schedule


class RewardModel(TuningModule):
    """Training sees gain × raw + bias on the labels' scale. What is saved for users has its own gain and bias,
    which give the reference samples mean 0 and standard deviation 1."""

    scorer: Scorer
    data_module = "LabelDataModule"

    def __init__(
        self,
        *args: Any,
        lr: float = 5e-5,
        schedule: Schedule = "linear",
        reads: Reads | None = None,
        max_length: int | None = None,
        normalize: bool = True,
        normalize_policy: str | Path | None = None,
        normalize_samples: int = 256,
        normalize_max_new_tokens: int | None = None,
        normalize_check: bool = False,
        **kwargs: Any,
    ) -> None:
        """Learn a scalar reward from choices, rankings, ratings or comparisons.

        Args:
            lr: The learning rate.
            schedule: How the rate moves. linear reaches 0 as the run ends.
            reads: Prompt and response as a `pair` (an encoder's default), `joined` into one text (a decoder's),
                as a `chat`, or the `response` alone. Conversations use the chat template if there is one.
            max_length: Tokens read of prompt and response together. The prompt is cut first.
            normalize: Scale the reward to the labels before training, and to mean 0 and deviation 1 after.
            normalize_policy: The model whose samples that is measured on. Default: the labels' own responses.
            normalize_samples: How many responses it is measured on.
            normalize_max_new_tokens: Their length. Default: as that policy was tuned, or 32.
            normalize_check: At the start and the end, measure fresh samples and log the result.
        """
        super().__init__(*args, lr=lr, schedule=schedule, **kwargs)
        ScorerSettings(reads, max_length)  # refuses an impossible value before any model loads
        require_range("normalize_samples", normalize_samples, 2)
        require_range("normalize_max_new_tokens", normalize_max_new_tokens, 1)
        require(
            normalize or not (normalize_policy or normalize_check),
            "normalize_policy and normalize_check need normalize.",
        )
        self.reads, self.max_length = reads, max_length
        self.normalize, self.normalize_check = normalize, normalize_check
        self.normalize_policy = None if normalize_policy is None else str(normalize_policy)
        self.normalize_samples, self.normalize_max_new_tokens = normalize_samples, normalize_max_new_tokens
        self.gain, self.bias = 1.0, 0.0
        self._references: dict[str, Rows] = {}  # drawn once and stored, so that a resume needs no policy
        self._normalized_step: int | None = None

    def training_step(self, batch: Batch, batch_idx: int) -> None:
        with self.iteration():
            labels, counts = self._encode(batch.records)
            self.record(counts)
            if labels:
                seen: dict[int, Tensor] = {}
                with self.phase("update"):
                    loss_terms = partial(self.loss_terms, labels, seen)
                    self.record(
                        self.optimize(range(len(labels)), loss_terms, [each.tokens for each in labels])
                    )
                rewards = {
                    row: each for part in self.ranks.gather(lambda: seen) for row, each in part.items()
                }
                self.record(label_metrics(labels, [rewards[row] for row in range(len(labels))]))

    def loss_terms(
        self, labels: list[EncodedLabel], seen: dict[int, Tensor], rows: list[int]
    ) -> dict[str, Tensor]:
        """These labels' share of the batch's mean loss. Their rewards are left in `seen`, for the metrics."""
        rewards = dict(zip(rows, self._rewards([labels[row] for row in rows]), strict=True))
        seen |= {row: reward.detach().cpu() for row, reward in rewards.items()}
        return {
            "loss": torch.stack([labels[row].loss(each) for row, each in rewards.items()]).sum() / len(labels)
        }

    def score(self, prompts: Sequence[Prompt], responses: Sequence[str]) -> list[float]:
        """The normalised reward of each response. Under FSDP every rank must call it."""
        self.build()
        with unsharded(self.scorer):
            return self.scorer.score(prompts, responses)[:, 0].tolist()

    def _encode(self, labels: Sequence[Label]) -> tuple[list[EncodedLabel], dict[str, float]]:
        """The labels that still tell their responses apart once cut to length, and what the cutting cost."""
        encoded = [
            EncodedLabel(each, self.scorer.encode(each.prompt, each.responses, i))
            for i, each in enumerate(labels)
        ]
        usable = [label for label in encoded if label.usable]
        return usable, {
            "labels": len(usable),
            "dropped_labels": len(encoded) - len(usable),
            "truncated_prompts": sum(label.rows[0].prompt_cut for label in encoded),
            "truncated_responses": sum(row.response_cut for label in encoded for row in label.rows),
        }

    def _rewards(self, labels: Sequence[EncodedLabel]) -> list[Tensor]:
        """Each label's rewards [n], on the labels' scale."""
        # Under FSDP every rank must make the same number of passes.
        raw = self.scorer([row for label in labels for row in label.rows], not self.sharded)[:, 0]
        return list((self.gain * raw + self.bias).split([len(label.rows) for label in labels]))

    def _evaluate(self, records: Sequence[Label], split: str) -> Evaluation:
        labels, counts = self._encode(records)
        require(
            labels, f"At max_length {self.scorer.max_length}, no {split} label's responses differ. Raise it."
        )

        def rewards_of(rows: list[int]) -> list[Tensor]:
            return [each.cpu() for each in self._rewards([labels[row] for row in rows])]

        limit = self.micro_batch_size or self.data.batch_size
        rewards = self._each_row(rewards_of, [label.tokens for label in labels], limit)
        samples = [
            Sample(group, label.label.prompt, response, reward)
            for group, (label, each) in enumerate(zip(labels, rewards, strict=True))
            for response, reward in zip(label.label.responses, each.tolist(), strict=True)
        ]
        metrics = label_metrics(labels, rewards)
        return Evaluation({"score": -metrics["loss"], **metrics, **counts}, samples)

    # Normalising

    def _before_training(self) -> None:
        if not self.normalize:
            return
        self._references = draw_references(self)
        mean, std = label_scale(self.data.splits["train"])
        require(
            std > 0,
            "Every training label has the same value: its standard deviation is 0, so there is nothing to learn.",
        )
        self.gain, self.bias = fit_scale(self, self._references["fit"], mean, std)
        self._check(self.gain, self.bias)

    def _publish(self) -> None:
        if self.report.final and self.normalize:
            self._check(*self._normalize_output())
        super()._publish()

    def _normalize_output(self) -> tuple[float, float]:
        if self._normalized_step != self.global_step and self._references:
            gain, bias = fit_scale(self, self._references["fit"], 0.0, 1.0)
            self.scorer.settings = replace(self.scorer.settings, gain=gain, bias=bias)
            self._normalized_step = self.global_step
        return self.scorer.settings.gain, self.scorer.settings.bias

    def _check(self, gain: float, bias: float) -> None:
        if self.normalize_check and self._references.get("check"):
            mean, std = raw_moments(self, self._references["check"])
            self.report.metrics |= {"normalize/mean": gain * mean + bias, "normalize/std": gain * std}

    # State

    def restore(self, snapshot: dict[str, Any]) -> None:
        super().restore(snapshot)
        self._normalized_step = None

    def _prepare(self) -> None:
        if self.normalize_policy is not None:
            self.sources.resolve(self.normalize_policy)
        super()._prepare()

    def _build(self, open_part: Opener, dtype: torch.dtype) -> None:
        self.scorer = load_scorer(open_part("model"), dtype, new_head=True).reading(
            self.reads, self.max_length
        )
        self.gain, self.bias = self.scorer.settings.gain, self.scorer.settings.bias

    def _stored_models(self) -> dict[str, tuple[str, dict[str, Any]]]:
        self._normalize_output()
        return {"model": ("scorer", {"scorer": asdict(self.scorer.settings)})}

    def _identity(self) -> dict[str, Any]:
        names = (
            "normalize",
            "normalize_policy",
            "normalize_samples",
            "normalize_max_new_tokens",
            "normalize_check",
        )
        return super()._identity() | {f"model.{name}": getattr(self, name) for name in names}

    def _state(self) -> dict[str, Any]:
        output = [self.scorer.settings.gain, self.scorer.settings.bias]
        return super()._state() | {
            "scale": [self.gain, self.bias],
            "output": output,
            "references": self._references,
        }

    def _load_state(self, state: dict[str, Any], changed: set[str]) -> None:
        super()._load_state(state, changed)
        (self.gain, self.bias), self._references = state["scale"], state["references"]
        self.scorer.settings = replace(self.scorer.settings, gain=state["output"][0], bias=state["output"][1])
