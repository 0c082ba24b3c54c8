"""`validate` on a table that names engines, configs and pools."""

import csv
import json

import pytest

from calibration.serving.table import read_runs
from planner.engines import deploy

HEADER = (
    "run_id,gpu,model,config,engine,quantization,kv_cache_dtype,workers,gpus_per_worker,tp,dp,ep,"
    "prefill_workers,prefill_tp,prefill_dp,prefill_ep,speculative,draft_tokens,max_num_seqs,"
    "arrival,concurrency,prompt_tokens,output_tokens,tpot_mean_ms\n"
)
LOAD = "closed,4,200,20,"
ROWS = {
    "ranks": "h200,Mine,configs/moe.json,sglang,fp8,,2,4,1,4,4,,,,,none,,64,",
    "pools": "b200,Mine,configs/moe.json,trtllm,nvfp4,,3,4,4,1,2,1,1,2,1,none,,,",
    "engine": "mi355x,Mine,configs/moe.json,atom,fp8,,1,1,1,1,1,,,,,none,,,",
    "drafts": "h200,Mine,configs/moe.json,vllm,,,1,1,1,1,1,,,,,ngram,2,,",
    "sizes": "h200,Mine,configs/moe.json,vllm,,,1,8,2,1,1,,,,,none,,,",
}
CONFIG = {
    "model_type": "qwen3_moe",
    **{"hidden_size": 2048, "num_hidden_layers": 4, "vocab_size": 32000},
    **{"num_attention_heads": 16, "num_key_value_heads": 4, "max_position_embeddings": 8192},
    **{"intermediate_size": 4096, "moe_intermediate_size": 1024},
    **{"num_experts": 16, "num_experts_per_tok": 2},
}


@pytest.fixture
def fleet(tmp_path):
    for folder in ("configs", "fleet"):
        (tmp_path / folder).mkdir()
    (tmp_path / "configs" / "moe.json").write_text(json.dumps(CONFIG))

    def write(*names, tpot=5):
        path = tmp_path / "fleet" / "runs.csv"
        path.write_text(HEADER + "".join(f"{n},{ROWS[n]}{LOAD}{tpot}\n" for n in names))
        return path

    return write


def test_columns_become_layouts_and_precisions(fleet):
    ranks, pools = (deploy(run.settings) for run in read_runs(fleet("ranks", "pools"), {}))
    assert (ranks.gpus, ranks.split.ep, ranks.max_num_seqs) == (8, 4, 16)
    assert (ranks.model.quantization, ranks.model.kv_cache_dtype) == ("fp8", "auto")
    assert (pools.gpus, pools.split.ep, pools.model.kv_cache_dtype) == (14, 2, "fp8")
    assert (pools.prefill_pool.split.dp, pools.prefill_pool.split.ep) == (2, 1)
    assert pools.model.unquantized == {"attention"}


def test_what_cannot_be_modelled_is_passed_over_with_its_reason(servecast, fleet):
    result = servecast("validate", fleet(*ROWS), "--json").json
    assert [run["run_id"] for run in result["runs"]] == ["ranks", "pools"]
    reasons = {run["run_id"]: run["reason"] for run in result["passed_over"]}
    assert "atom" in reasons["engine"] and "--acceptance-length" in reasons["drafts"]
    assert "gpus_per_worker is 8" in reasons["sizes"]
    said = " ".join(result["warnings"])
    assert said.count("Passed over 1 run") == 3 and "length_spread" in said and "fp8 cache" in said


def test_predictions_do_not_look_at_the_measurements(servecast, fleet):
    first, second = (
        servecast("validate", fleet("ranks", "pools", tpot=tpot), "--json").json["runs"]
        for tpot in (1, 100)
    )
    assert [run["predicted"] for run in first] == [run["predicted"] for run in second]


def test_a_table_with_nothing_to_model_is_an_error(servecast, fleet):
    assert "atom" in servecast("validate", fleet("engine"), status=2).err


def one_run(folder, **cells):
    row = {"model": "qwen3-8b", "gpu": "h100", "engine": "vllm", "tpot_mean_ms": 5}
    row |= {"arrival": "even", "rate_rps": 1, "prompt_tokens": 9, "output_tokens": 9, **cells}
    with (folder / "runs.csv").open("w", newline="") as file:
        csv.writer(file).writerows([row, row.values()])
    return read_runs(folder / "runs.csv", {})[0]


def test_offloading_drafts_and_a_prefill_pipeline_are_columns(tmp_path):
    drafts = json.dumps({"method": "eagle3", "num_speculative_tokens": 3})
    run = one_run(
        tmp_path,
        **{"kv_offloading_size": 50, "prefill_replicas": 1, "prefill_pp": 2},
        **{"speculative_config": drafts, "acceptance_length": 2},
    )
    pool = deploy(run.settings)
    assert (pool.kv_offloading_size, pool.num_speculative_tokens, pool.gpus) == (50, 3, 3)
    assert not run.assumed


def test_columns_that_are_not_read_are_named(tmp_path):
    (note,) = one_run(tmp_path, tp_size=2, enforce_eager=True).assumed
    assert "not read: tp_size, enforce_eager." in note
