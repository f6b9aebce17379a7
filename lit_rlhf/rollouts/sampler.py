"""Who writes the responses."""

from collections.abc import Sequence
from contextlib import nullcontext
from dataclasses import dataclass, field
from typing import Protocol

from lit_rlhf.models.actor import Actor, Sampling
from lit_rlhf.models.sharding import unsharded
from lit_rlhf.records.rollout import Rollout, TokenizedPrompt
from lit_rlhf.training.ranks import Ranks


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

    def sample(
        self, prompts: Sequence[TokenizedPrompt], seeds: Sequence[int | None], temperature: float
    ) -> Rollout:
        sampling = Sampling(temperature, any_rank=self.ranks.any if self.stays_sharded else None)

        def sample(rows: list[int]) -> Rollout:
            return self.actor.sample([prompts[row] for row in rows], [seeds[row] for row in rows], sampling)

        with nullcontext() if self.stays_sharded else unsharded(self.actor):
            return Rollout.concat(self.ranks.map(sample, len(prompts), self.batch_size))
