"""Log-probabilities and entropy from logits."""

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

BLOCK_ELEMENTS = 2**24


def logprobs_from_logits(logits: Tensor, actions: Tensor, temperature: float) -> tuple[Tensor, Tensor]:
    """log softmax(z / T)[action] and the entropy, in fp32: logits [M, V] and actions [M] give two [M].

    Large inputs go by blocks of rows, which the backward pass recomputes. At once they would take 36 bytes a logit.
    """
    if logits.numel() <= BLOCK_ELEMENTS:
        return _scored(logits, actions, temperature)
    rows = max(BLOCK_ELEMENTS // logits.shape[1], 1)
    parts = [
        checkpoint(_scored, *block, temperature, use_reentrant=False, preserve_rng_state=False)
        for block in zip(logits.split(rows), actions.split(rows), strict=True)
    ]
    return torch.cat([part[0] for part in parts]), torch.cat([part[1] for part in parts])


def _scored(logits: Tensor, actions: Tensor, temperature: float) -> tuple[Tensor, Tensor]:
    logprobs = torch.log_softmax(logits.float() / temperature, dim=-1)
    entropy = -(logprobs.exp() * logprobs.clamp(min=torch.finfo(torch.float32).min)).sum(-1)
    return logprobs.gather(1, actions[:, None])[:, 0], entropy
