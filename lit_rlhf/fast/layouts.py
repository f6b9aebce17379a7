"""Attention over rows that are laid out our way, through transformers' attention interface.

A pass that is given a `Layout` hands it every layer's queries, keys and values, and builds no mask. Any other pass
gets the model's own attention.
"""

import inspect
from copy import copy
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor, nn
from transformers import AttentionInterface
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS

from lit_rlhf.fast.switch import need

_NAME = "lit_rlhf"
# On a CPU, causal attention skips keys only by blocks of 512. So up to this length, queries go in parts.
_LONGEST_IN_PARTS, QUERIES_PER_PART = 1024, 96
_HARMLESS = ("position_ids", "cache_position")


class Scoring(NamedTuple):
    """How a layer turns q·k into attention scores."""

    scale: float
    window: int | None  # a query sees this many keys, its own included
    cap: float | None  # Gemma 2's soft cap


class Layout(Protocol):
    def attend(self, query: Tensor, key: Tensor, value: Tensor, scoring: Scoring) -> Tensor:
        """query [B, heads, L, D], with key and value [B, key heads, L, D], give [B, L, heads, D]."""


def laid_out(layout: Layout, ids: Tensor, positions: Tensor) -> dict[str, Any]:
    """A model's inputs. transformers takes a mask of four axes as finished, so this one stands for none."""
    mask = torch.zeros(1, 1, 1, 1, device=ids.device)
    return {"input_ids": ids, "position_ids": positions, "attention_mask": mask, "layout": layout}


def accept_layouts(model: nn.Module) -> None:
    """Only the attention modules learn of it, so the model goes on building its own kind of masks."""
    for module in model.modules():
        forward = inspect.unwrap(type(module).forward)
        calls_interface = "ALL_ATTENTION_FUNCTIONS" in getattr(
            getattr(forward, "__code__", None), "co_names", ()
        )
        if calls_interface and "config" in vars(module) and "_own_config" not in vars(module):
            vars(module).update(_own_config=module.config, config=copy(module.config))
            vars(module.config)["_attn_implementation_internal"] = _NAME


def refuse_layouts(model: nn.Module) -> None:
    for module in model.modules():
        if "_own_config" in vars(module):
            module.config = vars(module).pop("_own_config")


def _attention(
    module: Any, query: Tensor, key: Tensor, value: Tensor, attention_mask: Any, *more: Any, **options: Any
) -> tuple[Tensor, Any]:
    layout: Layout | None = options.pop("layout", None)
    if layout is None:
        name = module._own_config._attn_implementation
        own = (
            inspect.unwrap(type(module).forward).__globals__["eager_attention_forward"]
            if name == "eager"
            else ALL_ATTENTION_FUNCTIONS[name]
        )
        return own(module, query, key, value, attention_mask, *more, **options)
    extra = [name for name, each in options.items() if isinstance(each, Tensor) and name not in _HARMLESS]
    need(
        not (extra or more) and (attention_mask is None or attention_mask.numel() == 1),
        "its attention adds sinks, a bias or a mask of its own",
    )
    scale = options.get("scaling") or query.shape[-1] ** -0.5
    return layout.attend(
        query, key, value, Scoring(scale, options.get("sliding_window"), options.get("softcap"))
    ), None


AttentionInterface.register(_NAME, _attention)


def attend(
    query: Tensor, key: Tensor, value: Tensor, scoring: Scoring, mask: Tensor | None, causal: bool
) -> Tensor:
    """[B, heads, Q, D], by the fastest kernel that takes the case. `mask` is added to the scores."""
    groups = query.shape[1] // key.shape[1]
    # Only the flash kernels take fewer key heads. A GPU's serve 16 bits, with no mask.
    has_kernel = not scoring.cap and (query.is_cpu or (mask is None and value.dtype != torch.float32))
    if groups > 1 and not has_kernel:
        key, value = (each.repeat_interleave(groups, 1) for each in (key, value))
    if not scoring.cap:
        return nn.functional.scaled_dot_product_attention(
            query,
            key,
            value,
            attn_mask=mask,
            is_causal=causal,
            scale=scoring.scale,
            enable_gqa=groups > 1 and has_kernel,
        )
    scores = torch.tanh(query @ key.mT * (scoring.scale / scoring.cap)) * scoring.cap
    scores = scores if mask is None else scores + mask
    return scores.softmax(-1, dtype=torch.float32).to(value.dtype) @ value


def attend_causally(query: Tensor, key: Tensor, value: Tensor, scoring: Scoring) -> Tensor:
    """The Q queries are those of the last Q keys."""
    queries, keys = query.shape[2], key.shape[2]
    if query.is_cpu and 1.5 * QUERIES_PER_PART < queries <= _LONGEST_IN_PARTS:
        end, outputs = keys - queries, []
        for part in query.split(QUERIES_PER_PART, 2):
            end += part.shape[2]
            outputs.append(attend_causally(part, key[:, :, :end], value[:, :, :end], scoring).transpose(1, 2))
        return torch.cat(outputs, 1).transpose(1, 2)
    if queries == keys <= (scoring.window or keys) and not scoring.cap:
        return attend(query, key, value, scoring, None, causal=True)
    own = torch.arange(keys - queries, keys, device=query.device)
    return attend(
        query, key, value, scoring, causal_mask(own, keys, scoring.window, value.dtype), causal=False
    )


def causal_mask(places: Tensor, keys: int, window: int | None, dtype: torch.dtype) -> Tensor:
    """For queries whose own keys are at `places` [Q], what to add to their scores [Q, keys]."""
    behind = places[:, None] - torch.arange(keys, device=places.device)
    hidden = behind < 0 if window is None else (behind < 0) | (behind >= window)
    return torch.zeros_like(hidden, dtype=dtype).masked_fill_(hidden, torch.finfo(dtype).min)
