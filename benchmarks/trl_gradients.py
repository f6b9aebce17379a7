"""Our gradients beside those of TRL's GRPOTrainer and DPOTrainer, on the same model and tokens.

GRPO makes two updates on one rollout, so that the second has ratios other than 1. TRL is handed the responses that we
sampled, and does all the rest itself. It exits with 1 if a gradient is off by more than 1e-4 of its norm.
"""

import sys
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

import torch
from torch.optim.optimizer import register_optimizer_step_pre_hook

from benchmarks.trl_environments import trl_python
from benchmarks.trl_settings import fastest
from benchmarks.workers import call, serve

_PROMPTS, _K, _TOKENS, _LR = ["the film was", "so", "a very good plot and the film"], 4, 8, 0.05
_PAIRS = [
    {"prompt": prompt, "chosen": chosen, "rejected": rejected}
    for prompt, chosen, rejected in zip(
        _PROMPTS, (" good", " very good .", " is"), (" so bad", " a", " bad bad a"), strict=True
    )
]
# name: (our options, TRL's)
CASES: dict[str, tuple[dict[str, Any], dict[str, Any]]] = {
    **{kind: ({"loss_type": kind},) * 2 for kind in ("dapo", "grpo", "dr_grpo", "cispo", "sapo")},
    "GSPO": ({"loss_type": "grpo", "importance_sampling_level": "sequence"},) * 2,
    "clip-higher": ({"clip_range": 0.05, "clip_range_high": 0.1}, {"epsilon": 0.05, "epsilon_high": 0.1}),
    **{f"scale_rewards {scale}": ({"scale_rewards": scale},) * 2 for scale in ("batch", "none")},
    "masked": ({"mask_truncated_completions": True},) * 2,
    "KL": ({"kl_coef": 0.5}, {"beta": 0.5}),
    "KL, uncorrected": (
        {"kl_coef": 0.5, "kl_bias_correction": False},
        {"beta": 0.5, "use_bias_correction_kl": False},
    ),
    "DPO sigmoid": ({}, {}),
    "DPO ipo": ({"loss_type": "ipo"}, {"loss_type": ["ipo"]}),
    "DPO with SFT": ({"sft_coef": 0.5}, {"loss_type": ["sigmoid", "sft"], "loss_weights": [1.0, 0.5]}),
    "DPO simpo, no margin": ({"loss_type": "simpo", "margin": 0.0}, {"loss_type": ["sigmoid_norm"]}),
}


def reward(completion_ids: list[list[int]], **_: Any) -> list[float]:
    return [float(sum(ids) % 5) for ids in completion_ids]


def gradients_of(train: Any) -> list[list[float]]:
    found = []

    def note(optimizer: Any, *_: Any) -> None:
        weights = [each for group in optimizer.param_groups for each in group["params"]]
        found.append(torch.cat([each.grad.to_dense().flatten() for each in weights]).tolist())

    with register_optimizer_step_pre_hook(note):
        train()
    return found


def ours(name: str, folder: str) -> tuple[list[list[float]], dict[str, list[list[int]]]]:
    from benchmarks.trainer import bare_trainer
    from lit_rlhf import DPOPolicy, GRPOPolicy, LabelDataModule, PromptDataModule

    options = {
        "optimizer": "sgd",
        "lr": _LR,
        "max_grad_norm": None,
        "max_new_tokens": _TOKENS,
        **CASES[name][0],
    }
    sampled: dict[str, list[list[int]]] = {}

    def noting(prompts: list[str], completion_ids: list[list[int]]) -> list[float]:
        for prompt, ids in zip(prompts, completion_ids, strict=True):
            sampled.setdefault(prompt, []).append(ids)
        return reward(completion_ids)

    if name.startswith("DPO"):
        module, data, steps = DPOPolicy(folder, **options), LabelDataModule(_PAIRS, val_size=0), 2
    else:
        module = GRPOPolicy(folder, rewards=noting, num_samples=_K, epochs=2, **options)
        data, steps = PromptDataModule(_PROMPTS, val_size=0), 1
    return gradients_of(lambda: bare_trainer(steps, [], "cpu").fit(module, data)), sampled


def theirs(request: dict[str, Any]) -> dict[str, list[list[float]]]:
    return {name: _trl(name, request["folder"], sampled) for name, sampled in request["sampled"].items()}


def _trl(name: str, folder: str, sampled: dict[str, list[list[int]]]) -> list[list[float]]:
    import transformers
    import trl
    from datasets import Dataset

    model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    settings = fastest(f"{folder}/trl") | {
        "max_steps": 2,
        "max_grad_norm": 0.0,
        "lr_scheduler_type": "constant",
    }
    parts = {"processing_class": tokenizer, "optimizers": (torch.optim.SGD(model.parameters(), _LR), None)}
    if name.startswith("DPO"):
        config = trl.DPOConfig(per_device_train_batch_size=len(_PAIRS), **settings, **CASES[name][1])
        trainer = trl.DPOTrainer(model, args=config, train_dataset=Dataset.from_list(_PAIRS), **parts)
        if "simpo" in name:  # with a reference of zeros, its length-normalised loss is SimPO's
            trainer.precompute_ref_logps, inner = True, trainer._compute_loss
            zeros = dict.fromkeys(("ref_chosen_logps", "ref_rejected_logps"), torch.zeros(len(_PAIRS)))
            trainer._compute_loss = lambda model, inputs, *rest: inner(model, {**inputs, **zeros}, *rest)
        return gradients_of(trainer.train)

    def rollout(prompts: list[str], _: Any) -> dict[str, Any]:
        waiting = {prompt: iter(rows) for prompt, rows in sampled.items()}
        ids = [next(waiting[prompt]) for prompt in prompts]
        return {"prompt_ids": tokenizer(prompts)["input_ids"], "completion_ids": ids, "logprobs": None}

    sizes = {
        "per_device_train_batch_size": len(_PROMPTS) * _K,
        "num_generations": _K,
        "max_completion_length": _TOKENS,
    }
    config = trl.GRPOConfig(num_iterations=2, **sizes, **settings, **CASES[name][1])
    data = Dataset.from_list([{"prompt": prompt} for prompt in _PROMPTS])
    return gradients_of(trl.GRPOTrainer(model, reward, config, data, rollout_func=rollout, **parts).train)


def main() -> None:
    from lit_rlhf.cli.quiet import quieten
    from tests import tiny

    quieten()
    with TemporaryDirectory() as temporary:
        folder = tiny.save_model(temporary, "llama")
        found = {name: ours(name, folder) for name in CASES}
        request = {"folder": folder, "sampled": {name: sampled for name, (_, sampled) in found.items()}}
        expected = call("benchmarks.trl_gradients", request, 1, trl_python())
    worst = 0.0
    for name, (gradients, _) in found.items():
        own, other = torch.tensor(gradients), torch.tensor(expected[name])
        gaps = ((own - other).norm(dim=1) / other.norm(dim=1)).tolist()
        worst = max(worst, *gaps)
        print(f"{name:<24}" + "  ".join(f"update {number}: {gap:.1e}" for number, gap in enumerate(gaps, 1)))
    sys.exit(not worst <= 1e-4)


if __name__ == "__main__":
    serve(theirs) if len(sys.argv) > 1 and Path(sys.argv[1]).is_dir() else main()
