"""A run that all goes wrong for, restarted in a loop, beside an unbroken one. It exits with 1 if they differ.

The reward asks a mock service on loopback, which at random answers 503, hangs or drops the line. The run gets random
signals, each sent to one rank. Linux only.
"""

import argparse
import json
import os
import random
import signal
import socket
import subprocess
import sys
import threading
import time
from collections import Counter
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

ROOT = Path(__file__).parents[1]
sys.path.insert(0, str(ROOT))

import torch  # noqa: E402

from benchmarks.gpu.models import even_share, prompts_of, save_llama  # noqa: E402
from lit_rlhf.run.checkpoint import read_checkpoint  # noqa: E402
from lit_rlhf.training.sharded import read_shards  # noqa: E402

SIGNALS = (signal.SIGTERM, signal.SIGHUP, signal.SIGUSR1, signal.SIGINT, signal.SIGKILL)
USERS_CODE = """
import json, urllib.request
import lightning

def judge(completions, url):
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    return json.load(opener.open(url, json.dumps(completions).encode()))

class Witness(lightning.Callback):
    def on_train_batch_end(self, trainer, *_):
        if trainer.is_global_zero:
            with open("finished.txt", "a") as file:
                print(trainer.global_step, file=file)
"""


class Service(BaseHTTPRequestHandler):
    server: Any

    def do_POST(self) -> None:
        texts = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        failing = self.server.dice.random() < self.server.failures
        fault = self.server.dice.choice(("503", "hang", "dropped line")) if failing else "answer"
        self.server.seen[fault] += 1
        if fault == "503":
            self.send_error(503)
        elif fault == "hang":
            time.sleep(60)
        elif fault == "answer":
            self.send_response(200)
            self.end_headers()
            self.wfile.write(json.dumps(even_share(texts)).encode())

    def log_message(self, *_: Any) -> None:
        pass


def finished(folder: Path) -> list[int]:
    return list(map(int, (folder / "finished.txt").read_text().split()))


def launch(folder: Path, name: str, ranks: int, stop: signal.Signals | None, dice: random.Random) -> int:
    """Rank 0's exit status. One signal in five comes during the start-up, and the others some steps in."""
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        cluster = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": probe.getsockname()[1], "WORLD_SIZE": ranks}
    (folder / "finished.txt").write_text("")
    command = [
        sys.executable,
        ROOT / "cli.py",
        "fit",
        "--config=soak.yaml",
        "--ckpt_path=auto",
        f"--run_dir={name}",
    ]
    processes = []
    with (folder / "output.txt").open("w") as output:
        for rank in range(ranks):
            variables = {"OMP_NUM_THREADS": 1} | (cluster | {"LOCAL_RANK": rank} if ranks > 1 else {})
            environment = os.environ | {key: str(value) for key, value in variables.items()}
            processes.append(
                subprocess.Popen(command, cwd=folder, env=environment, stdout=output, stderr=output)
            )
    steps, pause = (
        (0, dice.uniform(1, 8)) if dice.random() < 0.2 else (dice.randint(1, 50), dice.uniform(0, 0.2))
    )
    while all(each.poll() is None for each in processes) and (stop is None or len(finished(folder)) < steps):
        time.sleep(0.01)
    if stop is not None:
        time.sleep(pause)
        dice.choice(processes).send_signal(stop)
    deadline = time.monotonic() + 30
    while any(each.poll() is None for each in processes) and time.monotonic() < deadline:
        # As a scheduler would, end the job of a rank that was lost, or that never joined the others.
        if any(each.returncode for each in processes) and (stop == signal.SIGKILL or not finished(folder)):
            deadline = min(deadline, time.monotonic() + 2)
        time.sleep(0.01)
    hung = [each for each in processes if each.poll() is None]
    for each in hung:
        each.kill()
    if hung and stop != signal.SIGKILL and finished(folder):
        sys.exit(f"A rank hung after {stop!r}.\n{(folder / 'output.txt').read_text()}")
    return processes[0].wait()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=300)
    parser.add_argument(
        "--strategy", choices=("auto", "ddp", "fsdp"), default="auto", help="the others take two ranks"
    )
    parser.add_argument("--failures", type=float, default=0.1, help="the share of requests that fail")
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    dice, ranks = random.Random(options.seed), 1 if options.strategy == "auto" else 2
    server: Any = ThreadingHTTPServer(("127.0.0.1", 0), Service)
    server.dice, server.seen, server.failures = random.Random(options.seed), Counter(), 0.0
    threading.Thread(target=server.serve_forever, daemon=True).start()

    with TemporaryDirectory() as temporary:
        folder = Path(temporary)
        (folder / "mine.py").write_text(USERS_CODE)
        (folder / "prompts.txt").write_text("\n".join(prompts_of(100, 6)))
        reward = {
            "reward": "mine.judge",
            "url": f"http://127.0.0.1:{server.server_port}",
            "timeout": 1,
            "retries": 1,
        }
        model = {
            "pretrained": save_llama("tiny", folder / "model"),
            "rewards": reward,
            "max_new_tokens": 4,
            "lr": 1e-3,
        }
        trainer = {
            "max_steps": options.steps,
            "accelerator": "cpu",
            "strategy": options.strategy,
            "devices": ranks,
        }
        config = {
            "val_every": 3,
            "save_every": 20,
            "write_report": False,
            "model": model | {"epochs": 2},
            "data": {"path": "prompts.txt", "batch_size": 8, "val_size": 8},
            "trainer": trainer
            | {"callbacks": [{"class_path": "mine.Witness"}, {"class_path": "RevertToBest"}]},
        }
        (folder / "soak.yaml").write_text(json.dumps(config))
        if launch(folder, "whole", ranks, None, dice):
            sys.exit((folder / "output.txt").read_text())

        server.failures, server.seen = options.failures, Counter()
        statuses: Counter[int] = Counter()
        repeated, reached, was_killed = Counter[bool](), 0, False
        while not statuses[0]:
            stop = dice.choice(SIGNALS)
            statuses[status := launch(folder, "broken", ranks, stop, dice)] += 1
            if steps := finished(folder):
                repeated[was_killed] += reached + 1 - steps[0]
                reached, was_killed = (
                    steps[-1],
                    status == -signal.SIGKILL or (ranks > 1 and stop == signal.SIGKILL),
                )
            print(f"status {status} at step {reached}", file=sys.stderr)
        same = True
        for name in ("last.ckpt", "best.ckpt"):
            one, other = (
                read_shards(read_checkpoint(folder / run / name), None)["state_dict"]
                for run in ("whole", "broken")
            )
            same &= all(torch.equal(one[key], other[key]) for key in one)
    print(f"{statuses.total()} launches, by exit status: {dict(statuses)}. Requests: {dict(server.seen)}.")
    print(f"Steps repeated: {repeated[True]} after SIGKILL, and {repeated[False]} otherwise.")
    print(
        f"The last and the best weights {'equal' if same else 'DIFFER FROM'} the unbroken run's, bit for bit."
    )
    sys.exit(not same or repeated[False] != 0)


if __name__ == "__main__":
    main()
