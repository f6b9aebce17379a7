"""The checkpoint file: its version, and how it is safely written and read.

It is a Lightning checkpoint of tensors and plain containers, with our state under the key `lit_rlhf`.
"""

import pickle
from pathlib import Path
from typing import Any

import torch

from lit_rlhf.common import UserError, replacing, require, require_known_format

FORMAT_VERSION = 1
KEY = "lit_rlhf"


def write_checkpoint(checkpoint: dict[str, Any], path: Path) -> None:
    with replacing(path) as file:
        try:
            torch.save(checkpoint, file)
        except RuntimeError as error:
            # torch trips over its own half-written archive, which hides the cause.
            raise error.__context__ if isinstance(error.__context__, OSError) else error from None


def read_checkpoint(path: str | Path) -> dict[str, Any]:
    """Open a checkpoint without running any code in it. Tensors are read from disk only when used."""
    require(Path(path).is_file(), f"There is no checkpoint at {path}.")
    try:
        checkpoint = torch.load(path, map_location="cpu", weights_only=True, mmap=True)
    except pickle.UnpicklingError as error:
        raise UserError(
            f"{path} holds Python objects that could run code, so it was not opened. "
            "A lit-rlhf checkpoint holds only tensors and plain values."
        ) from error
    except PermissionError as error:
        raise UserError(f"Cannot read {path}: {error.strerror}.") from error
    except Exception as error:
        raise UserError(
            f"{path} is truncated, damaged or not a checkpoint. If it was copied, copy it again; "
            "otherwise use another checkpoint of the run, such as best.ckpt."
        ) from error
    ours = checkpoint.get(KEY) if isinstance(checkpoint, dict) else None
    if not isinstance(ours, dict):
        raise UserError(f"{path} was not written by lit-rlhf.")
    require_known_format(ours.get("format_version"), FORMAT_VERSION, path)
    return checkpoint
