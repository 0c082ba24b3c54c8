"""An output that cannot or must not be written is refused, and costs no input."""

import errno
import os
import subprocess
import sys

import pytest

LOG = "arrival_s,prompt_tokens,output_tokens\n0,10,2\n1,10,2\n"
COST = ("--step-cost", "base_ms=1")
FLAGS = ("--requests-out", "--steps-out", "--series-out", "--perfetto-out")


@pytest.fixture
def log(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (path := tmp_path / "log.csv").write_text(LOG)
    return path


@pytest.mark.parametrize("flag", FLAGS)
@pytest.mark.parametrize("path", ["absent/out.csv", "log.csv/out.csv", ".", "log.csv", "link.csv"])
def test_a_bad_path_is_refused_before_the_replay(servecast, log, flag, path):
    log.with_name("link.csv").symlink_to(log)
    error = servecast("replay", log, *COST, flag, path, status=2).err
    assert error.startswith("error: ") and path in error
    assert log.read_text() == LOG


def test_two_outputs_cannot_share_a_file(servecast, log):
    flags = ("--requests-out", "out.csv", "--steps-out", "./out.csv")
    assert "another output" in servecast("replay", log, *COST, *flags, status=2).err
    servecast("replay", log, *COST, "--requests-out", os.devnull, "--steps-out", os.devnull)


def test_a_report_cannot_replace_the_trace(servecast, log):
    path = log.rename(log.with_suffix(".json"))
    command = ("plan", path, *COST, "--slo", "ttft.p50=1s", "--report", path.name)
    assert "an input" in servecast(*command, status=2).err


def test_a_name_too_long_is_bad_input(servecast, log):
    name = "x" * 300 + ".json"
    servecast("replay", log, *COST, "--requests-out", name, status=2)
    servecast("plan", log, *COST, "--slo", "ttft.p50=1s", "--report", name, status=2)


def test_a_terminal_without_unicode_gets_the_result(log):
    command = (sys.executable, "-c", "from planner.cli.main import main; main()", "replay", log)
    environment = os.environ | {"PYTHONIOENCODING": "ascii"}
    shown = subprocess.run((*command, *COST), env=environment, capture_output=True, check=True)
    assert b"2 completed" in shown.stdout


def test_a_closed_pipe_does_not_cost_the_report(servecast, tmp_path, monkeypatch):
    def closed(_):
        raise BrokenPipeError(errno.EPIPE, "Broken pipe")

    monkeypatch.setattr("planner.cli.plan_display.print_plan", closed)
    for stream in ("stdout", "stderr"):  # Typer replaces them after a broken pipe
        monkeypatch.setattr(sys, stream, getattr(sys, stream))
    trace, report = tmp_path / "one.csv", tmp_path / "plan.md"
    trace.write_text("arrival_s,prompt_tokens,output_tokens\n0,9,9\n")
    flags = ("--step-cost", "base_ms=1", "--slo", "e2e.max=1s", "--report", report)
    servecast("plan", trace, *flags, status=1)
    assert "e2e" in report.read_text()
