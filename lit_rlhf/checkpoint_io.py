"""The plug-in through which Lightning itself writes and reads checkpoints."""

from pathlib import Path
from typing import Any

from lightning.pytorch.plugins import TorchCheckpointIO

from lit_rlhf.checkpoint import read_checkpoint, write_checkpoint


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
