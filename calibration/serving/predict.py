"""Replays a measured run the way its benchmark client drove it."""

import math
import os
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import lru_cache
from typing import Any, TypeVar

import numpy as np

from calibration.serving.runs import MOST_REQUESTS, BenchmarkRun, Load, Sent, figures
from planner.cost.profile import Cost
from planner.deployment import Deployment
from planner.engines import deploy
from planner.errors import InputError
from planner.replay import ClosedLoop, Replay, replay
from planner.trace.trace import NS, Prefixes, Trace

Pricing = Callable[[Deployment], Cost]
Found = TypeVar("Found")

ROUNDS = 10  # requests per client, in a closed loop with no recorded duration
UNTIMED_REQUESTS = 1000  # in an open loop with none
# A run of few requests is repeated with other lengths, so that their luck averages out.
ENOUGH_REQUESTS, MAX_REPEATS = 200, 8


def predict(run: BenchmarkRun, pricing: Pricing) -> dict[str, float]:
    """The run's figures as the planner predicts them."""
    try:
        if run.unmodelled:
            raise InputError(run.unmodelled)
        deployment = deploy(run.settings)
        cost = pricing(deployment)
        if isinstance(run.load, Sent):
            loop = ClosedLoop(run.load.clients) if run.load.clients else None
            result = replay(run.load.trace, deployment, cost, loop=loop)
            return _figures(result, run.load.counted, pooled=False)
        repeats: list[dict[str, float]] = []
        sent, random = 0, run.load.length_spread > 0 or run.load.arrival == "poisson"
        while not repeats or (random and sent < ENOUGH_REQUESTS and len(repeats) < MAX_REPEATS):
            count, found = _drive(run.load, deployment, cost, seed=len(repeats))
            sent += count
            repeats.append(found)
    except InputError as error:
        raise InputError(f"{run.name}: {error}") from error
    names = {name: None for found in repeats for name in found}
    return {name: float(np.mean([r[name] for r in repeats if name in r])) for name in names}


def predict_all(
    runs: Sequence[BenchmarkRun],
    pricing: Pricing,
    progress: Callable[[float], None] = lambda _: None,
) -> list[dict[str, float]]:
    return for_each(runs, lambda run: predict(run, pricing), progress)


def for_each(
    runs: Sequence[BenchmarkRun],
    work: Callable[[BenchmarkRun], Found],
    progress: Callable[[float], None],
) -> list[Found]:
    pool, found = ThreadPoolExecutor(os.cpu_count()), []
    try:
        for one in pool.map(work, runs):
            found.append(one)
            progress(len(found) / len(runs))
    finally:
        pool.shutdown(wait=False, cancel_futures=True)
    return found


def shortened(run: BenchmarkRun, requests: int) -> BenchmarkRun:
    """A run in steady state, cut to about so many requests. It then replays sooner."""
    load = run.load
    if not (isinstance(load, Load) and load.duration_s) or (run.saturated and load.rate_rps):
        return run
    rate = load.rate_rps or run.measured.get("throughput_rps", 1.0)
    duration = max(requests / rate, 30 * run.measured.get("e2e_mean_ms", math.inf) / 1e3)
    return replace(run, load=replace(load, duration_s=min(load.duration_s, duration)))


def _drive(
    load: Load, deployment: Deployment, cost: Cost, seed: int
) -> tuple[int, dict[str, float]]:
    loop = ClosedLoop(load.concurrency or 1) if load.arrival == "closed" else None
    cutoff = (load.duration_s or math.inf) * NS
    if loop:
        count = loop.clients * (2 if load.duration_s else ROUNDS)
    else:
        count = math.ceil((load.rate_rps or 0) * (load.duration_s or 0)) or UNTIMED_REQUESTS
    count = load.requests or count
    while True:
        if count > MOST_REQUESTS:
            raise InputError(f"it would send over {MOST_REQUESTS:,} requests. Check its duration.")
        result = replay(_requests(load, count, seed), deployment, cost, loop=loop)
        last = int(result.requests["arrival"][-1])
        if not (loop and load.duration_s and last < cutoff and result.completed.any()):
            break
        # Too few requests to keep the clients busy until the cut-off.
        count = loop.clients + math.ceil(
            1.1 * (count - loop.clients) * min(50, cutoff / (last + 1))
        )
    counted = np.flatnonzero(result.completed & (result.requests["last_token"] <= cutoff))
    seconds = load.duration_s or result.requests["last_token"].max() / NS
    return len(counted), _figures(result, counted) | {"throughput_rps": len(counted) / seconds}


def _figures(result: Replay, counted: Any, pooled: bool = True) -> dict[str, float]:
    if not result.completed.any():
        raise InputError("none of its requests fits the model's length and the KV cache.")
    counted = counted[result.completed[counted]]
    ttft, e2e = (result.latency_ms(metric)[counted] for metric in ("ttft", "e2e"))
    return figures(ttft, e2e, result.generated[counted], pooled)


@lru_cache(maxsize=32)
def _requests(load: Load, count: int, seed: int) -> Trace:
    prompt, output = (
        _lengths(nominal, load.length_spread, count, seed, stream)
        for stream, nominal in enumerate((load.prompt_tokens, load.output_tokens))
    )
    gaps = np.zeros(count)
    if load.rate_rps and load.arrival != "closed":
        random = np.random.default_rng(seed).exponential(size=count)
        gaps = (random / random.mean() if load.arrival == "poisson" else gaps + 1) / load.rate_rps
    arrival = ((np.cumsum(gaps) - gaps[0]) * NS).astype(np.int64)
    if not load.distinct_prompts:
        return Trace(arrival, prompt, output)
    ids = np.arange(count) % load.distinct_prompts
    return Trace(arrival, prompt[ids], output, prefixes=Prefixes(np.arange(count + 1), ids, 2**30))


def _lengths(nominal: int, spread: float, count: int, seed: int, stream: int) -> Any:
    """Uniform lengths, every 16 in a row covering the range. A longer list starts the same."""
    draws = np.random.default_rng((seed, stream)).random((-(-count // 16), 2, 16))
    uniform = ((draws[:, 0].argsort() + draws[:, 1]) / 16).ravel()[:count]
    return np.maximum(1, np.rint(nominal * (1 + spread * (2 * uniform - 1)))).astype(np.int32)
