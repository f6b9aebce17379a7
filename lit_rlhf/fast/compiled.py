"""Decoding by one compiled step over a KV cache of fixed size, which a GPU replays as a CUDA graph."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from transformers.cache_utils import Cache, StaticLayer

from lit_rlhf.fast.attention import CACHE
from lit_rlhf.fast.head import ModelOutput
from lit_rlhf.fast.packing import additive_mask

_MIN_LENGTH = 64
# Each size of cache is compiled once. torch's own limit, 8, is too few for ragged prompts.
_MAX_SIZES = 64


def step(
    model: Any, cache: Cache, tokens: Tensor, positions: Tensor, visible: Tensor
) -> tuple[Tensor, Tensor]:
    """Tokens and positions [B], and the cache's visible slots [B, L], give hidden states [B, H] and logits [B, V]."""
    hidden = model.base_model(
        input_ids=tokens[:, None],
        position_ids=positions[:, None],
        attention_mask=additive_mask(visible[:, None], model),
        use_cache=True,
        **{CACHE: cache},
    )[0][:, -1]
    return hidden, model.get_output_embeddings()(hidden)


def _bucket(size: int) -> int:
    return 1 << (size - 1).bit_length()


class StaticSteps:
    """A step function, and the caches that it runs on. These last a rollout, as a CUDA graph needs fixed addresses."""

    def __init__(self, run: Callable[..., tuple[Tensor, Tensor]] = step) -> None:
        self.run = run
        self._caches: dict[tuple[Any, ...], Cache] = {}

    @classmethod
    def compiled(cls, device: torch.device) -> "StaticSteps":
        mode = "reduce-overhead" if device.type == "cuda" else None
        run = torch.compile(step, mode=mode, dynamic=False)
        return cls(torch._dynamo.config.patch(recompile_limit=_MAX_SIZES)(run))

    def release(self) -> None:
        self._caches.clear()

    def filled(self, source: Any, rows: Tensor, length: int) -> Cache:
        """A cache of `length` slots that holds these rows of `source`."""
        like = source.layers[0].keys
        # Validation may run in inference mode, whose tensors training could not write to.
        key = (len(rows), length, like.device, like.dtype, torch.is_inference_mode_enabled())
        if key not in self._caches:
            self._caches[key] = Cache(layers=[StaticLayer(length) for _ in source.layers])
        cache = self._caches[key]
        cache.reset()
        for own, layer in zip(cache.layers, source.layers, strict=True):
            own.update(layer.keys[rows], layer.values[rows])
        return cache


class _Batch(NamedTuple):
    cache: Cache
    visible: Tensor  # [B, L]


class StaticDecoder:
    """Reads the prompts with `prefill`, a `CachedDecoder`. Sizes are rounded up, and finished rows run on."""

    def __init__(self, prefill: Any, steps: StaticSteps, max_new_tokens: int) -> None:
        self.prefill, self.steps = prefill, steps
        self.slot = prefill.mask.shape[1]
        self.length = _bucket(max(self.slot + max_new_tokens, _MIN_LENGTH))
        # Where each live row lies: among the prompts at first, and then in the batch.
        self.rows = torch.arange(len(prefill.mask), device=prefill.mask.device)
        self.batch: _Batch | None = None

    def start(self) -> ModelOutput:
        return self.prefill.start()

    def keep(self, rows: Tensor) -> None:
        """Rows may repeat only before the first `advance`."""
        self.rows = self.rows[rows]

    def advance(self, tokens: Tensor) -> ModelOutput:
        if self.batch is None:
            self.batch = self._open()
        cache, visible = self.batch
        all_tokens = tokens.new_zeros(len(visible)).index_copy_(0, self.rows, tokens)
        positions = visible.sum(1)
        visible[:, self.slot] = True
        self.slot += 1
        hidden, logits = self.steps.run(self.prefill.model, cache, all_tokens, positions, visible)
        return ModelOutput(hidden[self.rows], logits[self.rows], None)

    def _open(self) -> _Batch:
        count = len(self.rows)
        prompts = torch.nn.functional.pad(self.rows, (0, _bucket(count) - count))
        self.rows = torch.arange(count, device=prompts.device)
        visible = torch.nn.functional.pad(self.prefill.mask[prompts].bool(), (0, self.length - self.slot))
        cache, self.prefill.cache = self.steps.filled(self.prefill.cache, prompts, self.length), None
        return _Batch(cache, visible)
