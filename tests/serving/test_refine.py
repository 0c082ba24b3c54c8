"""`calibrate refine`, judged on real runs that it did not see."""

import json

import pandas as pd
import pytest

RTX_4090 = {"memory_gib": 23.5, "bandwidth_tb_s": 1.008, "bf16_tflops": 165, "link_gb_s": 32}


@pytest.mark.parametrize("model", ["llama", "qwen"])
def test_half_of_the_length_pairs_predict_the_other(model, servecast, reference_data, tmp_path):
    runs = pd.read_csv(reference_data / "serving" / "h100_sweeps.csv")
    runs = runs[runs.run_id.str.startswith(model) & ~runs.saturated]
    half = runs.groupby(["prompt_tokens", "output_tokens"]).ngroup() % 2
    seen, unseen, errors = tmp_path / "seen.csv", tmp_path / "unseen.csv", []
    for turn in (0, 1):
        runs[half == turn].to_csv(seen, index=False)
        runs[half != turn].to_csv(unseen, index=False)
        refined = servecast("calibrate", "refine", seen, "--profile", "bundled", "--json").json
        result = servecast("validate", unseen, "--json").json
        assert result["profiles"] == {refined["profiles"][0]["name"]: "measured"}
        errors.append({m: e["error"] for m, e in result["errors"]["unsaturated"].items()})
    errors = pd.DataFrame(errors)[["tpot_mean_ms", "ttft_mean_ms"]]
    print(model, errors.round(3).to_dict("list"))
    assert errors.tpot_mean_ms.mean() < 0.05
    assert errors.ttft_mean_ms.mean() < 0.08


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
