"""One rank's peak memory at a real model's shape, counted on fake tensors, which have sizes and no values.

The networks, their precision, FSDP, the budgets, the passes and the optimizer are the real ones. Collectives only echo.
"""

from contextlib import nullcontext
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch._subclasses import FakeTensor, FakeTensorMode
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor
from torch.multiprocessing.reductions import StorageWeakRef
from torch.testing._internal.distributed.fake_pg import FakeStore
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from transformers import AutoModelForCausalLM

from benchmarks.gpu.models import config_of, tokenizer_of
from lit_rlhf import PPOPolicy
from lit_rlhf.fast import fused_head, packing
from lit_rlhf.fast.casting import cast_weights
from lit_rlhf.fast.kernels import use_fast_kernels
from lit_rlhf.fast.recomputing import checkpoint_blocks
from lit_rlhf.fast.switch import FastPaths
from lit_rlhf.models import causal, decoding
from lit_rlhf.models.actor import ActorSettings
from lit_rlhf.models.causal import CausalActor
from lit_rlhf.models.layers import blocks
from lit_rlhf.models.loading.adapting import attach, new_config
from lit_rlhf.models.loading.lora import Adapter
from lit_rlhf.models.loading.sources import Source
from lit_rlhf.models.sharding import shard, unsharded
from lit_rlhf.records.requests import SingleTurns
from lit_rlhf.records.rollout import Rollout, TokenizedPrompt
from lit_rlhf.training.memory import Footprint, Workload, rows_within
from lit_rlhf.training.precision import Dtypes
from lit_rlhf.training.update import Update

_SMALL = 2**20  # elements. Masks and ids below this stay real, so that code which reads them runs.


class Counter(TorchDispatchMode):
    """Makes large tensors fake, and follows the bytes that they hold."""

    def __init__(self) -> None:
        super().__init__()
        self.fake = FakeTensorMode(allow_non_fake_inputs=True)
        self.storages: dict[StorageWeakRef, None] = {}
        self.peak, self.counting = 0, False

    def __torch_dispatch__(self, operation: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if DTensor in types:
            return NotImplemented
        tensors = [each for each in tree_leaves((args, kwargs)) if isinstance(each, torch.Tensor)]
        if any(isinstance(each, FakeTensor) for each in tensors):
            if operation in (torch.ops.aten._local_scalar_dense.default, torch.ops.aten.equal.default):
                return True if tensors[0].dtype == torch.bool or len(tensors) > 1 else 0.0
            fakes = True
        elif tensors and tensors[0].is_meta and kwargs.get("device") == torch.device("cpu"):
            # A shard is being made.
            operation, args = torch.ops.aten.empty.memory_format, (tensors[0].shape,)
            fakes, kwargs = True, {"dtype": tensors[0].dtype}
        else:
            size = args[0] if args and not tensors and isinstance(args[0], list | tuple) else ()
            fakes = torch.Size(size).numel() >= _SMALL and str(kwargs.get("device")) != "meta"
        with self.fake if fakes else nullcontext():
            result = operation(*args, **kwargs)
        made = [each for each in tree_leaves(result) if isinstance(each, FakeTensor)]
        known = len(self.storages)
        self.storages |= dict.fromkeys(StorageWeakRef(each.untyped_storage()) for each in made)
        may_grow = len(self.storages) > known or operation._schema.is_mutable  # a view adds nothing
        if self.counting and may_grow and any(each.numel() >= _SMALL for each in made):
            self.peak = max(self.peak, self.held())
        return result

    def held(self) -> int:
        """Asked anew each time, since FSDP frees a storage by resizing it."""
        find = torch.UntypedStorage._new_with_weak_ptr
        total = 0
        for each in tuple(self.storages):
            if (storage := find(each.cdata)) is None:
                del self.storages[each]
            else:
                total += storage.nbytes()
        return total

    def peak_of(self, work: Any) -> int:
        self.peak, self.counting = self.held(), True
        work()
        self.counting = False
        return self.peak


@dataclass(frozen=True)
class Job:
    """PPO with its default options, on devices of 80 GB."""

    shape: str
    precision: str
    devices: int = 1
    lora: bool = False
    rows: int = 32
    prompt_tokens: int = 512
    new_tokens: int = 1024
    options: dict[str, Any] = field(default_factory=dict)


def _actor(job: Job, counter: Counter, dtype: torch.dtype, *, lora: bool = False) -> CausalActor:
    with counter.fake:
        model = AutoModelForCausalLM.from_config(config_of(job.shape), dtype=dtype).eval()
    if lora:  # its matrices are small, so they stay real
        attach(model, Adapter(new_config(model, {}, []), Source("", "")), "", trains=True)
    counter.storages |= dict.fromkeys(StorageWeakRef(each.untyped_storage()) for each in model.parameters())
    model.fast_paths = FastPaths()
    use_fast_kernels(model)
    return CausalActor(model, tokenizer_of(job.shape), ActorSettings(max_new_tokens=job.new_tokens))


def count(job: Job) -> dict[str, dict[str, float]]:
    """Bytes by phase: those `counted`, and those that a run says it `expected`. It needs a process of its own."""
    fused_head._BLOCK_ELEMENTS.clear()  # as on a GPU
    torch.backends.mkldnn.enabled, decoding.sparse_tied_lookups = False, nullcontext
    # Fake tensors have no values to compare.
    causal._require_rows_apart = decoding.trial = packing.trial = lambda *_: None
    torch.__future__.set_swap_module_params_on_conversion(False)
    mesh = None
    if job.devices > 1:
        dist.init_process_group("fake", store=FakeStore(), rank=0, world_size=job.devices)
        mesh = init_device_mesh("cpu", (job.devices,))
    dtypes, module = Dtypes.of(job.precision, job.lora), PPOPolicy("unused", **job.options)
    with Counter() as counter, torch.autocast("cpu", enabled=job.precision == "bf16-mixed"):
        module.actor = actor = _actor(job, counter, dtypes.loaded, lora=job.lora)
        with counter.fake:
            actor.add_value_head()
        frozen = [] if job.lora else [_actor(job, counter, dtypes.frozen).requires_grad_(False)]
        if module.gradient_checkpointing:
            checkpoint_blocks(blocks(actor))
        loaded = set(counter.storages)
        for network, held in zip(
            (actor, *frozen), (dtypes, Dtypes(dtypes.frozen, dtypes.frozen, dtypes.compute)), strict=False
        ):
            held.hold(network) if mesh is None else shard(network, mesh, held.of_weight, held.compute)

        if mesh is not None:  # what the shards were read from stays on the host
            counter.storages = dict.fromkeys(counter.storages.keys() - loaded)
        work = Workload(job.rows // job.devices, job.prompt_tokens + job.new_tokens, samples=True)
        footprint = Footprint(
            [actor], frozen, 4 if job.precision == "32-true" else 2, 2, bool(module.gradient_checkpointing)
        )
        budgets = footprint.budgets(80e9)
        update_rows, rollout_rows = (
            min(rows_within(work, None, budgets.update), work.rows),
            rows_within(work, None, budgets.rollout),
        )
        optimizer = torch.optim.AdamW([each for each in actor.parameters() if each.requires_grad], fused=True)
        update = partial(_update, job, module, optimizer, update_rows, min(2, work.rows // update_rows))
        _update(job, module, optimizer, 1, 1)  # which makes the optimizer state
        counted = {
            "update": counter.peak_of(update),
            "generate": counter.peak_of(partial(_generate, job, actor, rollout_rows)),
        }
    return {"counted": counted, "expected": footprint.peaks(work, update_rows, rollout_rows)}


def _update(job: Job, module: PPOPolicy, optimizer: Any, rows: int, micro_batches: int) -> None:
    prompts = [TokenizedPrompt((row,) * job.prompt_tokens) for row in range(rows)]
    rollout = Rollout.unscored(prompts, [""] * rows, [[1] * job.new_tokens] * rows, [True] * rows)
    update = Update(rollout, rollout.values, rollout.values, module.loss_terms, module.actor)
    for _ in range(micro_batches):
        update.terms(rollout.loss_mask.float(), 1, range(rows))["loss"].backward()
    optimizer.step()
    optimizer.zero_grad()


@torch.no_grad()
def _generate(job: Job, actor: CausalActor, rows: int) -> None:
    """The worst case, in which a row's tokens are nearly all prompt."""
    with unsharded(actor), cast_weights(actor):
        prompts = [(row,) * (job.prompt_tokens + job.new_tokens - 1) for row in range(rows)]
        decoder = actor._batcher(requests := SingleTurns(prompts, [None] * rows, [1] * rows), rows)
        decoder.admit(requests.take(wait=False), [])
        decoder.advance(torch.zeros(rows, dtype=torch.long))
