"""What the frozen text models share: their length limit, and reading texts in padded passes."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from lit_rlhf.common import require
from lit_rlhf.fast.passes import TOKENS_PER_PASS, in_passes
from lit_rlhf.functional.padding import padded_inputs
from lit_rlhf.models.text import cut_text, reading_limit, text_ids

_LOGITS_PER_PASS = 2**25  # 128 MB


class FrozenTextModel(nn.Module):
    def __init__(self, model: Any, tokenizer: Any) -> None:
        super().__init__()
        self.model = model
        self.tokenizer = tokenizer
        self.tokens_per_pass = TOKENS_PER_PASS

    def limit(self, max_length: int | None) -> int:
        """The tokens to read of one text: `max_length`, as far as the model allows."""
        limit = reading_limit(self.model.config, self.tokenizer, max_length)
        require(
            limit > max(len(text_ids(self.tokenizer, "")), 1),
            f"max_length {limit} leaves no room beside the special tokens.",
        )
        return limit

    def _bound_logits(self) -> None:
        """For a model whose whole logits must be computed: take so few tokens a pass that they stay small."""
        vocabulary = self.model.config.get_text_config().vocab_size
        self.tokens_per_pass = min(TOKENS_PER_PASS, _LOGITS_PER_PASS // vocabulary)

    def _fitted_ids(self, text: str, limit: int) -> list[int]:
        """A long text loses its end, and keeps its special tokens."""
        while (excess := len(ids := text_ids(self.tokenizer, text, limit=limit)) - limit) > 0:
            text = cut_text(self.tokenizer, text, excess, "end", limit)
        return ids or [self.tokenizer.eos_token_id or 0]

    @torch.no_grad()
    def _over_texts(
        self, run: Callable[[dict[str, Tensor]], Tensor], texts: Sequence[str], max_length: int | None
    ) -> Tensor:
        """`run(padded inputs) -> [B, …]` over all texts, giving [N, …] on the CPU."""
        limit, device, pad_id = self.limit(max_length), self.model.device, self.tokenizer.pad_token_id
        rows = [self._fitted_ids(text, limit) for text in texts]
        return in_passes(
            lambda part: run(padded_inputs(part, device, pad_id)),
            rows,
            [len(row) for row in rows],
            device,
            tokens_per_pass=self.tokens_per_pass,
        ).cpu()
