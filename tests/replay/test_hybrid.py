"""Sliding windows in one pool of blocks, against llm-d's measurements and cases on paper."""

import pytest

from benchmarks.llm_d import RUNS, seconds_by_tenant
from tests.simulator.workloads import RECURRENT

OSS = "--model gpt-oss-20b --block-size 16 --num-gpu-blocks-override 9000 --tokens-per-hash 512"


# With offloading the replay is known to be too hopeful: see docs/agents.md.
ON_THE_GPU = [run for run in RUNS if "kv_offloading_size" not in run[2]]


@pytest.mark.parametrize("retention", [0, 128])
@pytest.mark.parametrize("run", ON_THE_GPU, ids=lambda run: run[0])
def test_the_tail_breaks_where_it_was_measured_to(run, retention, reference_data):
    # Between the lightest and the heaviest load the measured tail grows up to 47 times.
    _, length, settings, routers, rates, measured = run
    folder = reference_data.parent / "cases" / "reports" / "prefix-router-optimistic"
    settings = settings | {"router": routers[0], "prefix_cache_retention_interval": retention}
    found = seconds_by_tenant(folder / f"{length}-prefixes.csv", **settings)["p90 TTFT"]
    assert [found[f"r{rate:02}"] for rate in rates] == pytest.approx(measured["p90 TTFT"], rel=0.5)


def test_a_shared_prefix_first_hits_on_its_third_use_unless_every_block_is_kept(serve):
    requests, shared = [(1000 * turn, 1000, 2) for turn in range(3)], ["[1]"] * 3
    for flags, hits in (("", ["0", "0", "512"]), ("--engine-version 0.21.0", ["0", "512", "512"])):
        assert serve(requests, f"{OSS} {flags}", hash_ids=shared).column("cached_tokens") == hits


def test_another_engine_keeps_every_token_and_says_so(serve):
    # 1,001 tokens are 63 blocks in each of the two groups.
    found = serve([(0, 1000, 2)], f"{OSS} --scheduler tgi --max-tokens 2")
    assert found.summary["kv_use"]["peak"] == 63 / 4499
    assert found.warns("keep every token")
    assert not serve([(0, 1000, 2)], OSS).warns("keep every token")


def test_a_recurrent_models_launch_line_has_no_more_sequences_than_blocks(serve):
    flags = f"--model {RECURRENT.source} --num-gpu-blocks-override 100 --max-model-len 999"
    found = serve([(0, 10, 2)], flags)
    assert found.warns("--max-num-seqs is over its 100 blocks")
    assert "--max-num-seqs 90 " in found.summary["launch_command"]
    assert not serve([(0, 10, 2)], f"{flags} --max-num-seqs 100").warns("refuse")
