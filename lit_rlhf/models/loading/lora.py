"""LoRA adapters (Hu et al. 2021) as data: their options, and their form in a checkpoint and in peft's folder."""

import json
import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from safetensors.torch import load_file, save_file
from torch import Tensor

from lit_rlhf.common import require, require_known_format
from lit_rlhf.models.loading.quantization import Quantize
from lit_rlhf.models.loading.sources import ADAPTER_CONFIG, Source, Sources

WEIGHTS, NOTES = "adapter_model.safetensors", "lit_rlhf.json"
NOTES_VERSION = 1
_KEY_PREFIX = "base_model.model."
# What decides the function that an adapter's weights stand for, under peft's names and with its defaults.
_SHAPE: dict[str, Any] = {
    "r": 8,
    "lora_alpha": 8,
    "target_modules": None,
    "use_rslora": False,
    "use_dora": False,
    "rank_pattern": {},
    "alpha_pattern": {},
}


def lora_options(given: bool | Mapping[str, Any] | None) -> dict[str, Any] | None:
    """The `lora` option under peft's names, or None if it is off."""
    if given is None or isinstance(given, bool):
        return {} if given else None
    require(
        isinstance(given, Mapping), f"lora must be true, false or a mapping such as {{r: 8}}, not {given!r}."
    )
    options = {"lora_alpha" if name == "alpha" else name: value for name, value in given.items()}
    require(
        not (options.pop("dropout", 0) or options.pop("lora_dropout", 0)),
        "lora takes no dropout: with it, two passes over one response would disagree.",
    )
    if isinstance(targets := options.get("target_modules"), str):
        options["target_modules"] = None if targets == "all-linear" else [targets]
    options = {name: value for name, value in options.items() if value is not None}
    for name, value in options.items():
        checks = {
            "r": (type(value) is int and value > 0, "a whole number above 0"),
            "lora_alpha": (type(value) in (int, float) and 0 < value < 1e30, "a number above 0"),
            "use_rslora": (type(value) is bool, "true or false"),
            "target_modules": (
                isinstance(value, list) and value and all(type(each) is str for each in value),
                "a list of layers' names",
            ),
        }
        require(
            name in checks, f"lora has no option {name}. It takes r, alpha, target_modules and use_rslora."
        )
        require(checks[name][0], f"lora's {name} must be {checks[name][1]}, but is {value!r}.")
    return options


def shape_of(config: Mapping[str, Any]) -> dict[str, Any]:
    values = {name: config.get(name) or default for name, default in _SHAPE.items()}
    return {name: sorted(value) if isinstance(value, list) else value for name, value in values.items()}


@dataclass(frozen=True)
class Adapter:
    config: dict[str, Any]  # as in peft's adapter_config.json
    base: Source  # the model that it changes
    quantize: Quantize | None = None  # how the base was held while it trained
    # Named as in peft's file, without the prefix. Heads are among them.
    weights: dict[str, Tensor] = field(default_factory=dict)

    @property
    def classifies(self) -> bool:
        return self.config.get("task_type") == "SEQ_CLS"

    @property
    def leaves_base_alone(self) -> bool:
        """Some of peft's options, such as PiSSA or trained biases, also rewrite the base's own weights."""
        saved = [f".{module}." for module in self.config.get("modules_to_save") or []]
        return (
            self.config.get("init_lora_weights", True) in (True, False, "gaussian")
            and self.config.get("bias", "none") == "none"
            and all(".lora_" in key or any(part in f".{key}" for part in saved) for key in self.weights)
        )

    def record(self) -> dict[str, Any]:
        """What a checkpoint holds beside the weights."""
        return {"config": self.config, "base": self.base.record(), "quantize": self.quantize}

    @classmethod
    def from_record(cls, record: dict[str, Any], parameters: dict[str, Tensor], trusted: bool) -> "Adapter":
        """`parameters` are named as in the adapted model."""
        weights = {file_key(name): tensor for name, tensor in parameters.items()}
        return cls(
            record["config"], Source(**record["base"], trust_remote_code=trusted), record["quantize"], weights
        )


def file_key(parameter: str) -> str:
    """A parameter's name without the adapter's own name, which peft's files leave out."""
    key = re.sub(r"(\.modules_to_save)?\.default(?=\.|$)", "", parameter)
    return key.replace("lora_magnitude_vector.weight", "lora_magnitude_vector")


def read_adapter(source: Source) -> tuple[Adapter, dict[str, Any]]:
    """The adapter in a folder or on the hub, and the entries that it adds to its base's config."""
    config, notes = _read_json(source, ADAPTER_CONFIG), _read_json(source, NOTES)
    name, location = source.location, config.get("base_model_name_or_path") or ""
    require_known_format(notes.get("format_version", 1), NOTES_VERSION, name)
    require(
        config.get("peft_type") == "LORA", f"{name} is a {config.get('peft_type')} adapter, not a LoRA one."
    )
    require(location, f"{name} names no base model. Set base_model_name_or_path in its {ADAPTER_CONFIG}.")
    path = source.file(WEIGHTS)
    require(path, f"{name} has no {WEIGHTS}.")
    weights = {key.removeprefix(_KEY_PREFIX): tensor for key, tensor in load_file(str(path)).items()}
    if "base" in notes:  # the place is peft's entry, which is the one that people edit after a move
        location = location if notes["base"]["on_hub"] else str(Path(location).resolve())
        base = Source(**notes["base"] | {"location": location}, trust_remote_code=source.trust_remote_code)
    else:
        base = Sources(source.trust_remote_code).resolve(location, config.get("revision"))
    entries = notes.get("config", {})
    outputs = [
        len(each) for key, each in weights.items() if re.search(r"^(score|classifier\S*)\.weight", key)
    ]
    if outputs and "id2label" not in entries:
        entries["num_labels"] = min(outputs)
    return Adapter(config, base, notes.get("quantize"), weights), entries


def _read_json(source: Source, name: str) -> dict[str, Any]:
    path = source.file(name)
    return json.loads(path.read_bytes()) if path else {}


def write_adapter(adapter: Adapter, entries: dict[str, Any], folder: Path) -> None:
    """The inverse of `read_adapter`. A config.json would make transformers take the folder for a whole model."""
    base = adapter.base
    where = {"base_model_name_or_path": base.location, "revision": base.fingerprint if base.on_hub else None}
    notes = {"format_version": NOTES_VERSION, "base": base.record(), "quantize": adapter.quantize}
    for name, content in (
        (ADAPTER_CONFIG, adapter.config | where | {"inference_mode": True}),
        (NOTES, notes | {"config": entries}),
    ):
        (folder / name).write_text(json.dumps(content, indent=2) + "\n")
    weights = {_KEY_PREFIX + key: tensor.contiguous() for key, tensor in adapter.weights.items()}
    save_file(weights, folder / WEIGHTS, metadata={"format": "pt"})
