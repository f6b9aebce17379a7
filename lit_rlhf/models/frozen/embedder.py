"""Sentence embeddings with plain transformers, pooled as a sentence-transformers model's own files say."""

import json
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import normalize
from transformers import AutoModel

from lit_rlhf.common import UserError, first_line, require
from lit_rlhf.models.frozen.base import FrozenTextModel
from lit_rlhf.models.loading.pretrained import Pretrained


def _weighted_mean(hidden: Tensor, weights: Tensor) -> Tensor:
    return (hidden * weights).sum(1) / weights.sum(1)


# From hidden states [B, L, H] and their mask [B, L, 1], padded on the right, to [B, H].
_POOLINGS: dict[str, Callable[[Tensor, Tensor], Tensor]] = {
    "cls": lambda hidden, mask: hidden[:, 0],
    "max": lambda hidden, mask: hidden.masked_fill(mask == 0, -torch.inf).amax(1),
    "mean": _weighted_mean,
    "mean_sqrt_len": lambda hidden, mask: _weighted_mean(hidden, mask) * mask.sum(1).sqrt(),
    "weightedmean": lambda hidden, mask: _weighted_mean(hidden, mask * mask.cumsum(1)),
    "lasttoken": lambda hidden, mask: hidden[torch.arange(len(hidden)), mask.sum((1, 2)) - 1],
}


class Embedder(FrozenTextModel):
    def __init__(self, pretrained: Pretrained, dtype: torch.dtype = torch.float32) -> None:
        poolings = _poolings(pretrained)
        # The only weights that a backbone may lack are BERT's pooler, which is not read.
        model = pretrained.load(AutoModel, dtype, new_head=True)
        is_pair = model.config.is_encoder_decoder
        super().__init__(model.get_encoder() if is_pair else model, pretrained.tokenizer)
        settings = _read_json(pretrained, "sentence_bert_config.json") or {}
        self.poolings = poolings
        self.trained_length: int | None = settings.get("max_seq_length")
        self.lower_case = bool(settings.get("do_lower_case"))

    def embed(self, texts: Sequence[str], max_length: int | None = None) -> Tensor:
        """Unit vectors [N, H] on the CPU."""
        texts = [text.lower() for text in texts] if self.lower_case else texts
        return self._over_texts(self._pooled, texts, max_length or self.trained_length)

    def _pooled(self, inputs: dict[str, Tensor]) -> Tensor:
        hidden, mask = self.model(**inputs)[0].float(), inputs["attention_mask"][..., None]
        return normalize(torch.cat([_POOLINGS[name](hidden, mask) for name in self.poolings], 1), dim=1)


def _poolings(pretrained: Pretrained) -> list[str]:
    """The poolings whose results are concatenated. A model that does not say gets the mean."""
    stages = _read_json(pretrained, "modules.json") or []
    folders = {stage["type"].rpartition(".")[2]: stage["path"] for stage in stages}
    unknown = sorted(set(folders) - {"Transformer", "Pooling", "Normalize"})
    require(
        not unknown,
        f"{pretrained.name} has a {', '.join(unknown)} stage, which is not supported. Name a model with "
        "only a transformer and pooling, or write a reward function around sentence-transformers.",
    )
    config = _read_json(pretrained, f"{folders['Pooling']}/config.json") if "Pooling" in folders else None
    flags = [key for key, on in (config or {}).items() if key.startswith("pooling_mode_") and on]
    named = (config or {}).get("pooling_mode") or flags or "mean"
    names = [
        name.removeprefix("pooling_mode_").removesuffix("_tokens").removesuffix("_token")
        for name in ([named] if isinstance(named, str) else named)
    ]
    require(
        set(names) <= set(_POOLINGS),
        f"{pretrained.name} pools by {', '.join(names)}, but only {', '.join(_POOLINGS)} are supported.",
    )
    return names


def _read_json(pretrained: Pretrained, name: str) -> Any:
    """A file beside the model's weights, or None if there is none."""
    try:
        path = pretrained.base.file(name)
        return None if path is None else json.loads(path.read_bytes())
    except (OSError, ValueError) as error:
        raise UserError(
            f"Cannot read {name} of the model {pretrained.name}.\n({first_line(error)})"
        ) from error
