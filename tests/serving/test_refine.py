"""`calibrate refine`, judged on real runs that it did not see."""

import json
import os
import re
from pathlib import Path

import pandas as pd
import pytest

from calibration.serving.reference import reference_runs

PAGE = (Path(__file__).parents[2] / "docs" / "accuracy.md").read_text()
RTX_4090 = {"memory_gib": 23.5, "bandwidth_tb_s": 1.008, "bf16_tflops": 165, "link_gb_s": 32}


def documented(start):
    (row,) = (line for line in PAGE.splitlines() if line.startswith(f"| {start}"))
    return pytest.approx([float(n) / 100 for n in re.findall(r"([\d.]+)%", row)], abs=0.003)


SPLITS = [
    ("llama", "odd", 0.05, 0.09),  # misses the goal of 8%, as the page says
    ("qwen", "even", 0.054, 0.08),  # misses the goal of 5%, as the page says
    ("llama", "even", 0.05, 0.08),
    ("qwen", "odd", 0.05, 0.08),
]


@pytest.mark.parametrize(
    ("model", "pairs", "tpot_bound", "ttft_bound"),
    SPLITS if os.environ.get("SERVECAST_EVERY_SPLIT") else SPLITS[:2],  # `make accuracy` sets it
)
def test_half_of_the_length_pairs_predict_the_other(
    model, pairs, tpot_bound, ttft_bound, servecast, reference_data, tmp_path
):
    runs = pd.read_csv(reference_data / "serving" / "h100_sweeps.csv")
    runs = runs[runs.run_id.str.startswith(model) & ~runs.saturated]
    reference = next(run for run in reference_runs(reference_data) if run.fold.startswith(model))
    guesses = reference.guessed.settings.items() - reference.recorded.settings.items()
    runs = runs.assign(**{"async_scheduling": True, **dict(guesses)})
    odd = runs.groupby(["prompt_tokens", "output_tokens"]).ngroup() % 2 == 0  # counted from one
    seen, unseen = tmp_path / "seen.csv", tmp_path / "unseen.csv"
    runs[odd == (pairs == "odd")].to_csv(seen, index=False)
    runs[odd != (pairs == "odd")].to_csv(unseen, index=False)
    refined = servecast("calibrate", "refine", seen, "--profile", "bundled", "--json").json
    name = refined["profiles"][0]["name"]
    result = servecast("validate", unseen, "--profile", name, "--json").json
    assert result["profiles"] == {name: "measured"}
    errors = result["errors"]["unsaturated"]
    tpot, ttft = errors["tpot_mean_ms"]["error"], errors["ttft_mean_ms"]["error"]
    print(f"{model}, {pairs}: TPOT {tpot:.1%}, TTFT {ttft:.1%}")
    assert [tpot, ttft] == documented(f"{model.title()}'s {pairs}")
    assert tpot < tpot_bound
    assert ttft < ttft_bound


def test_a_datasheet_is_refined_on_half_a_log(servecast, reference_data, tmp_path):
    sheet, first_half = tmp_path / "rtx4090.json", tmp_path / "first_half.csv"
    sheet.write_text(json.dumps(RTX_4090))
    flags = ["--model", "llama-3.1-8b", "--gpu", sheet, "--max-num-seqs", 256, "--json"]
    flags += ["--max-num-batched-tokens", 2048, "--num-gpu-blocks-override", 2588]
    log = pd.read_csv(reference_data / "serving" / "requests" / "rtx4090_llama-3.1-8b.csv")
    later = log.index >= len(log) // 2
    log.assign(ttft_ms=log.ttft_ms.mask(later), e2e_ms=log.e2e_ms.mask(later)).to_csv(first_half)

    def error_of_the_second_half():
        servecast("replay", first_half, *flags, "--requests-out", tmp_path / "out.csv")
        out = pd.read_csv(tmp_path / "out.csv")
        predicted = 1000 * (out.finish_s - out.first_token_s) / (log.output_tokens - 1)
        measured = (log.e2e_ms - log.ttft_ms) / (log.output_tokens - 1)
        return predicted[later].mean() / measured[later].mean() - 1

    before = error_of_the_second_half()
    servecast("calibrate", "refine", first_half, *flags)
    after = error_of_the_second_half()
    print(f"before {before:+.1%}, after {after:+.1%}")
    assert [abs(after), abs(before)] == documented("The first half of an RTX 4090 log")
    assert abs(after) < min(0.05, abs(before))


def test_a_slower_server_is_learnt_and_used_by_the_next_replay(servecast, tmp_path):
    runs, trace = tmp_path / "runs.csv", tmp_path / "trace.csv"
    llama = ("--model", "llama-3.1-8b", "--gpu", "h100", "--json")
    header = "arrival,concurrency,duration_s,prompt_tokens,output_tokens,tpot_mean_ms\n"
    runs.write_text(header + "".join(f"closed,1,20,{n},100,9.0\n" for n in (64, 128, 200, 256)))
    trace.write_text("arrival_s,prompt_tokens,output_tokens\n0,100,100\n")
    (refined,) = servecast("calibrate", "refine", runs, *llama, "--name", "ours").json["profiles"]
    assert refined["after"]["tpot_mean_ms"]["error"] < 0.03
    assert refined["before"]["tpot_mean_ms"]["error"] > 0.2

    result = servecast("replay", trace, *llama).json
    assert (result["profile"]["name"], result["profile"]["source"]) == ("ours", "measured")
    assert result["tpot_ms"]["mean"] == pytest.approx(9, rel=0.03)
    for other in (("--profile", "bundled"), ("--tp", 2)):
        assert servecast("replay", trace, *llama, *other).json["profile"]["source"] == "composed"
    assert (
        "TP 1" in servecast("replay", trace, *llama, "--profile", "ours", "--tp", 2, status=2).err
    )


def test_one_run_is_too_few(servecast, tmp_path):
    runs = tmp_path / "runs.csv"
    header = "model,gpu,arrival,concurrency,prompt_tokens,output_tokens,tpot_mean_ms"
    runs.write_text(f"{header}\nllama-3.1-8b,h100,closed,1,9,9,7\n")
    assert "Give two runs" in servecast("calibrate", "refine", runs, status=2).err


def test_a_pipelines_cost_is_not_saved_as_one_stages(servecast, tmp_path):
    runs = tmp_path / "runs.csv"
    header = "model,gpu,arrival,concurrency,prompt_tokens,output_tokens,tpot_mean_ms\n"
    runs.write_text(header + "llama-3.1-8b,h100,closed,1,9,9,7\n" * 2)
    refused = servecast("calibrate", "refine", runs, "--pipeline-parallel-size", 2, status=2)
    assert "ran in a pipeline" in refused.err
