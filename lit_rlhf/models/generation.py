"""Responses from an actor outside training."""

from collections.abc import Iterator, Sequence

import torch

from lit_rlhf.common import require
from lit_rlhf.common.seeding import derive_seed
from lit_rlhf.fast.casting import cast_weights
from lit_rlhf.models.actor import Actor, Sampling
from lit_rlhf.records import Prompt


def respond(
    actor: Actor,
    prompts: Sequence[Prompt],
    sampling: Sampling,
    *,
    num_samples: int = 1,
    greedy: bool = False,
    seed: int = 0,
    batch_size: int = 32,
    places: Sequence[int] | None = None,
) -> Iterator[list[str]]:
    """Each prompt's responses in turn. They depend on the seed and the prompt's place, not on the batch size."""
    require(not greedy or num_samples == 1, "Greedy decoding has one answer, so num_samples must be 1.")
    places = places or range(len(prompts))
    per_batch = max(1, batch_size // num_samples)
    for start in range(0, len(prompts), per_batch):
        encoded = [actor.encode(prompt) for prompt in prompts[start : start + per_batch]]
        rows = [(index, sample) for index in range(len(encoded)) for sample in range(num_samples)]
        seeds = [
            None if greedy else derive_seed(seed, "respond", places[start + index], sample)
            for index, sample in rows
        ]
        with torch.no_grad(), cast_weights(actor):
            texts = actor.sample([encoded[index] for index, _ in rows], seeds, sampling).texts
        for index in range(len(encoded)):
            yield texts[index * num_samples : (index + 1) * num_samples]
