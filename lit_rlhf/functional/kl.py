"""Estimates of the KL divergence from sampled actions, and the coefficient that holds it to a target."""

import torch
from torch import Tensor


def sequence_kl(logprobs: Tensor, reference_logprobs: Tensor, mask: Tensor) -> Tensor:
    """Σ_t (log π − log π_ref) in nats, whose mean over samples from π is KL(π ‖ π_ref). [N, T] gives [N]."""
    return torch.where(mask, logprobs - reference_logprobs, 0).sum(1)


def approximate_kl(logprobs: Tensor, old_logprobs: Tensor) -> Tensor:
    """The k3 estimate (ρ − 1) − log ρ per token, with ρ = π / π_old: never negative, with mean KL(π_old ‖ π)."""
    log_ratio = logprobs - old_logprobs
    return torch.expm1(log_ratio) - log_ratio


def k3_kl(logprobs: Tensor, reference_logprobs: Tensor) -> Tensor:
    """The k3 estimate e^d − d − 1 per token, with d = log π_ref − log π, whose mean under π is KL(π ‖ π_ref)."""
    return approximate_kl(reference_logprobs, logprobs)


def adapted_kl_coef(kl_coef: float, kl: float, target: float, responses: int, horizon: int) -> float:
    """Adaptive KL: β (1 + clip(KL / target − 1, ±0.2) × responses / horizon) (Ziegler et al. 2019, section 2.2)."""
    error = min(max(kl / target - 1, -0.2), 0.2)
    return kl_coef * (1 + error * responses / horizon)
