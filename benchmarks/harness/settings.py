"""A training run, described in terms that belong to neither side."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

Row = dict[str, Any]
AfterStep = Callable[[int, Any], bool | None]
"""Called with 0 and the policy before the first update, and then after each step. True ends the run."""


@dataclass(frozen=True)
class Training:
    """A setting that is None leaves each side its own default."""

    method: str  # ppo, rloo, grpo, distill, dpo, kto or reward
    model: str
    lr: float
    steps: int
    batch: int  # prompts or labels a step
    samples: int = 1  # responses to a prompt
    new_tokens: int | None = None
    temperature: float | None = None
    kl_coef: float | None = None
    epochs: int | None = None  # passes over each rollout, in PPO and GRPO
    minibatches: int | None = None  # optimizer steps a pass, in PPO
    micro_batch: int | None = None  # responses or pairs per backward pass
    lora_rank: int | None = None  # on all linear layers, with an alpha of twice the rank
    schedule: str | None = None
    shuffle: bool = False
    seed: int | None = None
    device: str = "cpu"
    teacher: str | None = None
    # Options for our module or TRL's config. They override the rest.
    options: dict[str, Any] = field(default_factory=dict)

    @property
    def on_labels(self) -> bool:
        return self.method in ("dpo", "kto", "reward")

    @property
    def bf16(self) -> bool:
        """A GPU runs in mixed precision: what trains is fp32, and what is frozen bf16."""
        return self.device == "cuda"


def given(**settings: Any) -> dict[str, Any]:
    """Return the settings that are not None."""
    return {name: value for name, value in settings.items() if value is not None}
