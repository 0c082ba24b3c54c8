"""What holds under every scheduler, memory mode, layout, kind of layer, router and event."""

from contextlib import suppress
from dataclasses import replace

import numpy as np
import pytest
from hypothesis import assume, given, settings
from hypothesis import strategies as st

from planner.catalog.models import find_model
from planner.deployment.engine_settings import ALLOCATIONS
from planner.deployment.spec import ROUTERS
from planner.engines import ENGINES, SCHEDULERS, deploy
from planner.engines.kv_plan import layout_of
from planner.errors import InputError
from planner.metrics.attribution import parts_ns
from planner.metrics.buckets import as_sent
from planner.replay import replay
from planner.replay.memory import shared_tokens
from planner.simulator import request as state
from planner.simulator import run
from tests.simulator.workloads import (
    COST,
    EXPERTS,
    RECURRENT,
    draw_workload,
    settings_of,
    trace_of,
    windowed,
    with_sessions,
)

DENSE = find_model("llama-3.1-8b")
HYBRIDS = (windowed(7, layers=16), windowed(20, layers=24), windowed(9, layers=32), RECURRENT)
MEASURED = replace(COST, profile=replace(COST.profile, source="measured"))
OUTCOME = ["status", "first_token", "last_token", "num_tokens", "preemptions", "cached"]
STEP = ["replica", "rank", "step", "start", "end", "request", "scheduled", "computed", "drafts"]
seeds = st.integers(0, 2**32)


def draw(seed, **fixed):
    config, requests = draw_workload(seed)
    rng = np.random.default_rng((seed, 1))

    def pick(*choices):
        return choices[rng.integers(len(choices))]

    trace = with_sessions(trace_of(requests, config["tokens_per_hash"]), seed)
    trace = replace(
        trace,
        tenant=rng.choice(["a", "b", "c"], len(trace)),
        max_tokens=pick(None, trace.output_tokens + rng.integers(0, 30, len(trace), np.int32)),
    )
    chosen = settings_of(config) | {
        "model": pick(DENSE, DENSE, *HYBRIDS),
        "scheduler": pick(*SCHEDULERS),
        "kv_allocation": pick(None, "paged", *ALLOCATIONS),
        "router": pick(*ROUTERS),
        "replicas": pick(1, 1, 2, 3),
        "scheduling_policy": pick("fcfs", "priority", "shortest-prompt", "fair-share"),
        "preemption_mode": pick("recompute", "swap"),
        "parallel_samples": pick(1, 1, 1, 3),
        "max_queued_requests": pick(None, None, None, 3),
        "max_concurrent_requests": pick(None, None, None, 5),
        "timeout_s": pick(None, None, 0.04, 0.5),
        "fail_replica_at_s": pick(None, None, rng.exponential(0.3)),
        "batch_window_ms": pick(0, 20, 500),
        "enable_mixed_chunk": pick(False, True),
        "schedule_conservativeness": pick(0, 0.2, 1),
        "waiting_served_ratio": pick(0.3, 1.2),
        "max_waiting_tokens": pick(0, 4, 20),
        "kv_link_gb_s": pick(0.1, 50),
        "ignore_eos": pick(False, False, True),
        "prefix_cache_retention_interval": pick(0, 0, 1, 3) * config["block_size"],
    }
    for name in ("num_gpu_blocks_override", "max_num_batched_tokens"):
        chosen[name] = pick(chosen[name], chosen[name], max(2, chosen[name] // 2))
    chosen |= fixed
    engine = ENGINES[chosen["scheduler"]]
    if chosen["model"] is not DENSE:
        chosen["num_gpu_blocks_override"] *= pick(1, 2, 4)
    if engine.own_policies and pick(0, 1):
        chosen["scheduling_policy"] = pick(*engine.own_policies)
    if engine.speculates and pick(0, 1):
        drafts = pick(1, 2, 4)
        chosen["num_speculative_tokens"] = drafts
        chosen["acceptance_length"] = int(rng.integers(100, 100 * drafts + 101)) / 100
        chosen["enable_mixed_chunk"] = False
    if engine.pipelines and pick(0, 1):
        chosen["pipeline_parallel_size"] = pick(2, 3, 4)
        if engine.policy == "sglang":
            chosen["async_scheduling"] = False
    if engine.whole_batches and chosen["kv_allocation"] != "paged" and pick(0, 1):
        off = dict.fromkeys(("enable_chunked_prefill", "enable_prefix_caching"), False)
        chosen |= off | {"pad_prompts": True, "long_prefill_token_threshold": 0}
    if engine.disaggregates and chosen["parallel_samples"] == 1:
        chosen["prefill_replicas"] = pick(0, 0, 1, 2)
    deployment = deploy(chosen | fixed)
    with suppress(InputError):  # many of these do not offload
        if pick(True, False):
            deployment = deploy(chosen | fixed | offloading(deployment, pick))
    return trace, deployment


def offloading(deployment, pick):
    """A host that holds a few prompts or all, and a link that loads one in a step or in many."""
    size = layout_of(deployment).token_bytes * deployment.max_model_len
    stored = size * deployment.pipeline_parallel_size * pick(1, 3, 100) + 2**26
    return {
        "kv_offloading_size": stored / 2**30,
        "swap_gb_s": max(0.001, size / pick(2e6, 1e8)),
        "preemption_mode": "recompute",
    }


def draw_ranks(seed):
    """The same, for an expert model whose ranks step together."""
    rng = np.random.default_rng((seed, 2))
    scheduler = str(rng.choice(["vllm", "sglang", "trtllm"]))
    trace, deployment = draw(seed, scheduler=scheduler)
    model = deployment.model
    groups = tuple(replace(group, mlp=EXPERTS.groups[0].mlp) for group in model.groups)
    ranks = {"data_parallel_size": int(rng.integers(2, 5)), "enable_expert_parallel": True}
    if deployment.prefill_replicas:
        ranks["prefill_data_parallel_size"] = int(rng.integers(1, 4))
    return trace, replace(deployment, model=replace(model, groups=groups), **ranks)


def cost_for(trace):
    """The same times, but in a pipeline only a profile's make a decode wait for its token."""
    return MEASURED if len(trace) % 2 else COST


def served(trace, deployment, **options):
    return replay(trace, deployment, cost_for(trace), keep_steps=True, explain=True, **options)


def steps_of(result):
    rows = result.measured.step_rows
    return rows[np.lexsort((rows["rank"], rows["step"], rows["replica"]))][STEP].tolist()


def check_invariants(result):
    deployment, rows, done = result.deployment, result.requests, result.completed
    assert (rows["status"] >= state.COMPLETED).all()
    assert not rows["blocks"].any() and not rows["hold"].any()
    totals = result.measured.totals
    assert totals.peak_blocks <= result.kv.blocks and totals.block_time >= 0
    assert totals.peak_running <= deployment.max_num_seqs
    if deployment.scheduler not in ("sglang", "tgi"):  # whose budgets are for prefills
        assert totals.peak_tokens <= deployment.max_num_batched_tokens
    if deployment.kv_allocation != "paged":
        assert not rows["preemptions"].any()

    limit = deployment.max_model_len - rows["prompt"]
    assert (result.generated == np.minimum(result.trace.output_tokens, limit))[done].all()
    assert (rows["first_token"] - rows["arrival"] > 5e6)[done].all()
    least = 5e6 // (1 + deployment.num_speculative_tokens)
    if deployment.async_scheduling and result.cost is COST:  # as recorded, its steps overlap
        least //= deployment.pipeline_parallel_size
    assert (rows["last_token"] - rows["first_token"] >= (result.generated - 1) * least)[done].all()
    assert (result.latency_ms("e2e")[done] <= 1000 * (deployment.timeout_s or np.inf)).all()

    steps = result.measured.step_rows
    assert (steps["start"] >= rows["arrival"][steps["request"]]).all()
    for replica in np.unique(steps["replica"]):
        own = np.unique(steps[steps["replica"] == replica][["step", "start", "end"]])
        if deployment.pipeline_parallel_size == 1:
            assert (own["start"][1:] >= own["end"][:-1]).all()
        assert (np.diff(own["start"]) >= 0).all() and (np.diff(own["end"]) >= 0).all()
    computed = np.bincount(steps["request"], steps["scheduled"], len(rows))
    shared = shared_tokens(result.trace) if deployment.enable_prefix_caching else None
    if deployment.parallel_samples > 1:  # siblings share their whole prompt
        shared = rows["prompt"] * deployment.enable_prefix_caching
    hits = 0 if shared is None else shared // result.kv.block_size * result.kv.block_size
    assert (computed + hits >= rows["num_tokens"] - 1)[done].all()

    if len(result.measured.loaded):
        assert (result.measured.loaded <= rows["cached"])[done].all()

    for metric, moment in (("ttft", "first_token"), ("e2e", "last_token")):
        parts = parts_ns(result, metric)[done]
        assert (parts >= 0).all()
        assert (parts.sum(axis=1) == (rows[moment] - rows["arrival"])[done]).all()


@pytest.mark.parametrize("router", ROUTERS)
@pytest.mark.parametrize("allocation", ALLOCATIONS)
@pytest.mark.parametrize("scheduler", SCHEDULERS)
def test_invariants_hold_in_every_combination(scheduler, allocation, router, request):
    first = int.from_bytes(request.node.name.encode()) % 2**31
    for seed in range(first, first + 6):
        case = draw(seed, scheduler=scheduler, kv_allocation=allocation, router=router)
        check_invariants(served(*case))


def check_alike(quick, slow):
    assert quick.requests[OUTCOME].tolist() == slow.requests[OUTCOME].tolist()
    assert quick.measured.loaded.tolist() == slow.measured.loaded.tolist()
    assert steps_of(quick) == steps_of(slow)
    assert quick.measured.gaps.tolist() == slow.measured.gaps.tolist()
    for name in ("steps", "request_steps", "tokens", "padding_tokens", "busy_time"):
        assert quick.measured.totals[name] == slow.measured.totals[name]
    assert quick.measured.totals.peak_blocks == slow.measured.totals.peak_blocks


@settings(max_examples=400)
@given(seeds)
def test_fast_forwarding_changes_nothing(seed):
    quick, slow = (served(*draw(seed), fast_forward=on) for on in (True, False))
    check_alike(quick, slow)
    # A stretch is split by its first and last steps, and drafts pass unevenly between them.
    parts = [parts_ns(result, "e2e")[result.completed] for result in (quick, slow)]
    if quick.settings.stages > 1:  # its batches can each meet another limit, and one stands for all
        parts = [np.column_stack((each[:, :3].sum(axis=1), each[:, 3:])) for each in parts]
    assert np.allclose(*parts, rtol=0, atol=20_000 if quick.settings.drafts else 200)


def summed(seed, **options):
    """A case in which steady decodes are kept as sums. Some are closed loops."""
    fixed = {"model": DENSE, "scheduler": ("vllm", "trtllm", "sarathi")[seed % 3]}
    fixed |= {"scheduling_policy": ("fcfs", "fair-share")[seed % 2], "timeout_s": None}
    fixed |= {"fail_replica_at_s": None, "pipeline_parallel_size": 1}
    trace, deployment = draw(seed, **fixed, num_speculative_tokens=0, acceptance_length=None)
    if seed % 5 == 0:
        deployment = closed(deployment, seed // 5)
    return replay(trace, deployment, cost_for(trace), **options)


@settings(max_examples=600)
@given(seeds)
def test_keeping_steady_decodes_as_sums_changes_nothing(seed):
    quick, slow = summed(seed), summed(seed, fast_forward=False)
    assert quick.settings.keeps_sums and not slow.settings.keeps_sums
    check_alike(quick, slow)
    # Memory is averaged over a fast-forwarded stretch, so that needs the same stretches.
    assert quick.measured.totals == summed(seed, keep_steps=True).measured.totals


@given(seeds)
def test_neither_slicing_nor_explaining_changes_anything(seed):
    trace, deployment = draw(seed)
    whole = replay(trace, deployment, cost_for(trace))
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(run, "SLICE_FUEL", 3)
        sliced = served(*draw(seed))
    assert sliced.requests[OUTCOME].tolist() == whole.requests[OUTCOME].tolist()


@settings(max_examples=150)
@given(seeds)
def test_invariants_hold_with_ranks(seed):
    check_invariants(served(*draw_ranks(seed)))


def closed(deployment, seed):
    loop = {"closed_loop": True} if seed % 4 else {"concurrency": 1 + seed % 11}
    return replace(deployment, parallel_samples=1, **loop)


@settings(max_examples=300)
@given(seeds)
def test_a_closed_loop_equals_an_open_replay_of_the_times_that_it_sent(seed):
    trace, deployment = draw_ranks(seed) if seed % 5 == 0 else draw(seed)
    assume(not ENGINES[deployment.scheduler].whole_batches)
    # Fair share breaks ties by the trace's order, and priority by name, which sending changes.
    assume(deployment.scheduling_policy != "fair-share")
    trace, deployment = replace(trace, request_id=None), closed(deployment, seed)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(run, "SLICE_FUEL", 3 + seed % 50)
        result = served(trace, deployment)
    check_invariants(result)
    rows, sessions = result.requests, trace.sessions
    opened = replay(as_sent(result), deployment.in_open_loop(), cost_for(trace))
    in_order = rows[np.argsort(rows["arrival"], kind="stable")]
    assert opened.requests[OUTCOME].tolist() == in_order[OUTCOME].tolist()
    if deployment.closed_loop:
        waits, before = sessions.previous >= 0, rows[sessions.previous]
        assert (rows["arrival"] == trace.arrival_ns)[~waits].all()
        ended = rows["arrival"] - sessions.think_ns
        assert (ended == before["last_token"])[waits & (before["status"] == state.COMPLETED)].all()
        timeout = round((deployment.timeout_s or 0) * 1e9)
        gave_up = waits & (before["status"] == state.TIMED_OUT)
        assert (ended == before["arrival"] + timeout)[gave_up].all()


def coasted(seed, **options):
    """Ranks fast-forward only where latency is not explained. Some cases are closed loops."""
    trace, deployment = draw_ranks(seed)
    cost = cost_for(trace)
    cost = replace(
        cost,
        step=replace(
            cost.step, shared_ms=(1, 1.03), window_kv_token_ms=0.001, window_pair_ms=0.001
        ),
    )
    if seed % 3 == 0 and deployment.parallel_samples == 1:
        deployment = closed(deployment, seed)
    return replay(trace, deployment, cost, keep_steps=True, **options)


@settings(max_examples=400)
@given(seeds)
def test_fast_forwarding_ranks_changes_nothing(seed):
    quick = coasted(seed)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(run, "SLICE_FUEL", 3)
        slow = coasted(seed, fast_forward=False, explain=True)
    check_alike(quick, slow)
