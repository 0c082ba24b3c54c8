"""`calibrate import`, `fit`, `list`, `show`, `export` and `delete`, on whole steps."""

import io
import json
from dataclasses import asdict
from itertools import islice

import numpy as np
import pandas as pd
import pytest

from calibration.harness.grid import Limits, grid
from calibration.harness.records import FileLog, Header, Sample
from planner.assets import asset
from planner.catalog.gpus import GPUS
from planner.catalog.models import find_model
from planner.cost.bundled import bundled_profile
from planner.cost.profile import Profile
from planner.cost.select import Costs
from planner.engines import deploy

HEADER = "prefill_requests,prefill_tokens,decode_requests,decode_context_tokens,step_ms"
LABELS = "--gpu", "h100", "--model", "my-model", "--tp", 2
LLAMA = "llama-3.1-8b"


def fitted(servecast, *arguments):
    return servecast("calibrate", "fit", "--json", *arguments).json["profiles"]


def exported(servecast, name):
    return Profile.from_json(servecast("calibrate", "export", name).out)


@pytest.fixture
def made_up_run(servecast, tmp_path):
    """Import a harness file whose times follow a formula, as if from one rank on a GPU."""

    def make(gpu="h100", tp=1, all_reduce=None):
        log = FileLog(tmp_path / f"{gpu}-{tp}.jsonl")
        log.path.unlink(missing_ok=True)
        details = {"architecture": asdict(find_model(LLAMA)), "all_reduce": all_reduce}
        engine = "PyTorch 2.11 with FlashAttention 2"
        log.resume(
            Header(
                log.path.name,
                "2026-01-01",
                gpu,
                gpu,
                None,
                engine,
                LLAMA,
                tp,
                "none",
                "auto",
                details,
            )
        )
        for shape in islice(grid(Limits(8192, 256, 32_768, 400_000)), 150):
            attention = 0.2 + 6e-5 * shape.kv_tokens() + 2e-6 * shape.pairs()
            counts = shape.sequences - shape.decodes, shape.tokens - shape.decodes, shape.decodes
            times = {"attention_ms": attention, "step_ms": attention + 6 + 0.025 * shape.tokens}
            log.append(Sample(str(shape), "ok", *counts, shape.kv_tokens(), shape.pairs(), **times))
        servecast("calibrate", "import", log.path)
        return log.path

    return make


@pytest.mark.parametrize("tp", [2, 8])
def test_qwen3_32b_is_within_5_percent_on_decode_and_7_on_mixed(servecast, reference_data, tp):
    path = reference_data / "steps" / f"b300_qwen3-32b_tp{tp}_ep1.csv"
    command = "calibrate", "import", path, "--gpu", "b300", "--model", "qwen3-32b", "--tp", tp
    rows = len(path.read_text().splitlines()) - 1
    assert [servecast(*command, "--json").json["added"] for _ in range(2)] == [rows, 0]
    (profile,) = fitted(servecast)
    assert profile["held_out_error"]["decode"] < 0.05 and profile["held_out_error"]["mixed"] < 0.07


def test_h100_decodes_are_within_3_percent_and_never_pooled(servecast, reference_data):
    servecast("calibrate", "import", reference_data / "steps" / "h100_decode.csv", "--gpu", "h100")
    profiles = fitted(servecast)
    sizes = [sum(phase["steps"] for phase in profile["phases"]) for profile in profiles]
    assert sizes == [593, 658, 716]
    assert np.average([p["held_out_error"]["all"] for p in profiles], weights=sizes) < 0.03
    for profile in profiles:
        assert profile["held_out_error"]["decode"] < 0.03
        assert any(
            "cannot identify the cost of prefill attention" in w for w in profile["warnings"]
        )
    # The file holds hardly a prefill, yet a full batch of CodeLlama must respect the roofline.
    roofline_ms = 2 * 33e9 * 8192 / (2 * 989e12) * 1e3
    assert exported(servecast, profiles[-1]["name"]).step.curve(8192) > roofline_ms


def test_flags_pick_from_a_file_and_wrong_ones_are_noticed(servecast, reference_data):
    path = reference_data / "steps" / "h100_static_batches.csv"
    command = "calibrate", "import", path, "--gpu", "l40s"
    assert "at TP 4, llama2-70b at TP 8" in servecast(*command, "--tp", 2, status=2).err
    assert servecast(*command, "--tp", 4, "--json").json["added"] == 210
    assert "beat the GPU's roofline" in servecast("calibrate", "fit").err


def test_sums_become_kv_reads_and_attention_pairs(servecast, tmp_path):
    path = tmp_path / "steps.csv"
    rows = ["1,10,2,500,9,30,0", "2,40,0,0,9,0,100", "1,1,0,0,9,64,0"]
    path.write_text("\n".join([f"{HEADER},prefill_context_tokens,prefill_length_variance", *rows]))
    servecast("calibrate", "import", path, *LABELS)
    steps = pd.read_csv(io.StringIO(servecast("calibrate", "export", 1).out))
    assert list(steps.kv_tokens) == [530, 0, 64]
    assert list(steps.pairs) == [10 * (30 + 5), (10**2 + 30**2) / 2, 0]


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_steps_are_read_as_a_spreadsheet_saves_them(servecast, tmp_path, encoding):
    path = tmp_path / "steps.csv"
    header = f"{HEADER},prefill_context_tokens".title().replace("_", " ").replace(",", ";")
    lines = ["Steps of Monday", "", header, "1;1.024;2;12.500;46,5;30", ";;;;;", "0;0;8;900;9,25;0"]
    path.write_text("\r\n".join(lines), encoding=encoding)
    servecast("calibrate", "import", path, *LABELS)
    steps = pd.read_csv(io.StringIO(servecast("calibrate", "export", 1).out))
    read = steps[["prefill_tokens", "kv_tokens", "step_ms"]].to_numpy().tolist()
    assert read == [[1024, 12_530, 46.5], [0, 900, 9.25]]


@pytest.mark.parametrize(
    ("content", "problem"),
    [
        ("", "not a file of steps"),
        ("arrival_s,prompt_tokens\n0,1", "not a file of steps"),
        ("\x00\udcff\udcfe", "not a file of steps"),
        (HEADER, "holds no steps"),
        (f"{HEADER}\n0,0,1,5,2\n0,0,1,5,nan", "line 3: step_ms"),
        (f"{HEADER}\n0,0,1,5,0", "above 0"),
        (f"{HEADER}\n0,0,-1,5,2", "decode_requests"),
        (f"{HEADER}\n0,0,0,0,2", "no request"),
        (f"{HEADER}\n0,9,1,0,2", "disagree"),
        (f"{HEADER}\n0,0,1.5,5,2", "decode_requests must be a whole number"),
        (f"{HEADER}\n0,0,1,5,2\n0,0,1", "line 3 is a cut-off"),
        (f"{HEADER},Step ms\n0,0,1,5,2,3", "Two columns are named Step ms"),
        (f"{HEADER},model\n0,0,1,5,2,", "model is blank"),
        (HEADER.replace(",", ";") + "\n0;0;1;5;2,125", "Save the file with commas"),
    ],
)
def test_a_bad_csv_file_is_refused_whole(servecast, tmp_path, content, problem):
    path = tmp_path / "steps.csv"
    path.write_text(content, errors="surrogateescape")
    assert problem in servecast("calibrate", "import", path, *LABELS, status=2).err
    assert servecast("calibrate", "list", "--json").json == {"runs": [], "profiles": []}


@pytest.mark.parametrize(
    ("old", "new", "problem"),
    [
        ('"format": 1', '"format": 2', "newer servecast"),
        ('"tp": 1', '"tp": "one"', "line 1: tp"),
        ('"layers"', '"floors"', "architecture: groups.0.layers"),
        ('"step_ms": ', '"step_ms": -', "line 2: step_ms"),
        ('{"shape"', "{shape", "line 2"),
    ],
)
def test_a_damaged_harness_file_is_refused(servecast, made_up_run, old, new, problem):
    path = made_up_run()
    path.write_text(path.read_text().replace(old, new, 1))
    assert problem in servecast("calibrate", "import", path, status=2).err


def test_what_is_missing_is_named(servecast, tmp_path):
    path = tmp_path / "steps.csv"
    assert "Check the path" in servecast("calibrate", "import", path, status=2).err
    assert "holds no measurements" in servecast("calibrate", "fit", status=2).err
    assert "no run 7" in servecast("calibrate", "show", 7, status=2).err
    path.write_text(f"{HEADER}\n0,0,1,5,2")
    assert "--gpu and --tp" in servecast("calibrate", "import", path, "--model", "m", status=2).err


def test_a_replay_uses_the_measured_profile_until_it_is_deleted(servecast, made_up_run):
    def profile(*arguments):
        trace = asset("traces") / "synthetic_chat.csv"
        common = "replay", trace, "--model", LLAMA, "--gpu", "h100", "--replicas", 8, "--json"
        result = servecast(*common, *arguments).json
        return result["profile"]["source"], "FlashAttention 2" in json.dumps(result["warnings"])

    made_up_run(gpu="cpu")
    fitted(servecast)
    assert profile() == ("composed", False)
    made_up_run()
    (measured,) = fitted(servecast)
    servecast("calibrate", "use", measured["name"])  # its made-up times are far from the bundled
    assert (profile(), profile("--tp", 2)) == (("measured", True), ("composed", False))
    servecast("calibrate", "delete", measured["name"])
    assert profile() == ("composed", False)


def test_pytorch_is_shown_beside_vllm_whose_attention_takes_its_place(servecast, made_up_run):
    made_up_run()
    composed = Costs().of(deploy({"model": LLAMA, "gpu": "h100"})).step
    (profile,) = fitted(servecast, "--composed-attention")
    assert "Composed" in servecast("calibrate", "show", profile["name"]).out
    prefill = profile["phases"][-1]
    assert prefill["measured_attention_ms"] > 1.3 * prefill["composed_attention_ms"]
    assert prefill["measured_ms"] > prefill["fitted_ms"] and "replaced" in profile["engine"]
    step = exported(servecast, profile["name"]).step
    wanted = composed.pair_ms, composed.host_ms
    assert (step.pair_ms, step.host_ms) == pytest.approx(wanted, rel=0.01)


def test_small_all_reduces_take_vllms_time_at_the_speed_of_the_links_timed(servecast, made_up_run):
    """NCCL, with 0.05 ms of latency, on links that take the largest message twice as long."""
    kernels, sizes = bundled_profile(GPUS["h100"]).kernels, [1, 8192]
    least, most = kernels.all_reduce_ms(2, 2 * 4096 * np.array(sizes))
    made_up_run(tp=2, all_reduce={"backend": "nccl", "tokens": sizes, "ms": [0.05, 2 * most]})
    timed = exported(servecast, fitted(servecast)[0]["name"]).step
    servecast("calibrate", "delete", 1)
    made_up_run(tp=2)
    bundled = exported(servecast, fitted(servecast)[0]["name"]).step
    assert timed.curve(sizes) - bundled.curve(sizes) == pytest.approx(
        [65 * least, 65 * most], rel=0.1
    )


@pytest.mark.parametrize(
    ("gpu", "table", "label"),
    [
        ("h100", {"backend": "nccl", "tokens": [1, 2047], "ms": [0.1, 0.3]}, "timed between 2"),
        ("h100", None, "not timed here: it comes from the bundled profile"),
        ("rtx-4090", None, "All-reduce is missing"),
    ],
)
def test_all_reduce_is_added_and_labelled(servecast, made_up_run, gpu, table, label):
    made_up_run(gpu, tp=2, all_reduce=table)
    (profile,) = fitted(servecast, "--raw")
    bundled_ms = bundled_profile(GPUS["h100"]).kernels.all_reduce_ms(2, 1024 * 4096 * 2)
    one_ms = 0.2 if table else bundled_ms if gpu == "h100" else 0
    curve_ms = exported(servecast, profile["name"]).step.curve(1024)
    assert curve_ms == pytest.approx(0.2 + 6 + 25.6 + 65 * one_ms, rel=0.01)
    assert any(label in warning for warning in profile["warnings"])


def test_a_profile_travels_to_another_database(servecast, made_up_run, tmp_path):
    made_up_run()
    made_up_run(tp=2)
    file, other = tmp_path / "profile.json", ("--db", tmp_path / "other.db")
    (profile,) = fitted(servecast, "--model", LLAMA, "--tp", 1, "--out", file)
    assert profile["run"] == 1
    servecast("calibrate", "import", file, *other)
    assert profile["name"] in servecast("calibrate", "list", *other).out
    assert "FlashAttention 2" in servecast("calibrate", "show", profile["name"], *other).out
    assert servecast("calibrate", "export", profile["name"], *other).out == file.read_text()


def test_a_bundled_profile_is_shown_exported_and_named_like_any_other(servecast):
    assert "h100" in servecast("calibrate", "list").out
    assert "h100 (composed)" in servecast("calibrate", "show", "h100").out
    assert exported(servecast, "l40s") == bundled_profile(GPUS["l40s"])
    servecast("calibrate", "delete", "h100", status=2)


def test_residuals_are_drawn(servecast, made_up_run, tmp_path):
    made_up_run()
    servecast("calibrate", "fit", "--plot", tmp_path / "residuals.svg")
    drawing = (tmp_path / "residuals.svg").read_text()
    assert drawing.count('aria-roledescription="point"') == 3 * 150 and "mixed" in drawing


def test_decode_steps_do_not_make_large_steps_look_cheap(servecast, reference_data, tmp_path):
    trace = tmp_path / "trace.csv"
    trace.write_text("arrival_s,prompt_tokens,output_tokens\n0,512,1\n")
    servecast("calibrate", "import", reference_data / "steps" / "h100_decode.csv", "--gpu", "h100")
    servecast("calibrate", "fit")
    flags = ("--model", "llama-2-70b", "--gpu", "h100", "--tp", 4, "--json")
    measured, bundled = (
        servecast("replay", trace, *flags, *more).json for more in ((), ("--profile", "bundled"))
    )
    assert measured["profile"]["source"] == "measured"
    assert measured["ttft_ms"]["mean"] == pytest.approx(bundled["ttft_ms"]["mean"], rel=0.15)
    assert measured["profile"]["band"] > 0.2
