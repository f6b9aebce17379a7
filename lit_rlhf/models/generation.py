"""Responses from an actor outside training."""

from collections.abc import Callable, Iterator, Sequence
from itertools import chain
from typing import Any

import torch

from lit_rlhf.common import require
from lit_rlhf.common.seeding import derive_seed
from lit_rlhf.fast.casting import cast_weights
from lit_rlhf.models.actor import Actor, Sampling
from lit_rlhf.records import Example, Prompt


def respond(
    actor: Actor,
    prompts: Sequence[Prompt | Example],
    sampling: Sampling,
    *,
    num_samples: int = 1,
    greedy: bool = False,
    seed: int = 0,
    batch_size: int = 32,
    places: Sequence[int] | None = None,
    play: Callable[[Actor, Sampling, Any], list[str]] | None = None,
) -> Iterator[list[str]]:
    """Each prompt's responses in turn. They depend on the seed and the prompt's place, not on the batch size.

    With `play`, each is an episode.
    """
    require(not greedy or num_samples == 1, "Greedy decoding has one answer, so num_samples must be 1.")
    places = places or range(len(prompts))
    per_batch = max(1, batch_size // num_samples)
    for start in range(0, len(prompts), per_batch):
        examples = [
            each if isinstance(each, Example) else Example(each)
            for each in prompts[start : start + per_batch]
        ]
        seeds = [
            [None if greedy else derive_seed(seed, "respond", place, sample) for sample in range(num_samples)]
            for place in places[start : start + len(examples)]
        ]
        with torch.no_grad(), cast_weights(actor):
            if play is None:
                rows = [prompt for each in examples for prompt in [actor.encode(each.prompt)] * num_samples]
                texts = actor.sample(rows, list(chain(*seeds)), sampling).texts
            else:
                texts = play(actor, sampling, zip(examples, seeds, strict=True))
        for index in range(len(examples)):
            yield texts[index * num_samples : (index + 1) * num_samples]
