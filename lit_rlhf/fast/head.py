"""Running a language model so that its output layer sees only the positions that we need."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from lit_rlhf.common import require
from lit_rlhf.fast.fused_head import fused_logprobs
from lit_rlhf.functional.logprobs import logprobs_from_logits


class Reading(NamedTuple):
    hidden: Tensor  # [M, H], as the output layer receives it
    logits: Tensor | None  # [M, V]
    cache: Any


def read(model: Any, inputs: dict[str, Any], pick: Callable[[Tensor], Tensor], *, logits: bool) -> Reading:
    """Call the whole model, but hand its output layer only `pick(hidden [B, L, H]) -> [M, H]`, or nothing.

    Whatever the model does before and after that layer, such as scaling or soft-capping, still happens.
    """
    picked: list[Tensor] = []

    def intercept(_: nn.Module, arguments: tuple[Tensor, ...]) -> Tensor:
        picked.append(pick(arguments[0]))
        return picked[0][None] if logits else picked[0][None, :0]

    with model.get_output_embeddings().register_forward_pre_hook(intercept):
        output = model(**inputs)
    require(
        picked, f"{type(model).__name__} does not call its output layer as a module, and is not supported."
    )
    return Reading(picked[0], output.logits[0] if logits else None, getattr(output, "cache", None))


def _bias(model: Any) -> Tensor | None:
    """The output layer's bias, with the one that BART and its kin keep outside it."""
    inner, outer = model.get_output_embeddings().bias, getattr(model, "final_logits_bias", None)
    if outer is None:
        return inner
    return outer[0] if inner is None else inner + outer[0]


@torch.no_grad()
def is_fusable(model: Any, inputs: dict[str, Any]) -> bool:
    """Whether the logits are just a linear layer's output. Planted large values expose a cap or a scale."""
    layer = model.get_output_embeddings()
    if type(layer) is not nn.Linear:
        return False
    planted = torch.linspace(-500, 500, layer.out_features, device=model.device).to(model.dtype)[None, None]
    with layer.register_forward_hook(lambda *_: planted.clone()):
        logits = read(model, inputs, lambda hidden: hidden[:1, -1], logits=True).logits
    expected = (planted + getattr(model, "final_logits_bias", 0))[0]
    return logits is not None and torch.equal(logits.float(), expected.float())


def score_actions(model: Any, reading: Reading, actions: Tensor, temperature: float) -> tuple[Tensor, Tensor]:
    """Log-probabilities of actions [M] and the entropy, by the fused head unless the reading has logits."""
    if reading.logits is not None:
        return logprobs_from_logits(reading.logits, actions, temperature)
    weight = model.get_output_embeddings().weight
    return fused_logprobs(reading.hidden, weight, _bias(model), actions, temperature)
