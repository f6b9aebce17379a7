"""The options of `fit`, `validate` and `test` that belong to no class, for the parser and for its help."""

from typing import Any

# Each of our modules, and its data module.
MODULES = {
    "PPOPolicy": "PromptDataModule",
    "SCSTPolicy": "PromptDataModule",
    "SupervisedPolicy": "PromptDataModule",
    "RewardModel": "LabelDataModule",
}
DEFAULT_SEED = 0
TRAINER_DEFAULTS = {
    "logger": False,
    "enable_model_summary": False,
    "num_sanity_val_steps": 0,
    "inference_mode": False,
}
SET_BY_THE_PLAN = ("path", "name")  # of RunFolder's arguments. The others are options.


def run_options(module: str) -> dict[str, tuple[Any, Any, str]]:
    """Each option's type, default and description."""
    return {
        "module": (str, module, f"{', '.join(MODULES)} or a subclass's import path."),
        "run_dir": (str | None, None, "Default: the next free checkpoints/<config>/version_N."),
        "ckpt_path": (str | None, None, "A checkpoint, or last, best or auto (resume if possible)."),
        "val_every": (int, 50, "Iterations between validations."),
    }
