"""The only place that calls a collective.

Work is shared in one way throughout: every rank knows the whole batch, does its share of the rows, and
then receives everyone's results. So statistics are plain one-process code, and count each row once.
"""

import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from datetime import timedelta
from functools import partial
from typing import Any, NamedTuple, TypeVar
from weakref import WeakKeyDictionary

import torch
import torch.distributed as dist
from torch import Tensor

from lit_rlhf.common import UserError
from lit_rlhf.run.signals import Interrupted

T = TypeVar("T")

_LONGEST_WAIT = timedelta(days=365)
_SECONDS_TO_BE_HEARD = 3.0
# Keys in the ranks' store: the signal that has ended a rank, and how many ranks know of it.
_SIGNAL, _HEARD = "lit_rlhf/signal", "lit_rlhf/heard"
_waiting_groups: WeakKeyDictionary[Any, Any] = WeakKeyDictionary()


class MicroBatch(NamedTuple):
    rows: list[int]
    real: bool  # False for a filler, which only keeps this rank's collectives in step with the others


def even_split(rows: Sequence[T], parts: int) -> list[list[T]]:
    """`parts` consecutive runs whose sizes differ by at most one, the larger first."""
    size, extra = divmod(len(rows), parts)
    edges = [part * size + min(part, extra) for part in range(parts + 1)]
    return [list(rows[edges[part] : edges[part + 1]]) for part in range(parts)]


def _attempt(work: Callable[[], T]) -> T | UserError | Interrupted:
    try:
        return work()
    except (UserError, Interrupted) as error:
        return error


def _unless_failed(outcomes: list[Any]) -> list[Any]:
    for kind in (UserError, Interrupted):
        for outcome in outcomes:
            if isinstance(outcome, kind):
                raise outcome
    return outcomes


def _waiting_group() -> Any:
    """Return the process group in which ranks wait for each other. All ranks make it in their first call.

    In the default group a wait of 30 minutes is fatal: NCCL kills the process, and nothing is saved. This one runs on
    the CPU and has no such limit, yet it fails at once when a rank dies.
    """
    if (world := dist.group.WORLD) not in _waiting_groups:
        _waiting_groups[world] = dist.new_group(backend="gloo", timeout=_LONGEST_WAIT)
    return _waiting_groups[world]


def _store() -> Any:
    return dist.group.WORLD.get_group_store()  # type: ignore[union-attr]


def announce_exit(number: int) -> None:
    """Tell the other ranks, if there are any, that this signal ends this process at once."""
    if not dist.is_initialized():
        return
    with suppress(RuntimeError):  # the store has gone with rank 0
        store, deadline = _store(), time.monotonic() + _SECONDS_TO_BE_HEARD
        store.set(_SIGNAL, str(number))
        store.add(_HEARD, 1)
        # The store lives in rank 0's process, which therefore stays until the others have read it.
        while (
            not dist.get_rank()
            and store.add(_HEARD, 0) < dist.get_world_size()
            and time.monotonic() < deadline
        ):
            time.sleep(0.02)


def _follow_announced_exit() -> None:
    """Raise `Interrupted` if a signal has ended another rank."""
    with suppress(RuntimeError):
        if dist.is_initialized() and (store := _store()).check([_SIGNAL]):
            number = int(store.get(_SIGNAL))
            with suppress(RuntimeError):  # rank 0 may leave before it answers
                store.add(_HEARD, 1)
            raise Interrupted(128 + number)


@contextmanager
def following_announced_exits() -> Iterator[None]:
    """Turn a collective's failure into the signal's own status, if a signal has ended the rank that it lost."""
    try:
        yield
    except RuntimeError:
        _follow_announced_exit()
        raise


@dataclass(frozen=True)
class Ranks:
    """This process's place among those that train together. Every rank must make the same calls."""

    rank: int = 0
    size: int = 1
    device: torch.device = field(default_factory=lambda: torch.device("cpu"))
    local_rank: int = 0  # on its node

    @property
    def store(self) -> Any:
        return _store()

    def share(self, rows: Sequence[T]) -> list[T]:
        return even_split(rows, self.size)[self.rank]

    def micro_batches(self, rows: Sequence[int], limit: int | None) -> list[MicroBatch]:
        """This rank's share of `rows` in pieces of at most `limit`. Every rank gets as many pieces."""
        largest_share = -(-len(rows) // self.size)
        count = -(-largest_share // (limit or largest_share))
        return [MicroBatch(piece or [rows[0]], bool(piece)) for piece in even_split(self.share(rows), count)]

    def within_tokens(
        self, rows: Sequence[int], lengths: Sequence[int], limit: int | None, tokens: int, *, sort: bool
    ) -> list[MicroBatch]:
        """As `micro_batches`, in pieces that hold at most `tokens` once padded. With `sort`, each is of like lengths.

        `lengths[row]` is a row's tokens. A row that is longer than the budget is a piece of its own.
        """
        plans = []
        for share in even_split(rows, self.size):
            pieces: list[list[int]] = []
            longest = 0
            for row in sorted(share, key=lambda row: -lengths[row]) if sort else share:
                longest = max(longest, lengths[row])
                if not pieces or len(pieces[-1]) == limit or (len(pieces[-1]) + 1) * longest > tokens:
                    pieces.append([])
                    longest = lengths[row]
                pieces[-1].append(row)
            plans.append(pieces)
        own = [MicroBatch(sorted(piece), True) for piece in plans[self.rank]]
        filler = MicroBatch([min(rows, key=lengths.__getitem__)], False)
        return own + [filler] * (max(map(len, plans)) - len(own))

    def gather(self, work: Callable[[], T], meanwhile: Callable[[], None] = lambda: None) -> list[T]:
        """Run `work` on every rank and return all results in rank order. A `UserError` on one is raised on all.

        Any other error ends this rank at once, and its launcher ends the rest: they may be in the middle of
        FSDP's collectives, where they would never hear of it. A rank waits for the others however long they
        take, and calls `meanwhile` as it does.
        """
        if self.size == 1:
            return [work()]
        outcomes: list[Any] = [None] * self.size
        group = _waiting_group()
        own = _attempt(work)
        # Poll, since Python runs no signal handler inside a blocking collective.
        arrival: Any = dist.all_reduce(torch.zeros(1), group=group, async_op=True)
        pause = 5e-5
        while not arrival.is_completed():
            time.sleep(pause := min(1.5 * pause, 0.02))
            if pause == 0.02:
                _follow_announced_exit()
                meanwhile()
        arrival.wait()
        dist.all_gather_object(outcomes, own, group=group)
        return _unless_failed(outcomes)

    def map(self, work: Callable[[list[int]], T], count: int, limit: int | None) -> list[T]:
        """Run `work` on micro-batches of `range(count)`, and return all ranks' results in row order."""
        return self.over(work, self.micro_batches(range(count), limit))

    def over(self, work: Callable[[list[int]], T], pieces: list[MicroBatch]) -> list[T]:
        """Run `work` on this rank's pieces, and return all ranks' results in rank order."""

        def own_results() -> list[T]:
            results = self.attempt_all(work, pieces)
            return [result for result, piece in zip(results, pieces, strict=True) if piece.real]

        return [result for results in self.gather(own_results) for result in results]

    @staticmethod
    def attempt_all(work: Callable[[list[int]], T], pieces: list[MicroBatch]) -> list[T]:
        """It goes on after a `UserError`, as the other ranks may need this one's shards for the rest."""
        return _unless_failed([_attempt(partial(work, piece.rows)) for piece in pieces])

    def on_first(self, work: Callable[[], T]) -> T:
        """Run `work` on rank 0 alone, and give every rank its result or its error."""
        return self.gather(lambda: [work()] if self.rank == 0 else [])[0][0]

    def sum(self, tensor: Tensor) -> Tensor:
        if self.size == 1:
            return tensor
        total = tensor.to(self.device, copy=True)
        dist.all_reduce(total)
        return total

    def on_node(self, work: Callable[[], T]) -> T:
        """Run `work` on each node's first rank alone, and give its result to that node's ranks."""
        return self.gather(lambda: [work()] if self.local_rank == 0 else [])[self.rank - self.local_rank][0]

    def merge(self, own: Tensor, rows: Sequence[int], shape: Sequence[int]) -> Tensor:
        """All ranks' rows as one tensor on the CPU. Each gives its `own` [n, …], which may be narrower than `shape`."""
        dtype = torch.uint8 if own.dtype == torch.bool else own.dtype
        whole = own.new_zeros(tuple(shape), dtype=dtype)
        place: Any = (torch.tensor(rows, dtype=torch.long), *map(slice, own.shape[1:]))
        whole[place] = own.to(dtype)
        return self.sum(whole).cpu().to(own.dtype)

    def broadcast(self, tensor: Tensor) -> None:
        """Give it rank 0's value, in place."""
        if self.size > 1:
            dist.broadcast(shared := tensor.to(self.device), 0)
            tensor.copy_(shared)

    def any(self, flag: bool) -> bool:
        """Return whether any rank's flag is set, however long the others take to give theirs."""
        if self.size == 1:
            return flag
        dist.all_reduce(count := torch.tensor(int(flag)), group=_waiting_group())
        return bool(count)


def ranks_of(trainer: Any) -> Ranks:
    return Ranks(trainer.global_rank, trainer.world_size, trainer.strategy.root_device, trainer.local_rank)
