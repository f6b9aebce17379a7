"""Drawing actions by inverse CDF, from uniforms that each row's own seed fixes."""

import math
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

_BLOCK = 256


def exponentiate(values: Tensor) -> Tensor:
    """exp(values). On a CPU torch's exp goes to MKL, and can take four times as long as its own exp2."""
    return (values * math.log2(math.e)).exp2_() if values.is_cpu else values.exp()


def seeded_uniforms(seeds: Sequence[int | None], width: int) -> Tensor:
    """Uniforms in (0, 1], [N, width]. A row depends on its seed alone; a greedy row (None) is zero."""
    rows = np.zeros((len(seeds), width), dtype=np.float32)
    for row, seed in zip(rows, seeds, strict=True):
        if seed is not None:
            row[:] = 1 - np.random.default_rng(seed).random(width)
    return torch.from_numpy(rows)


def _running_sum(weights: Tensor) -> Tensor:
    """Of weights [N, V] below a few hundred. On a GPU, cumsum is deterministic only for integers."""
    if weights.is_cpu or not torch.are_deterministic_algorithms_enabled():
        return weights.cumsum(1)
    return (weights * 2.0**40).long().cumsum(1).to(weights.dtype) * 2.0**-40


def _invert(weights: Tensor, uniforms: Tensor) -> tuple[Tensor, Tensor]:
    """The first index [N, 1] whose running sum reaches u × total, and how far into it u falls, in (0, 1]."""
    running = _running_sum(weights)
    target = uniforms * running[:, -1:]
    index = torch.searchsorted(running, target).clamp_(max=weights.shape[1] - 1)
    inside = 1 - (running.gather(1, index) - target) / weights.gather(1, index)
    return index, inside.clamp_(1e-12, 1)


def inverse_cdf(weights: Tensor, uniforms: Tensor) -> Tensor:
    """Draw index i with probability ∝ weights[i]: weights [N, V] and uniforms [N] give [N].

    It finds the block first and then the entry, so the slow running sum covers √V-ish entries, not V.
    """
    count, size = weights.shape
    if size <= _BLOCK:
        return _invert(weights, uniforms[:, None])[0][:, 0]
    whole = size // _BLOCK * _BLOCK
    totals = [weights[:, :whole].reshape(count, -1, _BLOCK).sum(2), weights[:, whole:].sum(1, keepdim=True)]
    block, inside = _invert(torch.cat(totals, 1), uniforms[:, None])
    members = block * _BLOCK + torch.arange(_BLOCK, device=weights.device)
    member_weights = weights.gather(1, members.clamp(max=size - 1)) * (members < size)
    return members.gather(1, _invert(member_weights, inside)[0])[:, 0].clamp_(max=size - 1)


def restrict(weights: Tensor, top_k: int | None, top_p: float | None) -> Tensor:
    """Zero all but the k likeliest entries of [N, V], then all but the fewest that hold a share p."""
    if top_k is not None and top_k < weights.shape[1]:
        weights = weights * (weights >= weights.topk(top_k).values[:, -1:])
    if top_p is not None and top_p < 1:
        ordered, order = weights.sort(descending=True)
        before = _running_sum(ordered) - ordered
        kept = before < top_p * ordered.sum(1, keepdim=True)
        weights = weights * torch.zeros_like(kept).scatter_(1, order, kept)
    return weights


def choose(
    logits: Tensor,
    uniforms: Tensor,
    temperature: float,
    *,
    any_greedy: bool = True,
    top_k: int | None = None,
    top_p: float | None = None,
) -> tuple[Tensor, Tensor]:
    """One action a row from logits [N, V], and its log-probability under the full softmax at `temperature`.

    A row whose uniform is zero takes the argmax; `any_greedy=False` promises that there is none.
    """
    logits = logits.float()
    shifted = logits - logits.amax(1, keepdim=True)
    if temperature != 1:
        shifted /= temperature
    weights = exponentiate(shifted)
    actions = inverse_cdf(restrict(weights, top_k, top_p), uniforms)
    if any_greedy:
        actions = torch.where(uniforms == 0, logits.argmax(1), actions)
    return actions, shifted.gather(1, actions[:, None])[:, 0] - weights.sum(1).log()
