"""The strategy behind `--trainer.strategy fsdp`."""

from pathlib import Path
from typing import Any

from lightning.pytorch.plugins import TorchCheckpointIO
from lightning.pytorch.strategies import ModelParallelStrategy, Strategy

from lit_rlhf.run.checkpoint import read_checkpoint, write_checkpoint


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
