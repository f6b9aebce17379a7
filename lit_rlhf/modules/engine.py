"""The networks on their devices, and the one way in which a loss becomes an optimizer step."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import replace
from pathlib import Path
from typing import Any, TypeVar

import torch
from lightning import LightningModule
from lightning.pytorch.plugins import TorchCheckpointIO
from lightning.pytorch.strategies import DDPStrategy
from torch import Tensor, nn
from torch.optim import Optimizer

from lit_rlhf.common import require, require_choice, require_range
from lit_rlhf.fast.allocator import keep_freed_memory
from lit_rlhf.models.loading.adapting import require_continuable
from lit_rlhf.models.loading.lora import lora_options
from lit_rlhf.models.loading.pretrained import Pretrained, open_pretrained
from lit_rlhf.models.loading.quantization import Quantize, quantized_layers, require_quantize
from lit_rlhf.models.loading.sources import Sources
from lit_rlhf.models.sharding import checkpoint_blocks, shard
from lit_rlhf.modules.resuming import require_same_weights
from lit_rlhf.training import internals
from lit_rlhf.training.optimizers import Schedule, build_optimizer, clip_by_norm, optimizer_class, rate_factor
from lit_rlhf.training.plugins import FSDP2Strategy, SafeCheckpointIO
from lit_rlhf.training.preflight import check_trainer
from lit_rlhf.training.ranks import MicroBatch, Ranks, ranks_of

T = TypeVar("T")
Opener = Callable[[str], Pretrained]
"""Gives a part of the module, `model` or `critic`, from its source or from a checkpoint."""

_UNSHARDABLE = (
    "A quantised model cannot work with strategy fsdp, which cannot split bitsandbytes' packed weights. "
    "Use ddp, or set quantize to none."
)


class Engine(LightningModule, ABC):
    """Its direct children are the networks that train. Frozen models are kept outside the module tree, and so
    outside the optimizer, the checkpoint and DDP's buckets."""

    def __init__(
        self,
        pretrained: str | Path,
        *,
        lora: bool | dict[str, Any] | None = None,
        quantize: Quantize | None = None,
        lr: float = 1e-5,
        optimizer: str = "adamw",
        optimizer_args: dict[str, Any] | None = None,
        schedule: Schedule = "constant",
        warmup_steps: int = 0,
        max_grad_norm: float | None = 1.0,
        micro_batch_size: int | None = None,
        micro_batch_tokens: int | None = None,
        gradient_checkpointing: bool = False,
        trust_remote_code: bool = False,
    ) -> None:
        """Options of every module.

        Args:
            pretrained: The starting model: a hub name, an export, a checkpoint or a run's folder.
            lora: Train LoRA adapters and freeze the rest: true, or any of r, alpha, target_modules and use_rslora.
            quantize: Hold the frozen weights under LoRA in 8bit or 4bit. Default: as a starting adapter had them.
            lr: The learning rate.
            optimizer: adamw, adam, sgd, adafactor, or an optimizer's import path.
            optimizer_args: Its other arguments, such as betas or weight_decay (0 by default).
            schedule: How the rate moves after the warm-up. linear and cosine reach 0 at the step or epoch limit.
            warmup_steps: Iterations over which the rate rises.
            max_grad_norm: Each network's gradient is clipped to this norm.
            micro_batch_size: Rows per backward pass on one device. It saves memory and keeps the gradient.
                Default: all.
            micro_batch_tokens: The same as a budget of tokens, prompts and padding included. Rows of like
                length go together.
            gradient_checkpointing: Recompute activations in the backward pass, to save memory.
            trust_remote_code: Run code that comes with a model.
        """
        super().__init__()
        require_range("lr", lr, 0)
        require_choice("schedule", schedule, Schedule)
        require_range("warmup_steps", warmup_steps, 0)
        require_range("max_grad_norm", max_grad_norm, 0, above=True)
        require_range("micro_batch_size", micro_batch_size, 1)
        require_range("micro_batch_tokens", micro_batch_tokens, 1)
        require_quantize(quantize)
        self.lora, self.quantize = lora_options(lora), quantize
        require(
            self.lora is not None or quantize in (None, "none"),
            f"quantize {quantize} needs lora, as quantised weights cannot train. Set lora to true.",
        )
        self.automatic_optimization = False
        self.pretrained = str(pretrained)
        self.lr, self.schedule, self.warmup_steps = lr, schedule, warmup_steps
        self.optimizer_name, self.optimizer_args = optimizer, optimizer_args or {}
        self.max_grad_norm = max_grad_norm
        self.micro_batch_size, self.micro_batch_tokens = micro_batch_size, micro_batch_tokens
        self.gradient_checkpointing = gradient_checkpointing
        self.sources = Sources(trust_remote_code)
        self.ranks = Ranks()
        self.lr_scale = 1.0  # a callback may lower the rate through this
        self.sharded = False
        self._built = False
        self._wide_buffers: list[tuple[nn.Module, str, Tensor]] = []
        self._grad_norms: dict[str, float] = {}

    @abstractmethod
    def _build(self, open_part: Opener, dtype: torch.dtype) -> None:
        """Make the networks that train, as attributes."""

    def _source_of(self, part: str) -> str:
        return self.pretrained

    def _rate_of(self, network: str) -> float:
        return self.lr

    def build(self, open_part: Opener | None = None) -> None:
        """Load the networks, once. A Trainer does this by itself."""
        if self._built:
            return
        keep_freed_memory()
        opener = open_part or (lambda part: open_pretrained(self.sources.resolve(self._source_of(part))))
        self._build(lambda part: self._for_training(opener(part), part), self.weights_dtype)
        self._built = True
        self.eval()
        if self.gradient_checkpointing:
            checkpoint_blocks(self)
        self._wide_buffers = [
            (module, name, buffer)
            for module in self.modules()
            for name, buffer in module.named_buffers(recurse=False)
            if buffer.dtype == torch.float32 != self.weights_dtype
        ]

    def _for_training(self, pretrained: Pretrained, part: str) -> Pretrained:
        """With `lora`, a starting adapter trains on. Without, it is folded in and every weight trains."""
        if self.lora is None:
            require(
                not pretrained.comes_quantized,
                f"{pretrained.name} is quantised, and such weights cannot train. Set lora to true.",
            )
            return replace(pretrained, quantize=self.quantize, plain=True)
        if pretrained.adapter is not None:  # a critic's adapter may have any shape
            require_continuable(pretrained.adapter, self.lora if part == "model" else {}, pretrained.name)
        return replace(pretrained, lora=self.lora, quantize=self.quantize, device=self.ranks.device)

    @property
    def weights_dtype(self) -> torch.dtype:
        """fp32 whatever a model's config names, unless the Trainer asks for true 16-bit weights."""
        return torch.bfloat16 if self._trainer and self.trainer.precision == "bf16-true" else torch.float32

    def train(self, mode: bool = True) -> "Engine":
        """Dropout stays off throughout: with it, two passes over one response would disagree."""
        return super().train(False)

    def state_dict(self, *args: Any, **kwargs: Any) -> Any:
        """Under LoRA, only what trains."""
        state = super().state_dict(*args, **kwargs)
        if self.lora is not None:
            prefix = kwargs.get("prefix", "")
            kept = {prefix + name for name, weight in self.named_parameters() if weight.requires_grad}
            for name in [name for name in state if name.startswith(prefix) and name not in kept]:
                del state[name]
        return state

    def load_state_dict(
        self, state_dict: Mapping[str, Any], strict: bool = True, assign: bool = False
    ) -> Any:
        self.build()  # after ddp_spawn, this process receives weights without ever having run `setup`
        if self.lora is not None and strict:
            require_same_weights(state_dict, self.state_dict())
        return super().load_state_dict(state_dict, strict and self.lora is None, assign)

    def configure_callbacks(self) -> list[Any]:
        check_trainer(self.trainer)  # the earliest hook: Lightning's own checks would not name our options
        return []

    def setup(self, stage: str) -> None:
        strategy = self.trainer.strategy
        self.ranks = ranks_of(self.trainer)
        shards = isinstance(strategy, FSDP2Strategy)
        require(
            shards or not self.sharded, "This module is sharded. Load its checkpoint to use it without FSDP."
        )
        require(
            optimizer_class(self.optimizer_name) is not torch.optim.Adafactor or not shards,
            "optimizer adafactor cannot work with strategy fsdp, as its statistics span the shards. Use adamw.",
        )
        require(not shards or self.quantize in (None, "none"), _UNSHARDABLE)
        if type(strategy.checkpoint_io) is TorchCheckpointIO:
            strategy.checkpoint_io = SafeCheckpointIO()
        if isinstance(strategy, DDPStrategy):
            internals.configure_ddp(strategy)

    def configure_model(self) -> None:
        if self._trainer and isinstance(self.trainer.strategy, FSDP2Strategy) and not self.sharded:
            for network in self.children():
                self._shard(network)
            self.sharded = True

    def _shard(self, network: nn.Module) -> None:
        assert isinstance(self.trainer.strategy, FSDP2Strategy)
        require(not quantized_layers(network), _UNSHARDABLE)  # it may have come so, unasked
        shard(network, self.trainer.strategy.device_mesh["data_parallel"])

    def _widen_buffers(self) -> None:
        """Undo bf16-true's cast of buffers, which would round rotary frequencies in the policy alone."""
        for module, name, buffer in self._wide_buffers:
            setattr(module, name, buffer.to(self.ranks.device))

    on_fit_start = on_validation_start = on_test_start = _widen_buffers

    @contextmanager
    def computing(self) -> Iterator[None]:
        """The Trainer's autocast, with new tensors in fp32 even under bf16-true."""
        with self.trainer.precision_plugin.forward_context():
            default = torch.get_default_dtype()
            torch.set_default_dtype(torch.float32)
            try:
                yield
            finally:
                torch.set_default_dtype(default)

    @property
    def _scales_gradients(self) -> bool:
        return getattr(self.trainer.precision_plugin, "scaler", None) is not None

    def configure_optimizers(self) -> Optimizer:
        groups = [
            {
                "name": name,
                "lr": self._rate_of(name),
                "params": [p for p in network.parameters() if p.requires_grad],
            }
            for name, network in self.named_children()
        ]
        # A fused optimizer unscales inside its step, which is too late for clipping.
        fused = not self._scales_gradients and self.ranks.device.type in ("cpu", "cuda")
        require(
            not (self._scales_gradients and self.optimizer_args.get("fused")),
            "optimizer_args fused cannot work with precision 16-mixed, as clipping would see scaled gradients.",
        )
        return build_optimizer(self.optimizer_name, groups, self.optimizer_args, fused=fused)

    def _set_rates(self, total_steps: int | None) -> float:
        factor = self.lr_scale * rate_factor(self.schedule, self.global_step, self.warmup_steps, total_steps)
        for group in self.trainer.optimizers[0].param_groups:
            group["lr"] = factor * self._rate_of(group["name"])
        return factor * self.lr

    def _micro_batches(
        self, rows: Sequence[int], lengths: Sequence[int], limit: int | None
    ) -> list[MicroBatch]:
        if self.micro_batch_tokens is None:
            return self.ranks.micro_batches(rows, limit)
        return self.ranks.by_length(rows, lengths, limit, self.micro_batch_tokens)

    def _each_row(
        self, work: Callable[[list[int]], Iterable[T]], lengths: Sequence[int], limit: int | None
    ) -> list[T]:
        """`work`'s result for every row, in order and on every rank, computed in micro-batches."""
        pieces = self._micro_batches(range(len(lengths)), lengths, limit)
        parts = self.ranks.over(lambda rows: dict(zip(rows, work(rows), strict=True)), pieces)
        results = {row: result for part in parts for row, result in part.items()}
        return [results[row] for row in range(len(lengths))]

    def optimize(
        self, rows: Sequence[int], terms_of: Callable[[list[int]], dict[str, Tensor]], lengths: Sequence[int]
    ) -> dict[str, float]:
        """One optimizer step on `rows`, which are the same on every rank and are shared out here.

        `terms_of(some_rows)` returns scalars that add up over rows, `loss` among them, already divided by the
        count over all `rows`. So the gradient is the same however ranks and micro-batches split the rows.
        `lengths[row]` is a row's tokens. Returns the terms' totals and the gradient norms.
        """
        strategy, totals, names = self.trainer.strategy, [], []
        pieces = self._micro_batches(rows, lengths, self.micro_batch_size)
        for index, (piece, real) in enumerate(pieces):
            waits = isinstance(strategy, DDPStrategy) and index + 1 < len(pieces)
            with strategy.block_backward_sync() if waits else nullcontext():  # type: ignore[attr-defined]
                terms = terms_of(piece)
                # DDP and FSDP average over ranks, where we want the sum.
                self.manual_backward(terms["loss"] * (real * self.ranks.size))
            names = list(terms)
            totals.append(torch.stack([term.detach().float() for term in terms.values()]) * real)
        optimizer = self.trainer.optimizers[0]
        # Through the strategy, this uses the precision plugin and leaves `global_step` alone.
        strategy.optimizer_step(optimizer, lambda: None)
        optimizer.zero_grad(set_to_none=True)
        sums = self.ranks.sum(torch.stack(totals).sum(0)).tolist()
        return dict(zip(names, sums, strict=True)) | self._grad_norms

    def on_before_optimizer_step(self, optimizer: Optimizer) -> None:
        """Clip here, where 16-mixed gradients are already unscaled."""
        for index, group in enumerate(optimizer.param_groups):
            norm = clip_by_norm(group["params"], self.max_grad_norm, self.ranks)
            self._grad_norms["grad_norm" if index == 0 else f"{group['name']}_grad_norm"] = norm
            require(
                math.isfinite(norm) or self._scales_gradients,  # the scaler skips such a step by itself
                f"The gradient is not finite at step {self.global_step + 1}, so the run stopped before the update. "
                "Lower lr, or check the rewards' scale. The last checkpoint is still good.",
            )
