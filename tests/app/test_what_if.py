import json

import pandas as pd
import pytest

from app.messages import with_controls
from planner.cost.select import Costs
from planner.engines import deploy
from planner.metrics.steps import steps_between
from planner.report.wording import ms
from planner.sizing.question import Origin, Question
from planner.sizing.whatif import examine, explain
from planner.trace.read import read_trace
from planner.trace.shape import overlay
from tests.app import samples


def replayed(visitor, servecast, *extra, status=0):
    return servecast(*visitor.command("replay"), *extra, "--json", status=status).json


def shows(visitor, summary):
    rows = (
        " | ".join([metric.upper(), *map(ms, summary[f"{metric}_ms"].values())])
        for metric in ("ttft", "tpot", "itl", "e2e")
    )
    return all(row in visitor.text for row in rows)


def test_the_first_launch_replays_the_bundled_trace_and_calls_it_synthetic(visit, servecast):
    visitor = visit()
    visitor.unfold("steps")
    assert "waited longest for its first token" in visitor.text
    assert "Rests on a guess: synthetic traffic" in visitor.text
    assert "Predicted by simulation" in visitor.text
    assert shows(visitor, replayed(visitor, servecast))


@pytest.mark.parametrize(("replicas", "multiple"), [("2", 1), ("1", 2)])
def test_headroom_is_where_the_command_line_starts_to_miss(
    visit, log, servecast, replicas, multiple
):
    visitor = visit(replicas=replicas, **{"rate-scale": str(multiple)})
    holds = multiple * float(visitor.text.split("meets the SLO up to ")[1].partition("×")[0])
    replayed(visitor, servecast, "--rate-scale", holds * 0.99)
    replayed(visitor, servecast, "--rate-scale", holds * 1.04, status=3)


def test_a_link_carries_every_setting_and_the_baseline(visit, log, servecast):
    first = visit()
    before = replayed(first, servecast)["slo"][0]["value_ms"]
    first.click("pin")
    first.unfold("topic Engine", "topic Objectives")
    first.set("router", "least-loaded")
    first.set("More settings", "block_size")
    first.set("block_size", 32)
    first.set("enable_prefix_caching", False)
    first.set("objectives", ["99%:ttft=1s,e2e=9s"])
    first.set("replicas", 9)
    assert "--no-enable-prefix-caching" in first.command("replay")
    after = replayed(first, servecast)["slo"][0]["value_ms"]
    assert after < 0.95 * before
    assert f"▼ {1 - after / before:.0%} from {ms(before)}" in first.text
    assert "Replicas 3 → 9" in first.text
    assert visit(**first.app.query_params).text == first.text


@pytest.mark.parametrize(
    "flags",
    [
        {"tp": "3"},
        {"replicas": "0"},
        {"slo": "ttft=fast"},
        {"window": "2h:3h"},
        {"step-cost": "base=1"},
        {"slo": "ttft.p99=1s@tenant"},
    ],
    ids=str,
)
def test_bad_input_shows_the_command_lines_message(visit, log, servecast, flags):
    words = [word for name, value in flags.items() for word in (f"--{name}", value)]
    refusal = servecast("replay", log, "--model", "llama-3.1-8b", "--gpu", "h100", *words, status=2)
    visitor = visit(**flags)
    assert visitor.errors == [with_controls(refusal.err.partition("error: ")[2].strip())]
    assert "the SLO" not in visitor.text.replace(visitor.errors[0], "")


@pytest.mark.parametrize(
    ("flags", "expected"),
    [
        ({"max-model-len": "100"}, "No request could be served"),
        ({"model": "none", "gpu": "none", "step-cost": "base_ms=5"}, "as given by “Step cost”"),
        ({"prefill-replicas": "1"}, "1 prefill replica"),
        ({"window": "0:1ms", "slo": "itl.mean=1s"}, "1 request in"),
    ],
    ids=str,
)
def test_unusual_fleets_and_traces_are_drawn(visit, log, flags, expected):
    visitor = visit(**flags)
    assert not visitor.errors
    assert expected in visitor.text


def test_a_long_trace_gets_its_verdict_first_and_the_rest_on_request(
    visit, log, servecast, monkeypatch
):
    monkeypatch.setattr("planner.replay.result.MOST_EXPLAINED", 100)
    visitor = visit()
    assert shows(visitor, replayed(visitor, servecast))
    assert "not replayed yet" in visitor.text and "Where the tail" not in visitor.text
    visitor.click("explain")
    assert "meets the SLO up to" in visitor.text and "Where the tail" in visitor.text


def test_the_evidence_does_not_grow_with_the_trace(log):
    question = Question({"model": "llama-3.1-8b", "gpu": "h100", "replicas": 64}, ["ttft.p99=1s"])
    small, large = (
        len(
            json.dumps([examine(t, question, Costs(), Origin()), explain(t, question, Costs(), [])])
        )
        for t in (overlay(read_trace(log), n) for n in (1, 20))
    )
    assert large < 1.5 * small


def test_a_missed_tpot_is_not_blamed_on_the_queue(visit, log):
    query = {"max-num-seqs": "8", "replicas": "1", "slo": "tpot.p99=8ms"}
    cause = visit(**query).text.partition("Predicted by simulation")[0].split(" | ")[-2]
    assert "Max sequences" not in cause and "TPOT goes to" in cause


def test_a_fleet_that_meets_the_slo_has_a_launch_line_that_starts(visit, log):
    visitor = visit(model="llama-3.1-70b", tp="2", replicas="64", slo="ttft.p99=5s")
    assert "meets the SLO" in visitor.text and "--max-model-len" in visitor.app.code[-1].value


def test_a_pasted_manifest_gives_the_fleet_that_from_server_reads(visit, log, servecast):
    log.with_name("pod.yaml").write_text(samples.MANIFEST)
    visitor = visit()
    visitor.unfold("topic paste")
    visitor.app.text_area("pasted").set_value(samples.MANIFEST)
    visitor.click("read pasted")
    assert "4 × H100 SXM" in visitor.text and "--enforce-eager" in visitor.text
    flags = "--gpu", "h100", "--from-server", "pod.yaml", "--json"
    assert shows(visitor, servecast("replay", log, *flags).json)


def test_the_timeline_splits_the_steps_that_the_command_line_logs(log, servecast):
    fleet = {"model": "llama-3.1-8b", "gpu": "h100", "replicas": 2}
    servecast("replay", log, *(f"--{k}={v}" for k, v in fleet.items()), "--steps-out", "steps.csv")
    trace, deployment = read_trace(log), deploy(fleet)
    drawn = steps_between(trace, deployment, Costs().of(deployment), (10, 12), replica=1)["steps"]

    rows = pd.read_csv("steps.csv")
    rows = rows[(rows.replica == 1) & (rows.start_s - trace.arrival_ns[0] / 1e9).between(10, 12)]
    in_prompt = rows.computed_before < trace.prompt_tokens[rows.request_id]
    for phase, chosen in (("prefill", in_prompt), ("decode", ~in_prompt)):
        logged = (rows.scheduled_tokens * chosen).groupby(rows.step).sum().tolist()
        assert any(logged)
        assert [step[phase] for step in drawn] == logged
