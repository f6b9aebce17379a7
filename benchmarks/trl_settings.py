"""The settings that every TRL trainer here gets: fp32 like ours, and otherwise its fastest."""

from typing import Any

# For the environment of its process: what lit_rlhf.fast.allocator does by itself.
TUNED_ALLOCATOR = {"MALLOC_MMAP_MAX_": "0", "MALLOC_TRIM_THRESHOLD_": "2147483647"}


def fastest(output_dir: str, device: str = "cpu") -> dict[str, Any]:
    return {
        "output_dir": output_dir,
        "use_cpu": device == "cpu",
        "bf16": False,  # TRL turns it on by default
        "activation_checkpointing": False,  # and this
        "optim": "adamw_torch_fused",
        "report_to": "none",
        "save_strategy": "no",
        "logging_strategy": "no",
        "disable_tqdm": True,
        "dataloader_pin_memory": device != "cpu",
    }
