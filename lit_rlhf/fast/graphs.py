"""Decoding by CUDA graphs. Launched one by one, a step's kernels take several times as long as they run."""

import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any, NamedTuple

import torch
from torch import Tensor

from lit_rlhf.fast.compiled import StaticStep, step
from lit_rlhf.fast.head import LinearHead
from lit_rlhf.fast.switch import Unfit

# With fewer rows a step is no faster, as it waits for the weights.
_MIN_ROWS = 32


class _Graph(NamedTuple):
    graph: torch.cuda.CUDAGraph
    inputs: Tensor  # [2, n], the tokens and their positions
    outputs: tuple[Tensor, Tensor]


class GraphedStep:
    """For one rollout, since a graph holds the addresses of the cache and of the weights' 16-bit casts.

    Capturing costs a few eager steps, and is done once for each power of two of live rows.
    """

    def __init__(self, head: LinearHead, *, on_trial: bool = False) -> None:
        self.head, self.on_trial = head, on_trial
        self.graphs: dict[tuple[int, int], _Graph] = {}

    @staticmethod
    def rounded(size: int) -> int:
        return size

    @staticmethod
    def rows(live: int, slots: int) -> int:
        return min(max(StaticStep.rounded(live), _MIN_ROWS), slots)

    def __call__(
        self, model: Any, cache: list[Tensor], tokens: Tensor, positions: Tensor
    ) -> tuple[Tensor, Tensor]:
        """The outputs hold until the next call."""
        key = len(tokens), cache[0].shape[2]  # a cache moves only when it grows
        if key not in self.graphs:
            self.graphs[key] = self._capture(model, cache, torch.stack([tokens, positions]))
        graph, inputs, outputs = self.graphs[key]
        torch.stack([tokens, positions], out=inputs)
        graph.replay()
        return outputs

    def _capture(self, model: Any, cache: list[Tensor], inputs: Tensor) -> _Graph:
        stream, keeper = _workplace(inputs.device)
        graph = torch.cuda.CUDAGraph()
        with _on(stream):
            if self.on_trial:  # a capture that fails can leave CUDA unusable
                with _never_waiting():
                    step(model, self.head, cache, *inputs)
            with _capturing(graph, keeper.pool()):
                return _Graph(graph, inputs, step(model, self.head, cache, *inputs))


@cache
def _workplace(device: torch.device) -> tuple[torch.cuda.Stream, torch.cuda.CUDAGraph]:
    """A stream to capture on, and a graph that keeps one pool of memory alive for all the others."""
    stream, keeper = torch.cuda.Stream(device), torch.cuda.CUDAGraph()
    with torch.inference_mode(False), _on(stream), _capturing(keeper, None):
        torch.zeros(1, device=device)
    return stream, keeper


@contextmanager
def _on(stream: torch.cuda.Stream) -> Iterator[None]:
    main = torch.cuda.current_stream(stream.device)
    stream.wait_stream(main)
    try:
        with torch.cuda.stream(stream):
            yield
    finally:
        main.wait_stream(stream)


@contextmanager
def _capturing(graph: torch.cuda.CUDAGraph, pool: Any) -> Iterator[None]:
    """`torch.cuda.graph` would also empty the allocator's cache, which the update then has to fill again."""
    graph.capture_begin(pool, capture_error_mode="thread_local")
    try:
        yield
    finally:
        graph.capture_end()


@contextmanager
def _never_waiting() -> Iterator[None]:
    before = torch.cuda.get_sync_debug_mode()
    with warnings.catch_warnings(action="ignore"):  # that the mode is a prototype
        torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    except RuntimeError as error:
        if "synchronizing CUDA operation" not in str(error):
            raise
        raise Unfit("its code waits for the GPU") from error
    finally:
        torch.cuda.set_sync_debug_mode(before)
