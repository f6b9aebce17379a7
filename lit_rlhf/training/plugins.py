"""What we plug into a Trainer: the strategy behind `--trainer.strategy fsdp`, a precision, and checkpoint files."""

from contextlib import nullcontext
from pathlib import Path
from typing import Any

from lightning.pytorch.plugins import HalfPrecision, TorchCheckpointIO
from lightning.pytorch.strategies import DDPStrategy, ModelParallelStrategy, Strategy
from torch import nn

from lit_rlhf.common import require
from lit_rlhf.models.loading.quantization import quantized_layers
from lit_rlhf.models.sharding import is_sharded, shard
from lit_rlhf.run.checkpoint import read_checkpoint, write_checkpoint
from lit_rlhf.training.loop import configure_ddp

UNSHARDABLE = (
    "A quantised model cannot work with strategy fsdp, which cannot split bitsandbytes' packed weights. "
    "Use ddp, or set quantize to none."
)


class FSDP2Strategy(ModelParallelStrategy):
    """Shards parameters, gradients and optimizer state over every device of every node.

    Its checkpoint is the same single file that one process writes, so a run can change its hardware. The
    modules gather and split the tensors, which leaves saving and loading to the plain `Strategy`.
    """

    def __init__(self, **kwargs: Any) -> None:
        super().__init__(tensor_parallel_size=1, save_distributed_checkpoint=False, **kwargs)

    def setup_environment(self) -> None:
        self._data_parallel_size = self.num_nodes * self.num_processes
        super().setup_environment()

    def shard(self, network: nn.Module) -> None:
        require(not quantized_layers(network), UNSHARDABLE)  # it may have come so, unasked
        if not is_sharded(network):
            shard(network, self.device_mesh["data_parallel"])

    @property
    def restore_checkpoint_after_setup(self) -> bool:
        return False

    @property
    def lightning_restore_optimizer(self) -> bool:
        return True

    def lightning_module_state_dict(self) -> dict[str, Any]:
        assert self.lightning_module is not None
        # As parameters, tied weights are still one object, and are gathered once.
        return self.lightning_module.state_dict(keep_vars=True)

    optimizer_state = Strategy.optimizer_state
    save_checkpoint = Strategy.save_checkpoint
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
            super().load_checkpoint(path, weights_only=True) if "://" in str(path) else read_checkpoint(path)
        )


class HalfWeights(HalfPrecision):
    """bf16-true for the weights alone. Advantages and rotary frequencies must not be rounded to 16 bits."""

    def convert_module(self, module: nn.Module) -> nn.Module:
        buffers = [
            (owner, *each) for owner in module.modules() for each in owner.named_buffers(recurse=False)
        ]
        super().convert_module(module)
        for owner, name, buffer in buffers:
            setattr(owner, name, buffer)
        return module

    def forward_context(self) -> Any:
        return nullcontext()


def install_plugins(strategy: Strategy) -> None:
    if type(strategy.checkpoint_io) is TorchCheckpointIO:
        strategy.checkpoint_io = SafeCheckpointIO()
    if type(strategy.precision_plugin) is HalfPrecision:
        strategy.precision_plugin = HalfWeights("bf16-true")
    if isinstance(strategy, DDPStrategy):
        configure_ddp(strategy)
