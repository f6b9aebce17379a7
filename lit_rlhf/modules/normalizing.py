"""The responses on which a reward model's scale is measured, and the gain and bias that follow."""

from dataclasses import replace
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from lit_rlhf.common import require
from lit_rlhf.common.seeding import derive_seed, permutation
from lit_rlhf.models.actor import Sampling
from lit_rlhf.models.families import load_actor
from lit_rlhf.models.loading.pretrained import open_pretrained

if TYPE_CHECKING:
    from lit_rlhf.modules.reward_model import RewardModel

Rows = list[list[Any]]  # each is [prompt, response]
_SAMPLES_AT_ONCE = 64


def draw_references(module: "RewardModel") -> dict[str, Rows]:
    """Rows to `fit` the scale on, and others to `check` it on."""
    labels, size = module.data.splits["train"], module.normalize_samples
    count = size * (1 + module.normalize_check)
    if module.normalize_policy is None:
        pool = [[label.prompt, response] for label in labels for response in label.responses]
        rows = [pool[index] for index in permutation(len(pool), module.seed, "normalize")[:count]]
        return {"fit": rows[:size], "check": rows[size:] or rows}
    order = permutation(len(labels), module.seed, "normalize")
    prompts = [labels[order[row % len(order)]].prompt for row in range(count)]
    pretrained = open_pretrained(module.sources.resolve(module.normalize_policy))
    pretrained = replace(pretrained, quantize=module.quantize, device=module.ranks.device)
    policy = load_actor(pretrained, module.weights_dtype, max_new_tokens=module.normalize_max_new_tokens)
    policy.to(module.ranks.device)

    def sample(rows: list[int]) -> list[str]:
        seeds = [derive_seed(module.seed, "normalize", row) for row in rows]
        return policy.sample([policy.encode(prompts[row]) for row in rows], seeds, Sampling()).texts

    texts = [text for part in module.ranks.map(sample, count, _SAMPLES_AT_ONCE) for text in part]
    rows = [[prompt, text] for prompt, text in zip(prompts, texts, strict=True)]
    return {"fit": rows[:size], "check": rows[size:]}


def raw_moments(module: "RewardModel", samples: Rows) -> tuple[float, float]:
    """The mean and standard deviation of the head's output, before any gain or bias."""

    def raw(rows: list[int]) -> Tensor:
        encoded = [module.scorer.encode(samples[row][0], [samples[row][1]], row)[0] for row in rows]
        return module.scorer(encoded, not module.sharded)[:, 0].cpu()

    with torch.no_grad(), module.computing():
        scores = torch.cat(module.ranks.map(raw, len(samples), module.micro_batch_size or _SAMPLES_AT_ONCE))
    std, mean = torch.std_mean(scores.double(), correction=0)
    return float(mean), float(std)


def fit_scale(
    module: "RewardModel", samples: Rows, target_mean: float, target_std: float
) -> tuple[float, float]:
    """gain = target std / std, and bias = target mean − gain × mean (Ziegler et al. 2019)."""
    mean, std = raw_moments(module, samples)
    require(
        std > 1e-7 * max(abs(mean), 1e-3),
        "The reward model gives all reference responses one score: their standard deviation is 0, so they "
        "cannot be normalised. Check that the responses differ, or set normalize to false.",
    )
    return target_std / std, target_mean - target_std / std * mean
