"""A run by GRPOPolicy or DPOPolicy."""

from typing import Any

from lightning import Callback, seed_everything

from benchmarks.curves.task import ALPHA, BATCH, DPO, GRPO, RANK, Run, reward
from benchmarks.curves.watch import Watch
from benchmarks.trainer import bare_trainer
from benchmarks.workers import serve
from lit_rlhf import DPOPolicy, GRPOPolicy, LabelDataModule, PromptDataModule


def train(run: Run) -> list[dict[str, float]]:
    watch = Watch(run)

    class Watching(Callback):
        def on_report(self, trainer: Any, module: Any, report: Any) -> None:
            watch.after(report.step, module)

    seed_everything(run.seed, verbose=False)
    shared = {"lora": {"r": RANK, "alpha": ALPHA}, "schedule": "linear"}
    order = {"batch_size": BATCH[run.method], "val_size": 0, "shuffle": False}
    if run.method == "grpo":
        module = GRPOPolicy(run.model, rewards=reward, **shared, **GRPO)
        data = PromptDataModule(run.train, **order)
    else:
        module, data = DPOPolicy(run.model, **shared, **DPO), LabelDataModule(run.train, **order)
    bare_trainer(run.steps, [Watching()]).fit(module, data)
    return watch.points()


if __name__ == "__main__":
    serve(lambda request: train(Run(**request)))
