"""Data-parallel ranks equal plain engines that are made to keep time with each other."""

from collections import deque
from copy import deepcopy
from dataclasses import replace

from hypothesis import given, settings
from hypothesis import strategies as st

from planner.engines import deploy
from planner.replay import replay
from tests.simulator.reference import Engine
from tests.simulator.workloads import COST, EXPERTS, settings_of, trace_of, workloads

SHARED = replace(COST, step=replace(COST.step, shared_ms=(1, 1.03)))


def load(engine):
    """As vLLM's load balancer scores it."""
    blocks = engine.config["num_gpu_blocks"] - 1
    usage = (blocks - len(engine.free)) / blocks
    waiting = len(engine.waiting)
    return waiting + len(engine.running) + waiting * 6.0 * max(0.0, usage - 0.5)


def step(engines):
    plans = [engine.schedule() for engine in engines]
    number = max(engine.step for engine in engines)
    for engine, plan in zip(engines, plans, strict=True):
        engine.step = number
        engine.launch(*plan)
    end = max(engine.gpu_free for engine in engines)
    if tokens := sum(sum(batch.values()) for batch, _ in plans):
        end += 1_000_000 + 30_000 * tokens
    for engine in engines:
        engine.gpu_free = end
        engine.outstanding[-1] = (end, engine.outstanding[-1][1])


def run_together(engines, requests):
    """False if the requests preempt each other for ever."""
    arrivals, turns, first = deque(requests), deque(engines), engines[0]

    def busy():
        return any(engine.running or engine.waiting for engine in engines)

    def admit(until):
        while arrivals and arrivals[0].arrival <= until:
            min(turns, key=load).waiting.append(arrivals.popleft())
            turns.rotate(-1)

    while arrivals or first.outstanding or busy():
        if not (first.outstanding or busy()):
            for engine in engines:
                engine.now = max(engine.now, arrivals[0].arrival)
        admit(first.now)
        if busy():
            step(engines)
            if first.config["async_scheduling"] and len(first.outstanding) < 2:
                continue
        admit(first.outstanding[0][0] - 1)
        for engine in engines:
            engine.deliver()
        if first.step > 20_000:
            return False
    return True


@settings(max_examples=200)
@given(workloads, st.integers(2, 4))
def test_ranks_equal_the_plain_reference(workload, ranks):
    config, requests = deepcopy(workload)
    layout = {"model": EXPERTS, "data_parallel_size": ranks, "enable_expert_parallel": True}
    trace = trace_of(requests, config["tokens_per_hash"])
    result = replay(trace, deploy(settings_of(config) | layout), SHARED, keep_steps=True)
    engines = [Engine(config) for _ in range(ranks)]
    assert run_together(engines, requests) == result.completed.all()
    if not result.completed.all():
        return
    found = result.requests[["first_token", "last_token", "preemptions", "cached"]].tolist()
    assert found == [(r.times[0], r.times[-1], r.preemptions, r.cached) for r in requests]
    columns = ["rank", "step", "start", "request", "scheduled", "computed"]
    numbers = {request.name: number for number, request in enumerate(requests)}
    assert sorted(result.measured.step_rows[columns].tolist()) == sorted(
        (rank, number, start, numbers[name], tokens, computed)
        for rank, engine in enumerate(engines)
        for number, start, name, tokens, computed in engine.rows
    )
