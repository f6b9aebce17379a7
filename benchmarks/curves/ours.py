"""A run by GRPOPolicy or DPOPolicy."""

import json
import sys
from pathlib import Path
from typing import Any

from lightning import Callback, seed_everything

from benchmarks.curves.task import ALPHA, BATCH, DPO, GRPO, RANK, RESPONSES, Row, Run, reward
from benchmarks.curves.watch import Watch
from benchmarks.trainer import bare_trainer
from benchmarks.workers import serve
from lit_rlhf import DPOPolicy, GRPOPolicy, LabelDataModule, PromptDataModule


def train(run: Run, folder: Path) -> list[dict[str, float]]:
    watch = Watch(run)
    sampled: dict[str, list[list[int]]] = {}

    def noting(prompts: list[list[Row]], completion_ids: list[list[int]], **rest: Any) -> list[float]:
        for prompt, ids in zip(prompts, completion_ids, strict=True):
            sampled.setdefault(prompt[-1]["content"], []).append(ids)
        return reward(**rest)

    class Watching(Callback):
        def on_report(self, trainer: Any, module: Any, report: Any) -> None:
            watch.after(report.step, module)

    seed_everything(run.seed, verbose=False)
    shared = {"lora": {"r": RANK, "alpha": ALPHA}, "schedule": "linear"}
    order = {"batch_size": BATCH[run.method], "val_size": 0, "shuffle": False}
    if run.method == "grpo":
        module = GRPOPolicy(run.model, rewards=noting, **shared, **GRPO)
        data = PromptDataModule(run.train, **order)
    else:
        module, data = DPOPolicy(run.model, **shared, **DPO), LabelDataModule(run.train, **order)
    bare_trainer(run.steps, [Watching()]).fit(module, data)
    (folder / RESPONSES).write_text(json.dumps(sampled))
    return watch.points()


if __name__ == "__main__":
    serve(lambda request: train(Run(**request), Path(sys.argv[1])))
