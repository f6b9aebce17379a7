"""The four workloads, at the size for a CPU, for a GPU and for a quick trial."""

from dataclasses import dataclass
from functools import partial
from pathlib import Path

from transformers import AutoTokenizer

from benchmarks.timing.models import RandomGPT2, prepared
from benchmarks.timing.workloads import Workload, prompt_rows, ragged_pairs
from benchmarks.trl_environments import CACHE


@dataclass(frozen=True)
class Size:
    model: str | RandomGPT2
    prompts: int  # per PPO iteration. RLOO has as many responses, in groups of `samples`.
    samples: int
    prompt_tokens: int
    new_tokens: int
    pairs: int
    pair_prompt_tokens: int
    longest_response: int
    longest_real_pair: int


SIZES = {
    "cpu": Size("distilbert/distilgpt2", 32, 8, 16, 24, 16, 32, 128, 256),
    "gpu": Size(RandomGPT2(layers=12, width=768, vocabulary=50257), 64, 8, 64, 128, 32, 64, 256, 320),
    "tiny": Size(RandomGPT2(layers=2, width=64, vocabulary=512), 8, 4, 5, 6, 8, 4, 16, 256),
}


def make_workload(method: str, size: Size, iterations: int, cache: Path = CACHE) -> Workload:
    """`iterations` counts the warm-up."""
    policy, scorer = (str(prepared(size.model, role, cache)) for role in ("policy", "scorer"))
    tokenizer = AutoTokenizer.from_pretrained(scorer)
    workload = partial(Workload, method, policy, scorer)
    if method == "reward":
        pairs = ragged_pairs(
            tokenizer, iterations, size.pairs, size.pair_prompt_tokens, size.longest_response
        )
        return workload(pairs, size.pairs)
    batch = size.prompts // size.samples if method == "rloo" else size.prompts
    rows = prompt_rows(tokenizer, iterations * batch, size.prompt_tokens)
    plan = {"samples": size.samples} if method == "rloo" else {"epochs": 2, "minibatches": 2}
    return workload(rows, batch, size.prompt_tokens, size.new_tokens, **plan)  # type: ignore[arg-type]
