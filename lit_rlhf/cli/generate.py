"""`generate`: responses to prompts."""

import argparse
import sys
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path

from lit_rlhf.cli.arguments import add_read_options, command_parser, read_options
from lit_rlhf.cli.model_flags import add_model_options, choose_device
from lit_rlhf.cli.output import require_distinct, write_rows
from lit_rlhf.cli.quiet import quieten
from lit_rlhf.data.reading import read_examples
from lit_rlhf.errors import require, require_range
from lit_rlhf.records import Prompt
from lit_rlhf.terminal import printable


def add_sampling_options(parser: argparse.ArgumentParser, num_samples: int) -> None:
    parser.add_argument("--num_samples", type=int, default=num_samples, help="responses per prompt")
    parser.add_argument("--seed", type=int, default=0, help="fixes the samples")
    parser.add_argument("--max_new_tokens", type=int, help="default: as the model was tuned, or 32")
    parser.add_argument("--max_prompt_tokens", type=int, help="default: as the model was tuned, or 512")
    parser.add_argument("--temperature", type=float, default=1.0, help="below 1 favours likely tokens")
    parser.add_argument("--top_k", type=int, help="sample among the k likeliest tokens")
    parser.add_argument("--top_p", type=float, help="sample among the likeliest tokens that hold this share")
    parser.add_argument("--prompt_template", help="text around {prompt} (default: as the model was tuned)")
    parser.add_argument("--system_prompt", help="opens each conversation (default: as the model was tuned)")
    parser.add_argument(
        "--chat", action="store_true", default=None, help="put plain prompts in the chat template"
    )


def responses(
    options: argparse.Namespace, prompts: Sequence[Prompt], places: Sequence[int] | None = None
) -> Iterator[list[str]]:
    """Load the model, and give each prompt's responses. `places` are the prompts' rows in their file."""
    for name in ("num_samples", "batch_size", "max_new_tokens"):
        require_range(f"--{name}", getattr(options, name), 1)
    greedy = getattr(options, "greedy", False)
    require(not greedy or options.num_samples == 1, "--greedy has one answer, so --num_samples must be 1.")
    quieten()

    import torch

    from lit_rlhf.allocator import keep_freed_memory
    from lit_rlhf.models.actor import Sampling
    from lit_rlhf.models.families import actor_class, load_actor
    from lit_rlhf.models.generation import respond
    from lit_rlhf.models.loading import open_pretrained
    from lit_rlhf.models.selector import LABELS, SelectorActor
    from lit_rlhf.models.sources import Sources

    keep_freed_memory()
    sampling, device = (
        Sampling(options.temperature, options.top_k, options.top_p),
        choose_device(options.device),
    )
    pretrained = open_pretrained(Sources(options.trust_remote_code).resolve(options.model))
    require(
        actor_class(pretrained) is not SelectorActor or pretrained.config.id2label == LABELS,
        f"{options.model} is an encoder that has not been trained to select words, so it cannot answer. "
        "Name a language model or a trained run.",
    )
    pretrained = replace(pretrained, quantize=options.quantize, device=device)
    names = ("max_new_tokens", "max_prompt_tokens", "prompt_template", "system_prompt", "chat")
    settings = {name: getattr(options, name) for name in names}
    actor = load_actor(pretrained, getattr(torch, options.dtype), **settings).to(device)
    if cut := sum(actor.encode(prompt).truncated for prompt in prompts):
        print(f"Prompts cut to {actor.prompt_limit} tokens (--max_prompt_tokens): {cut:,}.", file=sys.stderr)
    return respond(
        actor,
        prompts,
        sampling,
        num_samples=options.num_samples,
        greedy=greedy,
        seed=options.seed,
        batch_size=options.batch_size,
        places=places,
    )


def main(arguments: list[str]) -> None:
    parser = command_parser("generate", "Write each input row again, with a `response` added.")
    add_model_options(parser)
    source = parser.add_mutually_exclusive_group(required=True)
    source.add_argument("--input", help="a file of prompts")
    source.add_argument("--prompt", help="one prompt")
    parser.add_argument("--output", type=Path, help="a .jsonl file (default: print)")
    parser.add_argument("--greedy", action="store_true", help="take the likeliest token each time")
    add_sampling_options(parser, num_samples=1)
    add_read_options(parser)
    options = parser.parse_args(arguments[1:])
    require_distinct(options.input, options.output)

    prompts, rows = [options.prompt], [{"prompt": options.prompt}]
    if options.input is not None:
        reading = read_examples(options.input, read_options(options), keep_rows=True)
        print(reading.summary(), file=sys.stderr)
        prompts, rows = [example.prompt for example in reading.records], reading.originals
    answered = (
        (row, text) for row, texts in zip(rows, responses(options, prompts), strict=True) for text in texts
    )
    if options.input is None and options.output is None:
        for _, text in answered:
            print(printable(text))
    else:
        write_rows((_with_response(row, text) for row, text in answered), options.output)


def _with_response(row: dict, text: str) -> dict:
    """A response that the row came with is kept under another name."""
    return row | ({"original_response": row["response"]} if "response" in row else {}) | {"response": text}
