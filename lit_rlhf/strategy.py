"""The strategy behind `--trainer.strategy fsdp`."""

from typing import Any

from lightning.pytorch.strategies import ModelParallelStrategy, Strategy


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
