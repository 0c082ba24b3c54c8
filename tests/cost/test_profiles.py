"""Profiles: where they come from, which one is used, and what is said about it."""

import json
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest

import planner
from calibration.kernels import mixers
from planner.catalog.gpus import GPUS
from planner.cost import kernels
from planner.cost.bundled import bundled_profile
from planner.cost.profile import Coverage, Profile
from planner.cost.select import Costs
from planner.cost.step import StepCost, plain_work
from planner.engines import deploy

LLAMA = ("--model", "llama-3.1-8b", "--gpu", "h100")
SHEET = {"memory_gib": 48, "bandwidth_tb_s": 1, "bf16_tflops": 165, "link_gb_s": 32}


@pytest.fixture
def alone(tmp_path):
    def write(prompt, output):
        path = tmp_path / "alone.csv"
        path.write_text(f"arrival_s,prompt_tokens,output_tokens\n0,{prompt},{output}\n")
        return path

    return write


@pytest.mark.parametrize(
    "settings",
    [
        {"model": "llama-3.1-8b", "quantization": "fp8", "kv_cache_dtype": "fp8"},
        {"model": "gpt-oss-120b"},
        {"model": "gpt-oss-120b", "speculative_method": "eagle", "num_speculative_tokens": 2},
        {"model": "qwen3-next-80b-a3b", "tp": 4},
        {"model": "deepseek-v3.2", "tp": 8, "prefill_tp": 4, "prefill_replicas": 1},
    ],
)
def test_the_errors_listed_are_of_the_tables_that_change_the_step_cost(settings):
    drafts = {"acceptance_length": 2} if "speculative_method" in settings else {}
    deployment = deploy(settings | drafts | {"gpu": "b200"})
    profile = bundled_profile(deployment.gpu, "vllm")

    def steps(slowed=None):
        tables = dict(profile.kernels.tables)
        if table := tables.get(slowed):
            terms = {name: tuple(2 * ms for ms in each) for name, each in table.terms.items()}
            tables[slowed] = replace(table, terms=terms)
        cost = Costs(profile=replace(profile, kernels=kernels.KernelCosts(tables))).of(deployment)
        return cost.step, (cost.prefill or cost).step

    plain = steps()
    used = {key: error for key, error in profile.held_out_error.items() if steps(key) != plain}
    assert Costs().of(deployment).held_out_error() == used != profile.held_out_error


def test_a_report_lists_only_the_errors_that_bear_on_its_fleet(alone, tmp_path):
    fleet = {"model": "llama-3.1-8b", "gpu": "h100", "tp": 1, "replicas": 1}
    planner.plan(alone(9, 9), "ttft.p99=1s", **fleet).report(path := tmp_path / "plan.md")
    (line,) = (each for each in path.read_text().splitlines() if "Held-out error" in each)
    assert line.count("%") == 3
    assert all(f"{op}/bfloat16" in line for op in ("gemm", "decode", "prefill"))
    whole = Profile(
        "mine", "measured", "h100", "", 0.1, None, {"all": 0.03}, step=StepCost.parse("base_ms=1")
    )
    assert Costs(profile=whole).of(deploy({})).held_out_error() == {"all": 0.03}


def test_llama_alone_is_as_fast_as_on_a_real_h100(servecast, alone):
    assert servecast("replay", alone(256, 256), *LLAMA, "--json").json["tpot_ms"][
        "mean"
    ] == pytest.approx(6.8, rel=0.1)
    result = servecast("replay", alone(4000, 1), *LLAMA, "--json").json
    assert result["ttft_ms"]["mean"] == pytest.approx(110, rel=0.15)
    assert result["profile"]["source"] == "composed"


def test_importing_and_fitting_gives_the_bundled_kernels(servecast, reference_data, tmp_path):
    servecast("calibrate", "import", reference_data / "kernels" / "h100_sxm")
    servecast("calibrate", "fit", "--out", tmp_path / "h100.json")
    fitted, bundled = Profile.load(tmp_path / "h100.json"), bundled_profile(GPUS["h100"])
    assert (fitted.engine, fitted.band) == (bundled.engine, bundled.band)
    # The mixers' tables are in another folder.
    keys = {key for key in bundled.kernels.tables if key.split("/")[0] not in mixers.OPERATIONS}
    errors = {key: error for key, error in bundled.held_out_error.items() if key in keys}
    assert fitted.held_out_error == pytest.approx(errors, abs=0.002)
    assert fitted.kernels.tables.keys() == keys
    sizes, features = np.array([1, 100, 5000]), kernels.gemm(6144, 4096)
    new, old = (p.kernels.tables["gemm/bfloat16"].ms(sizes, features) for p in (fitted, bundled))
    assert new == pytest.approx(old, rel=0.01)


@pytest.mark.parametrize("gpu", ["h100", "h200", "b200", "a100", "l40s"])
def test_bundled_fits_follow_the_measured_gemms(gpu, reference_data):
    path = sorted(reference_data.glob(f"kernels/{gpu}*/gemm/vllm/*/*.parquet"))[-1]
    rows = pd.read_parquet(path).query("gemm_dtype == 'bfloat16' and n == 12288 and k == 4096")
    profile = bundled_profile(GPUS[gpu])
    fitted = profile.kernels.tables["gemm/bfloat16"].ms(rows.m, kernels.gemm(12288, 4096))
    assert np.abs(fitted / rows.latency - 1).mean() < 0.12
    assert "NVIDIA" in profile.provenance[0]


def test_another_gpu_is_labelled_as_an_estimate(servecast, alone, tmp_path):
    sheet = tmp_path / "big-card.json"
    sheet.write_text(json.dumps(SHEET))
    result = servecast("replay", alone(100, 9), *LLAMA[:2], "--gpu", sheet, "--json").json
    assert result["profile"]["source"] == "datasheet"
    assert any("estimates from the datasheet" in warning for warning in result["warnings"])
    assert result["tpot_ms"]["mean"] > 15  # 15 GB of weights at 1 TB/s


def test_a_profile_survives_its_json():
    profile = bundled_profile(GPUS["a100"])
    assert Profile.from_json(profile.to_json()) == profile


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"format": 99}, "newer servecast"),
        ({"band": "wide"}, "band"),
        ({"band": -1}, "band"),
        ({"kernels": None}, "either"),
        ({"held_out_error": {"gemm": float("nan")}}, "held_out_error"),
        (
            {"kernels": None, "step": {"curve_tokens": [1, 9**999], "curve_ms": [1, 2]}},
            "curve_tokens",
        ),
        ({"kernels": None, "step": {"curve_tokens": [1, 2], "curve_ms": [1, 1e308]}}, "curve_ms"),
        ({"gpu": "h200"}, "is for h200"),
        ({"kernels": {"tables": {"gemm/bfloat16": {"knots": [2, 1], "terms": {}}}}}, "rising"),
    ],
)
def test_a_bad_profile_is_refused(change, message, servecast, alone, tmp_path):
    path = tmp_path / "profile.json"
    path.write_text(json.dumps(json.loads(bundled_profile(GPUS["h100"]).to_json()) | change))
    assert message in servecast("replay", alone(9, 9), *LLAMA, "--profile", path, status=2).err


def test_a_folder_without_kernel_tables_is_refused(servecast, tmp_path):
    (tmp_path / "tables").mkdir()
    pd.DataFrame({"a": [1]}).to_parquet(tmp_path / "tables" / "gemm_perf.parquet")
    refusal = servecast("calibrate", "import", tmp_path / "tables", status=2)
    assert "not a table of kernel times" in refusal.err


def test_extrapolation_is_reported_and_widens_the_band(servecast, alone, tmp_path):
    path, step = tmp_path / "small.json", StepCost((1, 100), (10, 20))
    small = Profile("small", "measured", "h100", "", 0.1, Coverage(100, 1, 10**6), step=step)
    path.write_text(small.to_json())
    inside = servecast("replay", alone(100, 9), "--profile", path, "--json").json
    assert (inside["profile"]["band"], inside["warnings"]) == (0.1, [])
    # One step of 1,090 tokens takes 120 ms, and twelve decodes as long again.
    beyond = servecast("replay", alone(1090, 13), "--profile", path, "--json").json
    assert beyond["profile"]["time_outside_range"] == pytest.approx(0.5)
    assert beyond["profile"]["band"] == pytest.approx(np.hypot(0.1, 0.15))
    assert "extrapolated" in beyond["warnings"][0]
    plan = servecast("plan", alone(1090, 13), "--profile", path, "--slo", "e2e.max=9s", "--json")
    assert plan.json["margins"]["slowdown"] > 0.1


def test_top_p_sampling_follows_the_model_unless_told(servecast, alone):
    def tpot(*flags):
        return servecast("replay", alone(9, 9), *LLAMA, *flags, "--json").json["tpot_ms"]["mean"]

    assert tpot("--no-top-p-sampling") < tpot() == tpot("--top-p-sampling")


@pytest.mark.parametrize(("version", "published_ms"), [("0.16.0", 6.15), (None, 0.372)])
def test_top_p_costs_what_vllms_benchmark_of_that_version_found(version, published_ms):
    def step_ms(top_p):
        # Its vocabulary is that of the benchmark, whose batch is 512.
        settings = {"model": "mistral-nemo", "gpu": "h100", "engine_version": version}
        step = Costs().of(deploy(settings | {"top_p_sampling": top_p})).step
        return float(step.gpu_ms(plain_work(512, 512, 512, 0)))

    assert step_ms(True) - step_ms(False) == pytest.approx(published_ms, rel=0.03)


def test_a_sliding_window_lets_a_request_outgrow_the_logged_capacity(servecast, tmp_path):
    # Only 10 of Gemma 3's layers keep all 100,000 tokens: 8 GB, where all 70 would need 57.
    trace = tmp_path / "trace.csv"
    trace.write_text("arrival_s,prompt_tokens,output_tokens\n0,100,900\n0,100000,2\n")
    # Its default length does not quite fit: the other layers hold the two batches in flight.
    gemma = ("--model", "gemma-3-27b", "--gpu", "h100", "--max-model-len", 120_000)
    result = servecast("replay", trace, *gemma, "--json").json
    assert result["kv_capacity_tokens"] < 40_000
    assert result["requests"]["completed"] == 2
    assert not any("refuse" in warning for warning in result["warnings"])
