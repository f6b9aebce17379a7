"""One decoding step of fixed shapes that never waits for the host, so that a GPU can replay it as a CUDA graph."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from lit_rlhf.fast.head import LinearHead
from lit_rlhf.fast.layouts import laid_out
from lit_rlhf.fast.steps import Run, Step

# Each size of cache is compiled once. torch's own limit, 8, is too few for ragged prompts.
_MAX_SIZES = 64


def step(
    model: Any, head: LinearHead, cache: list[Tensor], tokens: Tensor, positions: Tensor
) -> tuple[Tensor, Tensor]:
    """The first S slots' tokens and positions [S] give hidden states [S, H] and logits [S, V]. Free slots run too."""
    layout = Step(cache, positions, [Run(slice(len(tokens)), cache[0].shape[2], is_even=False)], None)
    hidden = model.base_model(**laid_out(layout, tokens[:, None], positions[:, None]), use_cache=False)[0][
        :, 0
    ]
    return hidden, head.finish(model.get_output_embeddings()(hidden))


@dataclass
class StaticStep:
    head: LinearHead
    run: Callable[..., tuple[Tensor, Tensor]] = step

    @classmethod
    def compiled(cls, head: LinearHead, device: torch.device) -> "StaticStep":
        mode = "reduce-overhead" if device.type == "cuda" else None
        run = torch.compile(step, mode=mode, dynamic=False)
        return cls(head, torch._dynamo.config.patch(recompile_limit=_MAX_SIZES)(run))

    @staticmethod
    def rounded(size: int) -> int:
        return 1 << (size - 1).bit_length()

    @staticmethod
    def rows(live: int, slots: int) -> int:
        return slots

    def __call__(
        self, model: Any, cache: list[Tensor], tokens: Tensor, positions: Tensor
    ) -> tuple[Tensor, Tensor]:
        # A CUDA graph writes in place only to inputs whose addresses are known to stay.
        if self.run is not step and not hasattr(cache[0], "_dynamo_static_input_type"):
            for held in cache:
                torch._dynamo.mark_static_address(held, guard=False)
        return self.run(model, self.head, cache, tokens, positions.clone())
