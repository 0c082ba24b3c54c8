"""Size, Traces, Calibration and Saved plans."""

import json

import numpy as np

from benchmarks import exporter
from planner.report.wording import ms
from tests.app import samples

FLEET = "--model", "llama-3.1-8b", "--gpu", "h100"
FIXED = "--tp", 1, "--max-num-seqs", 256, "--max-num-batched-tokens", 2048  # for a short search


def sizing(visit, **query):
    limits = {"max-num-seqs": "256", "max-num-batched-tokens": "2048"}
    visitor = visit("size", **limits, **query)
    visitor.set("fixed", ["tp", "max_num_seqs", "max_num_batched_tokens"])
    return visitor


def test_size_finds_and_saves_the_plan_that_the_command_line_makes(visit, log, servecast):
    visitor = sizing(visit, **{"rate-scale": "3"})
    visitor.set("headroom", 20)
    visitor.click("search")
    assert not servecast("plans", "list", "--json").json["plans"]
    visitor.click("save")
    (listed,) = servecast("plans", "list", "--json").json["plans"]
    saved = servecast("plans", "show", listed["name"], "--json").json
    made = servecast(*visitor.command("plan"), "--json").json
    assert made["margins"]["headroom"] == 0.2
    for key in ("recommended", "minimum", "gpus_range", "candidates", "reproduce"):
        assert saved[key] == made[key]
    assert f"Recommended: {made['recommended']['gpus']} × H100" in visitor.text

    visitor.set("ttft", 400.0)
    assert "The settings have changed since this search" in visitor.text
    loser = made["candidates"][0]
    visitor.click("candidate 0")
    assert f"{loser['gpus']} × H100 SXM misses the SLO" in visitor.text
    assert f"ttft.p99=500ms | {ms(loser['slo'][0]['value_ms'])}" in visitor.text


def test_size_says_why_no_fleet_will_do(visit, log, servecast):
    visitor = sizing(visit, slo="ttft.p99=1ms")
    visitor.click("search")
    assert visitor.errors == [
        servecast(*visitor.command("plan"), "--json", status=3).json["reason"]
    ]


def test_an_upload_is_mapped_cut_and_described_as_inspect_does(visit, log, servecast):
    visitor = visit("traces")
    visitor.upload(samples.request_log(log.with_name("odd.csv"), samples.ODD_COLUMNS))
    refusal = servecast("trace", "inspect", "odd.csv", status=2).err
    assert visitor.errors == [refusal.removeprefix("error: ").strip()]

    fields = ("arrival", "prompt_tokens", "output_tokens")
    for field, column in zip(fields, samples.ODD_COLUMNS.split(","), strict=True):
        visitor.set(field, column)
    assert "Requests | 1,200 | Skipped | 1 no output tokens" in visitor.text
    visitor.set("stretch", (10, 30))
    kept = sum(10 <= float(line.split(",")[0]) - first(log) < 30 for line in rows(log))
    assert servecast(*visitor.command("trace"), "--json").json["requests"] == kept
    assert f"Requests | {kept} |" in visitor.text

    visitor.set("trace", "log.csv")
    assert visitor.command("trace") == ["trace", "inspect", "log.csv"]
    visitor.set("trace", "odd.csv")
    visitor.go("what_if")
    assert f"odd.csv: {kept} requests" in visitor.text


def test_uploaded_metrics_are_said_to_be_synthesized(visit, log):
    seconds, scrapes = np.arange(0.5, 60, 0.5), np.arange(0.0, 75, 15)
    served = exporter.Served(seconds, seconds, seconds, seconds + 99.5, seconds * 2, seconds * 0)
    series = list(exporter.vllm(served, scrapes))
    (path := log.with_name("metrics.json")).write_text(json.dumps(exporter.reply(series, scrapes)))
    visitor = visit("traces")
    visitor.upload(path)
    assert "synthesized from counts for every 15 s" in visitor.text
    assert "Requests | 119 |" in visitor.text
    visitor.go("what_if")
    assert "requests synthesized from counts" in visitor.text


def rows(log):
    return log.read_text().splitlines()[1:]


def first(log):
    return float(rows(log)[0].split(",")[0])


def test_a_bundled_profile_shows_its_sources_range_and_validation(visit, log):
    text = visit("calibration", **{"max-num-batched-tokens": "512"}).text
    assert "Batched tokens | 32,768 | 512 | covered" in text
    assert "NVIDIA" in text
    assert "Validation against real servers" in text


def test_a_harness_file_is_fitted_as_calibrate_does_and_kept_private(visit, log, servecast):
    visitor, other = visit("calibration"), visit("calibration")
    visitor.upload(samples.harness_file(log.with_name("steps.jsonl")))
    other.run()
    assert "steps" not in " ".join(other.app.selectbox("shown").options)
    assert servecast("calibrate", "list", "--json").json == {"runs": [], "profiles": []}

    servecast(*visitor.command("calibrate import"), "--db", "own.db")
    fit = servecast(*visitor.command("calibrate fit"), "--db", "own.db", "--json").json
    assert f"all | 120 | {fit['profiles'][0]['held_out_error']['all']:.1%}" in visitor.text
    assert "extrapolated" in visitor.text  # it timed 2,048 tokens, and prompts are longer

    summary = fit["profiles"][0]["summary"]
    assert (
        "Step time against the bundled h100" in visitor.text and summary["reason"] in visitor.text
    )
    for button, withheld in (("keep", True), ("insist", False)):
        visitor.click(button)
        (stored,) = servecast("calibrate", "list", "--json").json["profiles"]
        assert bool(stored["withheld"]) == withheld
    other.run()
    other.set("shown", f"{fit['profiles'][0]['name']} (saved)")
    assert "Measured against fitted" in other.text
    visitor.click("use")
    predicted = servecast(*visitor.command("replay"), "--json").json
    assert predicted["profile"]["source"] == "measured"
    assert f"ttft.p99=500ms | {ms(predicted['ttft_ms']['p99'])}" in visitor.text


def test_plans_of_the_command_line_are_reopened_compared_and_deleted(visit, log, servecast):
    visitor = visit("saved_plans")
    assert "No plans are saved" in visitor.text
    gpus = {}
    for name, multiple in (("today", 1), ("<b>next</b> year", 4)):
        flags = *FLEET, *FIXED, "--slo", "ttft.p99=500ms", "--rate-scale", multiple, "--name", name
        gpus[name] = servecast("plan", log, *flags, "--json").json["recommended"]["gpus"]
    visitor.run()
    visitor.set("plans", ["today"])
    assert f"Recommended: {gpus['today']} × H100" in visitor.text
    for section in [expander.key for expander in visitor.app.expander]:
        visitor.app.session_state[section] = True
    visitor.run()
    assert "Future traffic looks like this trace" in visitor.text

    visitor.set("plans", list(gpus))
    assert "Recommended | {} × H100 SXM | {} × H100 SXM".format(*gpus.values()) in visitor.text
    assert len(servecast(*visitor.command("plans compare"), "--json").json["plans"]) == 2
    assert "<b>next" not in visitor.html

    visitor.set("plans", ["today"])
    visitor.click("delete")
    assert [p["name"] for p in servecast("plans", "list", "--json").json["plans"]] == list(gpus)[1:]


def test_a_layout_and_drafts_go_from_a_link_through_a_plan_to_what_if(visit, log, servecast):
    drafts = {"spec-tokens": "2", "acceptance-length": "2.2"}
    visitor = sizing(visit, model="mixtral-8x7b", dp="4", **drafts)
    visitor.set("enable_expert_parallel", True)
    visitor.click("search")
    assert "in 1 node" in visitor.text and "Speculation | With 2 speculative" in visitor.text
    visitor.click("candidate 0")
    assert "1 node: 1 replica at DP 4 + EP 4 (2 speculative tokens" in visitor.text
    assert {"--data-parallel-size", "--enable-expert-parallel"} <= set(visitor.command("replay"))
    assert "data-parallel-size" in visitor.app.query_params


def test_the_bundled_agents_are_offered_and_kept_active(visit, servecast):
    query = {"closed-loop": "true", "active-sessions": "8", "duration": "1m", "replicas": "1"}
    visitor = visit(trace="synthetic_agent.csv", slo="session.p90=1.5x", **query)
    sessions = servecast(*visitor.command("replay"), "--json").json["sessions"]
    assert f"Throughput given up | {sessions['throughput_given_up']:.1%}" in visitor.text
    assert "from 8 active sessions" in visitor.text


def test_a_rule_is_replayed_from_a_link_and_searched_for(visit, log, servecast):
    visitor = visit(autoscale="max=3,target=2,startup=1s,interval=1s,cooldown=2s", price="2")
    replayed = servecast(*visitor.command("replay"), "--json").json
    assert f"{replayed['replica_count']['mean']:.2f} paid for on average" in visitor.text
    assert f"${2 * 730 * replayed['replica_count']['mean']:,.0f}" in visitor.text
    visitor.go("size")
    visitor.set("also", ["autoscale"])
    visitor.set("reserved", "1")
    visitor.click("search")
    assert not visitor.errors and "fixed replica" in visitor.text
    assert {"--reserved-price", "autoscale"} <= set(visitor.command("plan"))
