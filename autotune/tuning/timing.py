"""Device time by graph replay, so that host time is no part of it."""

import statistics
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import cache
from typing import Any, TypeVar

import cupy

from autotune.arithmetic import ceil_div
from autotune.tuning.protocol import Timing

Key = TypeVar("Key", bound=Hashable)
Launches = Sequence[Callable[[], object]]

ROTATED_L2S = 3  # so that no launch finds its inputs in L2
MAX_SETS = 256
GRAPH_US, MAX_REPEATS = 1000, 32  # launches are repeated until a graph is about this long
FINAL_ROUNDS = 7


def rotated(first: Any, bytes_moved: int, floor_us: float, l2_bytes: int) -> tuple[list[Any], list[Any]]:
    """A buffer and its copies, and then the one that each launch of a graph takes."""
    sets = min(ceil_div(ROTATED_L2S * l2_bytes, max(bytes_moved, 1)), MAX_SETS)
    buffers = [first, *(first.copy() for _ in range(sets - 1))]
    launches = min(GRAPH_US / max(floor_us, 1), MAX_REPEATS)
    return buffers, buffers * ceil_div(max(round(launches), 2), sets)


@cache
def stream() -> Any:
    """All work of this process's rigs runs on it: the default stream cannot be captured."""
    return cupy.cuda.Stream(non_blocking=True)


@contextmanager
def on_stream(with_torch: bool = False) -> Iterator[int]:
    with stream():
        if with_torch:
            import torch

            with torch.cuda.stream(torch.cuda.ExternalStream(stream().ptr)):
                yield stream().ptr
        else:
            yield stream().ptr


class Graph:
    """Launches that allocate through PyTorch need its capture, which gives them a pool of their own."""

    def __init__(self, launches: Launches, with_torch: bool = False) -> None:
        self.count, self.with_torch = len(launches), with_torch
        with on_stream(with_torch):
            if with_torch:
                import torch

                self._graph = torch.cuda.CUDAGraph()
                self._graph.capture_begin(capture_error_mode="relaxed")
            else:
                stream().begin_capture()
            try:
                # Results stay alive, so that they rotate through memory as the inputs do.
                self._kept = launches, [launch() for launch in launches]
            finally:
                if with_torch:
                    self._graph.capture_end()
                else:
                    self._graph = stream().end_capture()

    def time_us(self, replays: int = 2) -> float:
        """Of one launch. An untimed replay goes first, so that the timed ones are queued before they are due."""
        start, end = cupy.cuda.Event(), cupy.cuda.Event()
        replay = self._graph.replay if self.with_torch else self._graph.launch
        with on_stream(self.with_torch):
            replay()
            start.record()
            for _ in range(replays):
                replay()
            end.record()
        end.synchronize()
        return float(cupy.cuda.get_elapsed_time(start, end)) * 1000 / replays / self.count

    def trial_us(self, cutoff_us: float) -> float:
        time_us = self.time_us(1)
        return time_us if time_us > cutoff_us else self.time_us(3)


def interleaved(graphs: Mapping[Key, Graph], rounds: int) -> dict[Key, Timing]:
    """The chip's clock sinks as it warms, so contenders take turns, and each round starts with another."""
    times: dict[Key, list[float]] = {key: [] for key in graphs}
    keys = list(graphs)
    for first in range(rounds):
        for turn in range(len(keys)):
            key = keys[(first + turn) % len(keys)]
            times[key].append(graphs[key].time_us())
    quartiles = {key: statistics.quantiles(times[key], method="inclusive") for key in keys}
    return {key: Timing(round(median, 3), round(high - low, 3)) for key, (low, median, high) in quartiles.items()}
