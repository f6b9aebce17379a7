"""A reward model's loss and metrics, for each kind of label."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from scipy.stats import pearsonr, spearmanr
from torch import Tensor
from torchmetrics.functional.classification import binary_calibration_error

from lit_rlhf.functional.losses import best_of_n_loss, pairwise_loss
from lit_rlhf.functional.padding import upload
from lit_rlhf.models.scorer import Encoded
from lit_rlhf.records import Label


@dataclass(frozen=True)
class EncodedLabel:
    """A label with its responses as the model reads them."""

    label: Label
    rows: list[Encoded]

    @property
    def tokens(self) -> int:
        return sum(len(row.ids) for row in self.rows)

    @property
    def pairs(self) -> list[tuple[int, int]]:
        """(better, worse) for each strictly ordered pair that truncation has left different."""
        return [(a, b) for a, b in self.label.pairs if self.rows[a].ids != self.rows[b].ids]

    @property
    def usable(self) -> bool:
        if self.label.kind == "comparison":
            return self.rows[0].ids != self.rows[1].ids
        return self.label.kind == "rating" or bool(self.pairs)

    def loss(self, rewards: Tensor) -> Tensor:
        """`rewards` [n] has one entry a response."""
        label = self.label
        if label.score is not None:
            return (rewards[0] - label.score).square()
        if label.difference is not None:
            return (rewards[1] - rewards[0] - label.difference).square()
        better, worse = upload(torch.tensor(self.pairs).T.contiguous(), rewards.device)
        if label.best is not None:
            return best_of_n_loss(torch.cat([rewards[label.best, None], rewards[worse]]), 0)
        return pairwise_loss(rewards[better], rewards[worse])


def label_scale(labels: Sequence[Label]) -> tuple[float, float]:
    """The mean and standard deviation that rewards should start from, to be on the labels' scale."""
    if labels[0].kind in ("best", "ranking"):
        return 0.0, 1.0
    values = [label.score if label.difference is None else label.difference / 2 for label in labels]
    std, mean = torch.std_mean(torch.tensor(values, dtype=torch.float64), correction=0)
    return float(mean), float(std)


def _share_positive(margins: Tensor) -> float:
    """A tie counts as half right, which is what guessing would score."""
    return float((margins.sign().float().mean() + 1) / 2)


def label_metrics(labels: Sequence[EncodedLabel], rewards: Sequence[Tensor]) -> dict[str, float]:
    """Loss and agreement with the labels, each beside what the responses' length alone achieves."""
    judged = list(zip(labels, rewards, strict=True))
    metrics = {"loss": float(torch.stack([label.loss(reward) for label, reward in judged]).float().mean())}
    lengths = [torch.tensor([float(len(text)) for text in each.label.responses]) for each in labels]
    kind = labels[0].label.kind

    def margins(scores: Sequence[Tensor]) -> Tensor:
        rows = zip(labels, (each.tolist() for each in scores), strict=True)
        return torch.tensor([score[a] - score[b] for label, score in rows for a, b in label.pairs])

    if len(margin := margins(rewards)):
        metrics |= {"accuracy": _share_positive(margin), "length_accuracy": _share_positive(margins(lengths))}
        if kind != "comparison":
            confidence, right = margin.abs().sigmoid(), (margin > 0).long()
            metrics["calibration_error"] = (
                float(binary_calibration_error(confidence[margin != 0], right[margin != 0], 10))
                if margin.any()
                else 0.0
            )
    if kind in ("rating", "comparison"):
        targets = torch.tensor(
            [each.label.score if kind == "rating" else each.label.difference for each in labels]
        )
        for prefix, scores in (("", rewards), ("length_", lengths)):
            predicted = torch.stack([each[0] if kind == "rating" else each[1] - each[0] for each in scores])
            if len(predicted.unique()) > 1 and len(targets.unique()) > 1:  # otherwise there is no correlation
                metrics[f"{prefix}pearson"] = float(pearsonr(predicted.double(), targets.double()).statistic)
                metrics[f"{prefix}spearman"] = float(
                    spearmanr(predicted.double(), targets.double()).statistic
                )
    return metrics
