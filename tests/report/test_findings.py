"""What a plan says of its fleet, and which facts decide the words."""

import pytest

import planner
from planner.metrics.notices import Code, Notice, sentences
from planner.report import document, findings
from tests.sizing.workloads import STEP, chat

FIXED = {"step_cost": STEP, "max_num_seqs": 64, "max_num_batched_tokens": 2048}


def test_every_stage_of_a_pipeline_is_counted_and_paid_for():
    layout = {"tp": 4, "pipeline_parallel_size": 2}
    plan = planner.plan(chat(200), "ttft.p90=1s", price=2, spare=1, **layout, **FIXED).data
    fleet = plan["recommended"]
    assert (fleet["replicas"], fleet["pp"], fleet["gpus"]) == (2, 2, 16)
    assert (fleet["predicted"]["gpus"], plan["minimum"]["gpus"]) == (16, 8)
    assert (fleet["cost_per_month"], fleet["price_per_gpu_hour"]) == (16 * 2 * 730, 2)
    assert all(row["gpus"] == 8 * row["replicas"] for row in plan["growth"])
    assert "Run 2 replicas at TP 4 × PP 2 behind" in document.as_markdown(plan)


def test_speculation_is_named_with_its_acceptance():
    drafting = {"num_speculative_tokens": 3, "acceptance_length": 2.5}
    plan = planner.plan(chat(200), "ttft.p90=1s", **drafting, **FIXED).data
    assert "3 speculative tokens at an acceptance length of 2.5" in findings.layout(plan["minimum"])
    assert "emits 2.5 tokens on average" in document.as_markdown(plan)


@pytest.mark.parametrize("tenant", ["100%:a", "me@tenant"])
def test_a_tenants_name_decides_nothing(tenant):
    trace = chat(200, tenant=tenant)
    plan = planner.plan(trace, f"e2e.p90=900ms@tenant={tenant}", **FIXED).data
    assert "end-to-end time" in plan["breaks"]["sentence"]
    assert findings.predicted(plan["recommended"]["predicted"]["slo"][0]).endswith(" ms")


def test_a_warning_is_given_once_for_each_subject():
    notices = [
        Notice(Code.REJECTED, "1 request was shed.", "Raise the limit.", "shed"),
        Notice(Code.REJECTED, "3 requests timed out.", subject="timed out"),
        Notice(Code.REJECTED, "9 requests were shed.", "Raise the limit.", "shed"),
    ]
    assert sentences(notices) == ["1 request was shed. Raise the limit.", "3 requests timed out."]
