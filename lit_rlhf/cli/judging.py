"""Scoring responses with a named model, for `score` and `label`."""

import argparse
from collections.abc import Callable, Sequence

from lit_rlhf.cli.model_flags import choose_device, sources_of
from lit_rlhf.cli.quiet import quieten
from lit_rlhf.records import Example


def add_judge_options(parser: argparse.ArgumentParser, prefix: str = "") -> None:
    parser.add_argument(
        f"--{prefix}label", dest="label", help="for a classifier, the label whose probability counts"
    )
    parser.add_argument(
        f"--{prefix}reads",
        dest="reads",
        choices=("response", "joined", "pair", "chat"),
        help="how it reads prompt and response (default: as it was trained; joined for a classifier)",
    )


def load_judge(
    name: str, options: argparse.Namespace
) -> Callable[[Sequence[Example], Sequence[str]], list[float]]:
    """A function from examples and their responses to the model's scores."""
    quieten()

    from lit_rlhf.rewards import Classifier, LearnedReward
    from lit_rlhf.rewards.calling import TrainerState
    from lit_rlhf.rewards.reward_set import RewardSet

    held = {"dtype": options.dtype, "quantize": options.quantize}
    if options.label is None:
        rewards = RewardSet(LearnedReward(name, reads=options.reads, **held))
    else:
        rewards = RewardSet(Classifier(name, label=options.label, reads=options.reads or "joined", **held))
    rewards.load(sources_of(options), choose_device(options.device))
    return lambda examples, texts: (
        rewards.score(examples, texts, [[]] * len(texts), TrainerState()).values[:, 0].tolist()
    )
