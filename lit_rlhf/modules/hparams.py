"""A module's options as a checkpoint stores them, and what a difference between two sets of them means."""

from collections.abc import Mapping
from dataclasses import fields
from typing import Any

from lit_rlhf.common.secrets import hidden, holds_placeholder, revealed
from lit_rlhf.models.actor import ActorSettings
from lit_rlhf.rewards.reward import comparable

ACTOR_SETTINGS = tuple(field.name for field in fields(ActorSettings) if field.name != "tokenizer_bos")
_SCORING_OPTIONS = (
    "rewards",
    "mix",
    "kl_coef",
    "temperature",
    "val_greedy",
    "eval_samples",
    "beta",
    "margin",
    "sft_coef",
    "no_stop_score",
    "reads",
    "max_length",
    "chat_template",
    "tools",
    "environment_factory",
    "max_turns",
)
# These may hold models, clients or closures. And trust is given by whoever opens a checkpoint, not by the checkpoint.
NEVER_STORED_AS_GIVEN = (
    "pretrained",
    "tokenizer",
    "lora",
    "reference",
    "critic",
    "rewards",
    "tools",
    "environment_factory",
    "trust_remote_code",
)


def scoring_options(hparams: Mapping[str, Any]) -> dict[str, Any]:
    options = {name: hparams.get(name) for name in (*ACTOR_SETTINGS, *_SCORING_OPTIONS)}
    return options | {"rewards": comparable(options["rewards"])}


def changed_options(stored: Mapping[str, Any], current: Mapping[str, Any]) -> set[str]:
    before, now = (
        hidden(dict(each)) | {"rewards": comparable(each.get("rewards"))} for each in (stored, current)
    )
    return {name for name, value in now.items() if before.get(name, value) != value}


def with_secrets(stored: Mapping[str, Any], given: Mapping[str, Any]) -> dict[str, Any]:
    """`given`, and the stored options that hide a secret. A reward asks for its own when it is made."""
    others = {name: value for name, value in stored.items() if name not in ("rewards", *given)}
    return {**given, **{name: revealed(value) for name, value in others.items() if holds_placeholder(value)}}
