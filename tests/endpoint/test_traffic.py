"""`validate --endpoint`."""

import asyncio
import time

import numpy as np
import pandas as pd
import pytest

ENGINE = ("--max-num-batched-tokens", 256, "--no-async-scheduling")
TEN_MS = ("--step-cost", "base_ms=10", *ENGINE)


@pytest.fixture
def validate(servecast, tmp_path):
    def run(server, *flags, status=0, **columns):
        columns = {"prompt_tokens": 50, "output_tokens": 10} | columns
        pd.DataFrame(columns).to_json(tmp_path / "trace.jsonl", orient="records", lines=True)
        arguments = (tmp_path / "trace.jsonl", "--endpoint", server.url, "--yes", *flags)
        return servecast("validate", *arguments, status=status)

    return run


def test_a_calibrated_server_is_predicted_under_other_limits(
    serve, calibrate, validate, servecast, tmp_path
):
    name = calibrate(serve(), "--json").json["profiles"][0]["name"]
    server, random = serve(max_num_batched_tokens=100, max_num_seqs=5), np.random.default_rng(0)
    trace = {
        "arrival_s": random.gamma(0.3, 1.5, 60).cumsum().round(4),
        "prompt_tokens": random.integers(20, 900, 60),
        "output_tokens": random.integers(2, 60, 60),
    }
    command = "vllm serve toy --max-num-batched-tokens 100 --max-num-seqs 5 --no-async-scheduling"
    flags = ("--profile", name, "--from-vllm", command.replace(" toy", ""), "--json")
    log = tmp_path / "measured.csv"
    result = validate(server, *flags, "--requests-out", log, **trace).json
    (run,) = result["runs"]
    assert run["predicted"] == pytest.approx(run["measured"], rel=0.04)
    assert np.diff(server.arrivals[1:]) == pytest.approx(np.diff(trace["arrival_s"]), abs=1e-4)
    assert [len(prompt) for prompt in server.prompts[1:]] == list(trace["prompt_tokens"])
    assert not any("keep up" in warning for warning in result["warnings"])
    assert (
        servecast("validate", log, *flags).json["errors"]["unsaturated"]["e2e_mean_ms"]["error"]
        < 0.04
    )


def test_predicted_is_shown_beside_measured(serve, validate):
    shown = validate(serve(cost=lambda _: 20), *TEN_MS, arrival_s=[0, 5, 11]).out
    assert "Mean TPOT 20.0 ms 10.0 ms -50.0%" in " ".join(shown.split())


def test_one_replica_gets_its_share_of_what_fits(serve, validate):
    server, prompts = serve(), [10, 11, 3000, 13, *range(14, 100)]
    said = validate(
        server,
        *TEN_MS,
        "--replicas",
        2,
        "--budget",
        "10s",
        arrival_s=range(90),
        prompt_tokens=prompts,
    ).err
    assert [len(prompt) for prompt in server.prompts[1:]] == [10, 14, 16, 18]
    assert "1 requests are over 2,048 tokens" in said
    assert "first 4 of 44 requests" in said


def test_prompts_share_what_the_trace_says_and_nothing_between_runs(serve, validate):
    server, hashes = serve(), [[1, 2], [1, 3], [4, 5]]
    for _ in range(2):
        validate(server, *TEN_MS, "--tokens-per-hash", 32, arrival_s=[0, 1, 2], hash_ids=hashes)
    _, first, second, third, _, again, *_ = server.prompts
    assert first[:32] == second[:32]
    assert first[32:36] != second[32:36]
    assert third[:4] != first[:4] != again[:4]


def test_waiting_for_a_seat_counts_and_is_warned_of(serve, validate):
    server = serve(cost=lambda _: 10)
    result = validate(server, *TEN_MS, "--concurrency", 1, "--json", arrival_s=[0, 0, 0]).json
    assert server.most_at_once == 1
    # Each takes 7 ms in the front end and ten steps.
    assert result["runs"][0]["measured"]["ttft_mean_ms"] == pytest.approx(17 + 107)
    assert any("Raise --concurrency" in warning for warning in result["warnings"])


def test_a_client_that_cannot_keep_up_says_so(serve, validate):
    def hogging(_):
        time.sleep(0.05)  # the client shares the server's thread
        return 1

    server = serve(loop=asyncio.new_event_loop, cost=hogging)
    said = validate(server, *TEN_MS, arrival_s=np.arange(20) / 33, output_tokens=2).err
    assert "could not keep up" in said
    assert "idler machine" in said


def test_unfinished_requests_are_counted(serve, validate):
    server = serve()
    said = validate(
        server, *TEN_MS, "--budget", "10s", arrival_s=[0, 1], output_tokens=[5, 1500]
    ).err
    assert "1 of 2 requests had not finished" in said
    assert server.busy_until <= 10


def test_a_failure_stops_the_load_and_reports_what_finished(serve, validate):
    server = serve(fault=429, healthy_requests=4)
    outcome = validate(server, *TEN_MS, arrival_s=range(10), status=2)
    assert "7 of 10 requests had not finished" in outcome.err
    assert "429" in outcome.err
    assert "Mean TPOT" in outcome.out


def test_other_traffic_is_warned_of(serve, validate):
    assert "other traffic" in validate(serve(strangers_after_s=2), *TEN_MS, arrival_s=range(5)).err


def test_bad_flags_are_found_before_any_load_is_sent(serve, validate):
    server = serve()
    assert "Give --model and --gpu" in validate(server, arrival_s=[0], status=2).err
    assert not server.prompts
