"""What both sides are given: the rows in their order, the rewards and the settings."""

import re
from dataclasses import dataclass
from typing import Any

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
RANK, ALPHA = 8, 16
# Those of configs/grpo.yaml and configs/dpo.yaml. The learning rate falls linearly to 0.
GRPO = {"lr": 1e-3, "temperature": 0.8, "num_samples": 8, "max_new_tokens": 56, "micro_batch_size": 16}
DPO = {"lr": 5e-4, "beta": 0.1, "max_prompt_tokens": 256, "max_new_tokens": 256, "micro_batch_size": 4}
BATCH = {"grpo": 4, "dpo": 8}

RESPONSES = "responses.json"  # the token ids that our GRPO run sampled, by question

Row = dict[str, Any]


@dataclass(frozen=True)
class Run:
    method: str  # grpo or dpo
    seed: int
    steps: int
    val_every: int
    train: list[Row]
    held_out: list[Row]
    model: str = MODEL


def problem(row: Row) -> Row:
    question = f'{row["question"]} Reply with "The answer is" and the number.'
    messages = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": question}]
    return {"prompt": messages, "answer": row["answer"]}


def pair(prompt: str, chosen: str, rejected: str) -> Row:
    replies = {"chosen": chosen, "rejected": rejected}
    return {"prompt": [{"role": "user", "content": prompt}]} | {
        name: [{"role": "assistant", "content": text}] for name, text in replies.items()
    }


def reward(completions: list[list[Row]], answer: list[str], **_: Any) -> list[float]:
    """Half for a last number that is right, and half for the format."""
    texts = [completion[0]["content"].strip() for completion in completions]
    return [
        ((re.findall(r"\d+", text)[-1:] == [right]) + bool(re.search(r"The answer is:? \d+\.?$", text))) / 2
        for text, right in zip(texts, answer, strict=True)
    ]
