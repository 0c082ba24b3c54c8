"""Which layouts a search tries, and that it finds the best of them."""

import json
from dataclasses import dataclass, replace
from itertools import product
from pathlib import Path

import pytest

import planner
from planner.catalog.split import Split
from planner.cost.profile import Cost
from planner.cost.select import Costs
from planner.cost.step import StepCost
from planner.engines import capacity
from planner.errors import InputError
from planner.metrics.guesses import thin_cache_gib
from planner.report import document
from planner.sizing.plan import make_plan
from planner.sizing.question import Question
from planner.sizing.search import Search
from planner.sizing.space import build_space
from planner.sizing.trial import Conditions, Evaluator
from tests.sizing.test_search import passes
from tests.sizing.workloads import STEP, chat, steady, trace_of, written

LIMITS = {"max_num_seqs": 64, "max_num_batched_tokens": 2048}
MIXTRAL = {"model": "mixtral-8x7b", "gpu": "h100", **LIMITS}
SLO = ["ttft.p95=250ms", "tpot.p95=30ms"]


@dataclass(frozen=True)
class ByLayout(Costs):
    """Costs that a test chooses: each rank has attention of its own, and all share the experts."""

    ep_gain: float = 1.0
    tp_band: float = 0.0  # at TP 2 and under

    def of(self, deployment):
        split = deployment.split
        shared = 0.4 / split.gpus / (self.ep_gain if split.ep > 1 else 1)
        own, tokens = 0.02 / split.tp + 0.004 * (split.tp - 1), (0, 1000)
        step = StepCost(tokens, (5, 5 + 1000 * own), shared_ms=(0, 1000 * shared))
        if split.dp == 1:
            step = StepCost(tokens, (5, 5 + 1000 * (own + shared)))
        return replace(Cost.given(step), band=self.tp_band if split.tp <= 2 else 0.0)


def splits(settings, search=(), costs=Costs()):  # noqa: B008
    question = Question(LIMITS | settings, SLO, search=search)
    return build_space(trace_of(chat(50)), question, costs).designs


def tried(settings, search=(), costs=Costs()):  # noqa: B008
    return {design.deployment.split for design in splits(settings, search, costs)}


def test_an_expert_model_is_tried_in_each_layout_that_starts():
    # Its 87 GiB do not fit one GPU, and 8 experts cannot be dealt to more than 8.
    sizes = (2, 4, 8)
    assert tried(MIXTRAL) == {
        *(Split(tp=n) for n in sizes),
        *(Split(tp=n, ep=n) for n in sizes),
        *(Split(dp=n, ep=n) for n in sizes),
    }
    wide = splits({"model": "qwen3-30b-a3b", "gpu": "gb200"}, ["scheduler=vllm,sglang"])
    assert not any(capacity(design.deployment).refusals for design in wide)
    assert Split(dp=64, ep=64) in {design.deployment.split for design in wide}


@pytest.mark.parametrize(
    ("fixed", "expected"),
    [
        ({"tp": 4}, {Split(4), Split(4, ep=4), Split(4, dp=2, ep=8)}),
        ({"tp": 4, "data_parallel_size": 1}, {Split(4), Split(4, ep=4)}),
        ({"tp": 4, "enable_expert_parallel": False}, {Split(4), Split(4, dp=2)}),
        ({"tp": 1, "data_parallel_size": 4}, {Split(dp=4), Split(dp=4, ep=4)}),
        ({"tp": 4, "kv_cache_tokens": 50_000}, {Split(4)}),
    ],
)
def test_what_is_given_stays(fixed, expected):
    assert tried(MIXTRAL | fixed) == expected


def test_one_step_cost_does_not_rank_layouts():
    assert tried(MIXTRAL, costs=Costs(StepCost.parse(STEP))) == {Split(2), Split(4), Split(8)}


def test_only_a_dense_model_that_fits_no_node_gets_stages():
    assert {split.pp for split in tried({"model": "llama-3.1-70b", "gpu": "h100"})} == {1}
    large = {"model": "llama-3.1-405b", "gpu": "h100"}
    assert tried(large) == {Split(8, pp=2), Split(8, pp=3), Split(16)}
    for held in ({"tp": 4}, {"tp": 8, "pipeline_parallel_size": 1}):
        with pytest.raises(InputError, match="not fit"):
            tried(large | held)


def test_a_searched_prefill_pool_gets_a_layout_of_its_own():
    designs = splits(MIXTRAL, ["split"], ByLayout())
    pairs = {tuple(pool.split for pool in design.pools) for design in designs}
    assert {(Split(8),), (Split(8), Split(8)), (Split(8), Split(dp=2, ep=2))} <= pairs
    held = splits(MIXTRAL | {"prefill_tp": 2}, ["prefill-replicas=1,2"], ByLayout())
    assert {design.pools[1].tp for design in held} == {2}
    assert len({design.pools[1].split for design in held}) > 1


@pytest.mark.parametrize(("rate", "ep_gain"), [(25, 1.0), (60, 2.5)])
def test_the_minimum_over_layouts_is_that_of_brute_force(rate, ep_gain):
    trace, costs = trace_of(chat(300, rate)), ByLayout(ep_gain=ep_gain)
    question, sizes = Question(MIXTRAL, SLO), (2, 4, 8)
    dealt = {"enable_expert_parallel": True}
    simplest_first = [
        [{"tp": n} for n in sizes],
        [{"tp": n, **dealt} for n in sizes],
        [{"data_parallel_size": n, **dealt} for n in sizes],
    ]
    gpus, kind = next(
        (gpus, kind)
        for gpus, (kind, layouts) in product(range(2, 65, 2), enumerate(simplest_first))
        for each, layout in zip(sizes, layouts, strict=True)
        if gpus % each == 0 and passes(trace, question, costs, replicas=gpus // each, **layout)
    )
    least = make_plan(trace, question, costs)["minimum"]
    assert (least["gpus"], (least["ep"] > 1) + (least["dp"] > 1)) == (gpus, kind)
    assert least["gpus"] == least["replicas"] * least["tp"] * least["dp"] * least["pp"]
    assert least["nodes"] == -(-gpus // 8)


def test_a_tie_goes_to_the_simpler_layout_and_then_to_the_narrower_band():
    trace, slo = trace_of(steady(100, 1, 100, 5)), ["ttft.p95=5s"]
    plan = make_plan(trace, Question(MIXTRAL, slo), ByLayout(ep_gain=3))
    assert [plan["minimum"][key] for key in ("gpus", "tp", "dp", "ep")] == [2, 2, 1, 1]
    roles = {(fleet["dp"], fleet["ep"]): fleet["role"] for fleet in plan["candidates"]}
    assert roles[1, 2] == roles[2, 2] == "less simple"
    report = document.as_markdown(plan)
    assert "+ EP 2 as many do, but its layout is harder to run" in report
    assert "DP 8 + EP 8" in plan["search"]["larger_layouts"]

    # Two replicas at TP 2 are 64% busy, and one at TP 4 is 70% busy.
    busy, question = trace_of(steady(300, 0.1, 600)), Question(MIXTRAL, ["ttft.p95=300ms"])
    for band, tp in ((0.0, 2), (0.05, 4)):
        least = make_plan(busy, question, ByLayout(tp_band=band))["minimum"]
        assert (least["gpus"], least["tp"]) == (4, tp)


def test_spares_favour_small_replicas():
    trace, costs = trace_of(chat(300, 25)), ByLayout()
    plan = make_plan(trace, Question(MIXTRAL | {"data_parallel_size": 1}, SLO, spare=4), costs)
    least, fleet = plan["minimum"], plan["recommended"]
    each = least["gpus"] // least["replicas"]
    assert fleet["gpus"] < least["gpus"] + 4 * each
    fewer = fleet["settings"] | {"replicas": fleet["replicas"] - 4}
    assert passes(trace, Question(MIXTRAL, SLO), costs, **fewer)


def test_ranks_prefill_at_once_but_share_the_experts():
    # 12,000 tokens a second. Each of 4 ranks takes 1 ms for its own, and all 0.5 ms for everyone's.
    step = StepCost((0, 1), (0, 1), shared_ms=(0, 0.5))
    trace, settings = trace_of(steady(1000, 0.1, prompt=1200)), MIXTRAL | {"tp": 1}
    question = Question(settings | {"data_parallel_size": 4}, ["ttft.max=20s"])
    design = build_space(trace, question, Costs(step)).designs[0]
    fewest = Search(Evaluator(trace, question.objectives()), [design], list).sizes(
        design, Conditions()
    )
    assert fewest[0] == 8  # 1,200,000 tokens × 0.75 ms in 119.9 s
    assert not passes(trace, question, Costs(step), replicas=7)


def test_a_dense_models_ranks_are_counted_once(servecast, tmp_path):
    path = written(chat(100), tmp_path)
    flags = ("--model", "llama-3.1-8b", "--step-cost", STEP, "--slo", "ttft.p95=1s", "--tp", 1)
    held = ("--max-num-seqs", 64, "--max-num-batched-tokens", 512, "--replicas", 3)
    found = servecast("plan", path, *flags, *held, "--data-parallel-size", 2, "--json").json
    fleet = found["recommended"]
    assert (fleet["gpus"], fleet["replicas"], fleet["dp"]) == (6, 6, 1)
    assert servecast(*fleet["replay_command"].split()[1:], "--json").json["gpus"] == 6
    assert "no experts" in servecast("plan", path, *flags, "--search", "dp=1,2", status=2).err


def test_gpus_without_a_price_are_ranked_by_their_number(servecast, tmp_path):
    command = ("plan", written(chat(100), tmp_path), "--step-cost", STEP, "--slo", "ttft.p95=1s")
    command += ("--max-num-seqs", 64, "--max-num-batched-tokens", 512, "--json")
    found = servecast(*command, "--search", "gpu=h100,gb300").json
    assert found["search"]["minimized"] == "gpus"
    assert "not by cost, since there is no price for gb300" in json.dumps(found["warnings"])
    every = servecast(*command, "--search", "gpu", "--price", "l4=0.1").json
    assert (every["search"]["minimized"], every["minimum"]["gpu"]) == ("cost", "l4")
    assert any("left out" in text and "gb300" in text for text in every["warnings"])


def test_the_example_compares_layouts_on_the_same_nodes(servecast, tmp_path):
    example = Path(__file__).parents[2] / "examples" / "layouts.yaml"
    found = servecast("compare", example, "--trace", written(chat(50), tmp_path), "--json").json
    shown = [(each["nodes"], each["layout"]["dp"]) for each in found["configurations"].values()]
    assert shown == [(2, 1), (2, 1), (2, 8), (2, 16)]


R1 = {"model": "deepseek-r1", "gpu": "b200", "max_num_batched_tokens": 8192}


def test_a_layout_that_barely_fits_is_left_out_unless_it_is_given_or_the_only_one():
    space = build_space(trace_of(chat(50)), Question(LIMITS | R1, SLO), Costs())
    assert min(design.deployment.split.gpus for design in space.designs) == 8
    assert "left out TP 4 on B200" in space.untried[0].text
    assert Split(4) in tried(R1 | {"tp": 4})
    assert Split(4) in tried(R1, ["tp=4,8"])
    dense = {"model": "llama-3.1-8b", "gpu": "h100", "gpu_memory_utilization": 0.06}
    assert all(thin_cache_gib(design.deployment) for design in splits(dense))


def test_only_the_limits_that_leave_too_little_cache_are_left_out():
    question = Question({"model": "deepseek-r1", "gpu": "b200", "max_num_seqs": 64}, SLO)
    space = build_space(trace_of(chat(50)), question, Costs())
    assert not any(thin_cache_gib(design.deployment) for design in space.designs)
    assert Split(4) in {design.deployment.split for design in space.designs}
    assert any("the larger limits at TP 4" in why for why in space.left_out)


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"model": "deepseek-v3.2", "gpu": "a100", "pipeline_parallel_size": 2}, "another GPU"),
        ({"model": "deepseek-r1", "gpu": "a100", "scheduler": "trtllm"}, "another GPU"),
        ({"model": "qwen3-30b-a3b", "gpu": "h100", "block_size": 24}, "--block-size"),
    ],
)
def test_a_refusal_blames_no_layout_that_is_not_its_cause(settings, cause):
    with pytest.raises(InputError, match=cause) as refusal:
        splits(settings | {"tp": 8})
    assert "TP" not in str(refusal.value)


def test_a_given_tp_that_does_not_fit_is_refused_as_given():
    with pytest.raises(InputError) as refusal:
        splits({"model": "deepseek-r1", "gpu": "h100", "scheduler": "trtllm", "tp": 2})
    assert "TP 2" in str(refusal.value) and "DP" not in str(refusal.value)


@pytest.mark.parametrize("cheap", ["h100", "h200"])
def test_a_gpu_without_a_price_does_not_hide_the_prices_of_those_that_tie(cheap):
    prices = {"h100": 3, "h200": 3, cheap: 2}
    plan = planner.plan(
        chat(50, 2),
        SLO,
        model="llama-3.1-8b",
        tp=1,
        search=["gpu=h100,h200,gb300"],
        price=prices,
        **LIMITS,
    )
    assert plan.data["recommended"]["gpu"] == cheap
    roles = {fleet["gpu"]: fleet["role"] for fleet in plan.data["candidates"]}
    assert roles["gb300"] == "unpriced" and "no price to compare" in document.as_markdown(plan.data)
