"""Each format is recognised from its content and read as its writer meant it."""

import csv
import json
import shutil
import subprocess
import sys
from decimal import Decimal

import numpy as np
import pytest

from planner.errors import InputError


def test_every_reference_file_has_its_expected_reading(reference_data, servecast):
    expected = list(csv.DictReader((reference_data / "expected_traces.csv").open()))
    assert len(expected) >= 29
    for row in expected:
        command = ["trace", "inspect", reference_data / row["file"], "--json"]
        command += ["--run", row["part"].split()[1]] if row["part"] else []
        kind, _, detail = row["outcome"].partition(": ")
        if kind == "refuse":
            assert detail.removeprefix("rerun with ") in servecast(*command, status=2).err
            continue
        if kind == "lengths only":
            assert "--rate" in servecast(*command, status=2).err
            command += ["--rate", 2]
        found = servecast(*command).json
        found |= {
            "skipped": sum(found["skipped"].values()),
            "max_prompt": found["prompt_length"]["max"],
            "max_output": found["output_length"]["max"],
        }
        for name in found.keys() & {name for name, value in row.items() if value}:
            assert found[name] == pytest.approx(float(row[name]), rel=0, abs=1e-6), (row, name)
        if row["note"].startswith("reusable"):
            assert row["note"].startswith(
                f"reusable prefix tokens={found['reusable_prefix_tokens']} "
            )


@pytest.mark.parametrize(
    ("file", "name", "prompts", "ttft_ms", "e2e_ms"),
    [
        ("azure2025_multimodal.csv.gz", "azure", [700, 950, 4500, 80, 1700], None, None),
        ("bailian.jsonl", "bailian", [40, 48, 33, 75, 16], None, None),
        ("burstgpt_8col.csv", "burstgpt", [900, 250, 1350, 40], None, 1000),
        ("blis_tracev2.csv", "blis", [512, 1200, 1300, 128], 60, 700),
        ("vllm_bench_detailed.json", "vllm-bench", [1024, 512, 256, 2048], 150, 191),
        ("aiperf_profile_export.jsonl", "aiperf", [550, 600, 1200], 50, 690),
        ("guidellm.json", "guidellm", [256, 300, 512], 45, 1000),
        ("inferenceperf_v03.json", "inference-perf", [300, 550, 1000, 80], None, 150),
        ("inferenceperf_v07.json", "inference-perf", [300, 550, 1000, 80], None, 150),
        ("otlp.jsonl", "opentelemetry", [800, 300, 1500], np.nan, 900),
        ("litellm_payload.jsonl", "litellm", [400, 900], 125, 1000),
        ("litellm_spendlogs.csv", "litellm", [400, 900], None, 1000),
        ("envoy_access.jsonl", "envoy", [2000, 120, 640], None, 900),
    ],
)
def test_format_is_known_without_a_file_name(read, samples, file, name, prompts, ttft_ms, e2e_ms):
    trace = read((samples / file).read_bytes())
    assert (trace.format, trace.prompt_tokens.tolist(), trace.arrival_ns[0]) == (name, prompts, 0)
    for measured, last in ((trace.ttft_ms, ttft_ms), (trace.e2e_ms, e2e_ms)):
        assert (
            measured is None if last is None else measured[-1] == pytest.approx(last, nan_ok=True)
        )


def test_native_columns_are_kept_as_given(read):
    trace = read(
        "request_id,arrival_s,prompt_tokens,output_tokens,priority,tenant,max_tokens,ttft_ms\n"
        "007,9007199.254740993,5,6,-1,acme,10,\n"
        "b,2.000000001,7,8,3,zeta,8,12.5\n"
        "c,2.000000001,9,1,0,acme,2,3\n"
    )
    assert trace.arrival_ns.tolist() == [2_000_000_001, 2_000_000_001, 9_007_199_254_740_993]
    assert trace.ids().tolist() == ["b", "c", "007"]
    assert trace.priority.tolist() == [3, 0, -1]
    assert trace.tenant.tolist() == ["zeta", "acme", "acme"]
    assert trace.max_tokens.tolist() == [8, 2, 10]
    assert trace.ttft_ms.tolist() == pytest.approx([12.5, 3, np.nan], nan_ok=True)
    assert (trace.skipped, trace.warnings) == ({}, ())


def test_measured_runs_keep_their_times_and_latencies(read, reference_data):
    for path in (reference_data / "serving" / "requests").glob("*.csv"):
        given = sorted(csv.DictReader(path.open()), key=lambda row: Decimal(row["arrival_s"]))
        trace = read(path)
        assert trace.arrival_ns.tolist() == [Decimal(row["arrival_s"]) * 10**9 for row in given]
        assert trace.e2e_ms.tolist() == [float(row["e2e_ms"]) for row in given]


@pytest.mark.parametrize(
    ("text", "options"),
    [
        ("time_ms,Input Tokens,Completion Tokens\n500,10,1\n2000,20,2", {}),
        ("Timestamp,tokens_in,tokens_out\n5,10,1\n6.5,20,2", {"time_unit": "s"}),
        ("Date,Time,isl,osl\n2024-01-31,23:59:59,10,1\n2024-02-01,00:00:00.5,20,2", {}),
        (
            "at (ms),in,out\n0,10,1\n1500,20,2",
            {"columns": "arrival=at (ms), prompt_tokens=in, output_tokens=out"},
        ),
        (
            '{"created": 1790000000, "usage": {"prompt_tokens": 10, "completion_tokens": 1}}\n'
            '{"created": 1790000001.5, "usage": {"prompt_tokens": 20, "completion_tokens": 2}}',
            {},
        ),
        (
            '{"data": [{"t": 0, "n": {"a": 10, "b": 1}}, {"t": 1500, "n": {"a": 20, "b": 2}}]}',
            {"columns": "arrival=t,prompt_tokens=n.a,output_tokens=n.b", "time_unit": "ms"},
        ),
    ],
)
def test_any_other_table(read, rows, text, options):
    assert rows(read(text, **options)) == [(0, 10, 1), (1.5, 20, 2)]


def test_unknown_columns_are_listed_with_the_flag_that_maps_them(read):
    with pytest.raises(InputError, match=r"when, in, out\. .*--columns"):
        read("when,in,out\n0,10,1")
    with pytest.raises(InputError, match=r"no column 'nope'.*when, in, out"):
        read("when,in,out\n0,10,1", columns="prompt_tokens=in,output_tokens=nope")
    with pytest.raises(InputError, match=r"\(output_tokens\)"):
        read("arrival_s,prompt_tokens\n0,10")


@pytest.mark.parametrize(
    ("file", "names"),
    [
        ("plus", ["Time (UTC+1)", "Tokens sent", "Tokens back"]),
        ("punct", ["Zeit (UTC+1)", "Größe, Eingabe", "Anz. Ausgabe"]),
        ("samekey", ["When", "Tokens ↑", "Tokens ↓"]),
        ("long", ["Time of the call", "Number of tokens sent", "Number of tokens returned"]),
    ],
)
def test_any_column_is_listed_and_can_be_mapped(read, logs, file, names):
    with pytest.raises(InputError, match="Its columns") as refusal:
        read(path := logs / f"header-{file}.csv")
    assert all(name in str(refusal.value) for name in names)
    trace = read(path, columns="arrival={},prompt_tokens={},output_tokens={}".format(*names))
    assert (trace.prompt_tokens[0], trace.output_tokens[0], trace.warnings) == (358, 140, ())


def test_names_of_symbols_alone_and_misspelt_fields(read, rows):
    text = '{"t": 0, "↑": 5, "↓": 7, "\\u001b[2J": 1}'
    assert rows(read(text, columns="arrival_s=t,prompt=↑,output=↓")) == [(0, 5, 7)]
    with pytest.raises(InputError, match="Did you mean 'output_tokens'"):
        read(text, columns="prompt=↑,outpt_tokens=↓")
    with pytest.raises(InputError, match=r"Its columns: t, ↑, ↓, '\\x1b\[2J'"):
        read(text)


def test_benchmark_runs_are_never_merged(read, samples):
    path = samples / "sglang_details.jsonl"
    for run in (None, 2):
        with pytest.raises(InputError, match=r"runs 0 to 1.*--run"):
            read(path, rate=1, run=run)
    assert read(path, rate=1, run=1).prompt_tokens.tolist() == [256, 2048]


def test_sampled_guidellm_report_is_flagged(read, samples):
    report = json.loads((samples / "guidellm.json").read_text())
    report["benchmarks"][0]["metrics"]["request_totals"]["total"] = 500
    assert "5 of its 500 requests" in " ".join(read(json.dumps(report)).warnings)


def test_blis_warm_up_and_prefix_groups(read, samples, tmp_path):
    shutil.copy(samples / "blis_tracev2.csv", tmp_path / "run.csv")
    (tmp_path / "run.yaml").write_text("trace_version: 2\nwarm_up_requests: 1\n")
    trace = read(tmp_path / "run.csv")
    assert trace.skipped == {"warm-up": 1, "failed": 1}
    first, second, third = np.split(trace.prefixes.ids, trace.prefixes.offsets[1:-1])
    assert first.tolist() == second.tolist()
    assert (len(set(first)) * trace.prefixes.tokens_per_hash, len(third)) == (992, 0)


def test_one_request_seen_by_client_gateway_and_server_counts_once(read):
    def span(name, parent, **attributes):
        fields = {"trace_id": "t", "span_id": name, "parent_span_id": parent}
        return json.dumps(fields | {"start_time": "2026-01-01T00:00:00Z", "attributes": attributes})

    client = {"gen_ai.usage.input_tokens": 9, "gen_ai.usage.output_tokens": 2}
    server = {"gen_ai.usage.prompt_tokens": 11, "gen_ai.usage.completion_tokens": 2}
    app = span("a", None, **client, **{"gen_ai.request.model": "m"}) + "\n" + span("b", "a")
    trace = read(app, span("c", "b", **server), only_model="m")
    assert trace.prompt_tokens.tolist() == [11]


def test_models_are_named_and_can_be_chosen(read, samples):
    path = samples / "burstgpt_6col.csv"
    assert "'ChatGPT' (2), 'GPT-4' (2). Choose with --only-model" in read(path).warnings[-1]
    chosen = read(path, only_model="gpt-4")
    assert (chosen.prompt_tokens.tolist(), chosen.skipped["another model"]) == ([1100, 60], 2)
    assert read(path, only_tenant="API log").prompt_tokens.tolist() == [300, 60]
    with pytest.raises(InputError, match=r"model 'llama'.*ChatGPT"):
        read(path, only_model="llama")
    with pytest.raises(InputError, match="--columns tenant="):
        read(samples / "azure2024.csv", only_tenant="acme")


def test_failures_are_reported_as_demand(read, samples):
    warnings = read(samples / "envoy_access.jsonl").warnings
    assert "Skipped 1 row: rejected (HTTP 429) (line 2)." in warnings
    assert "33.3% higher" in warnings[-1]


def test_common_logs_load_without_pandas(samples):
    program = (
        "import sys; from planner.cli.trace_options import TraceOptions\n"
        "assert 'numpy' not in sys.modules\n"
        "for path in sys.argv[1:]: TraceOptions([path], rate_scale=2).load()\n"
        "assert 'pandas' not in sys.modules"
    )
    demo = samples.parents[2] / "traces" / "synthetic_chat.csv"
    paths = [samples / "azure2024.csv", samples / "bailian.jsonl", demo]
    subprocess.run([sys.executable, "-c", program, *paths], check=True)
