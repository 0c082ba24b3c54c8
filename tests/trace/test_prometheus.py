"""`trace fetch` against a real Prometheus, and against servers that fail as real ones do."""

import gzip
import json
import re
import subprocess
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qs, urlsplit

import httpx
import numpy as np
import pytest

from benchmarks.exporter import START, Served, of_pod, reply, sglang, vllm
from planner.trace.prometheus import client

TOKEN = "s3cret-t0ken"
SCRAPES = np.arange(0.0, 1220, 20)
RANGE = ("--start", START, "--end", START + 1200)


def traffic(seed):
    random = np.random.default_rng(seed)
    arrival = np.sort(random.uniform(0, 1200, 1500))
    prompt, output = np.ceil(random.lognormal((6, 4), 0.7, (1500, 2)).T) + 1
    return Served(arrival, arrival, arrival, prompt, output, prompt // 4)


def fleet():
    """Model `chat` has two pods, of which one restarts. Scrapes of `code` fail for a while."""
    restarts = [
        (labels, np.append(values[:31] + 50 * values[-1], values[31:] - values[30]))
        for labels, values in vllm(traffic(1), SCRAPES)
    ]
    outage = [
        (labels, np.where((SCRAPES > 400) & (SCRAPES < 560), np.nan, values))
        for labels, values in sglang(traffic(2), SCRAPES)
    ]
    return (
        of_pod(vllm(traffic(0), SCRAPES), "a") + of_pod(restarts, "b") + of_pod(outage, "c", "code")
    )


@pytest.fixture(scope="module")
def prometheus(promtool, tmp_path_factory):
    folder, lines = tmp_path_factory.mktemp("prometheus"), []
    for series in reply(fleet(), SCRAPES)["data"]["result"]:
        name = series["metric"].pop("__name__")
        labels = ",".join(f'{key}="{value}"' for key, value in series["metric"].items())
        lines += [f"{name}{{{labels}}} {value} {at}\n" for at, value in series["values"]]
    (folder / "scrapes").write_text("".join(lines) + "# EOF\n")
    (folder / "prometheus.yml").write_text("")
    backfill = [promtool, "tsdb", "create-blocks-from", "openmetrics", "scrapes", "data"]
    subprocess.run(backfill, cwd=folder, check=True, capture_output=True)
    flags = ["--config.file=prometheus.yml", "--storage.tsdb.path=data"]
    flags += ["--web.listen-address=127.0.0.1:0", "--storage.tsdb.retention.time=100y"]
    command = [promtool.with_name("prometheus"), *flags]
    with subprocess.Popen(command, cwd=folder, stderr=subprocess.PIPE, text=True) as server:
        try:
            log = ""
            for line in server.stderr:
                log += line
                if "ready to receive" in log and (port := re.search(r"127.0.0.1:([1-9]\d+)", log)):
                    yield f"http://127.0.0.1:{port[1]}"
                    return
            pytest.fail(log)
        finally:
            server.kill()


def test_pages_from_a_real_prometheus(prometheus, servecast, read, tmp_path, monkeypatch):
    monkeypatch.setattr(client, "PAGE_STEPS", 25)
    fetched = servecast("trace", "fetch", prometheus, *RANGE, "-o", tmp_path)
    path = tmp_path / "metrics.jsonl.gz"
    assert "60 of 20 s" in fetched.out and "4,500" in fetched.out
    assert len(gzip.decompress(path.read_bytes()).splitlines()) == 3
    trace, pods = read(path, only_model="chat"), (traffic(0), traffic(1))
    arrival, prompt = (np.concatenate([vars(p)[k] for p in pods]) for k in ("arrival", "prompt"))
    drawn, real = trace.arrival_ns // (20 * 10**9), (arrival // 20).astype(int)
    assert np.bincount(drawn).tolist() == np.bincount(real).tolist()
    assert np.bincount(drawn, trace.prompt_tokens).tolist() == np.bincount(real, prompt).tolist()
    # The outage does not end in a burst.
    trace = read(path, only_model="code")
    assert len(trace) == 1500 and np.bincount(trace.arrival_ns // (20 * 10**9)).max() < 45


def test_replies_as_people_save_them(prometheus, read):
    def ask(query, step=20):
        asked = {"query": query, "start": START, "end": START + 1200, "step": step}
        return httpx.get(f"{prometheus}/api/v1/query_range", params=asked, trust_env=False).text

    everything = '{__name__=~"vllm:.*|sglang:.*"}'
    assert len(read(ask(everything, step=60))) == 4500
    assert "stand still" in " ".join(read(ask(everything), only_model="code").warnings)
    for query in ("rate(vllm:request_success_total[1m])", "sum(vllm:request_success_total)"):
        with pytest.raises(ValueError, match="no metric name"):
            read(ask(query))


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (("--start", START - 3600, "--end", START + 1200), "has only 2026-09-14T09:00:00Z to"),
        (("--start", START, "--end", "2026-09-14T11:25:00+02:00"), "has only"),
        (("--start", START - 7200, "--end", START - 3600), "no request counters"),
        ((*RANGE, "--match", "model_name=none"), "no request counters"),
        ((*RANGE, "--match", 'job=~"("'), "answered with an error"),
        ((*RANGE, "--match", 'a="b"} or {c="d"'), "Cannot read --match"),
        (("--start", "2026-09-14 09:00"), "with its zone"),
        (("--start", "1h", "--end", "2h"), "not a range in the past"),
        (("--end", "9999-12-31T23:59:59-12:00"), "not a range in the past"),
        ((*RANGE, "--match", "a=\udc80"), "Cannot read --match"),
    ],
)
def test_never_a_thin_trace(prometheus, servecast, tmp_path, flags, message):
    (earlier := tmp_path / "m.jsonl").write_text("earlier")
    assert message in servecast("trace", "fetch", prometheus, *flags, "-o", earlier, status=2).err
    assert earlier.read_text() == "earlier" and len([*tmp_path.iterdir()]) == 1


@pytest.fixture
def serve():
    """Start a server whose `answer(parameters)` gives a status, headers and the body's parts."""
    servers = []

    def start(answer):
        seen = []

        class Handler(BaseHTTPRequestHandler):
            def do_GET(self):
                seen.append((self.path, self.headers.get("Authorization")))
                status, headers, parts = answer(parse_qs(urlsplit(self.path).query))
                self.send_response(status)
                for header in headers.items():
                    self.send_header(*header)
                self.end_headers()
                for part in parts:
                    self.wfile.write(part.encode())

            def log_message(self, *_):
                pass

        servers.append(server := ThreadingHTTPServer(("127.0.0.1", 0), Handler))
        server.handle_error = lambda *_: None
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        return f"http://127.0.0.1:{server.server_port}", seen

    yield start
    for server in servers:
        server.shutdown()
        server.server_close()


GOOD = reply(of_pod(vllm(traffic(0), SCRAPES), "a"), SCRAPES)


def test_the_token_is_sent_and_kept_nowhere(serve, servecast, tmp_path):
    url, seen = serve(lambda _: (200, {}, [json.dumps(GOOD | {"echo": TOKEN})]))
    (tmp_path / "token").write_text(f"{TOKEN}\r\n")
    path, token = tmp_path / "m.json", ("--token-file", tmp_path / "token")
    done = servecast("trace", "fetch", f"{url}/prom/api/v1/query_range", *RANGE, *token, "-o", path)
    assert {header for _, header in seen} == {f"Bearer {TOKEN}"}
    assert seen[-1][0].startswith("/prom/api/v1/query_range?")
    assert TOKEN not in done.out + done.err + path.read_text() + seen[-1][0]


def test_a_redirect_is_not_followed(serve, servecast, tmp_path, monkeypatch):
    monkeypatch.setenv(client.TOKEN_VARIABLE, TOKEN)
    other, reached = serve(lambda _: (200, {}, [json.dumps(GOOD)]))
    url, _ = serve(lambda _: (307, {"Location": f"{other}/api/v1/query?t={TOKEN}"}, []))
    error = servecast("trace", "fetch", url, *RANGE, "-o", tmp_path, status=2).err
    assert "redirects" in error and TOKEN not in error and not reached


def drip():
    for _ in range(100):
        time.sleep(0.05)
        yield " "


FAILURES = {
    "Check the token": lambda: (401, {}, [TOKEN]),
    "HTTP 502": lambda: (502, {}, [f"<html>{TOKEN}"]),
    "not a whole reply": lambda: (200, {}, [json.dumps(GOOD)[:-50]]),
    "Cannot query": lambda: (200, {"Content-Length": "99"}, ["{"]),
    "bad [token]": lambda: (422, {}, [json.dumps({"status": "error", "error": f"bad {TOKEN}"})]),
    "partial reply": lambda: (200, {}, [json.dumps(GOOD | {"warnings": [f"down: {TOKEN}"]})]),
    "not pairs": lambda: (200, {}, [json.dumps(GOOD).replace(f"{START}.0", "9" * 400, 1)]),
    "within 1 s": lambda: (200, {}, drip()),
}


@pytest.mark.parametrize("message", FAILURES)
def test_a_failure_on_a_later_page(serve, servecast, tmp_path, monkeypatch, message):
    def answer(asked):
        first = asked.get("start", [str(START)]) == [str(START)]
        return (200, {}, [json.dumps(GOOD)]) if first else FAILURES[message]()

    monkeypatch.setenv(client.TOKEN_VARIABLE, TOKEN)
    monkeypatch.setattr(client, "PAGE_STEPS", 40)
    flags = (*RANGE, "--timeout", "1s", "-o", tmp_path)
    error = servecast("trace", "fetch", serve(answer)[0], *flags, status=2).err
    assert message in error and TOKEN not in error and not [*tmp_path.iterdir()]


def test_a_server_that_the_pages_leave_out_is_noticed(serve, servecast, tmp_path):
    both = reply([s for pod in "ab" for s in of_pod(vllm(traffic(0), SCRAPES), pod)], SCRAPES)
    url, _ = serve(lambda asked: (200, {}, [json.dumps(GOOD if "start" in asked else both)]))
    assert "lacks 1 of" in servecast("trace", "fetch", url, *RANGE, "-o", tmp_path, status=2).err


def test_a_token_that_is_quoted_with_escapes_is_hidden(serve, servecast, tmp_path, monkeypatch):
    monkeypatch.setenv(client.TOKEN_VARIABLE, token := "secret\\'\"word")
    url, _ = serve(lambda _: (200, {}, [json.dumps(GOOD | {"warnings": [token]})]))
    assert "secret" not in servecast("trace", "fetch", url, *RANGE, "-o", tmp_path, status=2).err
