"""The state, through links and recorded commands."""

import json
import shlex
import shutil
from dataclasses import fields, replace
from pathlib import Path

import pytest

from app import links
from app.messages import with_controls
from app.session import Session
from app.state import Ref, State
from app.uploads import request_log
from planner.report.wording import ms
from tests.app import samples

RELEASED = Path(__file__).parents[1] / "released" / "1"
WHOLE = State(
    Ref("a log.csv", "0123456789abcdef"),
    {"model": "llama-3.1-8b", "gpu": "a100", "replicas": 5, "tp": 2, "router": "least-loaded"},
    reading={"columns": "arrival=a,b", "jitter": True},
    window="1m:9m",
    busiest="2m",
    rate_scale=2.5,
    shaping={"copies": 3},
    slo=("99%:ttft=1000ms,tpot=50ms", "e2e.mean=9000ms@tenant=a&b"),
    slo_window="1m",
    profile=Ref("steps", "fedcba9876543210"),
    step_cost="base_ms=5",
    price={"a100": 1.3, "b200": 4.0},
    reserved_price={"a100": 0.9},
    headroom=12.5,
    spare=1,
    other_gpus=("b200",),
    search=("kv-cache-dtype=auto,fp8",),
    held={"tp": 4, "router": None},
    minimize="cost",
    host_memory=0.0,
    deployable=True,
    current="replicas=6,gpu=h100",
)


def test_a_link_carries_every_field():
    assert all(WHOLE.get(item.name) != State.first().get(item.name) for item in fields(State))
    assert links.from_query(links.to_query(WHOLE)) == (WHOLE, [])


def test_a_recorded_command_asks_the_same_question():
    words = ["plan", "logs/a log.csv", "--jitter", "--rate-scale", "2.5", "--busiest", "2m"]
    command = shlex.join(["servecast", *words, *WHOLE.question().words()])
    state, problems = links.of_command(command, {"logs/a log.csv": WHOLE.trace.digest + "0" * 48})
    assert not problems
    assert state.question() == WHOLE.question()
    assert (state.trace, state.rate_scale, state.busiest) == (WHOLE.trace, 2.5, "2m")


def test_no_fleet_that_is_tried_changes_the_search():
    found = {"model": "llama-3.1-8b", "gpu": "b200", "tp": 4, "kv_offloading_size": 64.0}
    once = WHOLE.trying(found | {"replicas": 2}, "30s")
    twice = once.trying({**found, "gpu": "a100", "router": "random"}, None)
    assert once.what_if().settings == found | {"replicas": 2}
    assert once.what_if().price == ["b200=4"]
    assert once.question() == twice.question() == WHOLE.question()
    assert once.chosen("gpu", "h200").question().settings["gpu"] == "h200"


def test_a_link_of_release_1_prices_its_own_gpu_and_no_other():
    state, problems = links.from_query({"price": ["2.1"], "gpu": ["a100"], "trace": ["log.csv"]})
    assert not problems and state.trace == Ref("log.csv")
    assert replace(state, other_gpus=("b200",)).question().prices() == {"a100": 2.1}


@pytest.mark.parametrize("digest", ["", "0" * 16])
def test_another_file_keeps_a_links_window_or_says_that_it_did_not(digest):
    visitor = Session()
    visitor.read_url({"trace": ["log.csv"], "trace-sha256": [digest], "window": ["1m:2m"]})
    visitor.upload(request_log("other.csv", b"other"))
    assert (visitor.state.window is None) == bool(digest) == ("Window 1m:2m" in str(visitor.notes))


def test_a_file_that_was_rewritten_is_not_taken_for_the_links(visit, log):
    link = visit("traces", window="1s:9s").app.query_params
    samples.request_log(log, seed=1)
    visitor = visit("traces", **link)
    assert "its content differs" in visitor.errors[0] and "Requests" not in visitor.text
    visitor.click("namesake")
    assert "1s:9s" in visitor.command("trace")


def test_a_plan_of_release_1_opens_on_its_own_trace_and_says_what_changed(visit, log, monkeypatch):
    monkeypatch.setenv("SERVECAST_DB", shutil.copy(RELEASED / "servecast.db", "released.db"))
    visitor = visit("saved_plans")
    visitor.click("candidate 0")
    assert "'trace.csv' is not here" in visitor.errors[0]
    visitor.go("what_if")
    visitor.upload(RELEASED / "trace.csv", "any name.csv")
    check = json.loads((RELEASED / "plan.json").read_text())["candidates"][0]["slo"][0]
    assert "1 × H100 SXM meets the SLO" in visitor.text and check["slo"] in visitor.text
    assert ms(check["value_ms"]) in visitor.text


def test_a_saved_plan_keeps_its_step_costs_when_the_default_changes(visit, log, servecast):
    fleet = "--model llama-3.1-8b --gpu h100 --tp 1 --max-num-seqs 256 --max-num-batched-tokens 512"
    made = servecast("plan", log, *fleet.split(), "--slo", "ttft.p99=500ms", "--json").json
    servecast("calibrate", "import", RELEASED / "measured.json")
    visitor = visit("saved_plans")
    visitor.click("candidate 0")
    assert visitor.app.query_params["profile"] == "bundled"
    assert ms(made["candidates"][0]["slo"][0]["value_ms"]) in visitor.text


@pytest.mark.parametrize(
    ("worded", "shown"),
    [
        ("Raise --max-num-seqs, or set --price.", "Raise “Max sequences”, or set “Price”."),
        ("Try --no-enable-prefix-caching.", "Try “Prefix caching” off."),
        ("It's `servecast calibrate run --tp 2`.", "It's `servecast calibrate run --tp 2`."),
        ("No column '--rate'; see --enforce-eager.", "No column '--rate'; see --enforce-eager."),
    ],
)
def test_a_message_names_controls_but_leaves_commands_and_quoted_names(worded, shown):
    assert with_controls(worded) == shown
