"""Generated workloads: equality with the plain reference, and the invariants of any replay."""

import numpy as np
import pytest
from hypothesis import assume, given, settings
from hypothesis import strategies as st

from planner.cost.profile import Cost
from planner.cost.step import StepCost, plain_work
from planner.deployment.spec import ROUTERS
from planner.engines import deploy
from planner.errors import InputError
from planner.metrics.samples import samples
from planner.replay import ClosedLoop, replay
from planner.simulator import request as state
from planner.simulator import run
from planner.trace.trace import Trace
from tests.simulator.reference import Engine, Request
from tests.simulator.workloads import run_engine, step_rows, windowed, workloads

OUTCOME = ["first_token", "last_token", "preemptions", "cached"]


def outcomes(requests):
    return [(r.times[0], r.times[-1], r.preemptions, r.cached) for r in requests]


def fresh(requests):
    return [Request(r.name, r.arrival, r.prompt, r.output, r.priority, r.hashes) for r in requests]


@settings(max_examples=400)
@given(workloads)
def test_the_engine_equals_the_reference(workload):
    config, requests = workload
    result, reference = run_engine(config, requests), Engine(config)
    if not reference.run(requests):
        assert (result.requests["status"] == state.LIVELOCKED).any()
        return
    assert step_rows(result) == reference.rows
    assert result.requests[OUTCOME].tolist() == outcomes(requests)
    gaps = np.concatenate([np.diff(request.times) for request in requests]) / 1e6
    pooled = samples(result, "itl")
    assert pooled.counts.sum() == len(gaps)
    if len(gaps):
        assert pooled.statistic(None) == pytest.approx(gaps.mean())
        assert pooled.statistic(99) == pytest.approx(np.percentile(gaps, 99), rel=0.004)


@given(workloads, st.integers(2, 4), st.sampled_from(("round-robin", "least-loaded")))
def test_a_fleet_is_its_replicas_fed_by_the_router(workload, replicas, router):
    config, requests = workload
    result = run_engine(config, requests, replicas=replicas, router=router)
    assume(result.completed.all())
    ends, dealt = result.requests["last_token"], [[] for _ in range(replicas)]
    for index, request in enumerate(requests):
        loads = [sum(ends[other] > request.arrival for other in share) for share in dealt]
        dealt[index % replicas if router == "round-robin" else np.argmin(loads)].append(index)
    for number, share in enumerate(dealt):
        own, reference = fresh(requests[index] for index in share), Engine(config)
        assert reference.run(own)
        assert step_rows(result, number) == reference.rows
        assert result.requests[share][OUTCOME].tolist() == outcomes(own)


@settings(max_examples=200)
@given(workloads, st.integers(1, 3), st.sampled_from(ROUTERS), st.data())
def test_invariants_hold_even_where_vllm_would_not_start(workload, replicas, router, data):
    config, requests = workload
    for name in ("num_gpu_blocks", "max_model_len", "max_num_batched_tokens"):
        config[name] = data.draw(st.integers(2, config[name] + 2), label=name)
    result = run_engine(config, requests, replicas=replicas, router=router)
    rows, done = result.requests, result.completed

    assert (rows["status"] >= state.COMPLETED).all()
    assert not rows["blocks"].any() and not rows["hold"].any()
    assert result.measured.totals.peak_blocks < config["num_gpu_blocks"]
    assert result.measured.totals.peak_tokens <= config["max_num_batched_tokens"]
    assert result.measured.totals.peak_running <= config["max_num_seqs"]
    limit = config["max_model_len"] - rows["prompt"]
    assert (result.generated == np.minimum(result.trace.output_tokens, limit))[done].all()
    assert (rows["first_token"] - rows["arrival"] > 5e6)[done].all()
    assert (rows["last_token"] - rows["first_token"] >= (result.generated - 1) * 5e6)[done].all()
    again = run_engine(config, requests, replicas=replicas, router=router)
    assert again.requests.tolist() == rows.tolist()


@given(workloads, st.sampled_from(ROUTERS))
def test_slicing_a_run_changes_nothing(workload, router):
    whole = run_engine(*workload, replicas=2, router=router)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(run, "SLICE_FUEL", 3)
        sliced = run_engine(*workload, replicas=2, router=router)
    assert sliced.requests[OUTCOME].tolist() == whole.requests[OUTCOME].tolist()


@given(workloads, st.integers(1, 6), st.integers(1, 2))
def test_a_closed_loop_sends_a_request_when_one_ends(workload, clients, replicas):
    config, requests = workload
    for request in requests:
        request.arrival = 0
    config["policy"] = "fcfs"
    result = run_engine(config, requests, loop=ClosedLoop(clients), replicas=replicas)
    arrivals, ends = result.requests["arrival"], np.sort(result.requests["last_token"])
    assert arrivals.tolist() == ([0] * clients + ends.tolist())[: len(requests)]
    for request, arrival in zip(requests, arrivals.tolist(), strict=True):
        request.arrival = arrival
    opened = run_engine(config, requests, replicas=replicas)
    assert opened.requests[OUTCOME].tolist() == result.requests[OUTCOME].tolist()


@given(workloads, st.integers(1, 60))
def test_steps_take_what_the_step_cost_says(workload, window):
    config, requests = workload
    for request in requests:
        request.arrival = 0  # the GPU never idles, so each step ends where the next starts
    model = windowed(window, layers=16)
    cost = StepCost((1, 4, 9), (3, 4, 9), 0.1, 0.01, 0.002, 0.7, 0.03, 0.005, 3.5, 0.2)
    result = run_engine(config, requests, Cost.given(cost), model=model)
    assume(result.completed.all())
    rows = result.measured.step_rows
    rows = rows[rows["scheduled"] > 0]
    n, before = rows["scheduled"].astype(int), rows["computed"].astype(int)
    # Token i of a chunk attends over before + i + 1/2 keys, or over a full window.
    pairs, window_pairs = (
        [
            np.minimum(c + np.arange(k) + 0.5, w).sum() * (k > 1)
            for k, c in zip(n, before, strict=True)
        ]
        for w in (np.inf, window)
    )
    starts, first = np.unique(rows["start"], return_index=True)
    columns = (n, np.ones_like(n), before, pairs, np.minimum(before, window), window_pairs)
    work = plain_work(*(np.add.reduceat(column, first) for column in columns))
    gpu, host = cost.gpu_ms(work), cost.host_ms + cost.host_sequence_ms * work.sequences
    expected = np.maximum(gpu, host) if config["async_scheduling"] else gpu + host
    taken = np.diff([*starts, result.requests["last_token"].max()]) / 1e6
    assert taken == pytest.approx(expected, abs=1e-6)
    assert taken == pytest.approx(cost.step_ms(work, config["async_scheduling"]), abs=1e-6)


@given(workloads)
def test_gaps_are_kept_apart_by_group(workload):
    config, requests = workload
    assume(Engine(config).run(requests))
    groups = np.arange(len(requests)) % 3
    measured = run_engine(config, requests, groups=groups).measured
    for group in range(3):
        gaps = [gap for request in requests[group::3] for gap in np.diff(request.times)]
        bins = measured.gaps[measured.gap_groups == group]
        assert (bins["tokens"].sum(), bins["total"].sum()) == (len(gaps), sum(gaps))


@pytest.mark.parametrize("overlap", [True, False])
def test_steps_that_would_overflow_the_clock_are_refused(overlap):
    prompts, outputs = np.full(8, 100_000, np.int32), np.full(8, 100, np.int32)
    deployment = deploy({"async_scheduling": overlap, "max_num_batched_tokens": 1_000_000})
    cost = Cost.given(StepCost.parse("base_ms=1,context_ms=1e6"))
    with pytest.raises(InputError, match="centuries"):
        replay(Trace(np.zeros(8, np.int64), prompts, outputs), deployment, cost)
