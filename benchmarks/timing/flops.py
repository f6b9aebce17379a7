"""The arithmetic that an iteration cannot avoid, for a model of GPT-2's or Llama's layout.

Only matrix products count, at 2 FLOPs a multiply-add. A shared prompt is read once, padding is free, the LM head
runs on responses alone, nothing is recomputed, and a backward pass costs two forward passes, or under LoRA one.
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
    layer_weights: int | None = None  # default: GPT-2's
    tower: int = 0  # the FLOPs of encoding one image

    @classmethod
    def of(cls, folder: str) -> "Shape":
        config = json.loads(Path(folder, "config.json").read_text())
        if "n_layer" in config:
            return cls(config["n_layer"], config["n_embd"], config["vocab_size"])
        tower, config = _tower(config.get("vision_config")), config.get("text_config", config)
        width, keys = config["hidden_size"], config["num_key_value_heads"] * config["head_dim"]
        weights = width * (2 * width + 2 * keys + 3 * config["intermediate_size"])
        return cls(config["num_hidden_layers"], width, config["vocab_size"], weights, tower)

    def trunk(self, shared: int, continuations: Sequence[int]) -> int:
        """A forward pass over `shared` tokens, and continuations of them with these lengths."""
        spans = [range(shared), *(range(shared, shared + length) for length in continuations)]
        tokens = sum(map(len, spans))
        attended = sum(position + 1 for span in spans for position in span)
        return self.layers * (
            2 * (self.layer_weights or 12 * self.width**2) * tokens + 4 * self.width * attended
        )

    def head(self, tokens: int) -> int:
        return 2 * self.width * self.vocabulary * tokens


def _tower(config: dict[str, int] | None) -> int:
    """A vision transformer's forward pass over one tile."""
    if config is None:
        return 0
    patches, width = (config["image_size"] // config["patch_size"]) ** 2, config["hidden_size"]
    weights = width * (4 * width + 2 * config["intermediate_size"])
    return config["num_hidden_layers"] * patches * (2 * weights + 4 * width * patches)


def iteration_flops(workload: Workload, shape: Shape, iteration: int = 0, sampled: Sequence[int] = ()) -> int:
    """`sampled` has the responses' lengths, where the policy chooses them."""
    rows, k = workload.batch_of(iteration), workload.samples

    def over_sampled(model: Shape) -> int:
        return model.head(sum(sampled)) + sum(
            model.trunk(len(row["prompt_ids"]), [n - 1 for n in sampled[index * k : (index + 1) * k]])
            for index, row in enumerate(rows)
        )

    if workload.method in ("grpo", "distill"):
        teaching = over_sampled(Shape.of(workload.teacher)) if workload.teacher else 0
        return over_sampled(shape) * (3 if workload.lora_rank else 4) + teaching + shape.tower * len(rows)
    if workload.method == "kto":
        prompts = [len(row["prompt_ids"]) for row in rows]
        responses = [len(row["whole_ids"]) - prompt for row, prompt in zip(rows, prompts, strict=True)]
        head, rotated = shape.head(sum(responses) + len(rows)), responses[-1:] + responses[:-1]
        trained = head + sum(shape.trunk(n, [own]) for n, own in zip(prompts, responses, strict=True))
        both = 2 * head + sum(
            shape.trunk(n, pair) for n, *pair in zip(prompts, responses, rotated, strict=True)
        )
        # The backward pass, and each model's pass over matched and mismatched rows.
        return 2 * trained + 2 * both
    if workload.method in ("reward", "dpo"):
        forward = 0
        for row in rows:
            pair = [row["chosen_ids"], row["rejected_ids"]]
            differing = (place for place, (a, b) in enumerate(zip(*pair, strict=False)) if a != b)
            shared = next(differing, min(map(len, pair)))
            forward += shape.trunk(shared, [len(ids) - shared for ids in pair])
            if workload.method == "dpo":
                forward += shape.head(sum(len(ids) + 1 - len(row["prompt_ids"]) for ids in pair))
        return forward * (4 if workload.method == "dpo" else 3)  # with the reference's pass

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
