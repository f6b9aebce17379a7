"""Calling the rewards on a batch, each with its timeout, its retries and its `on_error`."""

import inspect
import logging
import math
import time
from collections.abc import Mapping, Sequence
from concurrent.futures import Future
from copy import deepcopy
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch

from lit_rlhf.common import UserError, require
from lit_rlhf.records.rollout import DenseReward
from lit_rlhf.rewards import event_loop
from lit_rlhf.rewards.builtin import BuiltIn
from lit_rlhf.rewards.calling import Rows, accepted, blame, checked, is_async
from lit_rlhf.rewards.process_state import without_stray_alarm
from lit_rlhf.rewards.reward import Reward
from lit_rlhf.rewards.watchdog import TimedOut, Watchdog
from lit_rlhf.run.signals import Interrupted, stop_request

log = logging.getLogger("lit_rlhf")

FIRST_BACKOFF, LONGEST_BACKOFF = 0.5, 60.0  # seconds
_NOT_COPIED = ("trainer_state", "environments")


@dataclass
class Attempt:
    """One call of one reward. What a failed one has logged is dropped with it."""

    reward: Reward
    rows: Rows
    scores: list[float] = field(default_factory=list)  # NaN where there is none
    dense: dict[int, DenseReward] = field(default_factory=dict)
    failed: list[bool] = field(default_factory=list)
    error: UserError | None = None
    metrics: dict[str, list[float]] = field(default_factory=dict)
    extras: dict[str, list[Any]] = field(default_factory=dict)
    start: float = field(default_factory=time.monotonic)
    seconds: float = 0.0
    pending: "Future[tuple[Any, float]] | None" = None

    @property
    def deadline(self) -> float:
        return self.start + (self.reward.timeout or math.inf)

    def log_metric(self, name: str, value: float) -> None:
        self.metrics.setdefault(name, []).append(float(value))

    def log_extra(self, column: str, values: Sequence[Any]) -> None:
        count = len(self.rows.texts)
        require(len(values) == count, f"log_extra got {len(values)} values for {count} completions.")
        self.extras[column] = values.tolist() if hasattr(values, "tolist") else list(values)

    def begin(self, arguments: Mapping[str, Any], device: torch.device, watchdog: Watchdog) -> None:
        """A plain reward is done after this."""
        reward = self.reward
        data = {name: each for name, each in arguments.items() if name not in _NOT_COPIED}
        hooks = {"log_metric": self.log_metric, "log_extra": self.log_extra}
        # A function gets copies, so that it cannot change the data or what the next reward sees.
        given = data if isinstance(reward.function, BuiltIn) else deepcopy(accepted(reward, data))
        given |= accepted(
            reward, hooks | {name: arguments[name] for name in _NOT_COPIED if name in arguments}
        )
        with torch.no_grad(), torch.autocast(device.type, enabled=False), without_stray_alarm():
            result = self._wait(watchdog, partial(reward.function, **given))
        if inspect.iscoroutine(result):
            self.pending = event_loop.submit(result)
        else:
            self._end(result, time.monotonic())

    def collect(self, watchdog: Watchdog) -> None:
        if (pending := self.pending) is not None:
            outcome = pending.result() if pending.done() else self._wait(watchdog, pending.result)
            if not isinstance(outcome, tuple):
                pending.cancel()
                event_loop.replace_if_blocked()
            self._end(*(outcome if isinstance(outcome, tuple) else (outcome, time.monotonic())))

    def _wait(self, watchdog: Watchdog, function: Any) -> Any:
        try:
            return watchdog.call(self.reward.name, self.deadline, function)
        except (Interrupted, KeyboardInterrupt):
            raise
        except BaseException as error:
            return error

    def _end(self, result: Any, end: float) -> None:
        count, name = len(self.rows.texts), self.reward.name
        self.seconds, self.scores, self.failed = end - self.start, [math.nan] * count, [True] * count
        if isinstance(result, TimedOut):
            self.error = UserError(
                f"The reward {name} took longer than its timeout of {self.reward.timeout:g} s."
            )
        elif isinstance(result, BaseException):
            self.error = blame(f"The reward {name}", result)
        else:
            try:
                self.scores, self.dense, problems = checked(self.reward, result, self.rows)
                self.failed = [row in problems for row in range(count)]
                if getattr(self.reward.function, "none_is_missing", False):
                    self.failed = list(map(math.isnan, self.scores))
                self.error = next(map(UserError, problems.values()), None)
            except UserError as error:
                self.error = error
        if all(self.failed):
            self.metrics, self.extras = {}, {}


def attempt_all(
    rewards: Sequence[Reward],
    rows: Rows,
    arguments: Mapping[str, Any],
    device: torch.device,
    watchdog: Watchdog,
) -> list[list[Attempt]]:
    """Each reward's attempts, of which the last counts. `async` rewards run while the others do."""
    attempts: list[list[Attempt]] = [[] for _ in rewards]
    waiting = sorted(range(len(rewards)), key=lambda index: not is_async(rewards[index]))
    while True:
        try:
            for index in waiting:
                attempts[index].append(attempt := Attempt(rewards[index], rows))
                attempt.begin(arguments, device, watchdog)
                _stop_if_final(attempts[index])
            for index in waiting:
                attempts[index][-1].collect(watchdog)
                _stop_if_final(attempts[index])
        finally:
            for attempt in (each[-1] for each in attempts if each and each[-1].pending):
                attempt.pending.cancel()  # type: ignore[union-attr]
        waiting = [index for index in waiting if _may_retry(attempts[index])]
        if not waiting:
            return attempts
        tries = len(attempts[waiting[0]])
        pause = backoff(tries)
        for attempt in (attempts[index][-1] for index in waiting):
            cause = str(attempt.error).splitlines()[0]
            log.warning(f"{cause} (retry {tries} of {attempt.reward.retries}, in {pause:g} s)")
        watchdog.call(rewards[waiting[0]].name, math.inf, partial(time.sleep, pause))


def backoff(tries: int) -> float:
    """Seconds to wait after so many failures."""
    return min(FIRST_BACKOFF * 2 ** min(tries - 1, 20), LONGEST_BACKOFF)


def _may_retry(attempts: list[Attempt]) -> bool:
    return attempts[-1].error is not None and len(attempts) <= attempts[-1].reward.retries


def _stop_if_final(attempts: list[Attempt]) -> None:
    if (error := attempts[-1].error) is None:
        return
    if stop_request.number:  # the same signal may have ended its workers, and that must not shape the step
        raise Interrupted(128 + stop_request.number) from error
    if attempts[-1].reward.on_error == "stop" and not _may_retry(attempts):
        raise error
