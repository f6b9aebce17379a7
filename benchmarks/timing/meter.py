"""Timing iterations and counting their work, in the same way on every side."""

import re
import resource
import time
import zlib
from collections import Counter
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_post_hook

from benchmarks.timing.workloads import Workload


class Meter:
    """An iteration lasts from the end of the one before, so that no overhead of a trainer is left out."""

    def __init__(self, workload: Workload) -> None:
        self.device, self.warmup = workload.device, workload.warmup
        self.laps: list[dict[str, Any]] = []
        self._counts: Counter[str] = Counter()
        self._masks: list[Tensor] = []
        self._sampled: list[int] = []
        self._precisions: set[str] = set()
        self._hook = register_optimizer_step_post_hook(self._count_update)
        self._clock = time.perf_counter()

    def count(self, sequences: int, tokens: int | Tensor) -> None:
        """Call at each pass of the model that trains. `tokens` may be a mask, which is summed at the lap."""
        if torch.is_autocast_enabled(self.device):
            self._precisions.add("autocast")
        if torch.is_grad_enabled():
            self._counts["sequences"] += sequences
            if isinstance(tokens, Tensor):
                self._masks.append(tokens)
            else:
                self._counts["tokens"] += tokens

    def reward(self, completion_ids: list[list[int]], **_: Any) -> list[float]:
        """It costs nothing, notes the responses' lengths, and never ties: a row with no advantage could be skipped."""
        self._sampled += map(len, completion_ids)
        return [zlib.crc32(repr(each).encode()) / 2**32 for each in enumerate(completion_ids)]

    def _count_update(self, optimizer: Optimizer, *_: Any) -> None:
        self._counts["updates"] += 1
        self._precisions |= {
            str(group["params"][0].dtype) for group in optimizer.param_groups if group["params"]
        }

    def lap(self, **extra: Any) -> None:
        if self.device == "cuda":
            torch.cuda.synchronize()
        seconds = time.perf_counter() - self._clock
        self._counts["tokens"] += sum(int(mask.sum()) for mask in self._masks)
        memory = {"memory": resident("VmRSS"), "peak_memory": resident("VmHWM")}
        self.laps.append(
            {"seconds": seconds, "work": dict(self._counts), "sampled": self._sampled, **memory, **extra}
        )
        self._counts, self._masks, self._sampled, self._clock = Counter(), [], [], time.perf_counter()

    def result(self) -> dict[str, Any]:
        self._hook.remove()
        return {
            "laps": self.laps,
            "timed": self.laps[self.warmup :],
            "peak_memory": torch.cuda.max_memory_allocated() if self.device == "cuda" else resident("VmHWM"),
            "threads": torch.get_num_threads(),
            "precision": [*sorted(self._precisions), torch.get_float32_matmul_precision()],
        }


def resident(field: str) -> int:
    """Resident bytes. On Linux, `getrusage` would also count what the parent held when it forked."""
    status = Path("/proc/self/status")
    found = re.search(rf"{field}:\s*(\d+) kB", status.read_text()) if status.exists() else None
    return 1024 * int(found[1]) if found else resource.getrusage(resource.RUSAGE_SELF).ru_maxrss


def timed_seconds(result: dict[str, Any], tokens: float = 0) -> list[float]:
    """Where lengths are sampled, scaled to an iteration of so many sampled `tokens`."""
    return [lap["seconds"] * (tokens / sum(lap["sampled"]) if tokens else 1) for lap in result["timed"]]


def require_work(side: str, result: dict[str, Any], workload: Workload, threads: int) -> None:
    """End the program unless `side` did exactly the workload, in its precision and on these threads."""
    checks = [
        ("iterations", len(result["laps"]), workload.iterations),
        ("threads", result["threads"], threads),
        *([] if workload.bf16 else [("precision", result["precision"], ["torch.float32", "highest"])]),
        *(
            (f"iteration {i}", lap["work"], workload.work(i, lap["sampled"]))
            for i, lap in enumerate(result["laps"])
        ),
    ]
    for name, did, asked in checks:
        if did != asked:
            raise SystemExit(
                f"{side} did other work than {workload.method} asks. {name}: {did}, not {asked}."
            )
