"""Real runs on the CPU. A count of shapes ends them, so that no test depends on speed."""

import json
import os
import signal
import socket
import subprocess
import sys
import time
from itertools import islice
from pathlib import Path

import pytest
import torch
import torch.distributed as dist

from calibration.harness import grid, run, timing
from calibration.harness.__main__ import main
from calibration.harness.bench import StepTimer
from calibration.harness.device import Device, find_device
from calibration.harness.records import read_lines
from calibration.harness.settings import HarnessOptions
from calibration.harness.shapes import BatchShape, Requests
from planner.catalog.flat import FlatExperts, FlatModel
from planner.store.store import open_store

ROOT = Path(__file__).parents[2]
SMALL = ["--device", "cpu", "--max-num-batched-tokens", "64", "--max-model-len", "256"]
# Runs the module as `python -m` would, on a host that has PyTorch and none of the others.
BARE = """
import runpy, sys
for name in "numpy pandas sqlalchemy pydantic typer rich sklearn numba platformdirs".split():
    sys.modules[name] = None
runpy.run_module("calibration.harness", run_name="__main__")
"""


@pytest.fixture
def shapes(monkeypatch):
    """Cut the grid short, and time each shape as briefly as possible."""
    monkeypatch.setattr(timing, "ROUND_MS", 0)
    monkeypatch.setattr(timing, "ROUNDS", 1)
    monkeypatch.setattr(Device, "rates", lambda _: {"copy_gb_s": 10, "matmul_tflops": 0.1})
    return lambda n: monkeypatch.setattr(run, "grid", lambda limits: islice(grid.grid(limits), n))


@pytest.fixture
def fail_on(monkeypatch):
    """Raise an error while measuring the nth shape."""

    def install(nth, error):
        measure, calls = StepTimer.measure, iter(range(1, 10**6))

        def faulty(*arguments):
            if next(calls) == nth:
                error()
            return measure(*arguments)

        monkeypatch.setattr(StepTimer, "measure", faulty)

    return install


def stored_steps():
    with open_store() as store:
        return [store.steps(found) for found in store.runs()]


def test_a_run_stores_samples_and_a_profile_that_is_no_gpus(servecast, shapes, tiny):
    shapes(64)
    done = servecast("calibrate", "run", "--model", tiny, *SMALL, "--json")
    (profile,), (steps,) = done.json["profiles"], stored_steps()
    assert "on the CPU" in done.err and "a plain copy moves" in done.err
    assert (profile["gpu"], profile["source"]) == ("cpu", "measured")
    assert profile["target"]["model"] == "tiny@f67b6e20"
    assert profile["engine"].startswith("PyTorch") and "about any GPU" in profile["warnings"][0]
    assert {"decode", "mixed", "prefill"} < set(profile["held_out_error"])
    assert len(steps) >= 50 and (steps.attention_ms > 0).all() and (steps.repeats >= 3).all()
    shown = servecast("calibrate", "show", 1).out
    assert "SDPA by request" in shown and "a large matrix product" in shown


def test_ctrl_c_loses_nothing_and_the_run_resumes(servecast, shapes, fail_on, tiny):
    shapes(16)
    fail_on(6, lambda: signal.raise_signal(signal.SIGINT))
    command = "calibrate", "run", "--model", tiny, *SMALL
    assert "resumes" in servecast(*command, status=130).err
    (before,) = stored_steps()
    assert "Resuming after 5 samples" in servecast(*command).err
    (after,) = stored_steps()
    assert after[:5].equals(before) and after["shape"].is_unique and len(after) > 12
    servecast(*command, "--fresh")
    servecast(*command, "--tp", 2)
    assert len(stored_steps()) == 3


def test_out_of_memory_is_recorded_and_skipped(servecast, shapes, fail_on, tiny):
    shapes(16)
    fail_on(2, lambda: torch.empty(2**60, dtype=torch.uint8))
    assert "1 ran out of memory" in servecast("calibrate", "run", "--model", tiny, *SMALL).err
    assert list(stored_steps()[0].status[:3]) == ["ok", "out of memory", "ok"]
    assert servecast("calibrate", "show", 1, "--json").json["skipped"] == {"out of memory": 1}


def test_a_shape_that_breaks_the_device_is_passed_on_resuming(shapes, fail_on, tiny, tmp_path):
    shapes(4)
    fail_on(2, lambda: torch.ones(2) @ torch.ones(3))
    arguments = ["--out", str(tmp_path / "steps.jsonl"), "--model", tiny, *SMALL]
    assert (main(arguments), main(arguments)) == (2, 0)
    _, *samples = read_lines(tmp_path / "steps.jsonl")
    assert [sample["status"] for sample in samples] == ["ok", "failed", "ok", "ok"]


def test_a_killed_run_on_a_bare_host_resumes_and_imports_once(servecast, shapes, tiny, tmp_path):
    out = tmp_path / "steps.jsonl"
    arguments = ["--out", str(out), "--model", tiny, *SMALL]
    environment = {**os.environ, "OMP_NUM_THREADS": "1"}
    with subprocess.Popen(
        [sys.executable, "-c", BARE, *arguments], cwd=ROOT, env=environment
    ) as child:
        while child.poll() is None and (not out.exists() or out.read_text().count("\n") < 4):
            time.sleep(0.02)
        child.kill()
    assert child.returncode == -signal.SIGKILL
    with out.open("a") as file:
        file.write('{"shape": "1x')
    early = servecast("calibrate", "import", out, "--json").json["added"]
    shapes(early + 10)
    assert main(arguments) == 0
    samples = [json.loads(line) for line in out.read_text().splitlines()[1:]]
    assert len({sample["shape"] for sample in samples}) == len(samples) > early >= 3
    added = [servecast("calibrate", "import", out, "--json").json["added"] for _ in range(2)]
    assert added == [len(samples) - early, 0]
    assert "Leave out --gpu" in servecast("calibrate", "import", out, "--gpu", "h100", status=2).err


def test_a_file_that_an_editor_saved_loses_no_sample(shapes, tiny, tmp_path):
    out = tmp_path / "steps.jsonl"
    arguments = ["--out", str(out), "--model", tiny, *SMALL]
    for taken in (1, 2, 3):
        shapes(taken)
        assert main(arguments) == 0
        out.write_text(out.read_text().replace("\n", "\r\n\r\n").strip())
        assert len(read_lines(out)) == 1 + taken


def test_a_file_of_another_set_up_or_program_is_left_whole(shapes, tiny, tmp_path, capsys):
    shapes(1)
    out = tmp_path / "steps.jsonl"
    arguments = ["--out", str(out), "--model", tiny, *SMALL]
    assert main(arguments) == 0
    for content, problem in ((out.read_text(), "another set-up"), ("notes", "not written by")):
        out.write_text(content)
        assert main([*arguments, "--tp", "2"]) == 2
        assert problem in capsys.readouterr().err and out.read_text() == content


def test_the_budget_ends_a_run(servecast, shapes, tiny, monkeypatch):
    clock, measure = [0.0], StepTimer.measure

    def one_second(*arguments):
        clock[0] += 1
        return measure(*arguments)

    monkeypatch.setattr(run.time, "monotonic", lambda: clock[0])
    monkeypatch.setattr(StepTimer, "measure", one_second)
    servecast("calibrate", "run", "--model", tiny, *SMALL, "--budget", "0.25m")
    assert len(stored_steps()[0]) == 15


def test_missing_layers_are_scaled_by_kind_and_labelled(monkeypatch):
    """With operations counted in place of time, four layers must stand exactly for nine."""
    from torch.utils.flop_counter import FlopCounterMode

    def count(_, job, **__):
        with FlopCounterMode(display=False) as counter:
            job()
        return timing.Timing(counter.get_total_flops(), 0, 1)

    experts = FlatExperts(4, 2, 32, dense_layers=2)
    model = FlatModel("moe", 9, 64, 4, 2, 16, 96, 128, 256, experts=experts).model()
    few, whole = (StepTimer(model, find_device("cpu"), HarnessOptions(layers=n)) for n in (4, None))
    monkeypatch.setattr(timing, "measure", count)
    shape = BatchShape((Requests(3, 1, 20), Requests(1, 10, 7)))
    scaled, measured = (bench.measure(shape, 0).step_ms for bench in (few, whole))
    assert scaled == pytest.approx(measured, rel=1e-9)
    assert "Timed on 4 of 9 layers, and scaled." in few.caveats()
    assert not any("scaled" in caveat for caveat in whole.caveats())


def test_two_gloo_ranks_time_all_reduce(servecast, shapes, tiny, tmp_path):
    """Starts ranks as torchrun does, but with its store bound to loopback."""
    listener = socket.create_server(("127.0.0.1", 0))
    port = listener.getsockname()[1]
    agent = dist.TCPStore("127.0.0.1", port, is_master=True, master_listen_fd=listener.detach())
    shared = {
        "MASTER_ADDR": "127.0.0.1",
        "MASTER_PORT": str(agent.port),
        "TORCHELASTIC_USE_AGENT_STORE": "True",
        "GLOO_SOCKET_IFNAME": "lo",
        "OMP_NUM_THREADS": "1",
        "WORLD_SIZE": "2",
    }
    out = tmp_path / "steps.jsonl"
    code = (
        "import itertools, sys; from calibration.harness import __main__, grid, run, timing; "
        "run.grid = lambda limits: itertools.islice(grid.grid(limits), 14); timing.ROUND_MS = 0; "
        "sys.exit(__main__.main())"
    )
    command = [sys.executable, "-c", code, "--out", out, "--model", tiny, "--tp", "2", *SMALL]
    ranks = [
        subprocess.Popen(command, cwd=ROOT, env={**os.environ, **shared, "RANK": rank})
        for rank in "01"
    ]
    assert [rank.wait(300) for rank in ranks] == [0, 0]
    table = read_lines(out)[0]["details"]["all_reduce"]
    assert table["tokens"] == [1, 2, 4, 8, 16, 32, 64] and min(table["ms"]) > 0
    servecast("calibrate", "import", out)
    assert "timed between 2 ranks with gloo" in servecast("calibrate", "fit").err


def test_ranks_must_equal_tp(servecast, tiny, monkeypatch):
    monkeypatch.setenv("WORLD_SIZE", "2")
    assert "2 ranks for --tp 1" in servecast("calibrate", "run", "--model", tiny, status=2).err


def test_a_trace_adds_the_batches_that_it_leads_to(servecast, shapes, tiny, tmp_path):
    shapes(24)
    trace = tmp_path / "trace.csv"
    trace.write_text("arrival_s,prompt_tokens,output_tokens\n0,100,3\n0,7,3\n")
    servecast("calibrate", "run", "--model", tiny, *SMALL, "--trace", trace)
    # With 64 tokens to a step, one replica must chunk the long prompt and then decode both.
    assert {"1x7@0 1x36@64", "1x1@7 1x1@100"} <= set(stored_steps()[0]["shape"])


@pytest.mark.parametrize(
    ("arguments", "problem"),
    [
        (["--budget", "soon"], "15s, 5m or 1h"),
        (["--budget", "0s"], "--budget"),
        (["--layers", "0"], "--layers"),
        (["--device", "tpu"], "cuda or cpu"),
        (["--model", "lama-3.1-8b"], "Did you mean"),
        (["--model", "llama-3.1-8b", "--tp", "3"], "TP 3"),
        (["--model", "deepseek-v2-lite"], "latent attention"),
        (["--model", "llama-3.1-8b", "--quantization", "awq"], "int4 weights"),
        (["--model", "llama-3.1-405b", "--device", "cpu"], "Not even one layer"),
    ],
)
def test_bad_options_are_explained(servecast, arguments, problem):
    assert problem in servecast("calibrate", "run", *arguments, status=2).err


def test_a_missing_gpu_or_pytorch_is_explained(servecast, monkeypatch):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 0)
    assert "0 CUDA devices" in servecast("calibrate", "run", "--device", "cuda", status=2).err
    monkeypatch.setitem(sys.modules, "torch", None)
    assert "pip install '.[calibrate]'" in servecast("calibrate", "run", status=2).err
