"""The warm start: cross-entropy on given responses, through the same actors as the policies."""

from collections.abc import Sequence
from functools import partial
from typing import Any

from torch import Tensor

from lit_rlhf.common import require
from lit_rlhf.modules.acting import ActorModule
from lit_rlhf.records import Batch, Evaluation, Example, Sample
from lit_rlhf.records.rollout import Rollout

_SHOWN_RESPONSES = 8


class SupervisedPolicy(ActorModule):
    needs_responses = True

    def __init__(self, *args: Any, lr: float = 5e-5, **kwargs: Any) -> None:
        """Train a policy to write the data's responses. A word selector learns to keep the words that they keep.

        Args:
            lr: The learning rate.
        """
        super().__init__(*args, lr=lr, **kwargs)

    def training_step(self, batch: Batch, batch_idx: int) -> None:
        with self.iteration():
            rollout = self.replay(batch.records)
            with self.phase("update"):
                loss_terms = partial(self.loss_terms, rollout, int(rollout.mask.sum()))
                self.record(self.optimize(range(len(rollout)), loss_terms, rollout.total_lengths()))
            self.record(self._shape_metrics(rollout) | {"truncated_responses": int((~rollout.stopped).sum())})

    def loss_terms(self, rollout: Rollout, tokens: int, rows: list[int]) -> dict[str, Tensor]:
        """These rows' share of the mean of −log π over the batch's response tokens."""
        return {"loss": -self.actor(rollout.select(rows)).logprobs.sum() / tokens}

    def _prepare(self) -> None:
        unwanted = sum(example.columns.get("label") is False for example in self.data.splits["train"])
        require(
            not unwanted,
            f"{unwanted:,} training rows have `label: false`, and a warm start would imitate their responses too. "
            "Drop those rows, or the column if it means something else, in the file or with --data.convert.",
        )
        super()._prepare()

    def _evaluate(self, records: Sequence[Example], split: str) -> Evaluation:
        """A sample's reward is the mean log-probability of the row's own response. A test answers every row."""
        rollout = self.rescored(self.actor, self.replay(records), 1.0)
        loss = -rollout.logprobs.sum() / rollout.mask.sum()
        answered = rollout.contexts if split == "test" else rollout.contexts[:_SHOWN_RESPONSES]
        texts = self._sample(answered, [None] * len(answered), 1.0).texts
        likelihoods = (rollout.logprobs.sum(1) / rollout.lengths).tolist()
        samples = [
            Sample(
                row, records[row].prompt, text, likelihoods[row], columns=records[row].columns, greedy=True
            )
            for row, text in enumerate(texts)
        ]
        metrics = {"score": -float(loss), "loss": float(loss), "perplexity": float(loss.exp())}
        return Evaluation(metrics | self._shape_metrics(rollout), samples)
