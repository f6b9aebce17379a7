"""The bandits that choose among arms, and the scale of their pay-offs."""

import math
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import torch

Features = Mapping[str, float]


def rescaled(payoff: float, history: Sequence[float]) -> float:
    """0 below the history's 20th percentile, 1 above its 80th, and linear between (Graves et al. 2017)."""
    low, high = np.percentile(history or [0.0], (20, 80)).tolist()
    return 0.5 if low == high else min(max((payoff - low) / (high - low), 0.0), 1.0)


class Exp3:
    """pᵢ = (1 − γ) wᵢ / Σw + γ / K, and wᵢ ← wᵢ exp(γ × pay-off / (pᵢ K)) (Auer et al. 2002)."""

    def __init__(self, weights: Sequence[float], gamma: float) -> None:
        self.gamma = gamma
        self.state = [math.log(weight) for weight in weights]  # logarithms cannot overflow

    def shares(self) -> list[float]:
        """wᵢ / Σw."""
        return torch.tensor(self.state, dtype=torch.float64).softmax(0).tolist()

    def probabilities(self, context: Features) -> list[float]:
        return [(1 - self.gamma) * share + self.gamma / len(self.state) for share in self.shares()]

    def learn(self, context: Features, arm: int, probability: float, payoff: float) -> None:
        self.state = self.state.copy()  # a checkpoint being written may hold the old list
        self.state[arm] += self.gamma * payoff / (probability * len(self.state))


class VowpalCover:
    """Vowpal Wabbit's online cover (Agarwal et al. 2014), which chooses by the context.

    Between calls the model exists only as the bytes that a checkpoint holds, as a reloaded model does not
    always choose as a live one would. So a resume has nothing to miss.
    """

    # Without `-q ca` the context would add the same cost to every arm, and could never change the choice.
    # 14 bits are ample for so few features, and load quickly.
    _OPTIONS = ("--cb_explore_adf", "--cover", "3", "-q", "ca", "-b", "14")

    def __init__(self, arms: int) -> None:
        self.arms = arms
        self.state: torch.Tensor | None = None

    def probabilities(self, context: Features) -> list[float]:
        with self._workspace() as (workspace, _):
            scores = workspace.predict(self._example(context))
        return [score / sum(scores) for score in scores]

    def learn(self, context: Features, arm: int, probability: float, payoff: float) -> None:
        lines = self._example(context)
        lines[1 + arm] = f"0:{1 - payoff:.9g}:{probability:.9g} {lines[1 + arm]}"
        with self._workspace() as (workspace, file):
            workspace.learn(lines)
            workspace.save(str(file))
            self.state = torch.frombuffer(bytearray(file.read_bytes()), dtype=torch.uint8)

    def _example(self, context: Features) -> list[str]:
        # A number is name:value. name=value would be read as a category.
        features = " ".join(f"{name}:{value:.9g}" for name, value in context.items())
        return [f"shared |context {features}", *(f"|arm arm{arm}" for arm in range(self.arms))]

    @contextmanager
    def _workspace(self) -> Iterator[tuple[Any, Path]]:
        from vowpalwabbit import Workspace

        with tempfile.TemporaryDirectory() as folder:  # it loads and saves through files only
            file = Path(folder) / "model"
            if self.state is not None:
                file.write_bytes(self.state.cpu().numpy().tobytes())
            options = self._OPTIONS if self.state is None else ("-i", str(file))
            with Workspace(arg_list=["--quiet", *options]) as workspace:
                yield workspace, file
