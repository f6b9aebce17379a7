"""SIGKILL at seeded moments, half of them in the middle of a save. LIT_RLHF_KILLS sets how many a strategy."""

import os
import random
import time
from pathlib import Path

import pytest

from tests.cases import write_case
from tests.harness import assert_same_run, cli_job, slow

KILLS = int(os.environ.get("LIT_RLHF_KILLS", "2"))


def wait_for(path, job):
    while job.running and not path.exists():
        time.sleep(0.0005)


@pytest.mark.timeout(120 + 60 * KILLS)
@pytest.mark.parametrize("strategy", ["single", slow("ddp"), "fsdp"])
def test_a_run_killed_at_any_moment_ends_as_the_unbroken_one(strategy, model):
    fit = ["fit", "--config", write_case("ppo-causal", model), "--ckpt_path", "auto"]
    job = cli_job(strategy, *fit, "--run_dir", "whole")
    wait_for(Path("whole"), job)
    start = time.monotonic()
    wait_for(Path("whole/export"), job)
    duration = time.monotonic() - start
    job.succeed()

    rng, kills, torn = random.Random(strategy), 0, 0
    for attempt in range(10 * KILLS):
        folder, in_a_save = Path(f"run{attempt}"), kills % 2 == 0
        job = cli_job(strategy, *fit, "--run_dir", folder)
        wait_for(folder, job)
        time.sleep(rng.uniform(0, duration))
        if in_a_save:
            wait_for(folder / ".last.ckpt.partial", job)
        job.kill()
        if job.wait()[0] == 0 or (in_a_save and not (folder / ".last.ckpt.partial").exists()):
            continue  # too late
        kills, torn = kills + 1, torn + in_a_save
        cli_job(strategy, *fit, "--run_dir", folder).succeed()
        assert_same_run("whole", folder)
        if kills == KILLS:
            break
    assert (kills, torn) == (KILLS, (KILLS + 1) // 2)
