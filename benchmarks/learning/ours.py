"""A run by our PPO or SCST."""

from typing import Any

from lightning import Callback, seed_everything

from benchmarks.learning.progress import Progress
from benchmarks.learning.task import Run
from benchmarks.trainer import bare_trainer
from benchmarks.workers import serve
from lit_rlhf import PPOPolicy, PromptDataModule, SCSTPolicy


def train(run: Run) -> dict[str, Any]:
    task, progress = run.task, Progress(run)

    class Validate(Callback):
        def on_report(self, trainer: Any, module: Any, report: Any) -> None:
            if not trainer.should_stop:
                trainer.should_stop = progress.stops_after(report.step, module.actor)

    seed_everything(run.seed, verbose=False)
    options = {
        "rewards": {"reward": "classifier", "model": task.classifier, "label": task.label, "reads": "joined"},
        "max_new_tokens": task.new_tokens,
        "num_samples": run.samples,
        "lr": run.lr,
        "kl_coef": run.kl_coef,
        **run.options,
    }
    module = (PPOPolicy if run.method == "ppo" else SCSTPolicy)(task.model, **options)
    rows = [{"prompt": prompt} for prompt in task.train]
    data = PromptDataModule(rows, batch_size=run.responses // run.samples, val_size=0)
    bare_trainer(run.steps, [Validate()]).fit(module, data)
    return progress.result()


if __name__ == "__main__":
    serve(lambda request: train(Run.from_json(request)))
