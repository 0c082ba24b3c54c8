"""Asking first, keeping the key secret, and each way in which a server can fail."""

import io
import socket

import pytest

BUDGET = ("--max-num-batched-tokens", 256)
KEY = "sk-never-shown"


def stored(servecast):
    return [run["samples"] for run in servecast("calibrate", "list", "--json").json["runs"]]


class Terminal(io.StringIO):
    def isatty(self):
        return True


@pytest.mark.parametrize(
    ("stdin", "status"), [(io.StringIO("y\n"), 2), (Terminal("n\n"), 2), (Terminal("y\n"), 0)]
)
def test_it_says_what_it_will_send_and_asks(stdin, status, serve, servecast, monkeypatch):
    server = serve()
    monkeypatch.setattr("sys.stdin", stdin)
    flags = ("--model", "toy", "--gpu", "cpu", "--budget", "20s", "--concurrency", 4, *BUDGET)
    outcome = servecast("calibrate", "endpoint", f"{server.url}/v1/", *flags, status=status)
    assert "busy for 20s, with up to 4 requests at once" in outcome.err
    assert server.most_at_once == (0 if status else 4)


def test_the_url_has_no_default(servecast):
    assert (
        "URL"
        in servecast("calibrate", "endpoint", "--model", "m", "--gpu", "cpu", status=2).err.upper()
    )


def test_a_refused_connection(servecast):
    with socket.create_server(("127.0.0.1", 0)) as listener:
        address = f"127.0.0.1:{listener.getsockname()[1]}"
    for url, message in (
        (f"http://{address}", "refuses connections"),
        (address, "Cannot read the URL"),
        (f"http://me:{KEY}@{address}", "OPENAI_API_KEY"),
    ):
        said = servecast("calibrate", "endpoint", url, "--model", "m", "--gpu", "cpu", status=2).err
        assert message in said
        assert KEY not in said


def test_the_key_is_sent_and_never_shown_or_stored(serve, calibrate, monkeypatch, tmp_path):
    server = serve(key=KEY, fault=500, healthy_requests=60)
    assert "401 Unauthorized. Set OPENAI_API_KEY" in calibrate(server, status=2).err
    for wrong in (f"{KEY}-not", f"{KEY}\nnot"):
        monkeypatch.setenv("OPENAI_API_KEY", wrong)
        assert KEY not in calibrate(server, status=2).err
    monkeypatch.setenv("OPENAI_API_KEY", KEY)
    assert "trouble for Bearer ***" in calibrate(server, *BUDGET, status=2).err
    server.fault = None
    outcome = calibrate(server, *BUDGET, "--json", budget="15s")
    kept = b"".join(file.read_bytes() for file in tmp_path.iterdir()).decode("latin-1")
    assert "toy" in kept
    assert KEY not in outcome.out + outcome.err + kept


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        (401, "Set OPENAI_API_KEY"),
        (429, "Lower --concurrency"),
        (503, "503 Service Unavailable"),
        ("stall", "stalled: it sent nothing for 60 s"),
        ("cut", "cut a reply short"),
        ("error event", "engine died"),
        ("eos", "ignores ignore_eos"),
    ],
)
def test_a_failure_keeps_the_samples_and_the_run_resumes(
    fault, message, serve, calibrate, servecast
):
    server = serve(fault=fault, healthy_requests=20)
    said = calibrate(server, *BUDGET, budget="10m", status=2).err
    assert message in said
    assert "resumes" in said
    (before,) = stored(servecast)
    assert before >= 5

    server.fault = None
    assert "Resuming run 1" in calibrate(server, *BUDGET, budget="12s").err
    (after,) = stored(servecast)
    assert after > before + 10


def test_fresh_and_another_server_start_new_runs(serve, calibrate, servecast):
    server = serve()
    calibrate(server, *BUDGET, budget="12s")
    calibrate(server, *BUDGET, "--fresh", budget="12s")
    server.blocks *= 2
    calibrate(server, *BUDGET, budget="12s")
    assert len(stored(servecast)) == 3


def test_other_traffic_is_warned_of_and_kept_out_of_the_fit(serve, calibrate):
    outcome = calibrate(serve(strangers_after_s=30), *BUDGET, "--json")
    assert "Other traffic is disturbing" in outcome.err
    (profile,) = outcome.json["profiles"]
    assert any("the server had other traffic" in warning for warning in profile["warnings"])
    assert profile["held_out_error"]["all"] < 0.03


def test_a_server_that_is_never_idle_gives_no_profile(serve, calibrate):
    said = calibrate(serve(strangers_after_s=0), *BUDGET, budget="20s", status=2).err
    assert "out of service" in said


def test_without_metrics_other_traffic_shows_in_the_streams(serve, calibrate):
    server = serve(strict=True, strangers_after_s=30, stranger_gap_s=0.13)
    assert "samples were left out" in calibrate(server, *BUDGET).err


@pytest.mark.parametrize(
    ("behaviour", "flags", "message"),
    [
        ({"engines": 2}, (), "one replica"),
        ({"max_num_seqs": 1}, (), "no batches to time"),
        ({"strict": True, "fault": "no usage"}, (), "no token counts"),
        ({"tokens_per_chunk": 1000}, (), "all at once"),
        ({"cost": lambda _: 5, "max_model_len": 8192}, (), "too short to tell"),
        ({}, ("--served-model-name", "serve"), "Did you mean 'served'"),
        ({}, ("--budget", "2s"), "Raise --budget"),
        ({}, ("--budget", "soon"), "Cannot read 'soon'"),
        ({}, ("--concurrency", 1), "at least 2"),
    ],
)
def test_what_cannot_be_measured_is_refused(behaviour, flags, message, serve, calibrate):
    assert message in calibrate(serve(**behaviour), *flags, status=2).err
