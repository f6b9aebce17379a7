"""The losses that tune a policy on pairs, in which the first response is the chosen one."""

from dataclasses import dataclass
from typing import Literal

import torch
from torch import Tensor
from torch.nn.functional import logsigmoid

PreferenceLossType = Literal["sigmoid", "ipo", "simpo", "orpo"]


@dataclass(frozen=True)
class PreferenceLoss:
    kind: PreferenceLossType
    beta: float
    margin: float = 0.0

    @property
    def needs_reference(self) -> bool:
        return self.kind in ("sigmoid", "ipo")

    def rewards(self, logprobs: Tensor, reference_logprobs: Tensor, lengths: Tensor) -> Tensor:
        """Each response's implicit reward: β (log π − log π_ref) or, with no reference, β log π per token."""
        return self.beta * (logprobs - reference_logprobs if self.needs_reference else logprobs / lengths)

    def __call__(self, logprobs: Tensor, reference_logprobs: Tensor, lengths: Tensor) -> Tensor:
        """Each response's summed log π, log π_ref and tokens, [pairs, 2], give each pair's loss [pairs]."""
        if self.kind == "ipo":  # (h_w − h_l − 1 / 2β)² (Azar et al. 2023), with h per token as in TRL
            chosen, rejected = ((logprobs - reference_logprobs) / lengths).unbind(1)
            return (chosen - rejected - 1 / (2 * self.beta)).square()
        # NLL_w − λ log σ(log odds_w − log odds_l) (Hong et al. 2024, eq. 6), with λ = β.
        if self.kind == "orpo":
            means = logprobs / lengths
            chosen, rejected = (means - torch.log(-torch.expm1(means.clamp(max=-1e-7)))).unbind(1)
            return -means[:, 0] - self.beta * logsigmoid(chosen - rejected)
        # −log σ(r_w − r_l − γ): DPO (Rafailov et al. 2023, eq. 7) and SimPO (Meng et al. 2024, eq. 6)
        chosen, rejected = self.rewards(logprobs, reference_logprobs, lengths).unbind(1)
        return -logsigmoid(chosen - rejected - self.margin)
