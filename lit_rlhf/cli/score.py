"""`score`: a reward for each prompt and response."""

import sys

from lit_rlhf.cli.arguments import add_read_options, command_parser, output_path, read_options
from lit_rlhf.cli.judging import add_judge_options, load_judge
from lit_rlhf.cli.model_flags import add_model_options
from lit_rlhf.cli.output import require_distinct, with_column, write_rows
from lit_rlhf.common import Count, check_value
from lit_rlhf.data.reading import read_examples


def main(arguments: list[str]) -> None:
    parser = command_parser("score", "Write each prompt and response row again, with a `reward` added.")
    add_model_options(parser)
    parser.add_argument("--input", required=True, help="a file of prompts with responses")
    parser.add_argument("--output", type=output_path, help="a .jsonl file (default: print)")
    add_judge_options(parser)
    add_read_options(parser)
    options = parser.parse_args(arguments[1:])
    check_value("--batch_size", options.batch_size, Count | None)
    require_distinct(options.input, options.output)
    reading = read_examples(options.input, read_options(options), need_response=True, keep_rows=True)
    print(reading.summary(), file=sys.stderr)

    judge, size = load_judge(options.model, options), options.batch_size
    batches = (reading.records[start : start + size] for start in range(0, len(reading.records), size))
    rewards = (
        reward for batch in batches for reward in judge(batch, [each.response or "" for each in batch])
    )
    write_rows(
        (with_column(row, "reward", reward) for row, reward in zip(reading.originals, rewards, strict=True)),
        options.output,
    )
