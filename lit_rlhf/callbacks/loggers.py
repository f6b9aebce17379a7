"""Lightning's wandb and TensorBoard loggers, made to live in a run's folder and to carry on after a resume."""

import json
import logging
import os
import secrets
import textwrap
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any, Literal

import yaml
from lightning.fabric.loggers.logger import _DummyExperiment
from lightning.pytorch.loggers import TensorBoardLogger, WandbLogger

from lit_rlhf.common import UserError, first_line, one_line, require_extra, write_text
from lit_rlhf.records import transcript

log = logging.getLogger("lit_rlhf")

_ID_FORMAT_VERSION = 1


class RunLogger:
    """A logger that writes nothing until `RunFolder` opens it, on rank 0.

    Lightning asks for a logger's experiment before the folder is chosen, and before a mistake can be refused.
    """

    _opened = False

    def open(self, folder: Path, step: int, config: str | None) -> None:
        """`step` is where the run starts or resumes, and `config` its resolved YAML, if it has one."""
        raise NotImplementedError

    def log_samples(self, rows: list[dict[str, Any]], step: int) -> None:
        """`rows` are as in samples.jsonl."""
        raise NotImplementedError

    @property
    def experiment(self) -> Any:
        return super().experiment if self._opened else _DummyExperiment()  # type: ignore[misc]

    def log_metrics(self, metrics: Mapping[str, float], step: int | None = None) -> None:
        if self._opened:
            super().log_metrics(metrics, step)  # type: ignore[misc]

    def log_hyperparams(self, *args: Any, **kwargs: Any) -> None:
        if self._opened:
            super().log_hyperparams(*args, **kwargs)  # type: ignore[misc]

    def log_graph(self, model: Any, input_array: Any = None) -> None:
        """The one call in which a logger sees the Trainer. It comes just after `open`."""
        if not self._opened and model.trainer.is_global_zero and model.trainer.state.fn == "fit":
            raise UserError(
                f"The logger {type(self).__name__} writes into a run's folder. Add RunFolder to the callbacks."
            )


class Wandb(RunLogger, WandbLogger):
    def __init__(
        self,
        project: str | None = None,
        *,
        name: str | None = None,
        entity: str | None = None,
        group: str | None = None,
        tags: list[str] | None = None,
        mode: Literal["online", "offline"] | None = None,
    ) -> None:
        """Logs the config, the metrics and a table of samples to Weights & Biases. It never asks for a login.

        Args:
            project: Default: WANDB_PROJECT, or lit-rlhf.
            name: Default: WANDB_NAME, or the end of the run folder's path.
            entity: The team or user.
            group: Groups runs in wandb.
            tags: The run's tags.
            mode: Default: WANDB_MODE, or online. Without a login it is offline, for `wandb sync` later.
        """
        require_extra("wandb", "The logger Wandb")
        project = project or os.environ.get("WANDB_PROJECT", "lit-rlhf")
        super().__init__(project=project, name=name, entity=entity, group=group, tags=tags)
        self._wandb_init["settings"] = {"quiet": True}  # its closing tables would bury our summary
        self._mode = mode

    def open(self, folder: Path, step: int, config: str | None) -> None:
        import wandb

        self._id, self._save_dir = _run_id(folder / "wandb" / "id.json"), str(folder)
        self._name = self._name or os.environ.get("WANDB_NAME") or "/".join(folder.resolve().parts[-2:])
        try:
            mode = self._mode or os.environ.get("WANDB_MODE") or "online"
            if mode == "online" and not wandb.login(prompt=False, verify=False):
                mode = "offline"
                log.info(
                    f"wandb has no login, so it logs offline. To upload: wandb sync {folder}/wandb/offline-*"
                )
            # Offline there is no server to resume from: each start is a folder of its own, with the same id.
            resume = "allow" if mode == "online" else None
            self._wandb_init.update(id=self._id, name=self._name, dir=str(folder), mode=mode, resume=resume)
            self._opened = True
            self.log_hyperparams(yaml.safe_load(config or "{}"))
        except wandb.Error as error:
            self._opened = False
            raise UserError(
                f"wandb could not start: {first_line(error)} Set WANDB_MODE=offline to go on."
            ) from error

    def log_samples(self, rows: list[dict[str, Any]], step: int) -> None:
        names = list(dict.fromkeys(name for row in rows for name in row["scores"]))
        columns = ["step", "split", "prompt", "response", "reward", *(f"reward/{name}" for name in names)]
        data = [
            [step, row["split"], transcript(row["prompt"]), row["response"], row["reward"]]
            + [row["scores"].get(name) for name in names]
            for row in rows
        ]
        self.log_table("samples", columns, data, step=step)

    def finalize(self, status: str) -> None:
        """Lightning leaves a wandb run open, and the next one in this process would then write into it."""
        if self._experiment is not None:
            self._experiment.finish(exit_code=int(status != "success"))
            self._experiment = None


def _run_id(file: Path) -> str:
    """Kept in the run's folder: a resume carries on the wandb run, and a branch into a new folder starts one."""
    with suppress(OSError, ValueError, KeyError, TypeError):
        return str(json.loads(file.read_text())["id"])
    run_id = os.environ.get("WANDB_RUN_ID") or secrets.token_hex(6)
    write_text(file, json.dumps({"format_version": _ID_FORMAT_VERSION, "id": run_id}) + "\n")
    return run_id


class TensorBoard(RunLogger, TensorBoardLogger):
    def __init__(self) -> None:
        """Logs the config, the metrics and samples to `tensorboard/` in the run's folder."""
        require_extra("tensorboard", "The logger TensorBoard")
        super().__init__("", name="", version="tensorboard", default_hp_metric=False)

    def open(self, folder: Path, step: int, config: str | None) -> None:
        self._root_dir, self._experiment, self._opened = str(folder), None, True
        # Hides what a killed run logged after its checkpoint.
        self._kwargs = {"purge_step": step + 1} if step else {}
        if config:
            self._log_text("config", config, step)

    def log_samples(self, rows: list[dict[str, Any]], step: int) -> None:
        for split in dict.fromkeys(row["split"] for row in rows):
            texts = [
                f"{one_line(transcript(row['prompt']), 1000)}\n"
                f"{row['reward']:z.3f}  {one_line(row['response'].strip(), 1000)}"
                for row in rows
                if row["split"] == split
            ]
            self._log_text(f"samples/{split}", "\n\n".join(texts), step)

    def _log_text(self, tag: str, text: str, step: int) -> None:
        """As a code block, since TensorBoard reads text as Markdown."""
        self.experiment.add_text(tag, textwrap.indent(text, "    "), step)

    def save(self) -> None:
        if self._opened:
            super().save()
