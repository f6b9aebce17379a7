"""`score`: a reward for each prompt and response."""

import argparse
import sys
from collections.abc import Callable, Sequence
from pathlib import Path

from lit_rlhf.cli.arguments import add_read_options, command_parser, read_options
from lit_rlhf.cli.model_flags import add_model_options, choose_device
from lit_rlhf.cli.output import require_distinct, write_rows
from lit_rlhf.cli.quiet import quieten
from lit_rlhf.data.reading import read_examples
from lit_rlhf.errors import require_range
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

    from lit_rlhf.models.sources import Sources
    from lit_rlhf.rewards import Classifier, LearnedReward
    from lit_rlhf.rewards.calling import TrainerState
    from lit_rlhf.rewards.panel import RewardPanel

    held = {"dtype": options.dtype, "quantize": options.quantize}
    if options.label is None:
        panel = RewardPanel(LearnedReward(name, reads=options.reads, **held))
    else:
        panel = RewardPanel(Classifier(name, label=options.label, reads=options.reads or "joined", **held))
    panel.load(Sources(options.trust_remote_code), choose_device(options.device))
    return lambda examples, texts: (
        panel.score(examples, texts, [[]] * len(texts), TrainerState()).values[:, 0].tolist()
    )


def main(arguments: list[str]) -> None:
    parser = command_parser("score", "Write each prompt and response row again, with a `reward` added.")
    add_model_options(parser)
    parser.add_argument("--input", required=True, help="a file of prompts with responses")
    parser.add_argument("--output", type=Path, help="a .jsonl file (default: print)")
    add_judge_options(parser)
    add_read_options(parser)
    options = parser.parse_args(arguments[1:])
    require_range("--batch_size", options.batch_size, 1)
    require_distinct(options.input, options.output)
    reading = read_examples(options.input, read_options(options), need_response=True, keep_rows=True)
    print(reading.summary(), file=sys.stderr)

    judge, size = load_judge(options.model, options), options.batch_size
    batches = (reading.records[start : start + size] for start in range(0, len(reading.records), size))
    rewards = (
        reward for batch in batches for reward in judge(batch, [each.response or "" for each in batch])
    )
    write_rows(
        (row | {"reward": reward} for row, reward in zip(reading.originals, rewards, strict=True)),
        options.output,
    )
