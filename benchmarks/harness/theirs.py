"""TRL's trainer for a `Training`, in our precision and otherwise at its fastest. It runs in TRL's environment."""

from collections.abc import Callable, Sequence
from tempfile import TemporaryDirectory
from typing import Any
from unittest.mock import patch

import torch
import trl
from datasets import Dataset, Image
from transformers import (
    AutoModelForCausalLM,
    AutoModelForImageTextToText,
    AutoModelForSequenceClassification,
    AutoTokenizer,
    TrainerCallback,
    TrainingArguments,
    set_seed,
)

from benchmarks.harness.settings import AfterStep, Row, Training, given


class TRLTrainer:
    """`trainer` is TRL's own object, and `model` the network that it trains, without peft's wrapper."""

    def __init__(self, training: Training, rows: Sequence[Row], reward: Any) -> None:
        self.training, self.rows, self.reward = training, list(rows), reward
        self.has_images = "image" in self.rows[0]
        self._folder = TemporaryDirectory()
        torch.backends.cuda.enable_cudnn_sdp(False)  # as on our side: it would plan anew for each length
        if training.method == "reward":
            set_seed(training.seed or 0)  # for a new head
            self.model = self._load(AutoModelForSequenceClassification, training.model, num_labels=1)
        else:
            kind = AutoModelForImageTextToText if self.has_images else AutoModelForCausalLM
            self.model = self._load(kind, training.model, frozen=bool(training.lora_rank))
        builders = {
            "ppo": self._ppo,
            "distill": self._distill,
            "dpo": self._dpo_or_kto,
            "kto": self._dpo_or_kto,
            "reward": self._reward_model,
        }
        self.trainer = builders.get(training.method, self._grpo_or_rloo)()

    def train(self, after_step: AfterStep | None = None) -> None:
        model = self.model

        class Following(TrainerCallback):
            def on_step_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
                control.should_training_stop |= bool(after_step and after_step(state.global_step, model))

            on_train_begin = on_step_end

        self.trainer.add_callback(Following())
        with self._folder:
            self.trainer.train()

    def _ppo(self) -> Any:
        from trl.experimental.ppo import PPOConfig, PPOTrainer

        training, scorer = self.training, self.reward["model"]
        tokenizer = AutoTokenizer.from_pretrained(training.model, padding_side="left")
        reference = self._load(AutoModelForCausalLM, training.model, frozen=True)
        reward = self._load(AutoModelForSequenceClassification, scorer, frozen=True)
        critic = self._load(AutoModelForSequenceClassification, scorer)
        self.model.generation_config.use_cache = True
        config = self._config(
            PPOConfig,
            # With gradient accumulation, this trainer would skip the step of every minibatch but the last.
            per_device_train_batch_size=training.batch,
            local_rollout_forward_batch_size=training.batch,
            total_episodes=training.steps * training.batch,
            response_length=training.new_tokens,
            temperature=training.temperature or 1.0,
            num_sample_generations=0,
            **given(
                num_ppo_epochs=training.epochs,
                num_mini_batches=training.minibatches,
                kl_coef=training.kl_coef,
            ),
        )
        data = Dataset.from_list([{"input_ids": tokenizer(row["prompt"])["input_ids"]} for row in self.rows])
        return PPOTrainer(config, tokenizer, self.model, reference, reward, data, critic, eval_dataset=data)

    def _grpo_or_rloo(self) -> Any:
        training, name = self.training, self.training.method.upper()
        config = self._config(
            getattr(trl, f"{name}Config"),
            **self._batching(),
            num_generations=training.samples,
            max_completion_length=training.new_tokens,
            shuffle_dataset=training.shuffle,
            disable_dropout=True,
            generation_kwargs={"use_cache": True},
            **given(temperature=training.temperature, beta=training.kl_coef, num_iterations=training.epochs),
        )
        reward = self.reward if callable(self.reward) else _classifier(self.reward)
        data = Dataset.from_list(self.rows)
        data = data.cast_column("image", Image()) if self.has_images else data
        return getattr(trl, f"{name}Trainer")(self.model, reward, config, data, peft_config=self._lora())

    def _distill(self) -> Any:
        training = self.training
        teacher = self._load(AutoModelForCausalLM, str(training.teacher), frozen=True)
        config = self._config(
            trl.DistillationConfig,
            **self._batching(),
            max_completion_length=training.new_tokens,
            shuffle_dataset=training.shuffle,
            disable_dropout=True,
            generation_kwargs={"use_cache": True},
            **given(temperature=training.temperature),
        )
        data = Dataset.from_list(self.rows)
        return trl.DistillationTrainer(self.model, teacher, config, data, peft_config=self._lora())

    def _dpo_or_kto(self) -> Any:
        reference, name = None, self.training.method.upper()
        if not self.training.lora_rank:
            reference = self._load(AutoModelForCausalLM, self.training.model, frozen=True)
        config = self._config(getattr(trl, f"{name}Config"), **self._batching())
        kind, data = getattr(trl, f"{name}Trainer"), Dataset.from_list(self.rows)
        # KTO's trainer has no option to keep the order.
        with patch.object(Dataset, "shuffle", lambda rows, **_: rows):
            return kind(self.model, reference, config, train_dataset=data, peft_config=self._lora())

    def _reward_model(self) -> Any:
        config = self._config(trl.RewardConfig, **self._batching())
        return trl.RewardTrainer(self.model, config, train_dataset=Dataset.from_list(self.rows))

    def _load(self, kind: Any, name: str, *, frozen: bool = False, **options: Any) -> Any:
        dtype = torch.bfloat16 if self.training.bf16 and frozen else torch.float32
        model = kind.from_pretrained(name, dtype=dtype, **options).to(self.training.device)
        model.config.use_cache = False  # for full passes. Generation has its own setting.
        return model

    def _lora(self) -> Any:
        if not (rank := self.training.lora_rank):
            return None
        from peft import LoraConfig

        # The tower is frozen, as ours is.
        targets = r".*text_model.*_proj" if self.has_images else "all-linear"
        return LoraConfig(r=rank, lora_alpha=2 * rank, target_modules=targets)

    def _batching(self) -> dict[str, Any]:
        """The sizes of the steps, for every trainer but PPO's. TRL counts each pass over a rollout as a step."""
        training = self.training
        rows = training.batch * training.samples
        settings: dict[str, Any] = {
            "per_device_train_batch_size": training.micro_batch or rows,
            "gradient_accumulation_steps": rows // (training.micro_batch or rows),
            "max_steps": training.steps * (training.epochs or 1),
            "pad_to_multiple_of": None,
        }
        if training.on_labels and not training.shuffle:
            settings["train_sampling_strategy"] = "sequential"
        return settings

    def _config(self, kind: Any, **settings: Any) -> Any:
        training = self.training
        is_renamed = "activation_checkpointing" in TrainingArguments.__dataclass_fields__
        shared = {
            "output_dir": self._folder.name,
            "learning_rate": training.lr,
            "use_cpu": training.device == "cpu",
            "bf16": training.bf16,  # TRL turns it on by default
            "activation_checkpointing" if is_renamed else "gradient_checkpointing": False,  # and this
            "optim": "adamw_torch_fused",
            "report_to": "none",
            "save_strategy": "no",
            "logging_strategy": "no",
            "disable_tqdm": True,
            "dataloader_pin_memory": training.device != "cpu",
            **given(lr_scheduler_type=training.schedule, seed=training.seed),
        }
        return kind(**shared | settings | training.options)


def _classifier(options: dict[str, Any]) -> Callable[..., list[float]]:
    """Our reward `classifier` on prompt and response as one text, written with transformers alone."""
    tokenizer = AutoTokenizer.from_pretrained(options["model"])
    model = AutoModelForSequenceClassification.from_pretrained(options["model"], dtype=torch.float32)

    @torch.inference_mode()
    def probability(prompts: list[str], completions: list[str], **_: Any) -> list[float]:
        texts = [prompt + completion for prompt, completion in zip(prompts, completions, strict=True)]
        logits = model(**tokenizer(texts, padding=True, return_tensors="pt")).logits
        return logits.softmax(1)[:, model.config.label2id[options["label"]]].tolist()

    return probability
