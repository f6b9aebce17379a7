"""What runs on the simulated device, each in a process of its own. Results go to `found.pt`."""

import logging

import lightning
import torch

import lit_rlhf
from lit_rlhf import callbacks
from lit_rlhf.common import import_object
from lit_rlhf.fast import compiled
from lit_rlhf.models.actor import Sampling
from tests import tiny
from tests.harness import fit, kept_in


def _parts(config):
    def callback(spec):
        kind = getattr(callbacks, spec["class_path"], None) or import_object(spec["class_path"])
        return kind(**spec.get("init_args", {}))

    module = getattr(lit_rlhf, config["module"])(**config["model"], val_every=2)
    return (
        module,
        getattr(lit_rlhf, module.data_module)(**config["data"]),
        *map(callback, config["trainer"]["callbacks"]),
    )


def train_and_resume(config, precision, steps):
    from tests.devices import simulated

    def run(name, steps, resume=None, **options):
        options = options or simulated.trainer_options(precision)
        return fit(
            *_parts(config),
            callbacks.Console(),
            kept_in(name, keep_every=1),
            max_steps=steps,
            ckpt_path=resume,
            enable_progress_bar=True,
            **options,
        )

    runs = [run("whole", steps), run("rest", steps, f"whole/step_{steps - 1}.ckpt")]
    if precision == "32-true":  # in 16 bits, rounding soon changes a sample
        runs.append(run("cpu", steps, precision=precision))
    torch.save([each.series("train/loss") for each in runs], "found.pt")


class _Waits(lightning.Callback):
    def __init__(self, counter):
        self.counter = counter

    def on_train_batch_start(self, *_):
        self.counter.clear()

    def on_train_batch_end(self, *_):
        self.counted = dict(self.counter)


def waits(cases):
    """Those of the second iteration, for each (module, starting model, options)."""
    from tests.devices import simulated

    found = []
    for name, folder, options in cases:
        module, watcher = getattr(lit_rlhf, name)(folder, **options), _Waits(simulated.WAITS)
        module.build()
        if name == "RewardModel":
            data = lit_rlhf.LabelDataModule(tiny.labels(16), batch_size=8, val_size=0)
        else:
            data = lit_rlhf.PromptDataModule(tiny.demonstrations(16), batch_size=8, val_size=0)
            module.actor.end_tokens = module.actor.end_tokens * (name == "SupervisedPolicy")
        fit(module, data, watcher, max_steps=2, **simulated.trainer_options())
        found.append(watcher.counted)
    torch.save(found, "found.pt")


def on_a_device_of(size, folder):
    """The tokens of the largest pass of each kind, what the run said, and where it leaves the model."""
    from tests.devices import simulated

    def note(_, args, kwargs):
        layout, (rows, width) = type(kwargs.get("layout")).__name__, kwargs["input_ids"].shape
        kind = (
            "update"
            if torch.is_grad_enabled()
            else "generate"
            if layout in ("Prefill", "Step")
            else "scoring"
        )
        largest[kind] = max(largest.get(kind, 0), rows * (40 if layout == "Step" else width))

    simulated.PROPERTIES.total_memory, largest = size, {}
    logging.basicConfig(level=logging.INFO)
    module = lit_rlhf.PPOPolicy(
        folder, rewards=tiny.noise, max_new_tokens=32, epochs=1, recompute_logprobs=True
    )
    module.build()
    module.actor.end_tokens = []
    module.actor.model.register_forward_pre_hook(note, with_kwargs=True)
    prompts = [f"{prompt} {'so ' * 8}".split()[:8] for prompt in tiny.prompts(64)]
    data = lit_rlhf.PromptDataModule([" ".join(each) for each in prompts], batch_size=64, val_size=0)
    run = fit(module, data, max_steps=1, **simulated.trainer_options())
    texts = module.generate(["the"])
    torch.save((largest, run.series("train/loss"), module.actor.model.device.type, texts), "found.pt")


def static_steps(folder):
    """The waits inside each static step, and the largest gap between its log-probabilities and a full pass's."""
    from tests.devices import simulated

    def counted(*arguments):
        before = simulated.WAITS.total()
        output = compiled.step(*arguments)
        waits.append(simulated.WAITS.total() - before)
        return output

    (module := lit_rlhf.GRPOPolicy(folder, lora=True, max_new_tokens=20)).build()
    actor, waits = module.actor.to(simulated.DEVICE), []
    actor.static_step = compiled.StaticStep(actor.fused_head, counted)
    rollout = actor.sample([actor.encode(text) for text in tiny.prompts(9)], range(9), Sampling(slots=3))
    torch.save(
        (waits, float((actor(rollout).logprobs.detach().cpu() - rollout.old_logprobs).abs().max())),
        "found.pt",
    )
