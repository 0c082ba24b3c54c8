"""An interrupt, a kill, a full disk or a home that cannot be written loses nothing."""

import os
import resource
import signal
import subprocess
import sys
from pathlib import Path

import pytest

MAIN = "from planner.cli.main import main; main()"
COST = ("--step-cost", "base_ms=1")
PLAN = ("plan", "log.csv", *COST, "--slo", "e2e.max=1s")
EARLIER = "an earlier result"
WRITERS = {
    "out.csv": ("replay", "log.csv", *COST, "--requests-out"),
    "steps.csv": ("replay", "log.csv", *COST, "--steps-out"),
    "out.json": ("replay", "log.csv", *COST, "--perfetto-out"),
    "log2.csv": ("trace", "convert", "log.csv", "--out"),
}


@pytest.fixture(autouse=True)
def log(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    rows = "".join(f"{second},10,20\n" for second in range(500))
    Path("log.csv").write_text(f"arrival_s,prompt_tokens,output_tokens\n{rows}")


def start(*arguments, first="", **options):
    command = (sys.executable, "-c", f"{first}\n{MAIN}", *arguments)
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    return subprocess.Popen(command, **pipes, **options)


def on_a_full_disk(*arguments, room, first=""):
    """No file can grow beyond `room` bytes."""
    limit = f"import resource; resource.setrlimit({resource.RLIMIT_FSIZE}, ({room}, {room}))"
    child = start(*arguments, first=f"import sys; sys.dont_write_bytecode = True\n{limit}\n{first}")
    return child.communicate()[1], child.returncode


# The kernel then kills the process in the middle of its write.
DIE = "import signal; signal.signal(signal.SIGXFSZ, signal.SIG_DFL)"


@pytest.mark.parametrize("name", WRITERS)
def test_a_full_disk_or_a_kill_leaves_the_earlier_file(servecast, name):
    servecast(*WRITERS[name], name)
    Path(name).write_text(EARLIER)
    files = set(Path().iterdir())

    error, status = on_a_full_disk(*WRITERS[name], name, room=1000)
    assert status == 2 and f"Cannot write {name}" in error
    assert set(Path().iterdir()) == files

    assert on_a_full_disk(*WRITERS[name], name, room=1000, first=DIE)[1] == -signal.SIGXFSZ
    assert Path(name).read_text() == EARLIER


@pytest.mark.parametrize("first", ["", DIE], ids=["full", "killed"])
def test_a_failed_save_leaves_the_database_whole(servecast, first):
    servecast(*PLAN, "--name", "earlier")
    earlier = servecast("plans", "show", "earlier", "--json").json
    error, status = on_a_full_disk(*PLAN, "--name", "later", room=33_000, first=first)
    assert status == -signal.SIGXFSZ if first else "The plan was not saved" in error
    assert servecast("plans", "show", "earlier", "--json").json == earlier
    servecast(*PLAN, "--name", "later")


def test_ctrl_c_stops_the_engine(servecast):
    servecast("replay", "log.csv", *COST)
    rows = "0,1,1000000\n" * 10**5  # hours of work
    Path("log.csv").write_text(f"arrival_s,prompt_tokens,output_tokens\n{rows}")
    Path("out.csv").write_text(EARLIER)
    alarm = (
        "import os, signal, threading, planner.replay.result as result\n"
        "run = result.run\n"
        "press = threading.Timer(0.5, os.kill, (os.getpid(), signal.SIGINT))\n"
        "result.run = lambda *arguments: press.start() or run(*arguments)"
    )
    flags = ("--max-num-seqs", "1", "--requests-out", "out.csv")
    child = start("replay", "log.csv", *COST, *flags, first=alarm)
    try:
        error = child.communicate(timeout=100)[1]
    finally:
        child.kill()
    assert child.returncode == 130 and "Traceback" not in error
    assert Path("out.csv").read_text() == EARLIER


def test_two_first_saves_at_once_both_last(servecast):
    servecast("replay", "log.csv", *COST)
    for child in [start(*PLAN, "--name", name) for name in ("left", "right")]:
        error = child.communicate()[1]
        assert child.returncode == 0, error
    plans = servecast("plans", "list", "--json").json["plans"]
    assert {plan["name"] for plan in plans} == {"left", "right"}


def test_a_home_that_cannot_be_written_costs_only_the_saving(servecast, monkeypatch):
    monkeypatch.delenv("SERVECAST_DB")
    monkeypatch.delenv("XDG_DATA_HOME", raising=False)
    monkeypatch.setenv("HOME", os.devnull)
    servecast("replay", "log.csv", "--model", "llama-3.1-8b", "--gpu", "h100")
    planned = servecast(*PLAN)
    assert "Recommended" in planned.out and "--db" in planned.err


def test_ctrl_c_stops_a_first_compile(tmp_path):
    press = (
        "import os, signal, llvmlite.binding as llvm\n"
        "finalize = llvm.ExecutionEngine.finalize_object\n"
        "def pressed(engine):\n"
        "    os.kill(os.getpid(), signal.SIGINT)\n"
        "    finalize(engine)\n"
        "llvm.ExecutionEngine.finalize_object = pressed"
    )
    cache = tmp_path / "cache"
    child = start(*PLAN, first=press, env=os.environ | {"NUMBA_CACHE_DIR": str(cache)})
    error = child.communicate()[1]
    assert child.returncode == 130 and "Traceback" not in error
    assert not list(cache.rglob("*run_slice*"))  # it did not wait for the compiler
