"""The settings that every TRL trainer here gets: fp32 like ours, and otherwise its fastest."""

from typing import Any

# For the environment of its process: what lit_rlhf.fast.allocator does by itself.
TUNED_ALLOCATOR = {"MALLOC_MMAP_MAX_": "0", "MALLOC_TRIM_THRESHOLD_": "2147483647"}
CONTINUOUS_BATCHING = {
    "use_transformers_continuous_batching": True,
    "transformers_continuous_batching_config": {"use_cuda_graph": True},
}


def fastest(output_dir: str, device: str = "cpu") -> dict[str, Any]:
    from transformers import TrainingArguments

    is_renamed = "activation_checkpointing" in TrainingArguments.__dataclass_fields__
    return {
        "output_dir": output_dir,
        "use_cpu": device == "cpu",
        "bf16": False,  # TRL turns it on by default
        "activation_checkpointing" if is_renamed else "gradient_checkpointing": False,  # and this
        "optim": "adamw_torch_fused",
        "report_to": "none",
        "save_strategy": "no",
        "logging_strategy": "no",
        "disable_tqdm": True,
        "dataloader_pin_memory": device != "cpu",
    }
