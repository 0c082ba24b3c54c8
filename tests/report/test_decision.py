"""The first page: one count, and figures that agree with it."""

import json
import re
from pathlib import Path

import pytest

import planner
from planner.api import Plan
from planner.metrics.attribution import PARTS
from planner.report import charts, decision, document
from planner.report.theme import chart_spec
from planner.sizing.plan import make_plan
from planner.sizing.question import Question
from tests.sizing.test_traffic_range import SERIAL, with_bursts
from tests.sizing.workloads import costs, steady, trace_of

RELEASED = Path(__file__).parents[1] / "released" / "1" / "plan.json"


def first_page(plan):
    return document.as_markdown(plan).partition("## How to run it")[0]


def counts(plan):
    return [int(gpus.lstrip("= ")) for gpus, _ in decision.adding_up(plan)]


@pytest.fixture(scope="module")
def margins():
    """Each replica serves ten a second, and 25 come."""
    fleet = {"tp": 2, "max_num_seqs": 1, "max_num_batched_tokens": 2048}
    question = Question(fleet, ["ttft.p99=300ms"], headroom="60%", spare=1)
    return make_plan(trace_of(steady(1000, 0.04)), question, costs("base_ms=100", band=0.3))


def test_the_count_adds_up_from_the_minimum(margins):
    # 2.5 replicas, then 3.25 with slower steps, 5.2 with more traffic, and a spare
    assert counts(margins) == [6, 2, 4, 2, 14]
    page = first_page(margins)
    assert "likely 4 to 8 × GPU. Buying 14 covers that." in page
    assert "a first token within 300 ms for 99% of requests" in page
    assert set(re.findall(r"(\d+) GPUs[;.]", page)) == {"14"}


@pytest.mark.parametrize(
    "change",
    [{"gpus_range": [4, 20]}, {"range_slowdown": 0.15}, {"gpu": "b200", "gpus": 4}, {"gpus": 8}],
)
def test_the_sum_holds_when_its_steps_cannot_be_told_apart(margins, change):
    plan = margins | (
        {"recommended": margins["recommended"] | change} if "gpus" in change else change
    )
    *parts, total = counts(plan)
    assert len(parts) == 3 and sum(parts) == total == plan["recommended"]["gpus"]


def test_a_burst_is_named_in_the_terminal_the_report_and_python(servecast):
    plan = planner.plan(with_bursts((65.2, 60)), "ttft.max=1050ms", **SERIAL)
    high = plan.ranges.high["overall"]
    assert plan.ranges.loc["traffic"].tolist() == [1, high]
    shown = " ".join(servecast("plans", "show", plan.save()).out.split())
    for text in (shown.partition("Start each")[0], first_page(plan.data)):
        assert f"likely 1 to {high} × GPU. Buying 6 may miss the SLO" in text
        assert "the minimum would be 1." in text and "times as much log" in text


def test_a_size_that_was_given_is_not_called_the_minimum():
    page = first_page(planner.plan(steady(500, 0.04), "ttft.p99=300ms", replicas=9, **SERIAL).data)
    assert "as given by --replicas" in page and "likely at most 9 × GPU" in page


def test_a_plan_of_release_1_says_that_it_has_no_range_for_the_traffic():
    plan = json.loads(RELEASED.read_text())
    *parts, total = counts(plan)
    assert sum(parts) == total and "left out: the plan predates it" in first_page(plan)
    assert Plan(plan).ranges.index.tolist() == ["overall", "step costs"]


def test_each_part_of_a_latency_has_its_own_colour():
    each = dict.fromkeys(PARTS, 1.0)
    spec = chart_spec(charts.attribution({"median": each, "slowest": each}, PARTS, ""))
    assert len(set(spec["encoding"]["color"]["scale"]["range"])) == len(PARTS)
