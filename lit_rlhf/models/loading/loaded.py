"""Models that users pass as objects, in place of a name."""

import hashlib
import re
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch
import transformers
from torch import Tensor

from lit_rlhf.common import require
from lit_rlhf.models.loading.quiet import quiet_transformers

# The command line reads annotations, and can only give names and mappings.
if TYPE_CHECKING:
    Model = str | Path | torch.nn.Module
    Lora = Any
else:
    Model, Lora = str | Path, bool | dict[str, Any]


def require_plain(model: Any, option: str) -> None:
    require(
        not hasattr(model, "peft_config"),
        f"The model given as {option} has LoRA layers in it. Pass its base with lora=LoraConfig(...), or save the "
        "adapter with save_pretrained and name that folder.",
    )
    require(
        isinstance(model, transformers.PreTrainedModel),
        f"{option} must be a name, a path or a transformers model, but is a {type(model).__name__}.",
    )


def base_weights(model: Any) -> dict[str, Tensor]:
    """The weights under their own names, whether or not we have since put LoRA layers around them."""
    return {
        re.sub(r"\.(base_layer|original_module|token_adapter)(?=\.)", "", name): tensor
        for name, tensor in model.state_dict().items()
        if not re.search(r"\.(lora_\w+|modules_to_save|trainable_tokens_\w+)\.", name)
    }


def fingerprint_of(model: Any) -> str:
    """A digest of the weights in bf16, so that it is the same whichever precision they were loaded in."""
    digest = hashlib.sha256()
    for _, tensor in sorted(base_weights(model).items()):
        rounded = tensor.bfloat16() if tensor.is_floating_point() else tensor
        digest.update(rounded.cpu().reshape(-1).view(torch.uint8).numpy().data)
    return digest.hexdigest()


def reloaded(class_name: str, name: str) -> Any:
    """The model from where the user had loaded it, or None if it had no name or is gone."""
    if not name or not hasattr(transformers, class_name):
        return None
    try:
        with quiet_transformers():
            return getattr(transformers, class_name).from_pretrained(name)
    except OSError:
        return None


def adopt(model: Any, config: Any, dtype: torch.dtype) -> Any:
    """The user's own object, ready to train. Buffers, such as rotary frequencies, keep their precision."""
    model.config.update({"id2label": config.id2label, "label2id": config.label2id, "dtype": dtype})
    for parameter in model.parameters():
        if parameter.is_floating_point():
            parameter.data = parameter.data.to(dtype)
    return model
