"""What a model's name stands for: a hub model, a Hugging Face or peft folder, or a checkpoint."""

import hashlib
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
from transformers.utils import cached_file

from lit_rlhf.common import UserError, first_line, is_hub_name, require
from lit_rlhf.run import runs
from lit_rlhf.run.checkpoint import KEY, read_checkpoint

ADAPTER_CONFIG = "adapter_config.json"
_CONFIGS = ("config.json", ADAPTER_CONFIG)


@dataclass(frozen=True)
class Source:
    location: str  # a hub name, or the absolute path of a folder or a checkpoint
    fingerprint: str  # the hub's commit, or a digest of the weights
    on_hub: bool = False
    trust_remote_code: bool = False

    @property
    def is_checkpoint(self) -> bool:
        return not self.on_hub and Path(self.location).is_file()

    def file(self, name: str) -> Path | None:
        """A file beside the weights, if there is one."""
        if self.is_checkpoint:
            return None
        revision = self.fingerprint if self.on_hub else None
        found = cached_file(
            self.location, name, revision=revision, _raise_exceptions_for_missing_entries=False
        )
        return None if found is None else Path(found)

    def record(self) -> dict[str, Any]:
        return {"location": self.location, "fingerprint": self.fingerprint, "on_hub": self.on_hub}

    def require_unchanged(self, adapter: str) -> None:
        """An adapter means nothing on other weights than those that it trained on."""
        if self.on_hub:
            return
        problem = f"{adapter} is an adapter for the model at {self.location}, which"
        require(Path(self.location).exists(), f"{problem} is no longer there. Put it back.")
        require(
            _digest(Path(self.location)) == self.fingerprint,
            f"{problem} has other weights than when the adapter trained. Put the original back.",
        )


@dataclass
class Sources:
    """Resolves names, each once. `pins` are a resumed run's earlier answers, which take precedence."""

    trust_remote_code: bool = False
    pins: dict[str, dict[str, Any]] = field(default_factory=dict)
    resolved: dict[str, Source] = field(default_factory=dict)

    def resolve(self, name: str | Path, revision: str | None = None) -> Source:
        name = str(name)
        if name not in self.resolved:
            self.resolved[name] = self._look_up(name, self.pins.get(name), revision)
        return self.resolved[name]

    def record(self) -> dict[str, dict[str, Any]]:
        return {name: source.record() for name, source in self.resolved.items()}

    def _look_up(self, name: str, pin: dict[str, Any] | None, revision: str | None) -> Source:
        if pin and pin["on_hub"]:
            return Source(name, pin["fingerprint"], True, self.trust_remote_code)
        path = Path(pin["location"] if pin and Path(pin["location"]).exists() else name).expanduser()
        if not name or not path.exists():
            return Source(name, _hub_commit(name, revision), True, self.trust_remote_code)
        if path.is_dir() and not any((path / config).is_file() for config in _CONFIGS):
            best = runs.best_model(path)
            if best is None:
                raise UserError(f"{name} holds no model: no config.json, no checkpoint and no run.")
            path = best
        return Source(str(path.resolve()), _digest(path), False, self.trust_remote_code)


def _hub_commit(name: str, revision: str | None) -> str:
    unknown = f"There is no model {name!r}: no such file or folder"
    looks_local = name.endswith(".ckpt") or ("/" in name and name.split("/")[0] == runs.ROOT.name)
    require(is_hub_name(name) and not looks_local, f"{unknown}. Check the path.")
    try:
        whole = cached_file(
            name, "config.json", revision=revision, _raise_exceptions_for_missing_entries=False
        )
        return Path(whole or cached_file(name, ADAPTER_CONFIG, revision=revision)).parent.name
    except Exception as error:
        raise UserError(
            f"{unknown}, and the Hugging Face hub did not provide it. Check the name, the network and, for "
            f"a private model, your login.\n({first_line(error)})"
        ) from error


def _digest(path: Path) -> str:
    """A digest of the weights, which stays the same when they are moved."""
    digest = hashlib.sha256()
    if path.is_file():
        checkpoint = read_checkpoint(path)
        stored = checkpoint[KEY]["models"]["model"]
        digest.update(repr(stored["settings"]).encode())
        if "adapter" in stored:
            digest.update(stored["adapter"]["base"]["fingerprint"].encode())
        for tensor in checkpoint["state_dict"].values():
            digest.update(tensor.reshape(-1).view(torch.uint8).numpy())
        return digest.hexdigest()
    for weights in sorted(path.glob("*.safetensors")) or sorted(path.glob("pytorch_model*.bin")):
        with weights.open("rb") as file:
            digest.update(hashlib.file_digest(file, "sha256").digest())
    return digest.hexdigest()
