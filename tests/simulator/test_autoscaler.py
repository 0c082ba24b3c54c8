"""The autoscaler beside every scheduler, router and event, and against the rule written plainly."""

from dataclasses import replace
from fractions import Fraction
from math import ceil

import numpy as np
import pytest
from hypothesis import given, settings

from planner.deployment import Autoscale
from planner.deployment.spec import ROUTERS
from planner.engines import deploy
from planner.metrics.buckets import as_sent
from planner.replay import replay
from planner.simulator import request as state
from planner.simulator import run
from planner.trace.trace import NS, Trace
from tests.simulator.test_combinations import (
    OUTCOME,
    check_alike,
    check_invariants,
    closed,
    cost_for,
    draw,
    draw_ranks,
    seeds,
    served,
)
from tests.simulator.workloads import COST


def scaled(seed):
    """A rule quick and nervous enough that replicas start while others still drain."""
    rng = np.random.default_rng((seed, 4))
    scheduler = str(rng.choice(["vllm", "sglang", "trtllm", "tgi", "sarathi"]))
    trace, deployment = draw_ranks(seed) if seed % 4 == 0 else draw(seed, scheduler=scheduler)
    metric = str(rng.choice(["requests", "waiting", "kv"]))
    rule = Autoscale(
        min=int(rng.integers(1, 3)),
        max=int(rng.integers(2, 7)),
        metric=metric,
        target=rng.choice([0.05, 0.3] if metric == "kv" else [0.5, 1, 2]),
        startup_s=rng.choice([0, 0.004, 0.05]),
        interval_s=rng.choice([0.003, 0.02]),
        cooldown_s=rng.choice([0, 0, 0.05]),
    )
    if seed % 3 == 0:
        deployment = closed(deployment, seed)
    return trace, replace(deployment, autoscale=rule)


def lives_of(result):
    return np.column_stack(list(vars(result.lives).values())).tolist()


@settings(max_examples=150)
@given(seeds)
def test_fast_forwarding_and_slicing_change_nothing(seed):
    trace, deployment = scaled(seed)
    quick = replay(trace, deployment, cost_for(trace), keep_steps=True)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(run, "SLICE_FUEL", 3 + seed % 50)
        slow = served(*scaled(seed), fast_forward=False)
    check_invariants(slow)
    check_alike(quick, slow)
    assert lives_of(quick) == lives_of(slow)
    steps = slow.measured.step_rows
    steps = steps[steps["replica"] < len(slow.lives.asked)]  # not the prefill pool's
    assert (steps["start"] >= slow.lives.ready[steps["replica"]]).all()
    done = slow.completed[steps["request"]] & (steps["scheduled"] > 0)
    if deployment.fail_replica_at_s is None:
        first = np.unique(steps["request"][done], return_index=True)[1]
        assert (steps["start"][done][first] < slow.lives.gone[steps["replica"][done][first]]).all()


@settings(max_examples=60)
@given(seeds)
def test_a_rule_that_cannot_move_is_a_fixed_fleet(seed):
    trace, deployment = scaled(seed)
    size = deployment.replicas
    pinned = replace(
        deployment,
        autoscale=replace(deployment.autoscale, min=size, max=size),
        fail_replica_at_s=None,
    )
    check_alike(served(trace, pinned), served(trace, replace(pinned, autoscale=None)))


@settings(max_examples=60)
@given(seeds)
def test_a_closed_loop_scales_as_an_open_replay_of_the_times_that_it_sent(seed):
    trace, deployment = scaled(seed)
    deployment = replace(closed(deployment.in_open_loop(), seed), scheduling_policy="fcfs")
    result = replay(replace(trace, request_id=None), deployment, cost_for(trace))
    opened = replay(as_sent(result), deployment.in_open_loop(), cost_for(trace))
    rows = result.requests[np.argsort(result.requests["arrival"], kind="stable")]
    assert opened.requests[OUTCOME].tolist() == rows[OUTCOME].tolist()


def plain_lives(rule, first, origin, end, load):
    """Kubernetes' controller, step by step. `load(pod, time)` is a ready pod's metric."""
    startup, interval, cooldown = (
        round(seconds * NS) for seconds in (rule.startup_s, rule.interval_s, rule.cooldown_s)
    )
    pods = [{"asked": origin, "ready": origin, "removed": None} for _ in range(first)]
    recommendations, changes, target = [(origin, first)], [], round(rule.target * 1000)

    def ratio(metrics):
        return Fraction(sum(metrics) // len(metrics), target)

    for now in range(origin + interval, end, interval):
        present = [number for number, pod in enumerate(pods) if pod["removed"] is None]
        metrics = [1000 * load(number, now) for number in present if pods[number]["ready"] <= now]
        current, usage = len(present), ratio(metrics)
        if usage != 1:
            metrics += [target if usage < 1 else 0] * (current - len(metrics))
        damped = ratio(metrics)
        steady = abs(damped - 1) <= Fraction(1, 10) or (usage < 1) != (damped < 1)
        wanted = current if steady else ceil(damped * len(metrics))
        highest = max([wanted, *(n for time, n in recommendations if time > now - cooldown)])
        recommendations.append((now, wanted))
        size = min(max(current, wanted), highest)
        before = current - sum(change for time, change in changes if time > now - 15 * NS)
        size = max(rule.min, min(size, rule.max, max(current, before + 4, before * 2)))
        changes.append((now, size - current))
        for number in sorted(present, key=lambda n: (pods[n]["ready"], n))[size:]:
            pods[number]["removed"] = now
        pods += [
            {"asked": now, "ready": now + startup, "removed": None} for _ in range(size - current)
        ]
    return pods


@pytest.mark.parametrize("metric", ["requests", "waiting"])
@pytest.mark.parametrize("router", ROUTERS)
def test_it_decides_as_the_plain_rule_does(router, metric):
    rng, counts = np.random.default_rng([ROUTERS.index(router), len(metric)]), []
    for interval, startup, cooldown in [(15, 60, 120), (4, 9, 0), (5, 0, 20), (1, 30, 7)]:
        gaps = rng.exponential(np.repeat(rng.choice([0.03, 0.1, 0.5, 3], 12), 100))
        lengths = rng.integers(1, 1500, (2, len(gaps)), np.int32)
        trace, target = Trace((gaps.cumsum() * NS).astype(np.int64), *lengths), rng.choice([1.5, 3])
        rule = f"max=20,metric={metric},target={target},interval={interval}s,startup={startup}s"
        given = {"autoscale": f"{rule},cooldown={cooldown}s", "router": router, "replicas": 2}
        deployment = deploy(given | {"max_num_seqs": 6, "async_scheduling": False})
        result = replay(trace, deployment, COST, explain=True)
        rows, placed = result.requests, result.measured.replica_of
        left = rows["last_token"] if metric == "requests" else result.measured.admitted
        end = int(rows["last_token"].max())

        def load(pod, now, rows=rows, placed=placed, left=left):
            return int(((placed == pod) & (rows["arrival"] < now) & (left > now)).sum())

        pods = plain_lives(deployment.autoscale, 2, int(trace.arrival_ns[0]), end, load)
        lives = result.lives
        found = zip(lives.asked.tolist(), lives.removed.tolist(), strict=True)
        assert [(asked, left if left < end else None) for asked, left in found] == [
            (pod["asked"], pod["removed"]) for pod in pods
        ]
        assert (rows["status"] == state.COMPLETED).all()
        assert (np.array([pod["ready"] for pod in pods])[placed] <= rows["arrival"]).all()
        assert (rows["arrival"] < lives.removed[placed]).all()
        counts.append(len(pods))
    assert min(counts) > 5
