"""`calibrate run --engine vllm`, with the real worker and a stand-in for vLLM."""

import tempfile
from itertools import islice
from pathlib import Path

import pytest

from calibration.harness import grid, run
from calibration.harness.__main__ import main
from calibration.harness.shapes import BatchShape
from planner.engines import deploy
from planner.store.costs import load_costs
from planner.store.store import open_store
from tests.harness.stand_in.vllm import HOST_MS, step_ms

UNSEEN = [[(1, 300)], [(1, 900)] * 40, [(700, 0)], [(1, 500)] * 9 + [(600, 5000)]]


@pytest.fixture
def calibrate(servecast, monkeypatch, tmp_path):
    monkeypatch.setenv("PYTHONPATH", str(Path(__file__).with_name("stand_in")))
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))

    def command(*flags, shapes=24, status=0):
        monkeypatch.setattr(run, "grid", lambda limits: islice(grid.grid(limits), shapes))
        return servecast("calibrate", "run", "--json", "--engine", "vllm", *flags, status=status)

    return command


def errors(cost, host_ms=0.0):
    return [abs(cost.gpu_ms(BatchShape.of(b).work()) / (step_ms(b) + host_ms) - 1) for b in UNSEEN]


def stored_steps():
    with open_store() as store:
        return store.steps(store.run(1))


@pytest.mark.parametrize(
    ("flags", "host_ms"), [((), 0), (("--", "--no-async-scheduling"), HOST_MS)]
)
def test_the_engines_step_cost_is_recovered_and_plans_use_it(calibrate, tmp_path, flags, host_ms):
    (profile,) = calibrate(*flags, shapes=80).json["profiles"]
    cost = load_costs(None, None, None).of(deploy({"model": "llama-3.1-8b", "gpu": "h100"}))
    assert (cost.profile.name, cost.profile.engine) == (profile["name"], "vLLM 0.0.1")
    assert max(errors(cost.step, host_ms)) < 0.01 and cost.step.host_ms == 0
    assert set(stored_steps().status) == {"ok"} and profile["coverage"]["sequences"] == 64
    assert not list(tmp_path.glob("*.log"))


def test_a_profile_is_labelled_with_what_vllm_ran(calibrate):
    flags = "--model", "mixtral-8x7b", "--tp", 2, "--data-parallel-size", 2, "--quantization", "fp8"
    own = "--kv-cache-dtype", "fp8_e4m3", "--enable-expert-parallel"
    (profile,) = calibrate(*flags, "--", *own, shapes=16).json["profiles"]
    assert list(profile["target"].values()) == ["mixtral-8x7b", 2, "fp8", "fp8", True, 2]
    assert "--data-parallel-size 2" in profile["summary"]["next"]
    assert "choose experts at random" in profile["warnings"][0]


def test_steps_are_counted_as_vllm_cut_them(calibrate):
    calibrate("--", "--cut-at", 100)
    timed = stored_steps().query("status == 'ok'")
    assert (timed.prefill_tokens <= 100 * timed.prefill_requests).all()
    assert timed.prefill_tokens.max() > 100


def test_a_crash_keeps_the_samples_and_the_log(calibrate, tmp_path):
    said = calibrate("--", "--crash-at", 120, status=2).err
    (log,) = tmp_path.glob("*.log")
    assert f"See {log}" in said and "a line of vLLM's log" in log.read_text()
    *taken, last = stored_steps().status
    assert (set(taken), last) == ({"ok"}, "failed")


def test_a_model_that_only_vllm_knows_goes_through_a_file(calibrate, servecast, tmp_path):
    (folder := tmp_path / "novel").mkdir()
    (folder / "config.json").write_text('{"model_type": "novel"}')
    calibrate("--budget", "0s", shapes=16, status=2)  # only to shorten the grid
    out = tmp_path / "steps.jsonl"
    assert (
        main(["--out", str(out), "--engine", "vllm", "--model", str(folder), "--", "--layers=3"])
        == 0
    )
    (profile,) = servecast("calibrate", "fit", out, "--json").json["profiles"]
    assert profile["target"]["model"] == str(folder) and "--profile" in profile["summary"]["next"]


@pytest.mark.parametrize(
    ("flags", "problem"),
    [
        (("--", "--no-such-flag"), "unrecognized arguments: --no-such-flag"),
        (("--", "--speculative-config", "{}x"), "Leave out --speculative-config"),
        (("--", "--layers", 2), "which is not llama-3.1-8b"),
        (("--engine-python", "/no/python"), "Cannot run --engine-python"),
        (("--layers", 2), "--layers is only for --engine pytorch"),
        (("--engine", "pytorch", "--", "--enforce-eager"), "--enforce-eager is only for"),
        (("--engine", "sglang"), "calibrate endpoint"),
    ],
)
def test_what_cannot_be_timed_is_explained(calibrate, flags, problem):
    assert problem in calibrate(*flags, status=2).err


def test_an_interpreter_without_vllm_is_explained(calibrate, monkeypatch):
    monkeypatch.delenv("PYTHONPATH")
    assert "cannot import vLLM" in calibrate(status=2).err


def test_only_a_profile_with_graphs_is_doubted_for_an_eager_server(calibrate, servecast, tmp_path):
    calibrate("--", "--enforce-eager")
    (trace := tmp_path / "trace.csv").write_text("arrival_s,prompt_tokens,output_tokens\n0,90,9\n")
    server = "--gpu", "h100", "--from-vllm", "vllm serve llama-3.1-8b --enforce-eager"
    for flags, eager in [((), True), (("--profile", "bundled"), False)]:
        said = " ".join(servecast("replay", trace, *server, *flags, "--json").json["warnings"])
        assert ("timed without CUDA graphs" in said) == eager != ("assume CUDA graphs" in said)
