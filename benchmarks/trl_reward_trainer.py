"""TRL's side of reward_models.py: train with `RewardTrainer`, and write a test.jsonl as `fit` does.

It runs in TRL's environment, and takes its settings as one JSON object.
"""

import json
import sys
from pathlib import Path

import torch
from datasets import Dataset
from transformers import AutoTokenizer
from trl import RewardConfig, RewardTrainer

from benchmarks.command_line import read_rows, write_rows


def main(folder: str, train: str, test: str, backbone: str, **settings: float) -> None:
    tokenizer = AutoTokenizer.from_pretrained(backbone)

    def ids(prompt: str, response: str) -> list[int]:
        return tokenizer(prompt + response)["input_ids"]

    # As ids, since TRL would add an end token to text, and an encoder has none.
    pairs = [
        {
            "chosen_ids": ids(row["prompt"], row["responses"][row["best"]]),
            "rejected_ids": ids(row["prompt"], row["responses"][1 - row["best"]]),
        }
        for row in read_rows(Path(train))
    ]
    config = RewardConfig(
        folder,
        **settings,
        lr_scheduler_type="linear",
        model_init_kwargs={"dtype": "float32"},
        bf16=False,
        gradient_checkpointing=False,
        use_cpu=not torch.cuda.is_available(),
        save_strategy="no",
        report_to="none",
        disable_tqdm=True,
    )
    trainer = RewardTrainer(
        backbone, config, train_dataset=Dataset.from_list(pairs), processing_class=tokenizer
    )
    assert len(trainer.train_dataset) == len(pairs), "TRL dropped pairs, so the two sides' data differ."
    trainer.train()
    model = trainer.model.eval()

    @torch.no_grad()
    def reward(prompt: str, response: str) -> float:
        return float(model(torch.tensor([ids(prompt, response)], device=model.device)).logits)

    rows = [
        {"group": group, "prompt": row["prompt"], "response": text, "reward": reward(row["prompt"], text)}
        for group, row in enumerate(read_rows(Path(test)))
        for text in row["responses"]
    ]
    write_rows(Path(folder, "test.jsonl"), rows)


if __name__ == "__main__":
    main(**json.loads(sys.argv[1]))
