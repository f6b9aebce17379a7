"""A rollout as metrics and samples, for the report."""

import math
from collections.abc import Sequence

from lit_rlhf.records import Example, Sample
from lit_rlhf.records.rollout import Rollout


def length_metrics(rollout: Rollout) -> dict[str, float]:
    return {
        "length": float(rollout.lengths.float().mean()),
        "stopped": float(rollout.stopped.float().mean()),
        "truncated_prompts": float(sum(prompt.truncated for prompt in rollout.prompts)),
    }


def reward_metrics(rollout: Rollout, per_prompt: int, *, with_kl: bool) -> dict[str, float]:
    """Diversity is measured among a prompt's responses or, with one response a prompt, among all."""
    size = per_prompt if per_prompt > 1 else len(rollout)
    groups = [rollout.texts[start : start + size] for start in range(0, len(rollout), size)]
    rewards = rollout.total_reward[rollout.has_score]
    return {
        **({"reward": float(rewards.mean())} if len(rewards) else {}),
        "missing": 1 - len(rewards) / len(rollout),
        **({"kl": float(rollout.kl.mean())} if with_kl else {}),
        "diversity": sum(len(set(group)) for group in groups) / len(rollout),
        **length_metrics(rollout),
        **rollout.reward_scores.means(),
    }


def samples_of(examples: Sequence[Example], rollout: Rollout, *, greedy_last: bool) -> list[Sample]:
    size, scores = len(rollout) // len(examples), rollout.reward_scores
    rewards = rollout.total_reward.masked_fill(~rollout.has_score, math.nan)
    return [
        Sample(
            group=row // size,
            prompt=examples[row // size].prompt,
            response=text,
            reward=reward,
            scores=scores.row(row),
            columns=examples[row // size].columns,
            extras=scores.extras[row] if scores.extras else {},
            greedy=greedy_last and row % size == size - 1,
        )
        for row, (text, reward) in enumerate(zip(rollout.texts, rewards.tolist(), strict=True))
    ]
