"""`make gpu-check`, which runs small on a CPU."""

import json
import os
import signal
import subprocess
import sys
import time
from itertools import islice
from pathlib import Path
from types import SimpleNamespace

import pytest

from calibration.harness import gpu_check
from calibration.harness.grid import Limits
from calibration.harness.replayed import replayed
from planner.errors import InputError

ROOT = Path(__file__).parents[2]
ABSENT = [
    "numpy",
    "pandas",
    "sqlalchemy",
    "pydantic",
    "typer",
    "rich",
    "sklearn",
    "numba",
    "yaml",
    "httpx",
    "platformdirs",
]


def test_it_needs_only_pytorch_and_one_more_command_fits_its_files(servecast, tmp_path):
    (bare := tmp_path / "bare").mkdir()
    for name in ABSENT:
        (bare / f"{name}.py").write_text(f"raise ModuleNotFoundError(name={name!r})")
    out = tmp_path / "the results"
    environment = {**os.environ, "PYTHONPATH": str(bare), "CUDA_VISIBLE_DEVICES": ""}
    command = ["make", "gpu-check", f"PYTHON={sys.executable}", f"OUT={out}"]
    subprocess.run(command, cwd=ROOT, env=environment | {"OMP_NUM_THREADS": "1"}, check=True)
    files = {"device.json", "log.txt", "llama-3.1-8b.jsonl", "qwen2.5-14b.jsonl"}
    assert {path.name for path in out.iterdir()} == files
    assert json.loads((out / "device.json").read_text())["rates"]["copy_gb_s"] > 0
    assert "Experts: grouped_mm" in (out / "log.txt").read_text()

    # As a part leaves its file when it is cut off at once, and after a few samples.
    (out / "empty.jsonl").touch()
    cut = out / "qwen2.5-14b.jsonl"
    cut.write_text("".join(cut.read_text().splitlines(keepends=True)[:4]))
    fitted = servecast("calibrate", "fit", out, "--json")
    (profile,) = fitted.json["profiles"]
    assert "empty.jsonl" in fitted.err and "at least 10 timed steps" in fitted.err
    steps = {phase["phase"]: phase["steps"] for phase in profile["phases"]}
    assert steps.pop("replayed") >= 6 and "replayed" in profile["held_out_error"]
    assert f"Fitted to {sum(steps.values())} whole steps" in profile["provenance"][0]


def test_a_part_that_fails_crashes_or_hangs_does_not_stop_the_rest(monkeypatch, tmp_path):
    parts = {
        "fails": (lambda *_: 1 / 0, 100),
        "crashes": (lambda *_: signal.raise_signal(signal.SIGKILL), 100),
        "hangs": (lambda *_: time.sleep(600), 0.1),
        "works": (lambda folder, _: (folder / "made").touch(), 100),
    }
    monkeypatch.setattr(gpu_check, "PARTS", parts)
    assert gpu_check.main(["--out", str(tmp_path)]) == 1
    log = (tmp_path / "log.txt").read_text()
    said = "ZeroDivisionError", "crashes: failed", "hangs: ran out of time", "works: ok"
    assert all(words in log for words in said) and (tmp_path / "made").exists()


def test_an_interruption_ends_the_part_and_keeps_its_files(monkeypatch, tmp_path):
    def interrupted(folder, _):
        (folder / "pid").write_text(str(os.getpid()))
        os.kill(os.getppid(), signal.SIGINT)
        time.sleep(600)

    monkeypatch.setattr(gpu_check, "PARTS", {"first": (interrupted, 1), "second": (None, 1)})
    assert gpu_check.main(["--out", str(tmp_path)]) == 130
    assert "first: interrupted" in (tmp_path / "log.txt").read_text()
    assert not Path("/proc", (tmp_path / "pid").read_text()).exists()


def test_a_gpu_that_pytorch_cannot_use_fails_the_check(monkeypatch, tmp_path):
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    monkeypatch.setattr(gpu_check, "gpu_facts", lambda *_: [{"name": "NVIDIA H100"}])
    monkeypatch.setattr(gpu_check.torch.cuda, "is_available", lambda: False)
    with pytest.raises(InputError, match="PyTorch cannot use"):
        gpu_check.device_facts(tmp_path, 0)


def test_the_sweeps_get_the_time_that_the_compiling_checks_leave(monkeypatch, tmp_path):
    """With 60 s for each check to start cold and compile, on a clock that only parts move."""
    clock, given = [0.0], {}

    def outcome(part, _, seconds):
        name = next(name for name, (each, _) in gpu_check.PARTS.items() if each is part)
        given[name] = seconds
        clock[0] += seconds if name.startswith("steps") else 60 if "checks" in name else 10

    monkeypatch.setattr(gpu_check, "_outcome", outcome)
    monkeypatch.setattr(gpu_check, "time", SimpleNamespace(monotonic=lambda: clock[0]))
    gpu_check.check(tmp_path, 480)
    assert all(seconds > 75 for name, seconds in given.items() if "checks" in name)
    assert all(seconds > 150 for name, seconds in given.items() if "steps" in name)
    assert clock[0] <= 450


def test_the_replayed_steps_fit_an_h100_and_are_mostly_mixed():
    limits = Limits(8192, 1024, 131_072, 200_000)
    steps = list(islice(replayed(limits), 100))
    assert all(map(limits.admit, steps)) and len(steps) == 100
    assert sum(0 < step.decodes < step.sequences for step in steps) == 75
    assert max(step.decodes for step in steps) > 50 > 5 > min(step.decodes for step in steps)
