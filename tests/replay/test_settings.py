"""Each engine's flag names and launch line, and the combinations that are refused."""

import shlex

import pytest

from planner.engines import SCHEDULERS, deploy, launch_command

LLAMA = {"model": "llama-3.1-8b", "gpu": "h100"}
DRAFTS = {"num_speculative_tokens": 3, "acceptance_length": 2.5}


@pytest.mark.parametrize(
    ("scheduler", "theirs", "ours"),
    [
        (
            "sglang",
            "--max-running-requests 2 --chunked-prefill-size 24 --max-total-tokens 70 "
            "--page-size 2 --disable-radix-cache --schedule-policy shortest-prefill-first",
            "--max-num-seqs 2 --max-num-batched-tokens 24 --kv-cache-tokens 70 --block-size 2 "
            "--no-enable-prefix-caching --scheduling-policy shortest-prompt",
        ),
        (
            "trtllm",
            "--max_batch_size 2 --max_num_tokens 50 --capacity_scheduler_policy MAX_UTILIZATION",
            "--max-num-seqs 2 --max-num-batched-tokens 50 --kv-allocation paged",
        ),
        (
            "trtllm",
            "--capacity-scheduler-policy guaranteed-no-evict --tp_size 2",
            "--kv-allocation max-tokens --tp 2",
        ),
        (
            "tgi",
            "--max-batch-prefill-tokens 24 --max-total-tokens 33 --max-batch-total-tokens 70",
            "--max-num-batched-tokens 24 --max-model-len 33 --kv-cache-tokens 70",
        ),
        (
            "sglang",
            "--chunked-prefill-size -1 --max-prefill-tokens 24 --context-length 35",
            "--no-enable-chunked-prefill --max-num-batched-tokens 24 --max-model-len 35",
        ),
        ("sarathi", "--chunk-size 24", "--max-num-batched-tokens 24"),
    ],
)
def test_an_engines_own_names_are_aliases(serve, scheduler, theirs, ours):
    requests = [(0, 30, 9), (0, 20, 9), (0, 10, 9)]
    aliased, plain = (serve(requests, f"--scheduler {scheduler} {f}") for f in (theirs, ours))
    assert aliased == plain != serve(requests, f"--scheduler {scheduler}")


@pytest.mark.parametrize(
    ("settings", "line"),
    [
        (
            {"scheduler": "sglang", "async_scheduling": False, "enable_chunked_prefill": False},
            "python -m sglang.launch_server --model-path MODEL --tp-size 2 "
            "--max-running-requests 2048 --max-total-tokens 9600 --chunked-prefill-size -1 "
            "--disable-overlap-schedule --max-prefill-tokens 16384",
        ),
        (
            {"scheduler": "trtllm", "kv_allocation": "paged", "enable_chunked_prefill": True},
            "trtllm-serve MODEL --tp_size 2 --max_batch_size 2048 --max_num_tokens 8192 "
            """--enable_chunked_prefill --extra_llm_api_options <(echo '{"kv_cache_config": """
            """{"max_tokens": 9600, "free_gpu_memory_fraction": 0.95}, "scheduler_config": """
            """{"capacity_scheduler_policy": "MAX_UTILIZATION"}}')""",
        ),
        (
            {"scheduler": "tgi", "max_concurrent_requests": 128},
            "text-generation-launcher --model-id MODEL --num-shard 2 --max-batch-size 4096 "
            "--max-batch-prefill-tokens 4096 --max-concurrent-requests 128",
        ),
        (
            {"preemption_mode": "recompute", "scheduling_policy": "fair-share"},
            "vllm serve MODEL --tensor-parallel-size 2 --max-num-seqs 1024 "
            "--max-num-batched-tokens 8192 --gpu-memory-utilization 0.92  "
            "# vLLM has no flag for --scheduling-policy fair-share",
        ),
    ],
)
def test_a_launch_line_is_in_the_engines_words(settings, line):
    assert launch_command(deploy({"tp": 2, "kv_cache_tokens": 9600, **settings})) == line


@pytest.mark.parametrize("scheduler", SCHEDULERS)
def test_an_engines_defaults_need_no_flag_that_it_lacks(scheduler):
    line = launch_command(deploy(LLAMA | {"scheduler": scheduler}))
    is_design = scheduler in ("static", "dynamic", "orca")
    assert "no flag" not in line and bool(shlex.split(line, comments=True)) != is_design


@pytest.mark.parametrize(
    ("settings", "phrase"),
    [
        ({"pipeline_parallel_size": 2}, "--pipeline-parallel-size 2"),
        (DRAFTS, """--speculative-config '{"method":"ngram","num_speculative_tokens":3}'"""),
        ({"scheduler": "sglang", "pp_size": 2}, "--pp-size 2"),
        ({"scheduler": "sglang", "pp_size": 2}, "--disable-overlap-schedule"),
        ({"scheduler": "sglang", **DRAFTS}, "NGRAM --speculative-num-draft-tokens 4"),
        ({"scheduler": "sglang", "schedule_policy": "lpm"}, "--schedule-policy lpm"),
        ({"scheduler": "trtllm", "pp_size": 2}, "--pp_size 2"),
        ({"scheduler": "trtllm", **DRAFTS}, '"max_draft_len": 3'),
        ({"scheduler": "sarathi"}, "--parallel_config_pipeline_parallel_size 1"),
        ({"scheduler": "sarathi", "pp_size": 4}, "--parallel_config_pipeline_parallel_size 4"),
    ],
)
def test_pipelines_speculation_and_lpm_reach_the_launch_line(settings, phrase):
    line = launch_command(deploy(LLAMA | settings | {"ignore_eos": True}))
    assert phrase in line and "no flag" not in line and "eos" not in line


def test_each_pool_has_its_own_stages():
    apart = deploy(LLAMA | {"prefill_replicas": 3, "prefill_pipeline_parallel_size": 4, "tp": 2})
    prefill, decode = launch_command(apart).splitlines()
    assert "--pipeline-parallel-size 4" in prefill and "pipeline" not in decode
    assert apart.gpus == 3 * 4 * 2 + 2


def test_two_pools_have_two_launch_lines():
    apart = LLAMA | {"scheduler": "sglang", "prefill_replicas": 1, "prefill_tp": 4}
    prefill, decode = launch_command(deploy(apart)).splitlines()
    assert "--tp-size 4" in prefill and "--disaggregation-mode prefill" in prefill
    assert "--tp-size 1" in decode and "--disaggregation-mode decode" in decode


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        ("--pad-prompts", "--pad-prompts needs --scheduler dynamic or static"),
        ("--scheduler static --pad-prompts --enable-prefix-caching", "does not go with"),
        ("--kv-allocation max-model-len", "Give --max-model-len"),
        ("--preemption-mode swap", "--preemption-mode swap needs"),
        ("--prefill-replicas 1", "--prefill-replicas needs"),
        ("--prefill-replicas 1 --model llama-3.1-8b --scheduler tgi", "--scheduler tgi cannot"),
        ("--prefill-replicas 1 --model llama-3.1-8b --n 2", "--parallel-samples does not go"),
        ("--prefill-replicas 1 --model llama-3.1-8b --prefill-tp 3", "at TP 3"),
        ("--max-total-tokens 99", "--kv-cache-tokens to sglang and --max-model-len to tgi"),
        ("--chunk-size 9 --max-num-batched-tokens 8", "are one setting"),
        ("--scheduler sglang --max-prefill-tokens 9", "only with --chunked-prefill-size -1"),
        ("--scheduler sglnag", "Did you mean 'sglang'?"),
        ("--spec-tokens 3", "needs --acceptance-length, from 1 to 4"),
        ("--acceptance-length 2", "--acceptance-length needs drafts"),
        ("--spec-tokens 3 --acceptance-length 4.01", "at most 4 tokens"),
        ("--spec-tokens 3 --acceptance-length 0.9", "--acceptance-length is 0.9"),
        ("--spec-tokens 3 --acceptance-length 2.345", "at most two decimals"),
        *(
            (
                f"--scheduler {name} --spec-tokens 1 --acceptance-length 2",
                f"not modelled for {name}",
            )
            for name in ("static", "dynamic", "orca", "sarathi", "tgi")
        ),
        *(
            (f"--scheduler {name} -pp 2", f"not modelled for {name}")
            for name in ("static", "dynamic", "orca", "tgi")
        ),
        ("--model llama-3.1-8b --pp 33", "32 layers, so it cannot fill 33"),
        (
            "--model llama-3.1-8b --prefill-replicas 1 --prefill-pipeline-parallel-size 33",
            "cannot fill",
        ),
        ("--scheduler sglang --pp-size 2 --async-scheduling", "overlap off in a pipeline"),
        ("--scheduling-policy lpm", "--scheduling-policy lpm needs --scheduler sglang"),
        ("--timeout-s 5m", "--timeout-s is '5m'. Give a number"),
        ("--timeout-s nan", "--timeout-s is nan"),
        ("--perfetto-window 1s:2s", "needs --perfetto-out"),
        ("--perfetto-out p.json --perfetto-window 2s", "START:END"),
        ("--perfetto-out p.json --perfetto-window 1h:2h", "No step starts"),
    ],
)
def test_what_is_not_supported_is_refused_by_name(servecast, log, flags, words):
    trace = log([(0, 1, 1)])
    assert (
        words in servecast("replay", trace, "--step-cost=base_ms=1", *flags.split(), status=2).err
    )


@pytest.mark.parametrize(
    "flags", ["--batch-window-ms 9", "--swap-gb-s 9", "--prefill-tp 2", "--max-tokens 9"]
)
def test_a_flag_without_effect_is_warned_of(serve, flags):
    assert serve([(0, 1, 1)], flags).warns(f"{flags.split()[0]} has no effect")
