"""The SLURM example, against stand-ins for srun and scontrol."""

import os
import subprocess
from pathlib import Path

import pytest

from tests.cases import write_case
from tests.harness import cli_job, read_rows

SCRIPT = Path(__file__).parents[2] / "examples/slurm.sh"


@pytest.mark.parametrize(
    ("status", "requeues"), [(0, False), (2, False), (137, False), (138, True), (143, True)]
)
def test_it_requeues_only_a_run_that_was_told_to_stop(status, requeues, tmp_path):
    for name, body in (("srun", f"exit {status}"), ("scontrol", 'echo "$@" > asked')):
        Path(name).write_text(f"#!/bin/sh\n{body}\n")
        Path(name).chmod(0o755)
    variables = {"PATH": f"{tmp_path}:{os.environ['PATH']}", "SLURM_JOB_ID": "7"}
    assert subprocess.run(["bash", SCRIPT], env=variables).returncode == status
    assert (Path("asked").exists() and Path("asked").read_text() == "requeue 7\n") == requeues


def test_a_fresh_run_ignores_a_stray_hpc_checkpoint(model):
    Path("hpc_ckpt_1.ckpt").write_text("another run's")
    slurm = {
        "SLURM_NTASKS": 1,
        "SLURM_JOB_NAME": "job",
        "SLURM_NODEID": 0,
        "SLURM_LOCALID": 0,
        "SLURM_PROCID": 0,
    }
    fit = ["fit", "--config", write_case("supervised", model), "--run_dir", "run", "--trainer.max_steps", 1]
    cli_job("single", *fit, **slurm).succeed()
    assert [row["step"] for row in read_rows("run/metrics.jsonl")] == [0, 1]
