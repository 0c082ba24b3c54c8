"""Generated workloads in the terms of the recorded cases, and running them on the engine."""

from dataclasses import replace
from pathlib import Path

import numpy as np
from hypothesis import strategies as st

from planner.catalog.flat import FlatModel, Window
from planner.catalog.models import find_model
from planner.cost.profile import Cost
from planner.cost.step import StepCost
from planner.engines import deploy
from planner.replay import replay
from planner.trace.trace import Prefixes, Sessions, Trace
from tests.simulator.reference import Request

STEP_COST = "base_ms=5,token_ms=0.02,context_ms=0.00004"
COST = Cost.given(StepCost.parse(STEP_COST))
RENAMED = {"policy": "scheduling_policy", "num_gpu_blocks": "num_gpu_blocks_override"}


EXPERTS = find_model("mixtral-8x7b")
RECURRENT = find_model(
    str(Path(__file__).parents[1] / "cases/vllm-more/07_recurrent_state/model.json")
)


def windowed(tokens, layers):
    """A model of 32 layers, so many of them with a sliding window."""
    window = Window(tokens, layers, 8, 128)
    return FlatModel("m", 32, 4096, 32, 8, 128, 14336, 128256, 131072, window=window).model()


def settings_of(config):
    notes = ("description", "seed", "tokens_per_hash")
    return {RENAMED.get(key, key): value for key, value in config.items() if key not in notes}


def draw_workload(seed):
    """A small engine under pressure, with settings that vLLM accepts and requests that fit."""
    rng = np.random.default_rng(seed)

    def pick(*choices):
        return choices[rng.integers(len(choices))]

    size, length, chunked = pick(1, 2, 4, 16), pick(24, 64, 200), pick(True, True, False)
    budget = pick(3, 8, 20, 64, 400) if chunked else length + pick(0, 50)
    config = {
        "max_num_seqs": min(budget, pick(1, 3, 8, 64, 64)),
        "max_num_batched_tokens": budget,
        "max_model_len": length,
        "block_size": size,
        "num_gpu_blocks": 1 + int(-(-length // size) * pick(1, 1.3, 2, 3, 20)),
        "enable_chunked_prefill": chunked,
        "long_prefill_token_threshold": pick(0, 0, 1, 5, 16) if chunked else 0,
        "policy": pick("fcfs", "priority"),
        "enable_prefix_caching": pick(True, True, False),
        "scheduler_reserve_full_isl": pick(True, False),
        "watermark": pick(0.0, 0.0, 0.2),
        "async_scheduling": pick(True, False),
        "tokens_per_hash": pick(1, 3, 4, 16, 32),
    }
    requests, now, gap = [], 0, pick(2_000, 30_000, 300_000)
    for number in rng.permutation(rng.integers(1, 30)):
        now += 1_000 * int(rng.exponential(gap)) * pick(0, 1, 1, 1)
        prompt = int(rng.integers(1, pick(length // 4, length)))
        hashes = rng.random(-(-prompt // config["tokens_per_hash"]) // pick(1, 1, 2)) < 0.15
        output = int(rng.integers(1, pick(3, length // 2, length)))
        requests.append(
            Request(f"r{number}", now, prompt, output, pick(0, 0, 1, 2), tuple(map(int, hashes)))
        )
    return config, requests


workloads = st.integers(0, 2**32).map(draw_workload)


def trace_of(requests, tokens_per_hash=1):
    known = {}
    ids = [
        known.setdefault(request.hashes[: end + 1], len(known))
        for request in requests
        for end in range(len(request.hashes))
    ]
    offsets = np.cumsum([0, *(len(request.hashes) for request in requests)])
    return Trace(
        np.array([request.arrival for request in requests], np.int64),
        np.array([request.prompt for request in requests], np.int32),
        np.array([request.output for request in requests], np.int32),
        request_id=np.array([request.name for request in requests], object),
        priority=np.array([request.priority for request in requests], np.int64),
        prefixes=Prefixes(offsets, np.array(ids, np.int64), tokens_per_hash),
    )


def with_sessions(trace, seed):
    """Some requests are in none, some turns keep their times, and some wait for the same turn."""
    rng, count = np.random.default_rng((seed, 3)), len(trace)
    ids, previous = rng.integers(-1, 4, count, np.int32), np.full(count, -1)
    for index in np.flatnonzero((ids >= 0) & (rng.random(count) < 0.9)):
        if len(earlier := np.flatnonzero(ids[:index] == ids[index])):
            previous[index] = rng.choice(earlier[-3:])
    pauses = rng.choice([0, 0, 10**6, 5 * 10**7], count) * (previous >= 0)
    return replace(trace, sessions=Sessions(ids, previous, pauses))


def run_engine(config, requests, cost=COST, loop=None, groups=None, **settings):
    trace = trace_of(requests, config.get("tokens_per_hash", 1))
    deployment = deploy(settings_of(config) | settings)
    return replay(trace, deployment, cost, keep_steps=True, loop=loop, groups=groups)


def step_rows(result, replica=0):
    """The engine's steps as the reference lists them."""
    names, rows = result.trace.ids(), result.measured.step_rows
    listed = [
        (step, start, names[request], scheduled, computed)
        for step, start, request, scheduled, computed in rows[rows["replica"] == replica][
            ["step", "start", "request", "scheduled", "computed"]
        ].tolist()
    ]
    return sorted(listed, key=lambda row: (row[0], "" if row[3] else row[2]))
