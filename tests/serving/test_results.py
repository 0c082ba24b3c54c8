"""`validate` and `refine` on benchmark tools' own files, of a server that can be worked by hand.

It serves one request at a time, in 20 steps of 10 ms.
"""

import json

import numpy as np
import pytest

ONE_AT_A_TIME = ("--max-num-seqs", 1, "--no-async-scheduling")
PROMPT, OUTPUT = 50, 20


def closed(clients, count=40):
    """Each request's start, TTFT and latency, in seconds."""
    ends = [0.2 * (n + 1) for n in range(count)]
    starts = [n * 1e-4 for n in range(clients)] + [end + 1e-4 for end in ends[:-clients]]
    return [
        (start, end - 0.19 - start, end - start) for start, end in zip(starts, ends, strict=True)
    ]


def even(count=40):
    return [(n / 2, 0.01, 0.2) for n in range(count)]


def means(rows):
    _, ttft, e2e = (1e3 * sum(column) / len(rows) for column in zip(*rows, strict=True))
    return ttft, e2e, rows[-1][0] + rows[-1][2]


def vllm(rows, clients=None, listed=True, late=0.0):
    (ttft, _, seconds), count = means(rows), len(rows)
    result = {"model_id": "m", "completed": count, "duration": seconds, "max_concurrency": clients}
    result |= {"request_rate": "inf" if clients else 2.0, "burstiness": float("inf")}
    result |= {"total_input_tokens": PROMPT * count, "total_output_tokens": OUTPUT * count}
    result |= {"mean_ttft_ms": ttft, "mean_tpot_ms": 10.0}
    lists = dict(zip(("start_times", "ttfts", "latencies"), zip(*rows, strict=True), strict=True))
    lists |= {"input_lens": [PROMPT] * count, "output_lens": [OUTPUT] * count}
    return json.dumps(result | (lists | {"queue_times": [late] * count} if listed else {}))


def guidellm(rows, clients=None, listed=True, late=0.0):
    ttft, e2e, seconds = means(rows)
    figures = {"time_to_first_token_ms": ttft, "inter_token_latency_ms": 10}
    figures |= {"time_per_output_token_ms": e2e / OUTPUT, "request_latency": e2e / 1e3}
    figures |= {"prompt_token_count": PROMPT, "output_token_count": OUTPUT}
    metrics = {name: {"successful": {"mean": mean}} for name, mean in figures.items()}
    requests = [
        {
            "request_start_time": 1.8e9 + start,
            "time_to_first_token_ms": 1e3 * first,
            "request_latency": latency,
            "prompt_tokens": PROMPT,
            "output_tokens": OUTPUT,
            "info": {
                "timings": {"request_start": 1.8e9 + start, "targeted_start": 1.8e9 + start - late}
            },
        }
        for start, first, latency in (rows if listed else rows[::10])
    ]
    strategy = (
        {"type_": "concurrent", "streams": clients} if clients else {"type_": "constant", "rate": 2}
    )
    metrics["request_totals"] = {"successful": len(rows), "total": len(rows)}
    stage = {"config": {"strategy": strategy}, "duration": seconds, "metrics": metrics}
    return json.dumps({"benchmarks": [stage | {"requests": {"successful": requests}}]})


def aiperf(rows, clients=None, listed=True):
    (ttft, _, seconds), lengths = means(rows), {"input_sequence_length": PROMPT}
    lengths["output_sequence_length"] = OUTPUT

    def record(start, first, latency):
        values = lengths | {"time_to_first_token": 1e3 * first, "request_latency": 1e3 * latency}
        metadata = {"request_start_ns": 18 * 10**17 + round(start * 1e9)}
        return {"metadata": metadata, "metrics": {k: {"value": v} for k, v in values.items()}}

    if listed:
        return "\n".join(json.dumps(record(*row)) for row in rows)
    figures = {"request_throughput": len(rows) / seconds, "request_count": len(rows), **lengths}
    figures |= {
        "time_to_first_token": ttft,
        "inter_token_latency": 10,
        "benchmark_duration": seconds,
    }
    phase = (
        {"type": "concurrency", "concurrency": clients}
        if clients
        else {"type": "constant", "rate": 2}
    )
    config = {"phases": [{"name": "warmup", "type": "concurrency", "concurrency": 1}, phase]}
    return json.dumps(
        {name: {"avg": value} for name, value in figures.items()} | {"input_config": config}
    )


@pytest.fixture
def validate(servecast, tmp_path):
    def run(*texts, flags=(), step_ms=10, status=0):
        paths = [tmp_path / f"result{n}.json" for n in range(len(texts))]
        for path, text in zip(paths, texts, strict=True):
            path.write_text(text)
        cost = ("--step-cost", f"base_ms={step_ms}", *ONE_AT_A_TIME)
        outcome = servecast("validate", *paths, *cost, *flags, "--json", status=status)
        return outcome.err if status else outcome.json

    return run


@pytest.mark.parametrize("listed", [True, False])
@pytest.mark.parametrize("tool", [vllm, guidellm, aiperf])
def test_each_file_is_a_run_driven_as_its_client_drove_it(tool, listed, validate):
    texts = tool(closed(4), 4, listed), tool(even(), None, listed)
    loop, timed = validate(*texts)["runs"]
    assert loop["measured"]["ttft_mean_ms"] == pytest.approx(580, rel=0.001)
    for run in (loop, timed):
        assert run["measured"]["tpot_mean_ms"] == pytest.approx(10)
        assert {k: run["predicted"][k] for k in run["measured"]} == pytest.approx(
            run["measured"], rel=0.001
        )
    # At the recorded times, steps a tenth slower would queue ever longer. Clients wait instead.
    slower, _ = validate(*texts, step_ms=11)["runs"]
    assert slower["predicted"]["ttft_mean_ms"] == pytest.approx(1.1 * 580, rel=0.001)


@pytest.mark.parametrize("rate", [1, 10, 400])
@pytest.mark.parametrize("poisson", [True, False])
def test_an_open_loop_is_not_taken_for_a_closed_one(poisson, rate, validate):
    gaps = np.random.default_rng(0).exponential(size=2000) if poisson else np.ones(2000)
    rows = [(start, 0.01, 1.999) for start in gaps.cumsum() / rate]
    assert not any("closed loop" in note for note in validate(vllm(rows))["warnings"])


@pytest.mark.parametrize("tool", [vllm, guidellm])
def test_waiting_in_the_client_is_on_neither_side_and_is_warned_of(tool, validate):
    result = validate(tool(even(), late=3.0))
    assert result["errors"]["unsaturated"]["ttft_mean_ms"]["error"] < 0.001
    assert any("waited over 3.0 s in the client" in note for note in result["warnings"])
    assert not validate(tool(even()))["warnings"]


def test_every_stage_of_a_file_is_read_unless_one_is_chosen(validate):
    stages = [json.loads(guidellm(closed(n), n))["benchmarks"][0] for n in (2, 4, 8)]
    appended = "\n".join(vllm(closed(n), n, listed=False) for n in (2, 4, 8))
    for text in (json.dumps({"benchmarks": stages}), appended):
        assert len(validate(text)["runs"]) == 3
        (run,) = validate(text, flags=("--run", 1))["runs"]
        assert run["predicted"]["ttft_mean_ms"] == pytest.approx(580, rel=0.001)
        assert "runs 0 to 2" in validate(text, flags=("--run", 3), status=2)


def test_a_rate_that_the_server_did_not_keep_up_with_is_saturated(validate):
    result = json.loads(vllm(even(), listed=False)) | {"request_rate": 10, "duration": 8}
    (run,) = validate(json.dumps(result))["runs"]
    assert (run["group"], run["predicted"]["throughput_rps"]) == ("saturated", pytest.approx(5))


@pytest.mark.parametrize(
    "damage", [{"request_rate": "trace"}, {"burstiness": 0.3}, {"completed": 0}, {"duration": []}]
)
def test_a_summary_that_does_not_tell_the_load_is_refused(damage, validate):
    text = json.dumps(json.loads(vllm(even(), listed=False)) | damage)
    assert "--save-detailed" in validate(text, status=2)


def test_a_real_result_gives_the_figures_that_vllm_printed(servecast, reference_data):
    path = reference_data / "vllm-output" / "bench_serve.json"
    flags = ("--from-vllm", path.with_name("server.log"), "--step-cost", "base_ms=80", "--json")
    (run,) = servecast("validate", path, *flags, "--shared-prefix", 64).json["runs"]
    printed = json.loads(path.read_text())
    for ours in ("ttft_mean_ms", "ttft_p99_ms", "tpot_mean_ms", "tpot_p99_ms"):
        metric, statistic, _ = ours.split("_")
        assert run["measured"][ours] == pytest.approx(printed[f"{statistic}_{metric}_ms"])


@pytest.mark.parametrize("texts", [[vllm(even(60))], [aiperf(even(), listed=False)] * 2])
def test_refine_learns_from_results(texts, servecast, tmp_path):
    paths = [tmp_path / f"{n}.json" for n in range(len(texts))]
    for path, text in zip(paths, texts, strict=True):
        path.write_text(text)
    flags = ("--model", "llama-3.1-8b", "--gpu", "h100", "--json")
    (refined,) = servecast("calibrate", "refine", *paths, *flags).json["profiles"]
    assert (
        refined["after"]["tpot_mean_ms"]["error"] < refined["before"]["tpot_mean_ms"]["error"] / 2
    )
