"""Log-probabilities and entropy from logits."""

import torch
from torch import Tensor


def logprobs_from_logits(logits: Tensor, actions: Tensor, temperature: float) -> tuple[Tensor, Tensor]:
    """log softmax(z / T)[action] and the entropy, in fp32: logits [M, V] and actions [M] give two [M]."""
    logprobs = torch.log_softmax(logits.float() / temperature, dim=-1)
    entropy = -(logprobs.exp() * logprobs.clamp(min=torch.finfo(torch.float32).min)).sum(-1)
    return logprobs.gather(1, actions[:, None])[:, 0], entropy
