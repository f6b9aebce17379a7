"""Loading a Hugging Face model and its tokenizer from any source, and storing them in a checkpoint."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from pathlib import Path
from tempfile import TemporaryDirectory, gettempdir
from typing import Any

import torch
from torch import Tensor, nn
from transformers import AutoConfig, AutoTokenizer, GenerationConfig
from transformers.utils import logging as transformers_logging

from lit_rlhf.checkpoint import KEY, read_checkpoint, require_known_format
from lit_rlhf.errors import UserError, first_line, require
from lit_rlhf.files import explaining_failure
from lit_rlhf.models.adapting import attach, merge, new_config, supplied
from lit_rlhf.models.kernels import use_fast_kernels
from lit_rlhf.models.lora import Adapter, read_adapter
from lit_rlhf.models.quantization import (
    Quantize,
    copy_rounding,
    import_bitsandbytes,
    loading_options,
    quantized_layers,
    use_exact_products,
)
from lit_rlhf.models.sources import ADAPTER_CONFIG, Source

SETTINGS_VERSION = 1


@dataclass(frozen=True)
class Pretrained:
    """A model's config and tokenizer, and the way to its weights."""

    name: str
    config: Any
    tokenizer: Any
    source: Source | None = None
    weights: dict[str, Tensor] | None = None  # from a checkpoint
    generation_config: Any = None
    trust_remote_code: bool = False
    adapter: Adapter | None = None  # the weights are then its base's, changed by it
    # How `load` holds the model. Callers set these with `replace`.
    lora: dict[str, Any] | None = None  # train the adapter, or a new one with these options
    quantize: Quantize | None = None  # default: as the adapter was trained
    plain: bool = False  # give floating-point layers that compute what the quantised ones would
    device: torch.device = field(default_factory=lambda: torch.device("cpu"))  # where it is quantised

    @property
    def base(self) -> Source:
        """Where the weights under any adapter are."""
        base = self.source if self.adapter is None else self.adapter.base
        if base is None:
            raise UserError(f"{self.name} holds a whole model, not an adapter. Load it without lora.")
        return base

    @property
    def bits(self) -> Quantize | None:
        """How the weights get quantised as they load."""
        quantize = self.quantize or (self.adapter.quantize if self.adapter else None)
        return None if quantize == "none" or self.comes_quantized else quantize

    @property
    def comes_quantized(self) -> bool:
        return bool(getattr(self.config, "quantization_config", None))

    @property
    def settings(self) -> dict[str, Any]:
        """What an earlier run recorded in the config, such as its prompt template."""
        settings = dict(getattr(self.config, KEY, None) or {})
        require_known_format(settings.pop("format_version", 1), SETTINGS_VERSION, self.name)
        return settings

    def load(self, auto_class: Any, dtype: torch.dtype, *, new_head: bool = False) -> Any:
        """The model in eval mode. Only with `new_head` may any weight start at random.

        An adapter that does not train is folded into the weights, unless those are quantised.
        """
        # Seeded, so that every rank and the reference get the same new head and adapter.
        with _explaining(self.name), torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(0)
            model, new = self._load_base(auto_class, dtype, lenient=new_head or self.adapter is not None)
            adapter = self.adapter
            if adapter is not None:
                new -= set(supplied(model, adapter))
            elif self.lora is not None:
                adapter = Adapter(new_config(model, self.lora), self.base)
            if adapter is not None:
                tuner = attach(model, replace(adapter, quantize=self.bits), self.name)
                if self.lora is None and not quantized_layers(model):
                    merge(tuner)
        if self.generation_config is not None:
            model.generation_config = self.generation_config
        in_trunk = {name for name in new if name.startswith(model.base_model_prefix) and "pooler" not in name}
        lacking = sorted(in_trunk if new_head else new)
        require(
            not lacking,
            f"{self.name} has no weights for {', '.join(lacking[:3])}, so as a {type(model).__name__} it would "
            "give random results. Name a model that was trained for this job.",
        )
        use_fast_kernels(model)
        return model.eval()

    def _load_base(self, auto_class: Any, dtype: torch.dtype, *, lenient: bool) -> tuple[Any, set[str]]:
        """The model without its adapter, and the names of the weights that were not stored for it."""
        holder = self if self.adapter is None else _open_base(self.adapter, self.name)

        def shell() -> Any:
            with torch.device("meta"):
                return auto_class.from_config(self.config, trust_remote_code=self.trust_remote_code)

        def read(**options: Any) -> tuple[Any, Any]:
            options |= {"config": self.config, "dtype": dtype, "output_loading_info": True}
            options["ignore_mismatched_sizes"] = lenient
            if holder.source is not None and holder.weights is None:
                return auto_class.from_pretrained(
                    holder.source.location, **_options(holder.source), **options
                )
            return type(shell()).from_pretrained(None, state_dict=dict(holder.weights or {}), **options)

        if self.comes_quantized:
            import_bitsandbytes()
            model, info = read(device_map={"": self.device})
        elif self.bits is None:
            model, info = read()
        else:
            model, info = read(**loading_options(shell(), self.bits, dtype, self.device))
            del model.config.quantization_config  # a checkpoint stores this config for the unquantised base
            if self.plain:
                quantized, (model, info) = model, read()
                copy_rounding(quantized, model)
        use_exact_products(model)
        if holder.generation_config is not None:
            model.generation_config = holder.generation_config
        return model, set(info["missing_keys"]) | {mismatch[0] for mismatch in info["mismatched_keys"]}


def open_pretrained(source: Source, part: str = "model") -> Pretrained:
    if source.is_checkpoint:
        checkpoint = read_checkpoint(source.location)
        return replace(
            open_stored(checkpoint, source.location, part, source.trust_remote_code), source=source
        )
    with _explaining(source.location):
        if source.file(ADAPTER_CONFIG):
            return _open_adapter(source)
        config = AutoConfig.from_pretrained(source.location, **_options(source))
        tokenizer = AutoTokenizer.from_pretrained(source.location, **_options(source))
    require(
        len(tokenizer) > len(tokenizer.all_special_ids),
        f"{source.location} has no tokenizer files. Save the tokenizer beside the model.",
    )
    return Pretrained(source.location, config, tokenizer, source, trust_remote_code=source.trust_remote_code)


def _open_adapter(source: Source) -> Pretrained:
    adapter, entries = read_adapter(source)
    base = _open_base(adapter, source.location)
    config, tokenizer, labels = base.config, base.tokenizer, entries.pop("id2label", None)
    if labels is not None:
        entries["id2label"] = {int(index): label for index, label in labels.items()}
        entries["label2id"] = {label: int(index) for index, label in labels.items()}
    config.update(entries)
    if source.file("tokenizer_config.json"):
        tokenizer = AutoTokenizer.from_pretrained(source.location, config=config, **_options(source))
    return replace(
        base, name=source.location, tokenizer=tokenizer, source=source, weights=None, adapter=adapter
    )


def _open_base(adapter: Adapter, name: str) -> Pretrained:
    base = adapter.base
    base.require_unchanged(name)
    opened = None if base.file(ADAPTER_CONFIG) else open_pretrained(base)
    if opened is None or opened.adapter is not None:
        raise UserError(
            f"{name} is an adapter for {base.location}, which is an adapter too. Merge that one first."
        )
    return opened


def open_stored(
    checkpoint: dict[str, Any], name: str, part: str = "model", trust_remote_code: bool = False
) -> Pretrained:
    """A model from a checkpoint. Unless it is an adapter, it needs neither the hub nor the run's starting model."""
    stored = checkpoint[KEY]["models"][part]
    prefix = stored["prefix"]
    weights = {k.removeprefix(prefix): v for k, v in checkpoint["state_dict"].items() if k.startswith(prefix)}
    with _explaining(name), TemporaryDirectory() as temporary:
        folder = Path(temporary)
        for file_name, content in stored["files"].items():
            (folder / Path(file_name).name).write_bytes(content.cpu().numpy().tobytes())
        config = AutoConfig.from_pretrained(folder, trust_remote_code=trust_remote_code)
        tokenizer = AutoTokenizer.from_pretrained(folder, trust_remote_code=trust_remote_code)
        generates = (folder / "generation_config.json").exists()
        generation_config = GenerationConfig.from_pretrained(folder) if generates else None
    config.update({KEY: {"format_version": SETTINGS_VERSION, **stored["settings"]}})
    opened = Pretrained(name, config, tokenizer, None, weights, generation_config, trust_remote_code)
    if "adapter" not in stored:
        return opened
    return replace(
        opened, weights=None, adapter=Adapter.from_record(stored["adapter"], weights, trust_remote_code)
    )


def model_files(model: Any, tokenizer: Any) -> dict[str, Tensor]:
    """Everything but the weights that `open_stored` needs, as byte tensors."""
    with quiet_transformers(), explaining_failure(Path(gettempdir())), TemporaryDirectory() as temporary:
        model.config.save_pretrained(temporary)
        tokenizer.save_pretrained(temporary)
        if model.can_generate():
            # Not `save_pretrained`, which refuses the inconsistent settings that many hub models ship.
            model.generation_config.to_json_file(Path(temporary) / "generation_config.json")
        contents = {path.name: path.read_bytes() for path in Path(temporary).iterdir() if path.is_file()}
    return {
        name: torch.frombuffer(bytearray(data), dtype=torch.uint8) for name, data in contents.items() if data
    }


def blocks(model: nn.Module) -> list[nn.Module]:
    """The repeated layers, which are the units of sharding and of gradient checkpointing."""
    found: list[nn.Module] = []
    for child in model.children():
        found += list(child) if isinstance(child, nn.ModuleList) else blocks(child)
    return found


def context_length(config: Any, tokenizer: Any) -> int | None:
    """The most tokens that the model can read, if it has a limit."""
    positions = getattr(config.get_text_config(), "max_position_embeddings", None)
    if not positions or positions < 0:
        return None
    # RoBERTa's kin spend two positions on padding, which only the tokenizer's limit shows.
    return positions - 2 if tokenizer.model_max_length == positions - 2 else positions


@contextmanager
def quiet_transformers() -> Iterator[None]:
    """Hide loading reports and bars: we check for missing weights ourselves."""
    verbosity = transformers_logging.get_verbosity()
    transformers_logging.set_verbosity_error()
    previous = transformers_logging.set_tqdm_hook(lambda make, a, k: make(*a, **{**k, "disable": True}))
    try:
        yield
    finally:
        transformers_logging.set_verbosity(verbosity)
        transformers_logging.set_tqdm_hook(previous)


@contextmanager
def _explaining(name: str) -> Iterator[None]:
    try:
        with quiet_transformers():
            yield
    except (UserError, MemoryError):
        raise
    except Exception as error:
        if "trust_remote_code" in str(error):
            raise UserError(
                f"{name} comes with its own code, which was not run. If you trust it, set trust_remote_code."
            ) from error
        raise UserError(f"Cannot load the model {name}.\n({first_line(error)})") from error


def _options(source: Source) -> dict[str, Any]:
    revision = {"revision": source.fingerprint} if source.on_hub else {}
    return {"trust_remote_code": source.trust_remote_code, **revision}
