"""Size, Traces, Calibration and Saved plans."""

import json

import numpy as np

from app.messages import with_controls
from benchmarks import exporter
from planner.report.wording import ms
from tests.app import samples

FLEET = "--model", "llama-3.1-8b", "--gpu", "h100"
FIXED = "--tp", 1, "--max-num-seqs", 256, "--max-num-batched-tokens", 2048  # for a short search


def sizing(visit, **query):
    return visit("size", hold=["tp=1", "max-num-seqs=256", "max-num-batched-tokens=2048"], **query)


def test_size_says_why_no_fleet_will_do(visit, log, servecast):
    visitor = sizing(visit, slo="ttft.p99=1ms", window="0:3s")
    visitor.click("search")
    reason = servecast(*visitor.command("plan"), "--json", status=3).json["reason"]
    assert visitor.errors == [with_controls(reason)]


def test_an_upload_is_mapped_cut_and_described_as_inspect_does(visit, log, servecast):
    visitor = visit("traces")
    visitor.upload(samples.request_log(log.with_name("odd.csv"), samples.ODD_COLUMNS))
    assert "Name the columns with “Map columns”." in visitor.errors[0]
    values = " · ".join(line.split(",")[1] for line in rows(log)[:3])
    assert f"asked | {values}" in visitor.text
    assert visitor.app.selectbox("column arrival").options == samples.ODD_COLUMNS.split(",")

    fields = ("arrival", "prompt_tokens", "output_tokens")
    for field, column in zip(fields, samples.ODD_COLUMNS.split(","), strict=True):
        visitor.set(f"column {field}", column)
    assert "Requests | 600 | Skipped | 1 no output tokens" in visitor.text
    visitor.set("stretch", (10, 20))
    kept = sum(10 <= float(line.split(",")[0]) - first(log) < 20 for line in rows(log))
    assert servecast(*visitor.command("trace"), "--json").json["requests"] == kept
    assert f"Requests | {kept} |" in visitor.text

    visitor.set("trace", "log.csv")
    assert "Put away with odd.csv" in visitor.text and "Window 10s:20s" in visitor.text
    assert visitor.command("trace") == ["trace", "inspect", "log.csv"]
    visitor.set("trace", "odd.csv")
    visitor.go("what_if")
    assert f"odd.csv, window 10s:20s: {kept} requests" in visitor.text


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

    # The advice after it names the upload and a control, where the command names a run and a flag.
    reason = fit["profiles"][0]["summary"]["reason"].partition(". ")[0]
    assert "Step time against the bundled h100" in visitor.text and reason in visitor.text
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

    visitor.go("calibration")  # a withheld fit must not replace the default of its name
    visitor.upload(log.with_name("steps.jsonl"))
    visitor.click("keep")
    after = servecast("calibrate", "list", "--json").json["profiles"]
    assert {profile["name"]: bool(profile["withheld"]) for profile in after} == {
        stored["name"]: False,
        f"{stored['name']}-refit": True,
    }
    assert f"{stored['name']}-refit. It is not the default" in visitor.text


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
    visitor.unfold(*filter(None, (expander.key for expander in visitor.app.expander)))
    assert "Future traffic looks like this trace" in visitor.text
    visitor.unfolded = ["checking"]
    visitor.upload(samples.request_log(log.with_name("newer.csv"), seed=1))
    visitor.click("check")
    checked = servecast(*visitor.command("plans check"), "--json").json
    predicted = checked["fleet"]["predicted"]["slo"][0]["value_ms"]
    assert "Plan today holds" in visitor.text and f"500ms | {ms(predicted)}" in visitor.text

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
    visitor.unfold("topic Layout")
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
    visitor = sizing(visit, **visitor.app.query_params)
    visitor.set("also", ["autoscale"])
    visitor.set("reserved_price h100", 1.0)
    visitor.click("search")
    assert not visitor.errors and "fixed replica" in visitor.text
    assert {"--reserved-price", "autoscale"} <= set(visitor.command("plan"))
    asked, found = visitor.command("plan"), visitor.app.session_state.session.sized[1]
    visitor.click("rule")
    cost, kept = (found["autoscaling"][key] for key in ("cost_per_month", "reserved_replicas"))
    assert kept and f"Cost a month | ${cost:,.0f} | {kept} replica" in visitor.text
    assert "autoscaled, at the peak" in visitor.text and "The plan found" not in visitor.text
    visitor.go("size")
    assert visitor.command("plan") == asked
    visitor.go("what_if")
    visitor.click("pin")
    visitor.set("reserved_price h100", 1.5)
    assert "drawn in grey: Reserved price $1 → $1.5." in visitor.text


def test_a_noisy_harness_file_is_doubted_as_calibrate_doubts_it(visit, log, servecast):
    visitor = visit("calibration")
    visitor.upload(samples.harness_file(log.with_name("noisy.jsonl"), noise=0.6))
    servecast(*visitor.command("calibrate import"))
    warnings = servecast(*visitor.command("calibrate fit"), "--json").json["profiles"][0][
        "warnings"
    ]
    poor = [text.partition(". ")[0] for text in warnings if text.startswith("Held-out error")]
    assert poor and all(text in visitor.text for text in poor)
    visitor.click("use")
    assert "too wide for the verdict to mean much" in visitor.text
    assert "faster." not in visitor.text


def test_a_point_of_the_frontier_is_the_fleet_that_what_if_replays(visit, log, servecast):
    visitor = sizing(visit, search="gpu=l40s", price=["h100=2", "l40s=0.5"])
    visitor.go("frontier")
    visitor.click("draw")
    assert "The cheapest within the SLO is" in visitor.text
    replayed = servecast(*visitor.command("replay"), "--json").json
    assert f"{1000 / replayed['tpot_ms']['mean']:,.0f} tokens a second" in visitor.text
    visitor.click("open")
    assert f"ttft.p99=500ms | {ms(replayed['ttft_ms']['p99'])}" in visitor.text
