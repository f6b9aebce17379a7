"""The transformers class that loads a checkpoint for a job, and a reward head for the models that have none."""

from functools import cache
from typing import Any

import torch
import transformers
from torch import Tensor, nn
from transformers.modeling_outputs import SequenceClassifierOutput

from lit_rlhf.fast.head import trunk_of


def is_multimodal(config: Any) -> bool:
    """Whether it is a decoder with towers for images or sound, which serves as a text model without them."""
    return (
        not config.is_encoder_decoder
        and config.get_text_config(decoder=True) is not config
        and type(config) in transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING
    )


def text_only_config(config: Any) -> Any:
    """The text model's config, if `AutoModelForCausalLM` would load that alone from a multimodal checkpoint."""
    text, causal = config.get_text_config(decoder=True), transformers.MODEL_FOR_CAUSAL_LM_MAPPING
    loads_text = (
        is_multimodal(config) and type(config) in causal and causal[type(config)].config_class is type(text)
    )
    return text if loads_text else config


def class_for(auto_class: Any, config: Any) -> Any:
    """A multimodal checkpoint keeps its own class, so that adapters and exports fit wherever it does."""
    if auto_class.__name__ in getattr(config, "auto_map", {}):
        return auto_class
    if auto_class is transformers.AutoModelForCausalLM and is_multimodal(config):
        saved_as_text = any(name.endswith("ForCausalLM") for name in config.architectures or [])
        keeps_auto = saved_as_text and type(config) in auto_class._model_mapping
        return auto_class if keeps_auto else transformers.AutoModelForImageTextToText
    if auto_class is transformers.AutoModelForSequenceClassification and _lacks_classifier(config):
        writers = class_for(transformers.AutoModelForCausalLM, config)._model_mapping
        if type(config) in writers and not config.is_encoder_decoder:
            return _with_reward_head(writers[type(config)])
    return auto_class


def _lacks_classifier(config: Any) -> bool:
    """A BERT or a BART that is used as a decoder has one, but it reads the first token, or needs the encoder."""
    kind = type(config)
    is_decoder = getattr(config, "is_decoder", False) and kind in transformers.MODEL_FOR_MASKED_LM_MAPPING
    lost_encoder = not config.is_encoder_decoder and hasattr(config, "decoder_layers")
    return is_decoder or lost_encoder or kind not in transformers.MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING


def has_own_head(model: Any) -> bool:
    return isinstance(model, _RewardHead)


class _RewardHead:
    """In place of the LM head, a linear `score` as transformers' own decoder classifiers have it."""

    _tied_weights_keys = None

    def __init__(self: Any, config: Any) -> None:
        super().__init__(config)  # type: ignore[call-arg]
        head = self.get_output_embeddings()
        # A projection may stand before the LM head, as in RemBERT. The first layer outside the trunk has its width.
        inside = set(self.base_model.modules())
        first = next(
            (each for each in self.modules() if isinstance(each, nn.Linear) and each not in inside), head
        )
        owner, _, name = next(path for path, each in self.named_modules() if each is head).rpartition(".")
        setattr(self.get_submodule(owner), name, None)
        self.score = nn.Linear(first.in_features, config.num_labels, bias=False)
        self.post_init()

    @classmethod
    def from_config(cls: Any, config: Any, **_: Any) -> Any:
        return cls._from_config(config)

    @classmethod
    def can_generate(cls) -> bool:
        return False

    def forward(self: Any, input_ids: Tensor, attention_mask: Tensor | None = None, **_: Any) -> Any:
        """The score [N, labels] at each row's last token. Pad on the right."""
        hidden = trunk_of(self)(input_ids=input_ids, attention_mask=attention_mask, use_cache=False)[0]
        last = (torch.ones_like(input_ids) if attention_mask is None else attention_mask).sum(1) - 1
        return SequenceClassifierOutput(logits=self.score(hidden[torch.arange(len(last)), last]))


@cache
def _with_reward_head(language_model: type) -> type:
    name = f"{language_model.__name__.partition('For')[0]}ForSequenceClassification"
    # transformers reads a class's module to learn which attention and expert kernels it can take.
    return type(name, (_RewardHead, language_model), {"__module__": language_model.__module__})
