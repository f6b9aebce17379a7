"""The frozen models behind the rewards."""

from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal, TypeVar

import torch
from torch import nn

from lit_rlhf.models.loading.pretrained import Pretrained, open_model
from lit_rlhf.models.loading.quantization import Quantize
from lit_rlhf.models.loading.sources import Sources

Dtype = Literal["float32", "bfloat16", "float16"]
M = TypeVar("M", bound=nn.Module)


@dataclass
class ModelPool:
    """Loads each model once, however many rewards name it, frozen and on the run's device."""

    sources: Sources = field(default_factory=Sources)
    device: torch.device = field(default_factory=lambda: torch.device("cpu"))
    models: dict[tuple[str, ...], nn.Module] = field(default_factory=dict)

    def get(
        self,
        name: str | Path,
        kind: str,
        load: Callable[[Pretrained, torch.dtype], M],
        dtype: Dtype = "float32",
        quantize: Quantize | None = None,
    ) -> M:
        """`kind` tells apart the ways of loading one model, such as with and without its head."""
        source = self.sources.resolve(name)
        # Two folders can hold the same weights beside other labels or another tokenizer.
        key = (source.fingerprint, "" if source.on_hub else source.location, kind, dtype, quantize or "")
        if key not in self.models:
            pretrained = open_model(self.sources, name, quantize=quantize, device=self.device)
            model = load(pretrained, getattr(torch, dtype))
            self.models[key] = model.requires_grad_(False).eval()
        return self.models[key].to(self.device)  # type: ignore[return-value]

    def fingerprints(self) -> list[str]:
        return sorted({fingerprint for fingerprint, *_ in self.models})
