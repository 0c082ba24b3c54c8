"""A limit leaves its default only for a gain that plain replays confirm."""

import numpy as np
import pytest

from planner.report import document
from planner.sizing import tuning
from planner.sizing.plan import make_plan
from planner.sizing.question import Question
from planner.trace.bootstrap import bootstrap
from planner.trace.shape import scale_rate
from tests.sizing.test_search import brute_force, passes
from tests.sizing.workloads import chat, costs, trace_of

BUDGET = "max_num_batched_tokens"
# A decode that shares its step with a whole prompt of 320 tokens waits for 21 ms.
STALLS = ["itl.p90=20ms", "ttft.p90=1s"]


def test_defaults_that_do_as_well_are_left_alone():
    trace, question = trace_of(chat(300, 90)), Question({}, ["ttft.p90=200ms", "tpot.p90=30ms"])
    plan = make_plan(trace, question, costs())
    fleet = plan["recommended"]
    gpus, equals = brute_force(trace, question, costs(), {"max_num_seqs": (None, 32)})
    assert (fleet["gpus"], len(equals), plan["changed_limits"]) == (gpus, 2, [])
    plain = make_plan(trace, Question({"max_num_seqs": None}, ["ttft.p90=1h"]), costs())
    assert fleet["launch_command"] == plain["recommended"]["launch_command"]
    assert "Why this flag" not in document.as_markdown(plan)


def test_a_flag_that_saves_gpus_says_how_many():
    trace, question = trace_of(chat(300, 90)), Question({}, STALLS)
    plan = make_plan(trace, question, costs())
    (limit,), fleet = plan["changed_limits"], plan["recommended"]
    by_default, _ = brute_force(trace, question, costs(), {})
    assert (limit["setting"], limit["value"]) == (BUDGET, fleet[BUDGET])
    assert limit["gpus_without"] == by_default > fleet["gpus"]
    assert f"saves {by_default - fleet['gpus']} GPU" in document.as_markdown(plan)


def test_a_flag_that_adds_headroom_does_so_on_other_samples_too():
    trace, question = trace_of(chat(300, 10)), Question({}, STALLS)
    plan = make_plan(trace, question, costs())
    (limit,), fleet = plan["changed_limits"], plan["recommended"]["settings"]
    assert limit["gpus_without"] == fleet["replicas"] == 1
    between = np.sqrt(limit["holds_to_load_without"] * plan["holds_to_load"])
    for seed in (10, 11):
        busier = scale_rate(bootstrap(trace, seed), between)
        assert passes(busier, question, costs(), **fleet)
        assert not passes(busier, question, costs(), replicas=1)
    assert "adds headroom" in document.as_markdown(plan)


def test_a_gain_on_this_sample_alone_changes_nothing(monkeypatch):
    """The worst of a hundred requests decides, and that is chance."""
    trace = trace_of(chat(100, 5))
    question = Question({"max_num_seqs": 64}, ["tpot.max=40ms", "ttft.p90=300ms"])
    assert make_plan(trace, question, costs())["changed_limits"] == []
    monkeypatch.setattr(tuning, "SAMPLES", 0)
    assert make_plan(trace, question, costs())["changed_limits"]


@pytest.mark.parametrize("listed", ["4,64,512", "512,64,4"])
def test_of_listed_values_the_nearest_stands_for_the_default(listed):
    question = Question({BUDGET: 2048}, ["ttft.p90=200ms"], search=[f"max-num-seqs={listed}"])
    plan = make_plan(trace_of(chat(100, 5)), question, costs())
    assert (plan["recommended"]["max_num_seqs"], plan["changed_limits"]) == (512, [])
