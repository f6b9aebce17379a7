"""The load-balancing loss of a mixture of experts (Fedus et al. 2022, eq. 4), as transformers computes it."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from lit_rlhf.common import require

LossTerms = Callable[[list[int]], dict[str, Tensor]]


@dataclass
class BalancingLoss:
    """E Σ_e f_e P_e over a whole update's tokens and layers: with f_e the share sent to expert e.

    P_e is its mean probability. f has no gradient, so a first pass counts it. The loss then adds up
    over micro-batches and ranks like any other.
    """

    model: Any
    coef: float
    top_k: int
    is_recording: bool = False

    @classmethod
    def of(cls, model: Any, coef: float | None) -> "BalancingLoss | None":
        """Without `coef`, as the model's config asks."""
        config = model.config.get_text_config(decoder=True)
        if coef is None and getattr(config, "output_router_logits", False):
            coef = getattr(config, "router_aux_loss_coef", None)
        if not coef:
            return None
        require(
            hasattr(config, "router_aux_loss_coef") and getattr(config, "num_experts_per_tok", None),
            f"router_aux_loss_coef does not apply: transformers has no balancing loss for {type(model).__name__}.",
        )
        return cls(model, coef, config.num_experts_per_tok)

    def added_to(
        self,
        terms_of: LossTerms,
        pieces: Sequence[tuple[list[int], bool]],
        over_ranks: Callable[[Tensor], Tensor],
    ) -> LossTerms:
        """`pieces` are this rank's micro-batches, each with whether it counts."""
        counted = []
        for rows, real in pieces:
            with torch.no_grad(), self._recording() as sums:
                terms_of(rows)
            counted.append(torch.stack(sums).sum(0) * real)
        routed, probabilities = over_ranks(torch.stack(counted).sum(0))
        tokens = probabilities.sum()  # over all layers
        weights = len(routed) * routed / tokens**2

        def with_balancing(rows: list[int]) -> dict[str, Tensor]:
            with self._recording() as sums:
                terms = terms_of(rows)
            balancing = (weights * torch.stack(sums).sum(0)[1]).sum()
            return terms | {"loss": terms["loss"] + self.coef * balancing, "balancing_loss": balancing}

        return with_balancing

    @contextmanager
    def _recording(self) -> Iterator[list[Any]]:
        """For each layer of each pass [2, E]: the tokens sent to each expert, and the sum of its probabilities."""
        sums: list[Tensor] = []

        def record(_: Any, __: Any, inputs: dict[str, Any], output: Any) -> None:
            mask = inputs["attention_mask"].reshape(-1, 1)
            for logits in output.router_logits:
                probabilities = logits.float().reshape(len(mask), -1).softmax(-1)
                routed = torch.zeros_like(probabilities).scatter_(
                    1, probabilities.topk(self.top_k).indices, 1.0
                )
                sums.append((torch.stack([routed, probabilities]) * mask).sum(1))

        self.is_recording = True
        try:
            with self.model.register_forward_hook(record, with_kwargs=True):
                yield sums
        finally:
            self.is_recording = False
