"""Who writes the responses."""

from collections.abc import Sequence
from contextlib import nullcontext
from dataclasses import dataclass, field, replace
from typing import Any, Protocol

import torch

from lit_rlhf.fast.casting import cast_weights
from lit_rlhf.models.actor import Actor, Sampling
from lit_rlhf.models.sharding import unsharded
from lit_rlhf.records.rollout import Rollout, TokenizedPrompt
from lit_rlhf.training.ranks import MicroBatch, Ranks


class Sampler(Protocol):
    def sample(
        self, prompts: Sequence[TokenizedPrompt], seeds: Sequence[int | None], temperature: float
    ) -> Rollout:
        """One response a row, fixed by the row's seed; None is greedy. Every rank asks for all rows, and gets all."""


@dataclass
class LocalSampler:
    """Samples from an actor in this process, with the rows shared over the ranks."""

    actor: Actor
    ranks: Ranks = field(default_factory=Ranks)
    batch_size: int = 128
    stays_sharded: bool = False  # under FSDP, the ranks then decode in lockstep
    batch_tokens: int | None = None  # of prompts and longest responses, which bounds the KV cache

    def sample(
        self, prompts: Sequence[TokenizedPrompt], seeds: Sequence[int | None], temperature: float
    ) -> Rollout:
        def sample(rows: list[int]) -> Rollout:
            return self.actor.sample([prompts[row] for row in rows], [seeds[row] for row in rows], sampling)

        longest = max(len(prompt.ids) for prompt in prompts) + self.actor.settings.max_new_tokens
        limit = (
            min(self.batch_size, max(self.batch_tokens // longest, 1))
            if self.batch_tokens
            else self.batch_size
        )
        sampling = Sampling(temperature, any_rank=self.ranks.any if self.stays_sharded else None, slots=limit)
        pieces, own = self.ranks.micro_batches(range(len(prompts)), None if self.actor.refills else limit), []

        def sample_own() -> tuple[list[str], int]:
            own.extend(self.ranks.attempt_all(sample, pieces))
            texts = [
                text for part, piece in zip(own, pieces, strict=True) if piece.real for text in part.texts
            ]
            return texts, max(
                (part.actions.shape[1] for part, piece in zip(own, pieces, strict=True) if piece.real),
                default=0,
            )

        with (
            torch.no_grad(),
            nullcontext() if self.stays_sharded else unsharded(self.actor),
            cast_weights(self.actor),
        ):
            texts, widths = zip(*self.ranks.gather(sample_own), strict=True)
        return self._merged(
            own, pieces, list(prompts), [text for part in texts for text in part], max(widths)
        )

    def _merged(
        self,
        own: list[Rollout],
        pieces: list[MicroBatch],
        prompts: list[TokenizedPrompt],
        texts: list[str],
        width: int,
    ) -> Rollout:
        """Every rank knows the prompts, and the rest travels as tensors."""
        rollout = Rollout.concat([part for part, piece in zip(own, pieces, strict=True) if piece.real] or own)
        if self.ranks.size == 1:
            return rollout
        rows = [row for piece in pieces if piece.real for row in piece.rows]
        merged: dict[str, Any] = {
            name: self.ranks.merge(
                each[: len(rows), :width] if each.dim() == 2 else each[: len(rows)],
                rows,
                (len(texts), width)[: each.dim()],
            )
            for name, each in vars(rollout).items()
            if isinstance(each, torch.Tensor)
        }
        return replace(rollout, prompts=prompts, texts=texts, **merged)
