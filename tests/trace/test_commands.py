"""`servecast trace`, as a user runs it."""

import csv
import hashlib
import json
import shlex
import threading
from dataclasses import replace
from functools import partial
from http.server import HTTPServer, SimpleHTTPRequestHandler

import numpy as np
import pytest

from planner.assets import asset
from planner.trace.fetch import PUBLIC
from planner.trace.generate import generate
from planner.trace.summary import rate_over_time, summarize


def test_inspect_figures(servecast, tmp_path):
    times = [*range(700), *np.linspace(100.1, 159.1, 60)]
    lines = "".join(f"{time:.1f},{index + 1},2\n" for index, time in enumerate(times))
    (path := tmp_path / "log.csv").write_text("arrival_s,prompt_tokens,output_tokens\n" + lines)
    found = servecast("trace", "inspect", path, "--json").json
    assert found["requests_per_s"] == {"mean": 760 / 699, "peak": 2, "peak_window_s": 60}
    assert (found["prompt_length"]["p50"], found["prompt_length"]["max"]) == (380.5, 760)
    assert (found["prompt_tokens"], found["output_tokens"]) == (760 * 761 // 2, 1520)
    shown = servecast("trace", "inspect", path).out
    assert "native, times in s" in shown and "2 requests/s over 60 s" in shown
    top = next(line for line in shown.splitlines() if "|" in line).partition("|")[2]
    assert 8 <= top.index("█") <= top.rindex("█") <= 13  # the busy minute, in 60 columns


def test_inspect_one_request(servecast, tmp_path):
    (path := tmp_path / "log.csv").write_text("arrival_s,prompt_tokens,output_tokens\n3,1,1")
    assert servecast("trace", "inspect", path, "--json").json["requests_per_s"]["mean"] is None
    assert "0 s" in servecast("trace", "inspect", path).out


@pytest.mark.parametrize("suffix", [".csv", ".csv.gz", ".csv.zst"])
def test_convert_loses_nothing(servecast, read, samples, tmp_path, suffix):
    (awkward := tmp_path / "awkward.csv").write_text(
        "arrival_s,prompt_tokens,output_tokens,tenant,max_tokens,priority\n"
        '1.234,5,5,"Müller, ""A""\nB",,-2\n2.000000001,5,5,,9,0',
        "utf-8",
    )
    sources = [samples / name for name in ("blis_tracev2.csv", "otlp.jsonl", "bailian.jsonl")]
    for source in (*sources, awkward):
        servecast("trace", "convert", source, "--out", out := tmp_path / f"native{suffix}")
        before, after = read(source), read(out)
        assert (after.format, after.skipped) == ("native", {})
        for name, value in vars(before).items():
            if isinstance(value, np.ndarray):
                np.testing.assert_array_equal(getattr(after, name), value)
        assert (
            summarize(before)["reusable_prefix_tokens"]
            == summarize(after)["reusable_prefix_tokens"]
        )


def test_convert_writes_formulas_as_text_and_reads_them_back(servecast, read, tmp_path):
    names = ["=1+1", "+1", "-2", "@a", "'=b", "it's", "'tis", '=A("x,y")', "\x1b[31mRED"]
    log = [{"ts_s": 0, "isl": 1, "osl": 1, "request_id": name, "tenant": name} for name in names]
    (path := tmp_path / "log.json").write_text(json.dumps(log))
    servecast("trace", "convert", path, "--out", out := tmp_path / "out.csv")
    cells = [cell for row in csv.reader(out.read_text().splitlines()) for cell in row]
    assert "'=1+1" in cells and not any(cell.startswith(tuple("=+-@")) for cell in cells)
    assert read(out).tenant.tolist() == read(out).request_id.tolist() == names


def test_a_tenants_terminal_codes_are_shown_escaped(servecast, tmp_path):
    (path := tmp_path / "log.csv").write_text("ts_s,isl,osl,tenant\n0,1,1,\x1b[2Ja\n1,1,1,\x9bb")
    shown = servecast("trace", "inspect", path, "--only-tenant", "nobody", status=2).err
    assert r"'\x1b[2Ja' (1), '\x9bb' (1)" in shown


def test_what_was_generated_or_assumed_stays_marked(servecast, read, samples, tmp_path):
    out = tmp_path / "out.csv"
    servecast("trace", "generate", "--duration", "9s", "--out", out)
    assert (read(out).synthetic, read(out).prefix_reuse) == (True, "known")
    assert "synthetic: no real traffic" in servecast("trace", "inspect", out).out
    logged = samples / "azure2024.csv"
    assert (read(logged).synthetic, read(logged).prefix_reuse) == (False, "unknown")
    servecast("trace", "convert", logged, "--shared-prefix", 8, "--out", out)
    assert (read(out).synthetic, read(out).prefix_reuse) == (False, "assumed")


def test_convert_shapes_and_prints(servecast, samples):
    flags = ("--window", "1s:", "--rate-scale", 2, "--only-model", "GPT-4", "--output-scale", 0.5)
    outcome = servecast("trace", "convert", samples / "burstgpt_6col.csv", *flags)
    assert outcome.out == "arrival_s,prompt_tokens,output_tokens,tenant\n0.000000,60,250,API log\n"
    assert "another model" in outcome.err


@pytest.mark.parametrize("name", ["synthetic_chat.csv", "synthetic_agent.csv"])
def test_readme_command_regenerates_the_bundled_trace(servecast, read, tmp_path, name):
    readme = (asset("traces") / "README.md").read_text()
    line = next(line for line in readme.splitlines() if line.endswith(f"--out traces/{name}"))
    _, *command, _ = shlex.split(line)
    servecast(*command, tmp_path / "again.csv")
    assert (tmp_path / "again.csv").read_bytes() == (asset("traces") / name).read_bytes()
    assert read(tmp_path / "again.csv").synthetic


@pytest.mark.parametrize(("arrivals", "variation"), [("poisson", 1), ("bursty", 3)])
def test_generated_arrivals(arrivals, variation):
    found = summarize(generate("code", arrivals, rate=20, duration_s=1000))
    assert found["requests_per_s"]["mean"] == pytest.approx(20, rel=0.01)
    assert found["arrival_gap_cv"] == pytest.approx(variation, rel=0.06)


def test_daily_arrivals_peak_at_noon_each_day():
    hourly = rate_over_time(generate("code", "daily", rate=0.5, duration_s=2 * 86_400), 48)
    assert hourly[[0, 12, 24, 36]] == pytest.approx([0.2, 0.8, 0.2, 0.8], rel=0.1)


@pytest.mark.parametrize(
    ("preset", "prompt", "output", "reuse"),
    [
        ("chat", 1100, 200, 0.6),
        ("code", 2030, 30, 0.06),
        ("rag", 4760, 250, 0.25),
        ("agent", 11_400, 150, 0.92),
    ],
)
def test_presets_match_their_description(preset, prompt, output, reuse):
    found = summarize(generate(preset, rate=10, duration_s=1200))
    assert found["prompt_length"]["mean"] == pytest.approx(prompt, rel=0.06)
    assert found["output_length"]["mean"] == pytest.approx(output, rel=0.06)
    assert found["reusable_prefix_tokens"] / found["prompt_tokens"] == pytest.approx(
        reuse, abs=0.05
    )


def test_generate_is_seeded_and_bounded(servecast):
    first, again, other = (
        servecast("trace", "generate", "--duration", "9s", "--seed", seed).out for seed in (1, 1, 2)
    )
    assert first == again != other
    assert "--rate" in servecast("trace", "generate", "--rate", 1e308, status=2).err
    assert "'chat'" in servecast("trace", "generate", "--preset", "chatt", status=2).err


@pytest.fixture
def mirror(tmp_path, monkeypatch):
    """Serve the folder `tmp_path / "served"` on loopback."""
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    (folder := tmp_path / "served").mkdir()
    with HTTPServer(
        ("127.0.0.1", 0), partial(SimpleHTTPRequestHandler, directory=folder)
    ) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        yield f"http://127.0.0.1:{server.server_port}"
        server.shutdown()


def test_fetch_checks_the_hash_and_shows_the_licence(servecast, mirror, tmp_path, monkeypatch):
    name, out = "azure-2023-code", tmp_path / "out.csv"
    monkeypatch.setitem(
        PUBLIC, name, replace(PUBLIC[name], sha256=hashlib.sha256(b"a").hexdigest())
    )
    command = ("trace", "fetch", name, "--mirror", mirror, "--out", out)
    assert "HTTP 404" in servecast(*command, status=2).err
    (served := tmp_path / "served" / PUBLIC[name].file).write_bytes(b"a")
    assert "CC-BY-4.0" in servecast(*command).out
    served.write_bytes(b"b")
    assert "SHA-256" in servecast(*command, status=2).err
    assert out.read_bytes() == b"a"
    assert name in servecast("trace", "fetch").out


@pytest.mark.parametrize(
    ("name", "file"),
    [
        ("azure-2023-conv", "azure2023_conv.csv"),
        ("mooncake-conversation", "mooncake_conversation.jsonl"),
    ],
)
def test_fetch_accepts_the_real_files(servecast, mirror, tmp_path, reference_data, name, file):
    data = (reference_data / "traces" / file).read_bytes()
    (tmp_path / "served" / PUBLIC[name].file).write_bytes(data)
    servecast("trace", "fetch", name, "--mirror", mirror, "--out", tmp_path)
    assert next(tmp_path.glob(f"{name}.*")).read_bytes() == data
