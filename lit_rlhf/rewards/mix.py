"""Several rewards' scores into one."""

from collections.abc import Sequence
from typing import Literal

import torch
from torch import Tensor

from lit_rlhf.common import UserError
from lit_rlhf.records.rollout import Scores
from lit_rlhf.rewards.reward import Reward

Mix = Literal["sum", "mean", "product", "logsum"]
_LOG_MARGIN = 1e-4


def missing_rows(scores: Scores, weights: Sequence[float]) -> Tensor:
    """[N], True where a reward that counts has failed, or where none of them applies."""
    used = [index for index, weight in enumerate(weights) if weight != 0]
    return scores.failed[:, used].any(1) | scores.values[:, used].isnan().all(1)


def mix_scores(scores: Tensor, rewards: Sequence[Reward], weights: Sequence[float], mix: Mix) -> Tensor:
    """scores [N, R], NaN where a reward does not apply, give one reward a response [N].

    sum: Σ w s. mean: Σ w s / Σ w (Ghalandari et al. 2022). product: Π s^w. logsum: Σ w log s (Min et al.
    2024). Where lower is better, the first two use −s and the others 1 − s.
    """
    used = [index for index, weight in enumerate(weights) if weight != 0]
    scores, rewards = scores[:, used], [rewards[index] for index in used]
    weight = scores.new_tensor([weights[index] for index in used])
    lower = torch.tensor([reward.direction == "lower" for reward in rewards], dtype=torch.bool)
    if mix in ("sum", "mean"):
        total = (weight * torch.where(lower, -scores, scores)).nansum(1)
        return total if mix == "sum" else total / (weight * ~scores.isnan()).sum(1).clamp(min=1e-30)
    _require_probabilities(scores, rewards, mix)
    scores = torch.where(lower, 1 - scores, scores)
    if mix == "product":
        return scores.pow(weight).prod(1)
    return (weight * scores.clamp(_LOG_MARGIN, 1 - _LOG_MARGIN).log()).sum(1)


def mix_factors(scores: Tensor, rewards: Sequence[Reward], weights: Sequence[float], mix: Mix) -> Tensor:
    """What each score [N, R] counts in its response's reward."""
    if mix not in ("sum", "mean"):
        raise UserError(f"Rewards for tokens, spans or turns add up, so mix must be sum or mean, not {mix}.")
    factors = scores.new_tensor(weights) * ~scores.isnan()
    signs = scores.new_tensor([-1 if reward.direction == "lower" else 1 for reward in rewards])
    return signs * (factors if mix == "sum" else factors / factors.sum(1, keepdim=True).clamp(min=1e-30))


def _require_probabilities(scores: Tensor, rewards: Sequence[Reward], mix: Mix) -> None:
    for row, column in (~((scores >= 0) & (scores <= 1))).nonzero()[:1].tolist():
        name, score = rewards[column].name, scores[row, column]
        if score.isnan():
            raise UserError(
                f"The reward {name} gave None for sample {row}, which mix {mix} would count as a perfect "
                "score. Return a number, or mix by sum or mean."
            )
        raise UserError(
            f"The reward {name} gave {score:.4g} for sample {row}, but mix {mix} needs scores in [0, 1]. "
            "Give it a transform (sigmoid or clip), or mix by sum or mean."
        )
