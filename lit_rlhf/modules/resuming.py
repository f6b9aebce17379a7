"""Checking that a checkpoint belongs to this run."""

from collections.abc import Mapping, Sequence
from typing import Any

from torch import Tensor

from lit_rlhf.common import UserError, require

_ADVICE = "Restore it, or start a new run from these weights with --model.pretrained."


def require_same_run(stored: Mapping[str, Any], current: Mapping[str, Any]) -> None:
    """Entries named "the …" hold fingerprints, which would mean nothing in a message."""
    for name, now in current.items():
        before = stored.get(name, now)
        if before != now:
            change = "" if name.startswith("the ") else f" from {before} to {now}"
            raise UserError(
                f"Cannot resume: {name} has changed{change} since the checkpoint was written. {_ADVICE}"
            )


def require_same_on_all_ranks(identities: Sequence[Mapping[str, Any]]) -> None:
    """Each rank works the batches and the draws out for itself, so all must start from the same things."""
    for rank, identity in enumerate(identities):
        for name, value in identity.items():
            require(
                value == identities[0][name],
                f"Ranks 0 and {rank} differ in {name}, which must be the same on all.",
            )


def require_same_weights(stored: Mapping[str, Tensor], current: Mapping[str, Tensor]) -> None:
    for name in sorted(stored.keys() | current.keys()):
        there, here = (
            str(tuple(each[name].shape)) if name in each else "absent" for each in (stored, current)
        )
        require(
            there == here,
            f"The checkpoint is for another model: {name} is {there} there and {here} here. "
            "Use the config that it was trained with.",
        )
