"""Following either side's run: the same starting adapters, a clock, and one judge."""

import time
from typing import Any

import psutil
import torch
from torch import Tensor, nn

from benchmarks.curves.task import ALPHA, GRPO, RANK, Run, reward


def adapters(model: nn.Module) -> dict[str, Tensor]:
    """By names that both sides share."""
    return {name[name.index("layers.") :]: each for name, each in model.named_parameters() if "lora_" in name}


class Watch:
    """Seconds run from the launch of the process. The adapters are judged once training is over."""

    def __init__(self, run: Run) -> None:
        self.run = run
        self.kept: list[tuple[int, float, dict[str, Tensor]]] = []

    @torch.no_grad()
    def after(self, step: int, model: nn.Module) -> None:
        """Call it with 0 before the first update, and then after each step."""
        weights = adapters(model)
        if step == 0:  # peft's own distribution, but from a generator that both sides share
            generator = torch.Generator().manual_seed(self.run.seed)
            for weight in (weights[name] for name in sorted(weights) if "lora_A" in name):
                weight.uniform_(-(bound := weight.shape[1] ** -0.5), bound, generator=generator)
        if step % self.run.val_every == 0 or step == self.run.steps:
            seconds = time.time() - psutil.Process().create_time()
            self.kept.append((step, seconds, {name: each.clone() for name, each in weights.items()}))

    @torch.no_grad()
    def points(self) -> list[dict[str, float]]:
        from lit_rlhf import SupervisedPolicy  # late, so that TRL's start-up does not pay for it

        is_grpo = self.run.method == "grpo"
        limit = int(GRPO["max_new_tokens"]) if is_grpo else 256
        holder = SupervisedPolicy(self.run.model, lora={"r": RANK, "alpha": ALPHA}, max_new_tokens=limit)
        holder.build()
        measured = []
        for *_, weights in self.kept:
            for name, weight in adapters(holder).items():
                weight.copy_(weights[name])
            measured.append((self._rewards if is_grpo else self._gaps)(holder.actor))
        if not is_grpo:  # the policy at step 0 is the reference, and a tie counts half
            measured = [((gaps - measured[0]).sign() + 1) / 2 for gaps in measured]
        return [
            {"step": step, "seconds": seconds, "value": float(values.mean())}
            for (step, seconds, _), values in zip(self.kept, measured, strict=True)
        ]

    def _rewards(self, actor: Any) -> Tensor:
        """[rows] One sample each, with the same random numbers in every run."""
        from lit_rlhf.models.actor import Sampling

        rows = self.run.held_out
        prompts = [actor.encode(row["prompt"]) for row in rows]
        texts = actor.sample(prompts, range(len(rows)), Sampling(GRPO["temperature"])).texts
        return torch.tensor(reward([[{"content": text}] for text in texts], [row["answer"] for row in rows]))

    def _gaps(self, actor: Any) -> Tensor:
        """[rows] log π of the chosen reply, less that of the rejected one."""
        gaps = []
        for start in range(0, len(self.run.held_out), 8):
            rows = self.run.held_out[start : start + 8]
            prompts = [actor.encode(row["prompt"]) for row in rows for _ in range(2)]
            replies = [row[name][0]["content"] for row in rows for name in ("chosen", "rejected")]
            rollout = actor.teacher_force(prompts, replies)
            logprobs = (actor(rollout).logprobs * rollout.loss_mask).sum(1)
            gaps.append(logprobs[::2] - logprobs[1::2])
        return torch.cat(gaps)
