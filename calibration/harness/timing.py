"""Three clocks, and the warm-up, repeats and retries that turn one into a measurement."""

import statistics
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from itertools import pairwise
from typing import NamedTuple

import torch

Job = Callable[[], object]
Stopwatch = Callable[[int], list[float]]  # runs a job so many times; milliseconds for each
Clock = Callable[[Job], AbstractContextManager[Stopwatch]]

ROUND_MS = 30
LOAD_MS = 200  # a server never pauses, so its GPU runs at the clock that its power limit allows
FEWEST_REPEATS, MOST_REPEATS = 3, 15
ROUNDS = 3


class Timing(NamedTuple):
    ms: float  # the median
    spread: float  # the interquartile range, over the median
    repeats: int


def measure(
    clock: Clock, job: Job, noise: float, deadline: float = float("inf"), load_ms: float = 0
) -> Timing:
    """Time a job after a warm-up. While the spread exceeds `noise`, try again; keep the calmest.

    The job first runs without a pause for `load_ms`.
    """
    with clock(job) as stopwatch:
        warm_up_ms = max(stopwatch(1)[0], 0.1)
        if loaded := int(load_ms / warm_up_ms):
            stopwatch(loaded)
        repeats = min(max(FEWEST_REPEATS, int(ROUND_MS / warm_up_ms)), MOST_REPEATS)
        rounds: list[tuple[float, float]] = []
        while len(rounds) < ROUNDS:
            low, median, high = statistics.quantiles(stopwatch(repeats), method="inclusive")
            rounds.append(((high - low) / median, median))
            if rounds[-1][0] <= noise or time.monotonic() > deadline:
                break
    spread, median = min(rounds)
    return Timing(median, spread, repeats * len(rounds))


@contextmanager
def wall_clock(job: Job) -> Iterator[Stopwatch]:
    def once() -> float:
        start = time.perf_counter()
        job()
        return (time.perf_counter() - start) * 1e3

    yield lambda repeats: [once() for _ in range(repeats)]


@contextmanager
def event_clock(job: Job) -> Iterator[Stopwatch]:
    """Device time between CUDA events. It includes any wait for the host to launch kernels."""

    def stopwatch(repeats: int) -> list[float]:
        events = [torch.cuda.Event(enable_timing=True) for _ in range(repeats + 1)]
        for event in events:  # the first run is not timed: it lets the host get ahead
            job()
            event.record()
        torch.cuda.synchronize()
        return [start.elapsed_time(end) for start, end in pairwise(events)]

    yield stopwatch


@contextmanager
def graph_clock(job: Job) -> Iterator[Stopwatch]:
    """Device time of CUDA-graph replays, which leaves the host out."""
    graph, stream = torch.cuda.CUDAGraph(), _side_stream()
    stream.wait_stream(torch.cuda.current_stream())
    try:
        # The outer context restores the stream, which `torch.cuda.graph` does not if it fails.
        with torch.cuda.stream(stream):
            job()  # compiling, autotuning and cuBLAS's workspace must not happen during capture
            # NCCL's watchdog thread polls events, which the global mode would take as an error.
            with torch.cuda.graph(graph, stream=stream, capture_error_mode="thread_local"):
                job()
        with event_clock(graph.replay) as stopwatch:
            yield stopwatch
    finally:
        graph.reset()


_streams: list[torch.cuda.Stream] = []


def _side_stream() -> torch.cuda.Stream:
    """Always the same one, since cuBLAS keeps a workspace for every stream it has seen."""
    if not _streams:
        _streams.append(torch.cuda.Stream())
    return _streams[0]
