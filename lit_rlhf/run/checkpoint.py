"""The checkpoint file: its version, and how it is safely written and read.

It is a Lightning checkpoint of tensors and plain containers, with our state under the key `lit_rlhf`. Format 1 is
one file. Format 2, which FSDP writes, is a folder: that file as `checkpoint.pt`, and the shards that it points to.
"""

import pickle
import shutil
from pathlib import Path
from typing import Any

import torch

from lit_rlhf.common import UserError, explaining_failure, link, replacing, require, require_known_format
from lit_rlhf.common.files import link_or_copy, partial_name, remove, swap_in, sync_folder
from lit_rlhf.run.shards import with_stored_tensors

FILE_FORMAT, SHARDED_FORMAT = 1, 2
FORMAT_VERSION = SHARDED_FORMAT  # the newest
INDEX = "checkpoint.pt"
KEY = "lit_rlhf"


def write_checkpoint(checkpoint: dict[str, Any], path: Path) -> None:
    with replacing(path) as file:
        try:
            torch.save(checkpoint, file)
        except RuntimeError as error:
            # torch trips over its own half-written archive, which hides the cause.
            raise error.__context__ if isinstance(error.__context__, OSError) else error from None


def is_checkpoint(path: str | Path) -> bool:
    return Path(path).is_file() or Path(path, INDEX).is_file()


def same_checkpoint(one: Path, other: Path) -> bool:
    return (
        one.exists()
        and other.exists()
        and (
            one.samefile(other) or (one.is_dir() and other.is_dir() and (one / INDEX).samefile(other / INDEX))
        )
    )


def commit_checkpoint(draft: Path, path: Path) -> None:
    """Move a complete folder to `path`. Over an older one, replacing the index is the one step that counts."""
    with explaining_failure(path):
        if not (path / INDEX).exists():
            swap_in(draft, path)
        else:
            shards = [each.name for each in draft.glob("shards_*")]
            for name in shards:
                if not (path / name).exists():
                    (draft / name).rename(path / name)
            sync_folder(path)
            (draft / INDEX).replace(path / INDEX)
            sync_folder(path)
            for stale in [each for each in path.glob("shards_*") if each.name not in shards] + [draft]:
                remove(stale)
    sync_folder(path.parent)


def link_checkpoint(source: Path, path: Path) -> None:
    """A second name for a checkpoint, which takes no more room where there are hard links."""
    if not source.is_dir():
        link(source, path)
    elif not same_checkpoint(source, path):
        with explaining_failure(path):
            remove(draft := partial_name(path))
            shutil.copytree(source, draft, copy_function=link_or_copy)
        commit_checkpoint(draft, path)


def read_checkpoint(path: str | Path) -> dict[str, Any]:
    """Open a checkpoint without running any code in it. Tensors are read from disk only when used."""
    require(
        is_checkpoint(path),
        f"There is no checkpoint at {path}" + f": its {INDEX} is missing" * Path(path).is_dir() + ".",
    )
    is_folder = Path(path).is_dir()
    try:
        checkpoint = torch.load(
            Path(path, INDEX) if is_folder else path, map_location="cpu", weights_only=True, mmap=True
        )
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
    return (
        with_stored_tensors(checkpoint, Path(path) if is_folder else Path(path).parent)
        if ours["format_version"] >= SHARDED_FORMAT
        else checkpoint
    )
