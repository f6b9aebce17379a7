"""Programs written for release 0.1, when a module's parts were its base classes.

Their names still work, their overrides are still called, and one that could not be called is refused by name.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from operator import attrgetter
from typing import Any, TypeVar

from lit_rlhf.common import delegated, require

M = TypeVar("M", bound=type)

_ATTRIBUTES = {
    **{name: f"learner.{name}" for name in ("lr", "schedule", "warmup_steps", "max_grad_norm")},
    **{name: f"learner.{name}" for name in ("optimizer_name", "optimizer_args")},
    **{name: f"collector.{name}" for name in ("mix", "no_stop_score")},
    "micro_batch_size": "batcher.size",
    "micro_batch_tokens": "batcher.tokens",
    "rollout_batch_size": "collector.batch_size",
    "panel": "collector.reward_set",
    "quantize": "loader.quantize",
    "weights_dtype": "dtypes.loaded",
    "configured_kl_coef": "kl_controller.initial",
    "kl_target": "kl_controller.target",
    "kl_horizon": "kl_controller.horizon",
}
# A module's method, and the part's that does its work.
_METHODS = {
    "optimize": ("learner", "step"),
    "record": ("progress", "record"),
    "phase": ("progress", "phase"),
    "replay": ("collector", "teacher_force"),
    "rescored": ("collector", "compute_logprobs"),
    "reference_logprobs": ("collector", "reference_logprobs"),
    "reward_scores": ("collector", "reward_scores"),
    "mixed": ("collector", "mix_scores"),
}
# What we no longer call, and where its work can be changed now.
_RETIRED = {
    **dict.fromkeys(("iteration", "_publish"), "training_step, on_train_batch_end or a callback's on_report"),
    **dict.fromkeys(("_set_rates", "_rate_of"), "lr_scale or configure_optimizers"),
    **dict.fromkeys(("_draw", "_sample"), "configure_sampler or roll_out"),
    **dict.fromkeys(("_metrics", "_samples", "_shape_metrics"), "record_rollout or evaluate"),
    **dict.fromkeys(("_for_training", "_shard"), "_build or configure_model"),
    **dict.fromkeys(("_micro_batches", "_each_row"), "optimize"),
    **dict.fromkeys(("panel", "reference", "total_steps", "steps_per_epoch"), "the options"),
}


def with_released_names(base: M) -> M:
    for name, path in _ATTRIBUTES.items():
        setattr(base, name, delegated(path))
    for name in _METHODS.keys() - vars(base).keys():
        setattr(base, name, property(partial(_parts_method, name)))
    base.iteration = _iteration  # type: ignore[attr-defined]
    return base


def _parts_method(name: str, module: Any) -> Any:
    part = getattr(module, _METHODS[name][0])
    return partial(getattr(type(part), _METHODS[name][1]), part)


@contextmanager
def _iteration(module: Any) -> Iterator[None]:
    """The loop now does all that this did, but for adapting β, which `conclude` did inside it."""
    yield
    report = module.report
    if "train/kl" in report.metrics and hasattr(module, "kl_controller"):
        module.kl_controller.update(
            report.metrics["train/kl"], sum(not each.greedy for each in report.samples)
        )


def honour_overrides(module: Any) -> None:
    """Make the parts call a subclass's version of their methods."""
    for kind in type(module).__mro__:
        if kind.__module__.startswith("lit_rlhf."):
            return
        for name in vars(kind).keys() & _RETIRED.keys():
            require(
                False,
                f"{kind.__name__} overrides {name}, which is no longer called. Use {_RETIRED[name]} instead.",
            )
        for name in vars(kind).keys() & _METHODS.keys():
            setattr(attrgetter(_METHODS[name][0])(module), _METHODS[name][1], getattr(module, name))
