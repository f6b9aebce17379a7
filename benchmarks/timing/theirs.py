"""A workload through TRL's trainers. It runs in TRL's environment."""

from functools import partial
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


def _load(kind: Any, folder: str, workload: Workload, *, frozen: bool = False) -> Any:
    dtype = torch.bfloat16 if workload.bf16 and frozen else torch.float32
    model = kind.from_pretrained(folder, dtype=dtype).to(workload.device)
    model.config.use_cache = False  # for full passes. Generation has its own setting.
    return model


def _ppo(workload: Workload, settings: dict[str, Any]) -> tuple[Any, Any]:
    from trl.experimental.ppo import PPOConfig, PPOTrainer

    tokenizer = AutoTokenizer.from_pretrained(workload.policy, padding_side="left")
    policy, reference = (
        _load(AutoModelForCausalLM, workload.policy, workload, frozen=each) for each in (False, True)
    )
    reward, value = (
        _load(AutoModelForSequenceClassification, workload.scorer, workload, frozen=each)
        for each in (True, False)
    )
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

    policy = _load(AutoModelForCausalLM, workload.policy, workload)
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


def _grpo(workload: Workload, settings: dict[str, Any], meter: Meter) -> tuple[Any, Any]:
    from peft import LoraConfig
    from trl import GRPOConfig, GRPOTrainer

    policy = _load(AutoModelForCausalLM, workload.policy, workload, frozen=bool(workload.lora_rank))
    rows = workload.batch * workload.samples
    config = GRPOConfig(
        per_device_train_batch_size=workload.micro_batch or rows,
        gradient_accumulation_steps=rows // (workload.micro_batch or rows),
        num_generations=workload.samples,
        max_completion_length=workload.new_tokens,
        max_steps=workload.iterations,
        shuffle_dataset=False,
        disable_dropout=True,
        pad_to_multiple_of=None,
        generation_kwargs={"use_cache": True},
        **settings,
    )
    rank, data = workload.lora_rank, Dataset.from_list([{"prompt": row["prompt"]} for row in workload.rows])
    lora = LoraConfig(r=rank, lora_alpha=2 * rank, target_modules="all-linear") if rank else None
    return GRPOTrainer(policy, meter.reward, config, data, peft_config=lora), policy


def _pairs(workload: Workload, columns: tuple[str, ...]) -> tuple[Dataset, dict[str, Any]]:
    """With `micro_batch`, each batch is sorted by length and accumulated in parts, to spare padding."""
    micro_batch = workload.micro_batch or workload.batch
    pairs = [
        {name: pair[name] for name in columns}
        for iteration in range(workload.iterations)
        for pair in sorted(workload.batch_of(iteration), key=pair_length)
    ]
    return Dataset.from_list(pairs), {
        "per_device_train_batch_size": micro_batch,
        "gradient_accumulation_steps": workload.batch // micro_batch,
        "max_steps": workload.iterations,
        "train_sampling_strategy": "sequential",
        "pad_to_multiple_of": None,
    }


def _dpo(workload: Workload, settings: dict[str, Any]) -> tuple[Any, Any]:
    from trl import DPOConfig, DPOTrainer

    policy, reference = (
        _load(AutoModelForCausalLM, workload.policy, workload, frozen=each) for each in (False, True)
    )
    pairs, batching = _pairs(workload, ("prompt", "chosen", "rejected"))
    return DPOTrainer(policy, reference, DPOConfig(**batching, **settings), train_dataset=pairs), policy


def _reward(workload: Workload, settings: dict[str, Any]) -> tuple[Any, Any]:
    from trl import RewardConfig, RewardTrainer

    pairs, batching = _pairs(workload, ("chosen_ids", "rejected_ids"))
    model = _load(AutoModelForSequenceClassification, workload.scorer, workload)
    return RewardTrainer(model, RewardConfig(**batching, **settings), train_dataset=pairs), model


def run(workload: Workload) -> dict[str, Any]:
    meter = Meter(workload)
    torch.backends.cuda.enable_cudnn_sdp(False)  # as on our side: it would plan anew for each length

    class Laps(TrainerCallback):
        def on_step_end(self, *_: Any, **__: Any) -> None:
            meter.lap()

    def count(_: Any, arguments: tuple[Any, ...], named: dict[str, Any]) -> None:
        ids = arguments[0] if arguments else named["input_ids"]
        widths.add(ids.shape[1])
        meter.count(len(ids), named["attention_mask"] if torch.is_grad_enabled() else 0)

    widths: set[int] = set()  # of the inputs: decoding over a cache reads one token
    builders: dict[str, Any] = {"ppo": _ppo, "rloo": _rloo, "dpo": _dpo, "reward": _reward}
    build = builders.get(workload.method, partial(_grpo, meter=meter))
    with TemporaryDirectory() as folder:
        settings = fastest(folder, workload.device) | {"learning_rate": LR, "bf16": workload.bf16}
        trainer, model = build(workload, settings | workload.options)
        model.base_model.register_forward_pre_hook(count, with_kwargs=True)
        trainer.add_callback(Laps())
        trainer.train()
    has_cache = 1 in widths or workload.options.get("use_transformers_continuous_batching")
    if model.is_gradient_checkpointing or not (workload.method in ("reward", "dpo") or has_cache):
        raise SystemExit("TRL recomputed activations or generated without its cache, which is unfair to it.")
    return meter.result()


if __name__ == "__main__":
    serve(lambda request: run(Workload(**request)))
