"""What we plug into a Trainer: the strategy behind `--trainer.strategy fsdp`, a precision, and checkpoint files."""

from contextlib import nullcontext
from pathlib import Path
from typing import Any

from lightning.pytorch.plugins import HalfPrecision, TorchCheckpointIO
from lightning.pytorch.strategies import DDPStrategy, ModelParallelStrategy, Strategy
from torch import nn
from torch.distributed.device_mesh import DeviceMesh

from lit_rlhf.common import require
from lit_rlhf.fast.casting import compute_in
from lit_rlhf.models.loading.quantization import quantized_layers
from lit_rlhf.models.loading.sources import with_moved_models
from lit_rlhf.models.sharding import gathered, is_sharded, shard
from lit_rlhf.run.checkpoint import read_checkpoint, write_checkpoint
from lit_rlhf.training.loop import configure_ddp
from lit_rlhf.training.precision import Dtypes
from lit_rlhf.training.ranks import Ranks
from lit_rlhf.training.sharded import write_sharded

UNSHARDABLE = (
    "A quantised model cannot work with strategy fsdp, which cannot split bitsandbytes' packed weights. "
    "Use ddp, or set quantize to none."
)


class FSDP2Strategy(ModelParallelStrategy):
    """Shards parameters, gradients and optimizer state over every device of every node.

    Its checkpoint is a folder of shards, which resumes on any number of ranks under any strategy.
    """

    def __init__(self, *, hybrid: bool = False, **kwargs: Any) -> None:
        """FSDP2.

        Args:
            hybrid: Shard within each node and replicate across nodes, so that only gradients cross the network.
        """
        super().__init__(tensor_parallel_size=1, save_distributed_checkpoint=False, **kwargs)
        self.hybrid = hybrid

    def setup_environment(self) -> None:
        # Lightning's second axis is meant for tensor parallelism. Here it is a node's devices.
        sizes = (
            (self.num_nodes, self.num_processes) if self.hybrid else (self.num_nodes * self.num_processes, 1)
        )
        self._data_parallel_size, self._tensor_parallel_size = sizes
        super().setup_environment()

    @property
    def mesh(self) -> DeviceMesh:
        return self.device_mesh if self.hybrid else self.device_mesh["data_parallel"]

    @property
    def distributed_sampler_kwargs(self) -> dict[str, Any]:
        return {"num_replicas": self.world_size, "rank": self.global_rank}

    def shard(self, network: nn.Module, dtypes: Dtypes) -> None:
        require(not quantized_layers(network), UNSHARDABLE)  # it may have come so, unasked
        if not is_sharded(network):
            if hasattr(network, "compute_dtype"):
                compute_in(network, None)  # FSDP casts as it gathers
            shard(network, self.mesh, dtypes.of_weight, dtypes.compute)

    def save_checkpoint(self, checkpoint: dict[str, Any], filepath: Any, storage_options: Any = None) -> None:
        if "://" in str(filepath):  # one file, which rank 0 gathers through its temporary folder
            Strategy.save_checkpoint(
                self, gathered(checkpoint, self.is_global_zero), filepath, storage_options
            )
        else:
            write_sharded(
                checkpoint, Path(filepath), Ranks(self.global_rank, self.world_size, self.root_device)
            )

    @property
    def restore_checkpoint_after_setup(self) -> bool:
        return False

    @property
    def lightning_restore_optimizer(self) -> bool:
        return True

    def lightning_module_state_dict(self) -> dict[str, Any]:
        assert self.lightning_module is not None
        # As parameters, tied weights are still one object, and are saved once.
        return self.lightning_module.state_dict(keep_vars=True)

    optimizer_state = Strategy.optimizer_state
    load_checkpoint = Strategy.load_checkpoint
    load_model_state_dict = Strategy.load_model_state_dict
    load_optimizer_state_dict = Strategy.load_optimizer_state_dict


class SafeCheckpointIO(TorchCheckpointIO):
    """Writes local files atomically, and reads them without running code. URLs are left to Lightning."""

    def save_checkpoint(self, checkpoint: dict[str, Any], path: Any, storage_options: Any = None) -> None:
        if "://" in str(path):
            super().save_checkpoint(checkpoint, path, storage_options)
        else:
            write_checkpoint(checkpoint, Path(path))

    def load_checkpoint(
        self, path: Any, map_location: Any = None, weights_only: bool | None = None
    ) -> dict[str, Any]:
        return (
            super().load_checkpoint(path, weights_only=True)
            if "://" in str(path)
            else with_moved_models(read_checkpoint(path), path)
        )


class HalfWeights(HalfPrecision):
    """bf16-true that leaves the casting to `Dtypes`. Adapters, advantages and rotary frequencies stay in fp32."""

    def convert_module(self, module: nn.Module) -> nn.Module:
        return module

    def forward_context(self) -> Any:
        return nullcontext()


def save_checkpoint(checkpoint: dict[str, Any], path: Path, ranks: Ranks, *, sharded: bool) -> None:
    """Every rank must call it, and all learn of a failure."""
    if sharded:
        write_sharded(checkpoint, path, ranks)
    else:
        ranks.on_first(lambda: write_checkpoint(checkpoint, path))


def install_plugins(strategy: Strategy) -> None:
    if type(strategy.checkpoint_io) is TorchCheckpointIO:
        strategy.checkpoint_io = SafeCheckpointIO()
    if type(strategy.precision_plugin) is HalfPrecision:
        strategy.precision_plugin = HalfWeights("bf16-true")
    if isinstance(strategy, DDPStrategy):
        configure_ddp(strategy)
