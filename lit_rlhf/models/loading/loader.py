"""The models that a run trains: where they start from, and how they are held."""

import hashlib
from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from lit_rlhf.common import require, require_extra
from lit_rlhf.models.loading.adapting import adapter_of, require_continuable
from lit_rlhf.models.loading.lora import lora_options, shape_of
from lit_rlhf.models.loading.pretrained import Pretrained, open_model, open_stored
from lit_rlhf.models.loading.quantization import Quantize
from lit_rlhf.models.loading.sources import Sources


class Loader:
    def __init__(
        self,
        sources: Sources,
        pretrained: Any,
        tokenizer: Any,
        revision: str | None,
        lora: Any,
        quantize: Quantize | None,
    ) -> None:
        self.sources, self.tokenizer, self.quantize = sources, tokenizer, quantize
        self.pretrained, self.lora = sources.name_of(pretrained, "pretrained"), lora_options(lora)
        sources.revisions[self.pretrained] = revision
        if quantize not in (None, "none"):
            require_extra("bitsandbytes", f"quantize {quantize}")
            require(
                self.lora is not None,
                f"quantize {quantize} needs lora, as quantised weights cannot train. Set lora to true.",
            )
        self.device = torch.device("cpu")
        self.held: dict[str, Any] = {}  # further fields of `Pretrained`
        self._vocabulary: str | None = None

    def open(self, name: str, **held: Any) -> Pretrained:
        """The starting model, and any that was given as an object, take the run's tokenizer."""
        shares = name == self.pretrained or name in self.sources.objects
        opened = open_model(
            self.sources, name, self.tokenizer if shares else None, quantize=self.quantize, **self.held | held
        )
        if shares and self.tokenizer is not None and self._vocabulary is None:
            tokens, size = len(opened.tokenizer), opened.config.get_text_config().vocab_size
            require(
                tokens <= size,
                f"The tokenizer has {tokens:,} tokens, but {name} embeds only {size:,}. Pass the model's own, or "
                "call resize_token_embeddings first.",
            )
        return opened

    def for_training(self, name: str, part: str, checkpoint: dict[str, Any] | None = None) -> Pretrained:
        """With `lora`, a starting adapter trains on. Without, it is folded in and every weight trains."""
        if checkpoint is None:
            opened = self.open(name, in_place=part == "model", device=self.device)
        else:
            opened = open_stored(checkpoint, "the checkpoint", part, self.sources.trust_remote_code)
            opened = replace(
                self.with_base(opened, name), quantize=self.quantize, device=self.device, **self.held
            )
        if part == "model":
            self.tokenizer = opened.tokenizer
            self._vocabulary = hashlib.sha256(
                repr(sorted(self.tokenizer.get_vocab().items())).encode()
            ).hexdigest()
        if self.lora is None:
            require(
                not opened.comes_quantized,
                f"{opened.name} is quantised, and such weights cannot train. Set lora to true.",
            )
            return replace(opened, plain=True)
        if opened.adapter is not None:  # a critic's adapter may have any shape
            wanted = self.lora if part == "model" and checkpoint is None else {}
            require_continuable(opened.adapter, wanted, opened.name)
        return replace(opened, lora=self.lora)

    def with_base(self, stored: Pretrained, name: str) -> Pretrained:
        """A checkpoint's model, whose adapter may rest on an object that only this process has."""
        if stored.adapter is not None and stored.adapter.base.loaded:
            base = replace(stored.adapter.base, model=self.sources.objects.get(name))
            stored = replace(stored, adapter=replace(stored.adapter, base=base))
        return replace(stored, fast_paths=self.sources.fast_paths)

    def tokenizer_name(self) -> str | None:
        """For a checkpoint's options. An object needs none, as the checkpoint holds its files."""
        return str(self.tokenizer) if isinstance(self.tokenizer, str | Path) else None

    def identity(self, models: Iterable[Any]) -> dict[str, Any]:
        adapters = list(filter(None, map(adapter_of, models)))
        return {
            "model.revision": self.sources.revisions[self.pretrained],
            "the starting model (model.pretrained)": self.sources.resolve(self.pretrained).fingerprint,
            "the model under the starting adapter": [adapter.base.fingerprint for adapter in adapters],
            "the tokenizer's vocabulary": self._vocabulary,
            "the adapter's shape (model.lora)": [shape_of(adapter.config) for adapter in adapters],
            "model.quantize": next((adapter.quantize for adapter in adapters if adapter.quantize), "none"),
        }
