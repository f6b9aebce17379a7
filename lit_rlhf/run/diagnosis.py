"""Why a policy is not learning, in words. The console and the report both say it."""

from collections.abc import Mapping, Sequence
from statistics import fmean

from lit_rlhf.common import one_line

WINDOW = 10  # steps
METRICS = ("train/cut_off", "train/no_signal", "train/entropy", "train/importance", "reward_std/", "reward/")
_COLLAPSED_SHARE, _COLLAPSED_NATS = 0.05, 0.05

History = Mapping[str, Sequence[float]]
"""A metric's values by step. Only the first and the last `WINDOW` are needed."""


def diagnose(history: History, *, is_over: bool) -> dict[str, str]:
    """Each fault under a name of its own. Until the run `is_over`, fewer than `WINDOW` steps show nothing."""
    series = {
        name: list(values) for name, values in history.items() if len(values) >= (1 if is_over else WINDOW)
    }
    late = {name: fmean(values[-WINDOW:]) for name, values in series.items()}
    faults = {}
    # In a mixture, the mean over all tasks could hide one whose responses are all cut off.
    cut_off = [name for name in late if name.startswith("train/cut_off") and late[name] > 0.5]
    for name in [name for name in cut_off if name != "train/cut_off"] or cut_off:
        task = name.removeprefix("train/cut_off").removeprefix("/")
        whose = f" of the task {one_line(task, 40)}" if task else ""
        faults[f"cut off{whose}"] = (
            f"Most responses{whose} are cut off: {late[name]:.0%} run into the limit, so the rewards see "
            "unfinished text. Raise max_new_tokens, or set stop. If they are meant to run on, set open_ended."
        )
    if late.get("train/no_signal") == 1:
        faults["no signal"] = (
            "No group has signal: each prompt's responses all score alike, so the rewards teach nothing. The task "
            "is too hard or too easy. Raise num_samples or temperature, give partial credit, or start with SFT."
        )
    if late.get("train/importance", 1) < 0.25:
        faults["importance"] = (
            f"Importance sampling leaves {late['train/importance']:.0%} of the gradient, as the server's probabilities "
            "are far from the policy's. Set sampler.importance_sampling to token_truncate."
        )
    for name in (name.removeprefix("reward_std/") for name in series if name.startswith("reward_std/")):
        means = series.get(f"reward/{name}", ())
        if (
            means
            and not any(series[f"reward_std/{name}"])
            and max(means) - min(means) < 1e-9
            and len(means) > 1
        ):
            faults[f"constant {name}"] = (
                f"The reward {one_line(name, 40)} never varies: every response has scored {means[0]:.3g}. Check its "
                "options in rewards, and its column, against the responses in samples.jsonl."
            )
    if entropy := series.get("train/entropy"):
        early, now = max(entropy[:WINDOW]), fmean(entropy[-WINDOW // 2 :])
        if now < min(_COLLAPSED_SHARE * early, _COLLAPSED_NATS):
            faults["entropy"] = (
                f"Entropy has collapsed, from {early:.2g} to {now:.2g} nats a token, so the policy no longer explores. "
                "Lower lr, or raise kl_coef, temperature or clip_range_high."
            )
    return faults
