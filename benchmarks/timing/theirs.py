"""A workload through TRL's trainers. It runs in TRL's environment."""

from tempfile import TemporaryDirectory
from typing import Any

import torch
from datasets import Dataset
from transformers import (
    AutoModelForCausalLM,
    AutoModelForSequenceClassification,
    AutoTokenizer,
    TrainerCallback,
)

from benchmarks.timing.meter import Meter
from benchmarks.timing.workloads import LR, Workload, pair_length, text_hash
from benchmarks.trl_settings import fastest
from benchmarks.workers import serve


def _load(kind: Any, folder: str) -> Any:
    model = kind.from_pretrained(folder, dtype=torch.float32)
    model.config.use_cache = False  # for full passes. Generation has its own setting.
    return model


def _ppo(workload: Workload, settings: dict[str, Any]) -> tuple[Any, Any]:
    from trl.experimental.ppo import PPOConfig, PPOTrainer

    tokenizer = AutoTokenizer.from_pretrained(workload.policy, padding_side="left")
    policy, reference = (_load(AutoModelForCausalLM, workload.policy) for _ in range(2))
    reward, value = (_load(AutoModelForSequenceClassification, workload.scorer) for _ in range(2))
    policy.generation_config.use_cache = True
    config = PPOConfig(
        # With gradient accumulation, this trainer would skip the step of every minibatch but the last.
        per_device_train_batch_size=workload.batch,
        local_rollout_forward_batch_size=workload.batch,
        total_episodes=len(workload.rows),
        num_ppo_epochs=workload.epochs,
        num_mini_batches=workload.minibatches,
        response_length=workload.new_tokens,
        temperature=1.0,
        num_sample_generations=0,
        **settings,
    )
    data = Dataset.from_list([{"input_ids": tokenizer(row["prompt"])["input_ids"]} for row in workload.rows])
    return PPOTrainer(config, tokenizer, policy, reference, reward, data, value, eval_dataset=data), policy


def _rloo(workload: Workload, settings: dict[str, Any]) -> tuple[Any, Any]:
    from trl import RLOOConfig, RLOOTrainer

    policy = _load(AutoModelForCausalLM, workload.policy)
    config = RLOOConfig(
        per_device_train_batch_size=workload.batch * workload.samples,
        num_generations=workload.samples,
        max_completion_length=workload.new_tokens,
        max_steps=workload.iterations,
        disable_dropout=True,
        pad_to_multiple_of=None,
        generation_kwargs={"use_cache": True},
        **settings,
    )
    return RLOOTrainer(policy, text_hash, config, Dataset.from_list(workload.rows)), policy


def _reward(workload: Workload, settings: dict[str, Any]) -> tuple[Any, Any]:
    """The option `micro_batch` sorts each batch by length and accumulates over parts of it, to spare padding."""
    from trl import RewardConfig, RewardTrainer

    micro_batch = workload.options.get("micro_batch", workload.batch)
    pairs = [
        {name: pair[name] for name in ("chosen_ids", "rejected_ids")}
        for iteration in range(workload.iterations)
        for pair in sorted(workload.batch_of(iteration), key=pair_length)
    ]
    model = _load(AutoModelForSequenceClassification, workload.scorer)
    config = RewardConfig(
        per_device_train_batch_size=micro_batch,
        gradient_accumulation_steps=workload.batch // micro_batch,
        max_steps=workload.iterations,
        train_sampling_strategy="sequential",
        pad_to_multiple_of=None,
        **settings,
    )
    return RewardTrainer(model, config, train_dataset=Dataset.from_list(pairs)), model


def run(workload: Workload) -> dict[str, Any]:
    meter = Meter(workload)

    class Laps(TrainerCallback):
        def on_step_end(self, *_: Any, **__: Any) -> None:
            meter.lap()

    def count(_: Any, arguments: tuple[Any, ...], named: dict[str, Any]) -> None:
        ids = arguments[0] if arguments else named["input_ids"]
        widths.add(ids.shape[1])
        meter.count(len(ids), named["attention_mask"] if torch.is_grad_enabled() else 0)

    widths: set[int] = set()  # of the inputs: decoding over a cache reads one token
    build = {"ppo": _ppo, "rloo": _rloo, "reward": _reward}[workload.method]
    with TemporaryDirectory() as folder:
        trainer, model = build(workload, {**fastest(folder, workload.device), "learning_rate": LR})
        model.base_model.register_forward_pre_hook(count, with_kwargs=True)
        trainer.add_callback(Laps())
        trainer.train()
    if model.is_gradient_checkpointing or not (workload.method == "reward" or 1 in widths):
        raise SystemExit("TRL recomputed activations or generated without its cache, which is unfair to it.")
    return meter.result()


if __name__ == "__main__":
    serve(lambda request: run(Workload(**request)))
