"""A run by TRL's GRPOTrainer or DPOTrainer. It runs in TRL's environment."""

from functools import partial
from tempfile import TemporaryDirectory
from typing import Any

import torch
from datasets import Dataset
from peft import LoraConfig
from transformers import AutoModelForCausalLM, TrainerCallback

from benchmarks.curves.task import ALPHA, BATCH, DPO, GRPO, RANK, Row, Run, reward
from benchmarks.curves.watch import Watch
from benchmarks.trl_settings import fastest
from benchmarks.workers import serve


def _grpo(model: Any, settings: dict[str, Any], **parts: Any) -> Any:
    from trl import GRPOConfig, GRPOTrainer

    config = GRPOConfig(
        learning_rate=GRPO["lr"],
        temperature=GRPO["temperature"],
        num_generations=GRPO["num_samples"],
        max_completion_length=GRPO["max_new_tokens"],
        per_device_train_batch_size=GRPO["micro_batch_size"],
        gradient_accumulation_steps=BATCH["grpo"] * GRPO["num_samples"] // GRPO["micro_batch_size"],
        shuffle_dataset=False,
        generation_kwargs={"use_cache": True},
        **settings,
    )
    return GRPOTrainer(model, reward, config, **parts)


def _dpo(model: Any, settings: dict[str, Any], **parts: Any) -> Any:
    """Each batch comes sorted by length, so micro-batches of 2 hold little padding."""
    from trl import DPOConfig, DPOTrainer

    config = DPOConfig(
        learning_rate=DPO["lr"],
        beta=DPO["beta"],
        per_device_train_batch_size=2,
        gradient_accumulation_steps=BATCH["dpo"] // 2,
        train_sampling_strategy="sequential",
        **settings,
    )
    return DPOTrainer(model, args=config, **parts)


def _replay(responses: dict[str, list[list[int]]], prompts: list[list[Row]], trainer: Any) -> dict[str, Any]:
    ids = [responses[prompt[-1]["content"]].pop(0) for prompt in prompts]
    return {"prompt_ids": trainer._tokenize_prompts(prompts)[0], "completion_ids": ids, "logprobs": None}


def train(responses: dict[str, list[list[int]]] | None = None, **request: Any) -> list[dict[str, float]]:
    """Given `responses`, by question, GRPO trains on those and samples none."""
    watch = Watch(run := Run(**request))

    class Watching(TrainerCallback):
        def on_step_end(self, args: Any, state: Any, control: Any, model: Any, **_: Any) -> None:
            watch.after(state.global_step, model)

        on_train_begin = on_step_end

    model = AutoModelForCausalLM.from_pretrained(run.model, dtype=torch.float32)
    model.config.use_cache = False  # for full passes
    with TemporaryDirectory() as folder:
        settings = {"max_steps": run.steps, "seed": run.seed, "pad_to_multiple_of": None, **fastest(folder)}
        (_grpo if run.method == "grpo" else _dpo)(
            model,
            settings,
            train_dataset=Dataset.from_list(run.train),
            peft_config=LoraConfig(r=RANK, lora_alpha=ALPHA, target_modules="all-linear"),
            callbacks=[Watching()],
            **({"rollout_func": partial(_replay, responses)} if responses else {}),
        ).train()
    return watch.points()


if __name__ == "__main__":
    serve(lambda request: train(**request))
