"""The search against brute force, and its shortcuts against whole replays."""

from itertools import product

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from planner.cost.select import Costs
from planner.engines import deploy
from planner.metrics.buckets import split_into_buckets
from planner.metrics.summary import summarize
from planner.replay import replay
from planner.sizing import workers
from planner.sizing.error_budget import ErrorBudget, Spending
from planner.sizing.plan import make_plan
from planner.sizing.question import Question
from planner.sizing.search import Search
from planner.sizing.space import build_space
from planner.sizing.trial import Conditions, Evaluator, Trial
from planner.trace.shape import scale_rate, window
from tests.sizing.workloads import SMALL, chat, costs, steady, trace_of

LIMITS = {"max_num_seqs": (4, 16, 64), "max_num_batched_tokens": (128, 512, 2048)}
SPECULATION = {"num_speculative_tokens": 3, "acceptance_length": 2.5}
RANKS = {"data_parallel_size": 2, "enable_expert_parallel": True}
APART = {"model": "llama-3.1-8b", "tp": 1, "prefill_replicas": 4}
SLOS = [
    ("ttft.p99=150ms", "tpot.p99=15ms"),
    ("itl.p99=14ms", "ttft.p90=120ms"),
    ("95%:ttft=80ms,tpot=10ms",),
    ("e2e.mean=400ms",),
    ("ttft.p90=70ms@tenant",),
    ("ttft.p99=1h",),
]


def passes(trace, question, prices, slowdown=1.0, **settings):
    deployment = deploy(question.given() | settings)
    result = replay(trace, deployment, prices.of(deployment).scaled(slowdown))
    return all(row["met"] for row in summarize(result, question.objectives())["slo"])


def brute_force(trace, question, prices, grid, most=12, slowdown=1.0):
    """Every point of the grid at every size, until a size passes."""
    points = [dict(zip(grid, values, strict=True)) for values in product(*grid.values())]
    for gpus in range(1, most + 1):
        fleets = [
            p | {"replicas": gpus // p.get("tp", 1)} for p in points if not gpus % p.get("tp", 1)
        ]
        if found := [f for f in fleets if passes(trace, question, prices, slowdown, **f)]:
            return gpus, found
    raise AssertionError("nothing passes")


def tenants(seed, rate=90):
    return trace_of(chat(300, rate, seed, tenant=np.arange(300) % 2))


@pytest.mark.parametrize(("seed", "slo"), list(enumerate(SLOS)))
def test_the_minimum_is_that_of_brute_force(seed, slo):
    trace, question = tenants(seed), Question({}, slo, "2s" if seed == 4 else None, SMALL)
    plan = make_plan(trace, question, costs())
    gpus, fleets = brute_force(trace, question, costs(), LIMITS)
    assert plan["minimum"]["gpus"] == gpus > 1
    assert {name: plan["minimum"][name] for name in fleets[0]} in fleets
    assert not plan["one_fewer"]["met"]


@pytest.mark.parametrize(
    ("slo", "given"),
    [
        (("ttft.p95=400ms", "tpot.p95=12ms"), {}),  # only a tight sequence limit keeps that pace
        (("ttft.p95=300ms", "e2e.p95=1s"), {"kv_cache_tokens": 6000, "max_model_len": 4000}),
    ],
)
def test_skipped_sequence_limits_hide_no_smaller_fleet(slo, given):
    seqs = (2, 4, 6, 8, 12, 16, 32, 64, 256)
    search = [f"max-num-seqs={','.join(map(str, seqs))}", "max-num-batched-tokens=256,2048"]
    trace, question = tenants(4), Question(given, slo, search=search)
    evaluator, designs = (
        Evaluator(trace, question.objectives()),
        build_space(trace, question, costs()).designs,
    )
    found = Search(evaluator, designs, lambda trials: map(evaluator.run, trials))
    grid = {"max_num_seqs": seqs, "max_num_batched_tokens": (256, 2048)}
    gpus, _ = brute_force(trace, question, costs(), grid)
    assert found.cheapest(Conditions()).gpus == gpus
    assert len({t.design for t in found.tried if t.replicas == gpus - 1}) < len(designs)


def test_a_late_peak_is_replayed_first_and_gives_the_same_verdicts():
    frame = chat(4000, 40)
    gaps = np.diff(frame.arrival_s, prepend=0) / np.where(frame.index // 500 == 6, 4, 1)
    trace = trace_of(frame.assign(arrival_s=gaps.cumsum()))
    question = Question({"max_num_seqs": 64, "max_num_batched_tokens": 2048}, SLOS[0])
    (design,) = build_space(trace, question, costs()).designs
    evaluator = Evaluator(trace, question.objectives())
    outcomes = {n: evaluator.run(Trial(design, n)) for n in range(4, 14)}
    truth = [passes(trace, question, costs(), replicas=n) for n in outcomes]
    assert [outcome.met for outcome in outcomes.values()] == truth and any(truth)
    assert outcomes[4].clear_miss.ended <= 500


def test_a_limit_may_be_best_in_the_middle():
    trace = tenants(1)
    budgets = {"max_num_batched_tokens": (64, 128, 160, 512)}
    question = Question(
        {"max_num_seqs": 64}, SLOS[1], search=["max-num-batched-tokens=64,128,160,512"]
    )
    gpus, fleets = brute_force(trace, question, costs(), budgets)
    assert not {fleet["max_num_batched_tokens"] for fleet in fleets} & {64, 512}
    assert make_plan(trace, question, costs())["minimum"]["gpus"] == gpus


def test_fewer_replicas_can_be_better():
    # Every fourth request is long. Three replicas share them out; four give them all to one.
    frame = steady(600, 0.01, prompt=[2000, 1, 1, 1] * 150)
    fixed = {"max_num_seqs": 64, "max_num_batched_tokens": 2048}
    trace, question, prices = trace_of(frame), Question(fixed, ["ttft.p99=300ms"]), costs()
    assert not passes(trace, question, prices, replicas=4)
    assert make_plan(trace, question, prices)["minimum"]["replicas"] == 3


def test_cost_over_gpus_tp_and_routers_is_that_of_brute_force():
    trace, prices, dollars = trace_of(chat(300, 150)), Costs(), {"h100": 3.0, "a100": 1.1}
    given = {"model": "llama-3.1-8b", "max_num_seqs": 64, "max_num_batched_tokens": 1024}
    search = ["gpu=h100,a100", "tp=1,2", "router=round-robin,least-loaded"]
    question = Question(given, ["ttft.p95=150ms"], search=search, price=["h100=3,a100=1.1"])
    grid = {"tp": (1, 2), "router": ("round-robin", "least-loaded")}
    fewest = {g: brute_force(trace, question, prices, grid | {"gpu": [g]}, 24)[0] for g in dollars}
    least = make_plan(trace, question, prices)["minimum"]
    cheapest = min(dollars[gpu] * gpus for gpu, gpus in fewest.items())
    assert least["cost_per_month"] == pytest.approx(730 * cheapest)
    by_gpus = Question(given, question.slo, search=search, minimize="gpus")
    assert make_plan(trace, by_gpus, prices)["minimum"]["gpus"] == min(fewest.values())


def test_the_split_is_that_of_brute_force():
    trace, prices = tenants(2, rate=60), costs()
    given = {"model": "llama-3.1-8b", "tp": 1, "max_num_seqs": 64, "max_num_batched_tokens": 2048}
    question = Question(given, ["itl.p95=8ms", "ttft.p95=200ms"], search=["split"])
    totals = [
        prefill + decode
        for prefill, decode in product(range(5), range(1, 6))
        if passes(trace, question, prices, prefill_replicas=prefill, replicas=decode)
    ]
    least = make_plan(trace, question, prices)["minimum"]
    assert least["prefill_replicas"] and least["gpus"] == min(totals)


def test_range_margins_and_growth_are_those_of_brute_force():
    trace, prices = tenants(3, rate=130), costs(band=0.3)
    question = Question({}, SLOS[0], search=SMALL, headroom="25%", spare=2)
    plan = make_plan(trace, question, prices)
    ends = [brute_force(trace, question, prices, LIMITS, 20, k)[0] for k in (0.7, 1.3)]
    assert plan["gpus_range"] == ends and ends[0] < plan["minimum"]["gpus"] < ends[1]
    needed, _ = brute_force(scale_rate(trace, 1.25), question, prices, LIMITS, 20, 1.3)
    assert plan["recommended"]["gpus"] == needed + 2
    for row in plan["growth"]:
        grown, fleet = scale_rate(trace, 1.25 * row["load"]), plan["recommended"]["settings"]
        sizes = (row["replicas"] - 2, row["replicas"] - 3)
        verdicts = [passes(grown, question, prices, 1.3, **fleet | {"replicas": n}) for n in sizes]
        assert verdicts == [True, False]


def test_the_schedule_follows_the_hours():
    # Each request holds a replica for 10 s, and none may wait.
    gaps = np.repeat([20, 4, 8], [180, 900, 450])
    frame = steady(len(gaps), 1).assign(arrival_s=np.cumsum(gaps) - gaps)
    trace, prices = trace_of(frame), costs("base_ms=10000")
    question = Question({"max_num_seqs": 1, "max_num_batched_tokens": 8}, ["ttft.max=10s"])
    plan = make_plan(trace, question, prices)
    assert [period["replicas"] for period in plan["schedule"]["periods"]] == [1, 3, 2]
    assert plan["schedule"]["saving"] == pytest.approx(1 / 3, abs=0.001)
    assert not passes(window(trace, 3600, 7200), question, prices, replicas=2)
    assert 3590 <= plan["replica_loss"]["at_s"] < 7200 and not plan["replica_loss"]["met"]


def test_the_answer_does_not_depend_on_the_number_of_cores(monkeypatch):
    plans = []
    for cores in (1, 7):
        monkeypatch.setattr(workers, "cores", lambda cores=cores: cores)
        plans.append(make_plan(tenants(0), Question({}, SLOS[0], search=SMALL), costs(band=0.1)))
    assert plans[0] | {"created": ""} == plans[1] | {"created": ""}


@settings(max_examples=60)
@given(
    slo=st.sampled_from([*SLOS, ("tpot.mean=9ms",), ("e2e.p50=250ms",), ("ttft.p10=20ms",)]),
    slo_window=st.sampled_from([None, "1s"]),
    scheduler=st.sampled_from(["vllm", "vllm", "sglang", "static", "tgi"]),
    replicas=st.integers(1, 7),
    seed=st.integers(0, 3),
    seqs=st.sampled_from([4, 32]),
    extra=st.sampled_from([{}, {}, {"pipeline_parallel_size": 3}, SPECULATION, RANKS, APART]),
)
def test_shortcuts_never_discard_a_fleet_that_passes(
    slo, slo_window, scheduler, replicas, seed, seqs, extra
):
    trace = tenants(seed)
    given = {"scheduler": scheduler, "max_num_seqs": seqs, "max_num_batched_tokens": 4096}
    question = Question(given | extra if scheduler == "vllm" else given, slo, slo_window)
    (design,) = build_space(trace, question, costs()).designs
    evaluator = Evaluator(trace, question.objectives())
    search = Search(evaluator, [design], lambda trials: map(evaluator.run, trials))
    truth = passes(trace, question, costs(), replicas=replicas)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("planner.simulator.run.SLICE_FUEL", 500)  # so that it looks often
        assert evaluator.run(Trial(design, replicas)).met == truth
    assert not truth or replicas >= search.sizes(design, Conditions())[0]


@pytest.mark.parametrize(
    ("extra", "fewest"),
    [
        ({}, 10),
        ({"num_speculative_tokens": 1, "acceptance_length": 2.0}, 5),
        (RANKS, 5),
        (APART, 10),
        ({"max_model_len": 51}, 5),
    ],
)
def test_the_sequence_limit_bounds_the_fleet(extra, fewest):
    # 3,700 tokens are decoded each second, and a replica decodes 4 in each step of 10 ms.
    trace, prices = trace_of(steady(2220, 1 / 37, 1, 101)), costs("base_ms=10")
    given = {"max_num_seqs": 4, "max_num_batched_tokens": 64}
    question = Question(given | extra, ["ttft.p99=300ms", "tpot.p99=11ms"])
    (design,) = build_space(trace, question, prices).designs
    bound = Search(Evaluator(trace, question.objectives()), [design], list).sizes(
        design, Conditions()
    )
    assert fewest - 1 <= bound[0] <= fewest
    assert [passes(trace, question, prices, replicas=n) for n in (fewest - 1, fewest)] == [
        False,
        True,
    ]


def test_hopeless_fleets_are_pruned_or_stopped():
    trace, question = trace_of(chat(20_000, 200)), Question({}, SLOS[0])
    design = build_space(trace, question, costs()).designs[0]
    evaluator = Evaluator(trace, question.objectives())
    # The prompts alone are over three replicas' worth of work.
    assert Search(evaluator, [design], list).sizes(design, Conditions())[0] >= 4
    assert not evaluator.run(Trial(design, 4)).checks
    assert evaluator.run(Trial(design, 4).to_completion()).use > 1
    (apart, *_) = build_space(
        trace, Question(APART | {"prefill_replicas": 1}, SLOS[0]), costs()
    ).designs
    assert not evaluator.run(Trial(apart, 4)).checks


def test_a_pipeline_prefills_on_all_of_its_stages_at_once():
    # Nearly 12 seconds of steps arrive each second, and the last has a second to spare.
    trace = trace_of(steady(1000, 0.1, prompt=1200))
    fewest = {}
    for stages in (1, 4):
        question = Question({"pipeline_parallel_size": stages}, ["ttft.max=1s"])
        design = build_space(trace, question, costs("token_ms=1")).designs[0]
        search = Search(Evaluator(trace, question.objectives()), [design], list)
        fewest[stages] = search.sizes(design, Conditions())[0]
    assert fewest == {1: 12, 4: 3}


@pytest.mark.parametrize(("over", "replayed"), [(1.12, {64}), (1.08, {4, 16, 64})])
def test_only_a_clear_miss_spares_the_limits_that_it_never_reached(over, replayed):
    # Each request is alone on its replica for one step, which takes that much of the limit.
    trace, prices = trace_of(steady(100, 1.0)), costs(f"base_ms={100 * over}")
    limits = ["max-num-seqs=4,16,64", "max-num-batched-tokens=2048"]
    question = Question({}, ["ttft.p99=100ms"], search=limits)
    evaluator = Evaluator(trace, question.objectives())
    designs = build_space(trace, question, prices).designs
    search = Search(evaluator, designs, lambda trials: map(evaluator.run, trials))
    assert not search.highest_passing(Trial(design, 1) for design in designs)
    assert {trial.design.limits[0] for trial in search.tried} == replayed


@pytest.mark.parametrize("slo", ["ttft.p90=50ms", "e2e.mean=300ms", "tpot.p50=8ms@tenant"])
def test_looking_in_slices_finds_a_clear_miss_when_one_look_at_everything_does(slo, monkeypatch):
    monkeypatch.setattr("planner.simulator.run.SLICE_FUEL", 200)
    trace, question = tenants(1), Question({"max_num_seqs": 64}, [slo])
    budgets = [
        ErrorBudget(split_into_buckets(trace, each, trace.arrival_ns))
        for each in question.objectives()
    ]
    verdicts = []
    for replicas in range(1, 9):
        spending, deployment = Spending(budgets), deploy(question.given() | {"replicas": replicas})

        def look(so_far, spending=spending):
            verdicts.append((spending.proves_miss(so_far), Spending(budgets).proves_miss(so_far)))

        replay(trace, deployment, costs().of(deployment), watch=look)
    assert set(verdicts) == {(True, True), (False, False)}
