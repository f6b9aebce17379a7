"""Where a run stands, and keeping that in a snapshot or a checkpoint."""

from abc import abstractmethod
from typing import Any

import torch

from lit_rlhf.common import require, require_known_format
from lit_rlhf.models.loading.adapting import adapter_of
from lit_rlhf.models.loading.lora import shape_of
from lit_rlhf.models.loading.model_files import model_files
from lit_rlhf.models.loading.pretrained import open_stored
from lit_rlhf.models.sharding import gathered, placed_like, stash
from lit_rlhf.modules.engine import Engine
from lit_rlhf.modules.resuming import require_same_run, require_same_weights
from lit_rlhf.run.checkpoint import FORMAT_VERSION, KEY
from lit_rlhf.training import internals


class Resumable(Engine):
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.seed = 0
        self._files: dict[str, dict[str, torch.Tensor]] = {}

    @abstractmethod
    def _stored_models(self) -> dict[str, tuple[str, dict[str, Any]]]:
        """For each part that can be exported: its network's attribute, and the settings that go with it."""

    def _identity(self) -> dict[str, Any]:
        """What must not change when a run resumes. Checkpoints store the keys, so never reword one."""
        adapters = list(filter(None, (adapter_of(network.model) for network in self.children())))
        return {
            "seed_everything": self.seed,
            "the starting model (model.pretrained)": self.sources.resolve(self.pretrained).fingerprint,
            "the model under the starting adapter": [adapter.base.fingerprint for adapter in adapters],
            "the adapter's shape (model.lora)": [shape_of(adapter.config) for adapter in adapters],
            "model.quantize": next((adapter.quantize for adapter in adapters if adapter.quantize), "none"),
            "model.optimizer": self.optimizer_name.lower(),
            **self.data.identity(),
        }

    def _state(self) -> dict[str, Any]:
        """State beyond the weights and the optimizer."""
        return {"lr_scale": self.lr_scale}

    def _load_state(self, state: dict[str, Any], changed: set[str]) -> None:
        """`changed` names the options that differ from the checkpoint's, and so win over it."""
        self.lr_scale = state["lr_scale"]

    @property
    def data(self) -> Any:
        return self.trainer.datamodule  # type: ignore[attr-defined]

    @property
    def steps_per_epoch(self) -> int:
        return len(self.data.train_dataloader())

    @property
    def total_steps(self) -> int | None:
        """The step at which the run ends, unless only time limits it."""
        epochs = -1 if self.trainer.max_epochs is None else self.trainer.max_epochs
        return min(
            (n for n in (self.trainer.max_steps, epochs * self.steps_per_epoch) if n >= 0), default=None
        )

    def snapshot(self) -> dict[str, Any]:
        """A copy on the CPU of all that training changes. A callback may keep it in its `state_dict`."""
        optimizer = self.trainer.optimizers[0]
        moments = {
            index: {name: stash(value) if torch.is_tensor(value) else value for name, value in state.items()}
            for index, state in optimizer.state_dict()["state"].items()
        }
        weights = {name: stash(weight) for name, weight in self.named_parameters() if weight.requires_grad}
        return {"weights": weights, "moments": moments}

    @torch.no_grad()
    def restore(self, snapshot: dict[str, Any]) -> None:
        """Go back to a snapshot, in place. The step, the data position and the schedule carry on."""
        for name, stored in snapshot["weights"].items():
            weight = self.get_parameter(name)
            weight.copy_(placed_like(stored, weight))
        self.trainer.optimizers[0].load_state_dict({"state": snapshot["moments"], "param_groups": []})

    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        models = {}
        for part, (attribute, settings) in self._stored_models().items():
            network = getattr(self, attribute)
            if part not in self._files:
                self._files[part] = model_files(network.model, network.tokenizer)
            models[part] = {"prefix": f"{attribute}.model.", "files": self._files[part], "settings": settings}
            if adapter := adapter_of(network.model):
                models[part]["adapter"] = adapter.record()
        checkpoint["hyper_parameters"] = dict(self.hparams)
        checkpoint[KEY] = {
            "format_version": FORMAT_VERSION,
            "module": self._kind(),
            "models": models,
            "sources": self.sources.record(),
            "identity": self._identity(),
            "state": self._state(),
        }
        if self.sharded:
            checkpoint.update(gathered(checkpoint, keep=self.ranks.rank == 0))

    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        require(KEY in checkpoint, "This checkpoint was not written by lit-rlhf.")
        ours = checkpoint[KEY]
        require_known_format(ours["format_version"], FORMAT_VERSION, "The checkpoint")
        require(
            ours["module"] == self._kind(),
            f"The checkpoint is of a {ours['module']}, not a {self._kind()}. To start from its weights, "
            "name it as --model.pretrained.",
        )
        self.sources.pins = self.sources.pins or ours["sources"]  # for load_from_checkpoint
        trusted = self.sources.trust_remote_code
        self.build(lambda part: open_stored(checkpoint, "the checkpoint", part, trusted))
        current = self.state_dict()
        require_same_weights(checkpoint["state_dict"], current)
        if self.sharded:
            checkpoint["state_dict"] = {
                k: placed_like(v, current[k]) for k, v in checkpoint["state_dict"].items()
            }
        resumes = self._trainer is not None and self.trainer.state.fn == "fit"
        if resumes:
            require_same_run(ours["identity"], self._identity())
            checkpoint.pop("loops", None)
            internals.set_position(self.trainer, checkpoint["global_step"], self.steps_per_epoch)
        elif self._trainer is not None:
            self.data.require_unseen(ours["identity"], "test" if self.trainer.testing else "val")
        before = checkpoint["hyper_parameters"]
        self._load_state(
            ours["state"], {name for name, now in self.hparams.items() if before.get(name, now) != now}
        )

    def _kind(self) -> str:
        """The name of our own class that this module is, or derives from."""
        return next(kind.__name__ for kind in type(self).__mro__ if kind.__module__.startswith("lit_rlhf."))
