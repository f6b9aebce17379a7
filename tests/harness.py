"""Running modules in tests: in this process with a plain Trainer, or as ranks that can be killed."""

import json
import multiprocessing
import os
import shutil
import signal
import socket
import sys
import time
from contextlib import suppress
from itertools import cycle
from pathlib import Path

import lightning
import pytest
import torch
import yaml

from lit_rlhf import cli
from lit_rlhf.callbacks import ReportCallback, RunFolder
from lit_rlhf.run.checkpoint import read_checkpoint
from lit_rlhf.training.sharded import read_shards

_WORKER = int(os.environ.get("PYTEST_XDIST_WORKER", "gw0").removeprefix("gw"))
_PORTS = cycle(range(15_000 + 500 * (_WORKER % 32), 15_500 + 500 * (_WORKER % 32)))
# Ranks fork from a server that has paid for the imports once.
_CONTEXT = multiprocessing.get_context("forkserver")
_CONTEXT.set_forkserver_preload(["tests.preload"])


def slow(*values):
    """A case for `parametrize` that runs only with `-m slow`."""
    return pytest.param(*values, marks=pytest.mark.slow)


class Recorder(ReportCallback):
    def __init__(self):
        self.reports = []

    def on_report(self, trainer, module, report):
        self.reports.append(report)

    def series(self, name):
        return [report.metrics[name] for report in self.reports if name in report.metrics]


class Gradients(lightning.Callback):
    """The whole gradient of each optimizer step, before clipping."""

    def __init__(self):
        self.steps = []

    def on_before_optimizer_step(self, trainer, module, optimizer):
        grads = {name: each.grad for name, each in module.named_parameters() if each.grad is not None}
        self.steps.append({name: getattr(grad, "full_tensor", grad.clone)() for name, grad in grads.items()})


class Signaller(lightning.Callback):
    """Sends one rank a signal in the middle of the step that SIGNAL_AT names, as "step,signal,rank".

    At the same moment of the step that COPY_AT names, as "step,from,to", it copies what a kill would leave.
    """

    def on_before_backward(self, trainer, module, loss):
        step, *folders = os.environ.get("COPY_AT", "0").split(",")
        if trainer.global_step + 1 == int(step) and trainer.is_global_zero:
            del os.environ["COPY_AT"]
            shutil.copytree(*folders)
        step, number, rank = map(int, os.environ.get("SIGNAL_AT", "0,0,0").split(","))
        if (trainer.global_step + 1, trainer.global_rank) == (step, rank):
            del os.environ["SIGNAL_AT"]
            os.kill(os.getpid(), number)


class SaysOfGraphs(lightning.Callback):
    def on_train_end(self, trainer, module):
        print("decoded by graphs" if module.actor.has_graphs else "decoded without graphs")


def make_trainer(*callbacks, **options):
    quiet = {
        "logger": False,
        "enable_progress_bar": False,
        "enable_model_summary": False,
        "accelerator": "cpu",
    }
    saves = any(isinstance(each, lightning.pytorch.callbacks.Checkpoint) for each in callbacks)
    return lightning.Trainer(callbacks=list(callbacks), **{**quiet, "enable_checkpointing": saves, **options})


def kept_in(path, **options):
    """A run folder without the report, which takes longer to draw than a tiny run to train."""
    return RunFolder(path, write_report=False, **options)


def fit(module, data, *callbacks, ckpt_path=None, **options):
    """Train with a plain Trainer, and return the recorded reports."""
    recorder = Recorder()
    make_trainer(*callbacks, recorder, **options).fit(module, data, ckpt_path=ckpt_path)
    return recorder


def write_rows(path, rows):
    Path(path).write_text(
        "".join(json.dumps({"prompt": row} if isinstance(row, str) else row) + "\n" for row in rows)
    )
    return str(path)


def read_rows(path):
    return [json.loads(line) for line in Path(path).read_text().splitlines()]


def write_config(path, **config):
    Path(path).write_text(yaml.safe_dump(config))
    return str(path)


def run_cli(*arguments):
    cli.run([str(argument) for argument in arguments])


def cli_main(*arguments):
    """The whole program, exit status included."""
    sys.argv = ["lit-rlhf", *map(str, arguments)]
    cli.main()


def strategy_flags(strategy):
    return [] if strategy == "single" else ["--trainer.strategy", strategy, "--trainer.devices", 2]


def free_port():
    """Below the ports that the system hands to outgoing connections, one of which could take it first."""
    while True:
        with socket.socket() as probe, suppress(OSError):
            probe.bind(("127.0.0.1", port := next(_PORTS)))
            return port


def _rank_main(function, arguments, folder, environment, output):
    os.chdir(folder)
    os.environ.update(environment)
    with Path(output).open("w") as file:
        os.dup2(file.fileno(), 1)
        os.dup2(file.fileno(), 2)
    function(*arguments)


class Job:
    """`function(*arguments)` on `ranks` new processes, started the way a cluster starts them."""

    def __init__(self, function, *arguments, ranks=1, per_node=None, **environment):
        port = free_port()
        # CUDA does not survive a fork.
        context = multiprocessing.get_context("spawn") if "cuda" in arguments else _CONTEXT
        self.outputs = [Path.cwd() / f"rank{rank}-{port}.out" for rank in range(ranks)]
        self.processes = []
        for rank, output in enumerate(self.outputs):
            cluster = {
                "LOCAL_RANK": rank % (per_node or ranks),
                "NODE_RANK": rank // (per_node or ranks),
                "WORLD_SIZE": ranks,
                "MASTER_ADDR": "127.0.0.1",
                "MASTER_PORT": port,
            }
            if "NCCL_HOSTID" in environment:
                cluster["NCCL_HOSTID"] = f"node{rank}"
            variables = {
                name: str(value) for name, value in (environment | (cluster if ranks > 1 else {})).items()
            }
            self.processes.append(
                context.Process(target=_rank_main, args=(function, arguments, Path.cwd(), variables, output))
            )
            self.processes[-1].start()

    @property
    def running(self):
        return any(process.is_alive() for process in self.processes)

    def kill(self):
        for process in self.processes:
            if process.is_alive():
                process.kill()

    def wait(self, seconds=90):
        """Each rank's exit status. A rank that hangs fails the test."""
        deadline = time.monotonic() + seconds
        while self.running and time.monotonic() < deadline:
            if any(process.exitcode == -signal.SIGKILL for process in self.processes):
                self.kill()  # a scheduler takes down the whole job
            time.sleep(0.02)
        hung = self.running
        self.kill()
        assert not hung, f"A rank hung.\n{self.output}"
        return [process.exitcode for process in self.processes]

    def succeed(self):
        assert set(self.wait()) == {0}, self.output
        return self

    @property
    def output(self):
        return "\n".join(path.read_text() for path in self.outputs if path.exists())


def cli_job(strategy, *arguments, **environment):
    if "cuda" in arguments and strategy != "single" and torch.cuda.device_count() == 1:
        # NCCL lets two ranks share a GPU only if it takes them for two hosts. They then talk over loopback.
        flags = ["--trainer.strategy", strategy, "--trainer.devices", 1, "--trainer.num_nodes", 2]
        nccl = {"NCCL_HOSTID": "", "NCCL_SOCKET_IFNAME": "lo", "NCCL_IB_DISABLE": 1}
        return Job(cli_main, *arguments, *flags, ranks=2, per_node=1, **nccl, **environment)
    return Job(
        cli_main, *arguments, *strategy_flags(strategy), ranks=1 if strategy == "single" else 2, **environment
    )


def load(path):
    if Path(path).is_dir():
        return read_shards(read_checkpoint(path), None)
    return torch.load(path, weights_only=True, map_location="cpu")


def untimed(rows):
    return [
        {
            name: value
            for name, value in row.items()
            if not name.startswith(("time/", "failures/", "retries/"))
        }
        for row in rows
    ]


def assert_same_run(first, second):
    """Bit for bit: weights, optimizer moments, the best checkpoint, metrics (timings aside) and samples."""
    first, second = Path(first), Path(second)
    assert untimed(read_rows(first / "metrics.jsonl")) == untimed(read_rows(second / "metrics.jsonl"))
    assert read_rows(first / "samples.jsonl") == read_rows(second / "samples.jsonl")
    for name in ("last.ckpt", "best.ckpt"):
        one, other = load(first / name), load(second / name)
        assert one["global_step"] == other["global_step"]
        assert (
            one["lit_rlhf"]["models"]["model"]["settings"] == other["lit_rlhf"]["models"]["model"]["settings"]
        )
        torch.testing.assert_close(one["state_dict"], other["state_dict"], rtol=0, atol=0)
        moments = [each["optimizer_states"][0]["state"] for each in (one, other)]
        torch.testing.assert_close(*moments, rtol=0, atol=0)
    weights = [next(run.glob("export/*model.safetensors")).read_bytes() for run in (first, second)]
    assert weights[0] == weights[1]
