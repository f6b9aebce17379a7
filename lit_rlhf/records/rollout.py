"""The records that actors, rewards, modules and callbacks pass to each other.

Shapes use N for responses, T for action slots, H for the hidden size and R for rewards.
A mask is True at a real action, the first end-of-sequence token included.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad


class Context(NamedTuple):
    """A prompt as an actor reads it."""

    ids: tuple[int, ...]
    truncated: bool = False
    # For the word selector: each word with the white space before it, and the position of its first token.
    words: tuple[str, ...] = ()
    anchors: tuple[int, ...] = ()


@dataclass(frozen=True)
class Rollout:
    """Responses, one a row. It lives on the CPU and has no vocabulary axis, so ranks can share it cheaply."""

    contexts: list[Context]
    texts: list[str]
    actions: Tensor  # [N, T]
    mask: Tensor  # [N, T]
    logprobs: Tensor  # [N, T], under the policy that the rollout is credited to
    values: Tensor  # [N, T], zero without a critic
    stopped: Tensor  # [N], False where the length limit cut the response off

    @classmethod
    def unscored(
        cls, contexts: Sequence[Context], texts: Sequence[str], actions: list[list[int]], stopped: list[bool]
    ) -> "Rollout":
        """A rollout of given actions, whose log-probabilities and values are still zero."""
        lengths = torch.tensor([len(row) for row in actions])
        mask = torch.arange(int(lengths.max())) < lengths[:, None]
        padded = torch.zeros(mask.shape, dtype=torch.long)
        padded[mask] = torch.tensor([action for row in actions for action in row], dtype=torch.long)
        zeros = torch.zeros(mask.shape, dtype=torch.float32)
        return cls(list(contexts), list(texts), padded, mask, zeros, zeros, torch.tensor(stopped))

    @classmethod
    def concat(cls, parts: Sequence["Rollout"]) -> "Rollout":
        return cls(
            contexts=[context for part in parts for context in part.contexts],
            texts=[text for part in parts for text in part.texts],
            actions=stack_rows([part.actions for part in parts]),
            mask=stack_rows([part.mask for part in parts]),
            logprobs=stack_rows([part.logprobs for part in parts]),
            values=stack_rows([part.values for part in parts]),
            stopped=torch.cat([part.stopped for part in parts]),
        )

    def __len__(self) -> int:
        return len(self.texts)

    @property
    def lengths(self) -> Tensor:
        return self.mask.sum(1)

    def total_lengths(self) -> list[int]:
        """Each row's tokens, its prompt's included."""
        rows = zip(self.contexts, self.lengths.tolist(), strict=True)
        return [len(context.ids) + (0 if context.words else length) for context, length in rows]

    def action_lists(self) -> list[list[int]]:
        return [
            row[:length] for row, length in zip(self.actions.tolist(), self.lengths.tolist(), strict=True)
        ]

    def select(self, rows: list[int]) -> "Rollout":
        """These rows, with T cut to the longest of them."""
        width = int(self.mask[rows].sum(1).max())
        return Rollout(
            contexts=[self.contexts[row] for row in rows],
            texts=[self.texts[row] for row in rows],
            actions=self.actions[rows, :width],
            mask=self.mask[rows, :width],
            logprobs=self.logprobs[rows, :width],
            values=self.values[rows, :width],
            stopped=self.stopped[rows],
        )


def stack_rows(parts: Sequence[Tensor]) -> Tensor:
    """Join [n, t] tensors of different widths into one [N, T], padded with zeros on the right."""
    width = max(part.shape[1] for part in parts)
    return torch.cat([pad(part, (0, width - part.shape[1])) for part in parts])


class ActorOutput(NamedTuple):
    """An actor's pass over a rollout. Position t scores action t, and masked positions are zero."""

    logprobs: Tensor  # [N, T]
    entropy: Tensor  # [N, T], over all possible actions
    values: Tensor  # [N, T], zero without a value head
    hidden: Tensor  # [N, T, H]


@dataclass(frozen=True)
class Scores:
    """What the rewards made of N responses."""

    names: list[str]
    values: Tensor  # [N, R], NaN where a reward does not apply
    metrics: dict[str, list[float]] = field(default_factory=dict)  # from the rewards' `log_metric`
    extras: list[dict[str, Any]] = field(default_factory=list)  # from their `log_extra`, one a response

    @classmethod
    def concat(cls, parts: Sequence["Scores"]) -> "Scores":
        metrics: dict[str, list[float]] = {}
        for name, values in (item for part in parts for item in part.metrics.items()):
            metrics.setdefault(name, []).extend(values)
        extras = [extra for part in parts for extra in part.extras]
        return cls(parts[0].names, torch.cat([part.values for part in parts]), metrics, extras)

    def means(self) -> dict[str, float]:
        """`reward/<name>` over the rows that each reward applies to, and whatever the rewards logged."""
        columns = zip(self.names, self.values.nanmean(0).tolist(), strict=True)
        logged = {f"logged/{name}": sum(values) / len(values) for name, values in self.metrics.items()}
        return {f"reward/{name}": mean for name, mean in columns if not math.isnan(mean)} | logged

    def row(self, index: int) -> dict[str, float | None]:
        scores = zip(self.names, self.values[index].tolist(), strict=True)
        return {name: None if math.isnan(score) else score for name, score in scores}
