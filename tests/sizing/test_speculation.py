"""Where drafts pay, against step costs whose answer can be worked out."""

import pytest

from planner.api import Plan
from planner.errors import InputError
from planner.report import document
from planner.sizing.plan import make_plan
from planner.sizing.question import Question
from planner.sizing.space import build_space
from tests.sizing.test_search import passes
from tests.sizing.workloads import costs, steady, trace_of

LIMITS = {"max_num_seqs": 256, "max_num_batched_tokens": 2048}
DRAFTS = {"num_speculative_tokens": 3, "acceptance_length": 2.0}
SLO = ["tpot.p95=30ms", "ttft.p95=200ms"]
TRACE = trace_of(steady(600, 0.1, prompt=1, output=41))


def speculation(step, settings=DRAFTS, **asked):
    plan = make_plan(TRACE, Question(LIMITS | settings, SLO, **asked), costs(step))
    return plan, plan["speculation"]


def test_drafts_stop_paying_where_the_arithmetic_says():
    # At r tokens a millisecond, plain TPOT is 10 / (1 - r). With drafts a step verifies four tokens
    # and emits two, so TPOT is 5 / (1 - 2r). They are equal at r = 1/3, which is 8.3 requests a
    # second, where a step with drafts lasts 30 ms and holds 5 requests.
    plan, found = speculation("base_ms=10,token_ms=1")
    stops = found["stops_paying"]
    replicas = plan["recommended"]["replicas"]
    assert (found["pays"], found["starts_paying"]) == ("in part", None)
    assert stops["requests_per_s"] / replicas == pytest.approx(8.3, rel=0.1)
    assert stops["drafts"]["batch_size"] == pytest.approx(5, rel=0.2)
    assert found["holds_to_load"]["drafts"] < found["holds_to_load"]["plain"]
    plain = Question(LIMITS, SLO), costs("base_ms=10,token_ms=1")
    assert passes(TRACE, *plain, replicas=found["gpus"]["plain"])
    assert found["gpus"]["drafts"] == plan["recommended"]["gpus"]
    assert list(Plan(plan).speculation["drafts_tpot_ms"]) == [
        point["drafts"]["tpot_ms"] for point in found["curve"]
    ]
    for page in (document.as_markdown(plan), document.as_html(plan)):
        assert f"stop paying at {stops['load']:g}×" in page and "Batch with drafts" in page


def test_drafts_stop_paying_where_only_plain_decoding_holds():
    # A budget of 8 tokens verifies 2 requests a step for 4 tokens, or decodes 8. TPOT stays halved.
    small = {"max_num_seqs": 8, "max_num_batched_tokens": 8}
    trace, question = trace_of(steady(600, 0.2, 1, 41)), Question(DRAFTS | small, SLO)
    found = make_plan(trace, question, costs("base_ms=10"))["speculation"]
    stops = found["stops_paying"]
    assert stops["requests_per_s"] == pytest.approx(10, rel=0.1)
    assert stops["drafts"]["tpot_ms"] < stops["plain"]["tpot_ms"]


def test_drafts_may_pay_always_or_never():
    assert speculation("base_ms=10")[1]["pays"] == "throughout"
    _, wasted = speculation("base_ms=10,token_ms=0.2", DRAFTS | {"acceptance_length": 1.0})
    assert (wasted["pays"], wasted["stops_paying"]) == ("never", None)
    assert speculation("base_ms=10", {})[1] is None


def test_drafts_that_were_searched_and_lost_are_still_assessed():
    plan, found = speculation("base_ms=1,token_ms=1.5", {}, search=["spec-tokens=0,3:1.1"])
    assert not plan["recommended"]["settings"]["num_speculative_tokens"]
    assert (found["num_speculative_tokens"], found["acceptance_length"]) == (3, 1.1)
    assert found["gpus"]["drafts"] > found["gpus"]["plain"] == plan["recommended"]["gpus"]


def test_each_number_of_drafts_keeps_its_own_acceptance():
    question = Question(LIMITS | DRAFTS, SLO, search=["spec-tokens=0,1:1.7"])
    pools = [design.deployment for design in build_space(TRACE, question, costs()).designs]
    found = {pool.num_speculative_tokens: pool.acceptance_length for pool in pools}
    assert found == {0: None, 1: 1.7, 3: 2.0}
    today = Question(DRAFTS, SLO, current="replicas=2,spec-tokens=1").today()
    assert "acceptance_length" not in today


@pytest.mark.parametrize(
    ("settings", "search"),
    [
        ({"acceptance_length": 2.0}, ["spec-tokens=2,3"]),
        ({}, ["spec-tokens=0,3"]),
        (DRAFTS, ["spec-tokens=1"]),
        (DRAFTS, ["spec-tokens=3:2.5"]),
        ({}, ["spec-tokens=2,3", "acceptance-length=1.5,2"]),
        ({}, ["spec-tokens=3:many"]),
        (DRAFTS, ["speculative-method=mtp,ngram"]),
    ],
)
def test_an_acceptance_is_never_borrowed(settings, search):
    with pytest.raises(InputError, match="cceptance"):
        Question(settings, SLO, search=search)
