"""The arithmetic that an iteration cannot avoid, for a model of GPT-2's layout.

Only matrix products count, at 2 FLOPs a multiply-add. A shared prompt is read once, padding is free, the LM head
runs on responses alone, nothing is recomputed, and a backward pass costs two forward passes.
"""

import json
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from benchmarks.timing.workloads import Workload


@dataclass(frozen=True)
class Shape:
    layers: int
    width: int
    vocabulary: int

    @classmethod
    def of(cls, folder: str) -> "Shape":
        config = json.loads(Path(folder, "config.json").read_text())
        return cls(config["n_layer"], config["n_embd"], config["vocab_size"])

    def trunk(self, shared: int, continuations: Sequence[int]) -> int:
        """A forward pass over `shared` tokens, and continuations of them with these lengths."""
        spans = [range(shared), *(range(shared, shared + length) for length in continuations)]
        tokens = sum(map(len, spans))
        attended = sum(position + 1 for span in spans for position in span)
        return self.layers * (24 * self.width**2 * tokens + 4 * self.width * attended)

    def head(self, tokens: int) -> int:
        return 2 * self.width * self.vocabulary * tokens


def iteration_flops(workload: Workload, shape: Shape, iteration: int = 0) -> int:
    if workload.method == "reward":
        forward = 0
        for row in workload.batch_of(iteration):
            pair = [row["chosen_ids"], row["rejected_ids"]]
            differing = (place for place, (a, b) in enumerate(zip(*pair, strict=False)) if a != b)
            shared = next(differing, min(map(len, pair)))
            forward += shape.trunk(shared, [len(ids) - shared for ids in pair])
        return 3 * forward

    def trunk(length: int) -> int:
        return workload.batch * shape.trunk(workload.prompt_tokens, [length] * workload.samples)

    # A response's last token is read by the reward model alone.
    values = trunk(workload.new_tokens - 1)
    policy = values + shape.head(workload.batch * workload.samples * workload.new_tokens)
    training = 3 * workload.epochs
    total = policy * (2 + training)  # sampling, the reference, and the updates
    if workload.method != "rloo":
        total += trunk(workload.new_tokens)
    if workload.method == "ppo":
        total += values * (1 + training)
    return total
