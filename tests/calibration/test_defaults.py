"""What a calibration says that it changed, and when plans take its profile by default."""

import shlex
from dataclasses import asdict, replace
from itertools import islice

import numpy as np
import pytest

from calibration.harness.grid import Limits, grid
from calibration.harness.records import OK, REPLAYED, REVISION, FileLog, Header, Sample
from calibration.harness.replayed import replayed
from calibration.harness.shapes import BatchShape
from planner.catalog.models import find_model
from planner.cost.work import padded
from planner.engines import deploy
from planner.store.costs import load_costs

LLAMA, MOE = "llama-3.1-8b", "qwen3-30b-a3b"
LIMITS = Limits(8192, 256, 32_768, 400_000)
UNSEEN = [[(1, 300)], [(1, 2000)] * 100, [(3000, 0)], [(1, 900)] * 20 + [(1500, 20_000)]]


def cost_of(model=LLAMA, profile=None):
    return load_costs(profile, None, None).of(deploy({"model": model, "gpu": "h100"}))


def gpu_ms(cost, shape):
    work = shape.work()
    return float(cost.step.gpu_ms(work._replace(tokens=padded(work.tokens, 512))))


@pytest.fixture
def fit(servecast, tmp_path):
    """Fit a file of steps from an H100. `times` gives a shape's, and its part in attention."""

    def run(times, *flags, model=LLAMA, engine="vLLM 0.35", shapes=None, later=None, **details):
        log, known = FileLog(tmp_path / "steps.jsonl"), find_model(model)
        log.path.unlink(missing_ok=True)
        details = {"architecture": asdict(known), "graph_padding": True, **details}
        labels = "h100", "h100", None, engine, model, 1, known.quantization, "auto"
        log.resume(Header("set-up", "2026-01-01", *labels, details))
        sweeps = [(shapes or islice(grid(LIMITS), 80), times, OK)]
        sweeps += [(islice(replayed(LIMITS), 8), later, REPLAYED)] if later else []
        for some, timed, status in sweeps:
            for shape in some:
                both = dict(zip(("step_ms", "attention_ms"), timed(shape), strict=True))
                log.append(replace(Sample.untimed(shape, status, 0), **both))
        return servecast("calibrate", "fit", log.path, "--json", *flags).json["profiles"][0]

    return run


@pytest.fixture
def fit_pytorch(fit):
    details = {"all_reduce": None, "revision": REVISION, "engine": "PyTorch 2.11"}
    return lambda *arguments, **more: fit(*arguments, **details | more)


def like_bundled(factor=1.0, noise=0.0):
    bundled, random = cost_of(profile="bundled"), np.random.default_rng(0)
    return lambda shape: (factor * gpu_ms(bundled, shape) * random.lognormal(0, noise), None)


def flash_attention_2(slower=1.0):
    """The bundled steps, but with 2.3 times the cost of a pair and 1.2 times that of a KV read."""
    bundled = cost_of(profile="bundled")

    def times(shape):
        reads, pairs = (
            bundled.step.kv_token_ms * shape.kv_tokens(),
            bundled.step.pair_ms * shape.pairs(),
        )
        launches, prefill = 0.4, bundled.step.prefill_ms * (shape.decodes < shape.sequences)
        rest = gpu_ms(bundled, shape) - reads - pairs - launches - prefill
        attention = 1.5 * launches + 1.2 * reads + 2.3 * pairs
        return slower * rest + attention, attention

    return times


def test_a_run_of_pytorch_leaves_plans_as_sure_as_they_were(fit_pytorch):
    bundled, profile = cost_of(), fit_pytorch(flash_attention_2())
    assert (cost_of().profile.name, cost_of().band) == (profile["name"], bundled.band)
    for shape in map(BatchShape.of, UNSEEN):
        assert gpu_ms(cost_of(), shape) == pytest.approx(gpu_ms(bundled, shape), rel=0.05)
    assert any("attention, top-p" in warning for warning in profile["warnings"])


def test_raw_times_are_worse_and_become_the_default_only_when_asked(fit_pytorch, servecast):
    usual = fit_pytorch(flash_attention_2())
    raw = fit_pytorch(flash_attention_2(), "--raw")
    pair_ms = cost_of(profile="bundled").step.pair_ms
    assert cost_of(profile=raw["name"]).step.pair_ms == pytest.approx(2.3 * pair_ms, rel=0.05)
    assert (
        "PyTorch's kernels" in raw["summary"]["reason"] and cost_of().profile.name == usual["name"]
    )
    servecast("calibrate", "delete", usual["name"])
    assert cost_of().profile.source == "composed"
    assert any(f"{raw['name']} is not the default" in caveat for caveat in cost_of().caveats)
    assert "not the default" in " ".join(servecast("calibrate", "list").out.split())
    servecast(*shlex.split(raw["summary"]["next"])[1:])
    assert cost_of().profile.name == raw["name"]


def test_the_experts_time_comes_from_vllm_whatever_pytorch_took(fit_pytorch, servecast):
    def fitted(per_token_ms):
        table = {"tokens": [0, 8192], "ms": [3, 3 + 8192 * per_token_ms]}
        times = lambda shape: (5.2 + (0.004 + per_token_ms) * padded(shape.tokens, 512), 0.2)  # noqa: E731
        cost = cost_of(MOE, fit_pytorch(times, model=MOE, experts=table)["name"])
        servecast("calibrate", "delete", 1)
        return [gpu_ms(cost, BatchShape.of(batch)) for batch in UNSEEN]

    bundled = [gpu_ms(cost_of(MOE), BatchShape.of(batch)) for batch in UNSEEN]
    assert fitted(0.01) == pytest.approx(fitted(0.1), rel=0.001)
    assert fitted(0.1) == pytest.approx(bundled, rel=0.25)


@pytest.mark.parametrize(
    ("details", "reason"),
    [
        ({"checks": [{"name": "timing", "used": "events", "fallback": "No."}]}, "path for timing"),
        ({"model": "Qwen/Qwen3-8B-FP8"}, "scales fp8 by blocks"),
    ],
)
def test_a_run_that_timed_something_else_is_withheld(fit_pytorch, details, reason):
    assert reason in fit_pytorch(flash_attention_2(), **details)["summary"]["reason"]


def test_replayed_steps_test_the_fit_and_do_not_move_it(fit):
    profile = fit(like_bundled(), later=like_bundled(2))
    assert profile["held_out_error"]["replayed"] == pytest.approx(0.5, abs=0.02)
    assert max(map(abs, profile["summary"]["changes"].values())) < 0.04
    assert profile["band"] > 0.45 and not profile["summary"]["default"]


def test_the_summary_says_what_changed_and_its_command_uses_the_profile(fit, servecast, tmp_path):
    summary = fit(like_bundled(1.3, noise=0.01))["summary"]
    assert list(summary["changes"].values()) == pytest.approx([0.3] * 3, abs=0.05)
    said = " ".join(servecast("calibrate", "fit").out.split())
    assert f"Narrowed from ±{summary['bundled_band']:.0%} to ±{summary['band']:.0%}" in said
    (trace := tmp_path / "trace.csv").write_text("arrival_s,prompt_tokens,output_tokens\n0,90,9\n")
    _, _, _, *flags = shlex.split(summary["next"])
    assert servecast("replay", trace, *flags, "--json").json["profile"]["source"] == "measured"


@pytest.mark.parametrize(("factor", "default"), [(1.0, False), (3.0, True)])
def test_a_noisy_fit_is_the_default_only_if_the_bundled_one_is_further_off(fit, factor, default):
    summary = fit(like_bundled(factor, noise=0.25))["summary"]
    assert summary["band"] > summary["bundled_band"]
    assert summary["default"] == (cost_of().profile.source == "measured") == default


@pytest.mark.parametrize("decodes", [True, False])
def test_a_profile_that_lacks_a_kind_of_step_is_never_the_default(fit, servecast, decodes):
    shapes = [s for s in islice(grid(LIMITS), 80) if (s.decodes == s.sequences) == decodes]
    name = fit(like_bundled(), shapes=shapes)["name"]
    assert "cannot be the default" in servecast("calibrate", "use", name, status=2).err
    assert (cost_of().profile.source, cost_of(profile=name).profile.name) == ("composed", name)


@pytest.mark.parametrize("model", [LLAMA, "mistral-nemo"])  # with top-p by default, and without
def test_a_run_of_pytorch_prices_top_p_as_the_bundled_profile_does(fit_pytorch, model):
    own = cost_of(model, "bundled")
    name = fit_pytorch(lambda shape: (gpu_ms(own, shape), 0.4), model=model)["name"]

    def added_ms(profile, **settings):
        costs, shape = load_costs(profile, None, None), BatchShape.of([(1, 800)] * 256)
        usual = {"model": model, "gpu": "h100"}
        changed, plain = (gpu_ms(costs.of(deploy(usual | s)), shape) for s in (settings, {}))
        return changed - plain

    assert added_ms(name, top_p_sampling=True, engine_version="0.13.0") > 2
    for on in (True, False):
        for engine in ({}, {"engine_version": "0.13.0"}, {"scheduler": "tgi"}):
            wanted = added_ms("bundled", top_p_sampling=on, **engine)
            assert added_ms(name, top_p_sampling=on, **engine) == pytest.approx(wanted, abs=1e-6)


def test_a_withheld_refit_leaves_the_default_and_says_how_to_get_it(fit, servecast):
    """As when a run that release 1 fitted is fitted again."""
    name = fit(like_bundled(noise=0.25))["name"]
    servecast("calibrate", "use", name)
    for _ in range(2):
        (again,) = servecast("calibrate", "fit", "--json").json["profiles"]
        assert again["name"] == f"{name}-refit" and cost_of().profile.name == name
    assert f"--profile {name}-refit" in again["summary"]["reason"]
    assert any(f"`calibrate use {name}-refit`" in caveat for caveat in cost_of().caveats)
    servecast(*shlex.split(again["summary"]["next"])[1:])
    assert cost_of().profile.name == again["name"]
