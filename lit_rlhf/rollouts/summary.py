"""A rollout as metrics and samples, for the report. Each function takes one row an episode: see `by_episode`."""

import math
from collections import Counter
from collections.abc import Mapping, Sequence

import torch
from torch import Tensor

from lit_rlhf.functional.advantages import (
    ScaleRewards,
    group_advantages,
    group_relative_advantages,
    grouped_token_advantages,
)
from lit_rlhf.functional.groups import Groups
from lit_rlhf.functional.importance import ImportanceSampling
from lit_rlhf.models.actor import Actor
from lit_rlhf.records import Example, Sample
from lit_rlhf.records.conversations import Transcript
from lit_rlhf.records.rollout import Rollout
from lit_rlhf.rewards.statistics import pass_at_k, summarize

_ENDINGS = ("answer", "environment", "max_turns", "length", "error")


def length_metrics(rollout: Rollout) -> dict[str, float]:
    is_episode = torch.tensor([isinstance(text, Transcript) for text in rollout.texts])
    own = torch.where(is_episode, rollout.loss_mask.sum(1), rollout.lengths)
    return {
        "length": float(own.float().mean()),
        "stopped": float(rollout.stopped.float().mean()),
        "truncated_prompts": float(sum(prompt.truncated for prompt in rollout.prompts)),
    }


def reward_metrics(rollout: Rollout, *, with_kl: bool) -> dict[str, float]:
    """Diversity is measured among a prompt's responses or, with one response a prompt, among all."""
    groups = rollout.groups()
    among = groups.index.tolist() if len(groups) < len(rollout) else [0] * len(rollout)
    distinct = {
        (group, repr(getattr(text, "shown", text))) for group, text in zip(among, rollout.texts, strict=True)
    }
    rewards = rollout.total_reward[rollout.has_score]
    episodes = sum(isinstance(text, Transcript) for text in rollout.texts)
    return {
        **({"reward": float(rewards.mean())} if len(rewards) else {}),
        **({"missing": 1 - len(rewards) / len(rollout)} if rollout.reward_scores.names else {}),
        **({"kl": float(rollout.kl.mean())} if with_kl else {}),
        "diversity": len(distinct) / len(rollout),
        **length_metrics(rollout),
        **rollout.reward_scores.means(),
        **{
            name: total / episodes
            for name, total in episode_totals(rollout).items()
            if not name.startswith("time/")
        },
    }


def task_metrics(rollout: Rollout, pass_score: float) -> dict[str, float]:
    """Each task's share of the responses, reward, length, `no_signal` and pass@k, as `task/<name>/<metric>`."""
    metrics: dict[str, float] = {}
    for task, rows in sorted(rollout.rows_by_task().items()):
        part = rollout.select(rows)
        lengths = length_metrics(part)
        own = {"share": len(rows) / len(rollout), "length": lengths["length"], "stopped": lengths["stopped"]}
        if part.has_score.any():
            own["reward"] = float(part.total_reward[part.has_score].mean())
            if len(part.groups()) < len(part):
                own["no_signal"] = 1 - float(groups_with_signal(part).float().mean())
            own |= {name: each.mean for name, each in summarize(pass_figures(part, pass_score)).items()}
        metrics |= {f"task/{task}/{name}": value for name, value in own.items()}
    return metrics


def episode_totals(rollout: Rollout) -> dict[str, float]:
    """Turns, why the episodes ended, and each tool's calls, errors and seconds."""
    totals: Counter[str] = Counter()
    for text in rollout.texts:
        if isinstance(text, Transcript):
            totals.update(text.counts | {f"ended/{why}": text.ending == why for why in _ENDINGS})
    return dict(sorted(totals.items()))


def sampler_metrics(rollout: Rollout, correction: ImportanceSampling | None) -> dict[str, float]:
    """How far the sampler's log-probabilities are from the policy's."""
    if not (mask := rollout.loss_mask).any():
        return {}
    gaps = (rollout.old_logprobs - rollout.sampler_logprobs)[mask].abs()
    metrics = {"sampler_gap": float(gaps.mean()), "sampler_gap_max": float(gaps.max())}
    if correction is None:
        return metrics
    weights, is_outside = correction(rollout.old_logprobs, rollout.sampler_logprobs, mask)
    return metrics | {
        "importance": float(weights[mask].mean()),
        "importance_bounded": float(is_outside[mask].float().mean()),
    }


def staleness_metrics(tokens: Mapping[int, int]) -> dict[str, float]:
    """The updates between a token's sampling and its training, from the number of tokens at each staleness."""
    mean = sum(staleness * count for staleness, count in tokens.items()) / max(sum(tokens.values()), 1)
    return {"staleness": mean, "staleness_max": max(tokens, default=0)}


def reward_table(rollout: Rollout, groups: Groups) -> Tensor:
    """The total rewards [P, k], with NaN where a response has no score or a group has fewer than k."""
    return groups.table(rollout.total_reward.masked_fill(~rollout.has_score, math.nan))


def group_relative(rollout: Rollout, groups: Groups, scale: ScaleRewards) -> Tensor:
    """GRPO's advantages: each reward less its group's mean, scaled. [N], or with token rewards [N, T]."""
    rewards = reward_table(rollout, groups)
    if rollout.token_rewards is None:
        return groups.rows(group_relative_advantages(rewards, scale)).float()
    earned, mask = rollout.token_rewards, rollout.loss_mask
    return grouped_token_advantages(groups, rewards, earned, mask, "mean", scale).float()


def groups_with_signal(rollout: Rollout) -> Tensor:
    """[P], True where a prompt's responses do not all score alike."""
    rewards = reward_table(rollout, groups := rollout.groups())
    if rollout.token_rewards is not None:
        advantages = grouped_token_advantages(
            groups, rewards, rollout.token_rewards, rollout.loss_mask, "mean", "none"
        )
        return groups.table(advantages.any(1), False).any(1)
    return group_advantages(rewards, "mean").any(1)


def health_metrics(rollout: Rollout, *, may_run_on: bool, is_mixture: bool) -> dict[str, float]:
    """What `run/diagnosis.py` reads, under their full names."""
    metrics = {} if may_run_on else {"train/cut_off": 1 - float(rollout.stopped.float().mean())}
    if is_mixture and not may_run_on:
        metrics |= {
            f"train/cut_off/{task}": 1 - float(rollout.stopped[rows].float().mean())
            for task, rows in rollout.rows_by_task().items()
        }
    if len(rollout.groups()) < len(rollout) and rollout.reward_scores.names:
        metrics["train/no_signal"] = 1 - float(groups_with_signal(rollout).float().mean())
    for name, column in zip(rollout.reward_scores.names, rollout.reward_scores.values.T, strict=True):
        if len(given := column[~column.isnan()]):
            metrics[f"reward_std/{name}"] = float((given - given[0]).std(correction=0))
    return metrics


def pass_figures(rollout: Rollout, least: float) -> list[dict[str, float]]:
    """Each prompt's pass@k, among its responses with a score. k is the group's size and each power of two below."""
    scores = rollout.groups().table(rollout.outcome)
    ks = sorted({scores.shape[1], *(2**power for power in range(scores.shape[1].bit_length()))})
    rows = zip((~scores.isnan()).sum(1).tolist(), (scores >= least).sum(1).tolist(), strict=True)
    return [{f"pass@{k}": pass_at_k(count, right, k) for k in ks if k <= count} for count, right in rows]


def samples_of(
    examples: Sequence[Example],
    rollout: Rollout,
    actor: Actor,
    *,
    greedy_last: bool,
    advantages: Mapping[int, float] | None = None,
    places: Sequence[int] = (),
) -> list[Sample]:
    """With `greedy_last`, each group ends in its greedy response.

    `advantages` are by episode, and `places` are those of the examples among the training rows.
    """
    groups, scores = rollout.groups(len(rollout) // len(examples)), rollout.reward_scores
    index, episodes = groups.index.tolist(), rollout.episode_ids.tolist()
    last_rows = set({group: row for row, group in enumerate(index)}.values())
    rewards = rollout.total_reward.masked_fill(~rollout.has_score, math.nan)
    outcomes = rollout.outcome.tolist()
    seen = {
        ids: actor.prompt_text(prompt) for ids, prompt in {each.ids: each for each in rollout.prompts}.items()
    }
    return [
        Sample(
            group=index[row],
            prompt=examples[index[row]].prompt,
            response=str(text) if isinstance(text, Transcript) else text,
            reward=reward,
            scores=scores.row(row),
            columns=examples[index[row]].columns,
            extras=scores.extras[row] if scores.extras else {},
            greedy=greedy_last and row in last_rows,
            transcript=getattr(text, "shown", None),
            seen=seen[rollout.prompts[row].ids],
            prompt_truncated=rollout.prompts[row].truncated,
            advantage=(advantages or {}).get(episodes[row]),
            task=examples[index[row]].task,
            row=places[index[row]] if places else None,
            outcome=None if math.isnan(outcomes[row]) else outcomes[row],
        )
        for row, (text, reward) in enumerate(zip(rollout.texts, rewards.tolist(), strict=True))
    ]
