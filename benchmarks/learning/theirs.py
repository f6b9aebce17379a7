"""A run by TRL's RLOO. It runs in TRL's environment."""

from collections.abc import Callable
from tempfile import TemporaryDirectory
from typing import Any

import torch
from datasets import Dataset
from transformers import AutoModelForSequenceClassification, AutoTokenizer, TrainerCallback
from trl import RLOOConfig, RLOOTrainer

from benchmarks.learning.progress import Progress
from benchmarks.learning.task import Run, Task
from benchmarks.trl_settings import fastest
from benchmarks.workers import serve


def _reward(task: Task) -> Callable[..., list[float]]:
    tokenizer = AutoTokenizer.from_pretrained(task.classifier)
    model = AutoModelForSequenceClassification.from_pretrained(task.classifier, dtype=torch.float32)

    @torch.inference_mode()
    def probability(prompts: list[str], completions: list[str], **_: Any) -> list[float]:
        texts = [prompt + completion for prompt, completion in zip(prompts, completions, strict=True)]
        logits = model(**tokenizer(texts, padding=True, return_tensors="pt")).logits
        return logits.softmax(1)[:, model.config.label2id[task.label]].tolist()

    return probability


def _skip_padding(_: Any, arguments: Any, named: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
    """TRL pads prompts on the left and scores them with no positions. GPT-2's are absolute, so without these it
    would score other distributions than it sampled from, and learn worse than it can."""
    if named.get("position_ids") is None and named.get("past_key_values") is None:
        named = {**named, "position_ids": (named["attention_mask"].cumsum(1) - 1).clamp(min=0)}
    return arguments, named


def rloo_trainer(run: Run, folder: str, callback: TrainerCallback) -> Any:
    task = run.task
    settings = {
        **fastest(folder),
        "per_device_train_batch_size": run.responses,
        "num_generations": run.samples,
        "max_completion_length": task.new_tokens,
        "learning_rate": run.lr,
        "lr_scheduler_type": "constant",
        "beta": run.kl_coef,
        "max_steps": run.steps,
        "seed": run.seed,
        "disable_dropout": True,
        "generation_kwargs": {"use_cache": True},
        **run.options,
    }
    data = Dataset.from_dict({"prompt": task.train})
    trainer = RLOOTrainer(task.model, _reward(task), RLOOConfig(**settings), data, callbacks=[callback])
    for model in filter(None, (trainer.model, trainer.ref_model)):
        model.base_model.register_forward_pre_hook(_skip_padding, with_kwargs=True)
    return trainer


def train(run: Run) -> dict[str, Any]:
    progress = Progress(run)

    class Validate(TrainerCallback):
        def on_step_end(self, args: Any, state: Any, control: Any, model: Any, **_: Any) -> None:
            control.should_training_stop |= progress.stops_after(state.global_step, model)

        on_train_begin = on_step_end

    with TemporaryDirectory() as folder:
        rloo_trainer(run, folder, Validate()).train()
    return progress.result()


if __name__ == "__main__":
    serve(lambda request: train(Run.from_json(request)))
