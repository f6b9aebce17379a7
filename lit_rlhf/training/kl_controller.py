"""β, the coefficient of the KL penalty."""

from dataclasses import dataclass, field

from lit_rlhf.functional.kl import adapted_kl_coef


@dataclass
class KLController:
    """Fixed or, given a target, adaptive KL control (Ziegler et al. 2019)."""

    initial: float
    target: float | None
    horizon: int
    coef: float = field(init=False)

    def __post_init__(self) -> None:
        self.coef = self.initial

    def update(self, kl: float, responses: int) -> None:
        """`kl` is the mean over an iteration's responses, in nats."""
        if self.target is not None:
            self.coef = adapted_kl_coef(self.coef, kl, self.target, responses, self.horizon)
