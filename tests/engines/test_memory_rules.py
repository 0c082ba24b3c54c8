"""Each engine's KV cache, against figures worked out from its source and the model's shape."""

import pytest

from planner.engines import capacity, deploy, launch_command
from planner.engines.servers import read_server
from planner.errors import InputError

GIB = 2**30
LLAMA = {"model": "llama-3.1-8b", "gpu": "h100"}  # 14.99 GiB of weights, and 128 KiB a token
DEEPSEEK = {"model": "deepseek-v3", "gpu": "h200"}  # 61 layers of 1,152 bytes a token
DRAFTS = {"num_speculative_tokens": 2, "acceptance_length": 2}


def room(*settings, **more):
    return capacity(deploy({k: v for each in settings for k, v in each.items()} | more))


@pytest.fixture
def hybrid(cases):
    """Qwen3-Next: 12 attention layers of 2 KiB a token, and 36 with a state."""
    model = str(cases / "hybrid-models" / "qwen3-next-80b")
    return {"model": model, "gpu": "b300", "kv_cache_memory_bytes": 38 * GIB}


def test_data_parallel_ranks_hold_an_eighth_of_the_experts_and_all_the_rest():
    command = (
        "vllm serve deepseek-ai/DeepSeek-V3 -dp 8 --enable-expert-parallel --max-model-len 32K"
    )
    deployment = deploy(read_server(command, {"gpu": "h200"}).settings)
    found = capacity(deployment)
    assert (deployment.gpus, deployment.nodes, found.refusals) == (8, 1, ())
    assert found.weights_gib == pytest.approx(609.0 / 8 + 17.8, abs=0.1)
    buffers = 2 * 2 * 8 * 8192 * 7168 / (61 * 1152)  # for every rank's tokens, out and back
    assert found.tokens == pytest.approx(380_000 - buffers, rel=0.03)
    assert room(DEEPSEEK, data_parallel_size=8).weights_gib == pytest.approx(93.9, abs=0.1)


def test_a_pool_that_only_decodes_has_no_buffers_for_prompts():
    layout = DEEPSEEK | {"data_parallel_size": 16, "enable_expert_parallel": True}
    apart = deploy(layout | {"prefill_replicas": 1, "max_num_seqs": 256})
    assert capacity(apart).tokens > capacity(apart.prefill_pool).tokens + 3 * GIB / (61 * 1152)
    assert "--max-num-batched-tokens 256 " in launch_command(apart).splitlines()[-1]


@pytest.mark.parametrize("scheduler", ["vllm", "sglang", "trtllm"])
def test_mtp_is_one_more_layer(scheduler):
    pool = DEEPSEEK | {"tp": 8, "scheduler": scheduler, "kv_cache_memory_bytes": 30 * GIB}
    plain, drafting = room(pool), room(pool, DRAFTS)
    assert drafting.tokens / plain.tokens == pytest.approx(61 / 62, abs=1e-4)
    assert drafting.weights_gib - plain.weights_gib == pytest.approx(609 / 58 / 8, abs=0.3)
    assert room(pool, DRAFTS, speculative_method="ngram").tokens == plain.tokens


def test_an_eagle_head_takes_its_weights_from_the_cache():
    plain, drafting = room(LLAMA), room(LLAMA, DRAFTS, speculative_method="eagle3")
    added = drafting.weights_gib - plain.weights_gib
    assert added == pytest.approx(0.79, abs=0.1)  # 425 million weights in the published head
    assert drafting.tokens == pytest.approx((plain.tokens - added * 8192) * 32 / 33, rel=0.002)


@pytest.mark.parametrize("scheduler", ["sglang", "trtllm", "tgi"])
def test_gpu_memory_utilization_keeps_vllms_meaning(scheduler):
    limits = {"max_num_seqs": 256, "max_num_batched_tokens": 8192, "gpu_memory_utilization": 0.8}
    theirs = room(LLAMA, limits, scheduler=scheduler).tokens
    assert theirs == pytest.approx(room(LLAMA, limits).tokens, abs=32)


@pytest.mark.parametrize(("stated", "share"), [(None, 0.9), (0.5, 0.5)])
def test_tensorrt_llm_takes_a_share_of_what_a_step_leaves(stated, share):
    free_gib = room(LLAMA, gpu_memory_utilization=1).tokens / 8192 - 0.6  # less CUDA's context
    found = room(LLAMA, scheduler="trtllm", free_gpu_memory_fraction=stated).tokens
    assert found == pytest.approx(share * free_gib * 8192, abs=64)


def test_sglang_holds_back_more_for_each_rank_and_its_graphs():
    # MiB: fixed, 8,192 tokens, 8 GPUs, graphs of 64, the ranks' padding, and prefill graphs.
    reserved = 512 + 1.5 * 8192 + 1024 + 2 * 64 + 3 * 64 * 8 + 1536
    settings = {"scheduler": "sglang", "data_parallel_size": 8, "max_num_seqs": 64}
    line = launch_command(deploy(DEEPSEEK | settings))
    assert f"--mem-fraction-static {1 - reserved / 1024 / 139.8:.3f} " in line
    assert "--max-running-requests 512 --chunked-prefill-size 8192 " in line


def test_sglangs_fraction_is_raised_where_its_default_leaves_nothing():
    settings = {"model": "llama-3.1-70b", "gpu": "h100", "tp": 2, "scheduler": "sglang"}
    deployment = deploy(settings)
    assert capacity(deployment).tokens and "leaves no KV" in deployment.model.approximations[0]
    with pytest.raises(InputError, match="a higher --mem-fraction-static"):
        room(settings, mem_fraction_static=0.8)


def test_sglangs_logged_pool_prevails_over_the_estimate(read):
    log = (
        "server_args=ServerArgs(model_path='llama-3.1-8b', mem_fraction_static=0.8)\n"
        "max_total_num_tokens=400000, max_running_requests=2048, context_len=8192"
    )
    assert capacity(deploy(read(log, gpu="h100").settings)).tokens == 400_000


def test_sglangs_windows_have_a_pool_of_their_own():
    # 18 layers of each kind take 36 KiB a token. With no cache, windows need only what runs.
    pool = {"model": "gpt-oss-120b", "gpu": "h200", "scheduler": "sglang"}
    pool |= {"kv_cache_memory_bytes": 36 * GIB, "max_num_seqs": 100}
    assert room(pool).tokens == int(2**20 / 1.8)
    windows = 100 * (128 + 128 + 1) + 2 * 8192
    assert room(pool, enable_prefix_caching=False).tokens == 2**20 - windows


def test_sglang_runs_no_more_requests_than_it_has_states_for(hybrid):
    state = 36 * (2 * 8192 * 3 + 2 * 32 * 128 * 128)  # a convolution's inputs, and the matrix
    cached = deploy(hybrid | {"scheduler": "sglang", "max_num_seqs": 256})
    assert cached.max_num_seqs == 18 * GIB // (5 * state)  # 0.9 of 1.9 parts, five for a request
    assert f"states for {cached.max_num_seqs} requests" in cached.model.approximations[-1]
    assert capacity(cached).tokens == pytest.approx(20 * GIB / (12 * 2048), rel=0.01)
    for scheduler in ("sglang", "trtllm"):
        plain = {"scheduler": scheduler, "max_num_seqs": 256, "enable_prefix_caching": False}
        left = (38 * GIB - 256 * state) / (12 * 2048)
        assert deploy(hybrid | plain).max_num_seqs == 256
        assert room(hybrid, plain).tokens == pytest.approx(left, rel=0.001)


@pytest.mark.parametrize("scheduler", ["sglang", "trtllm"])
def test_compressed_attentions_buffers_are_no_pool_of_states(scheduler):
    pool = {"model": "deepseek-v4-flash", "gpu": "b300", "kv_cache_memory_bytes": 9 * GIB}
    vllm, theirs = room(pool), room(pool, scheduler=scheduler)
    assert theirs.tokens == vllm.tokens and theirs.most_running is None
    assert theirs.longest == vllm.longest < vllm.tokens


def test_a_pool_too_small_for_a_block_has_a_line():
    line = launch_command(deploy(LLAMA | {"scheduler": "sglang", "kv_cache_memory_bytes": 1}))
    assert "--max-total-tokens" not in line


@pytest.mark.parametrize(
    ("settings", "name", "default"),
    [
        ({"gpu": "b200"}, "block_size", 32),
        ({"model": "deepseek-v3.2"}, "block_size", 64),
        ({"scheduler": "sglang", "gpu": "b200"}, "block_size", 64),
        ({"scheduler": "sglang"}, "block_size", 1),
        ({"scheduler": "sglang", "gpu": "b200", "model": "deepseek-v3.2"}, "kv_cache_dtype", "fp8"),
        ({"scheduler": "sglang", "data_parallel_size": 8}, "max_num_batched_tokens", 1024),
        ({"scheduler": "sglang", **DRAFTS}, "max_num_seqs", 48),
        ({"scheduler": "trtllm", **DRAFTS}, "async_scheduling", True),
        (
            {"scheduler": "trtllm", "speculative_method": "ngram", **DRAFTS},
            "async_scheduling",
            False,
        ),
    ],
)
def test_defaults_follow_the_model_and_the_gpu(settings, name, default):
    assert getattr(deploy(DEEPSEEK | settings), name) == default


def test_a_model_that_no_node_holds_is_told_layouts_that_fit():
    with pytest.raises(InputError) as refusal:
        room(DEEPSEEK, gpu="h100", tp=8)
    assert "TP 8 with --pipeline-parallel-size 2 on 2 nodes" in str(refusal.value)
    assert "--data-parallel-size 16 --enable-expert-parallel on 2 nodes" in str(refusal.value)
    assert room(DEEPSEEK, gpu="h100", tp=8, pipeline_parallel_size=2).tokens > 4096
    assert room(DEEPSEEK, gpu="h100", data_parallel_size=16, expert_parallel_size=16).tokens > 4096
