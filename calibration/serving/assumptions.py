"""What a benchmark of a named engine is taken to have set, where its table is blank.

Each follows from the run's other settings, and never from what it measured.
"""

import math
from dataclasses import replace
from typing import Any

from calibration.serving.runs import BenchmarkRun, Load
from planner.engines import deploy

SPREAD = 0.1

LENGTHS = (
    f"Closed loops with no length_spread were given {SPREAD}: real clients fall out of step, "
    "whereas replayed ones with equal lengths would send in waves forever."
)
KV_CACHE = (
    "Runs in fp8 or NVFP4 with no kv_cache_dtype were given an fp8 cache under TensorRT-LLM and on "
    "Blackwell, as NVIDIA's checkpoints ask for one."
)
BUDGET = (
    "Runs without chunked prefill and with no max_num_batched_tokens were given room for their "
    "longest prompt beside every client's decode."
)


def with_assumptions(run: BenchmarkRun, blank: set[str]) -> BenchmarkRun:
    """`blank` names the columns that the row left empty."""
    load = run.load
    assert isinstance(load, Load)
    pool, notes = deploy(run.settings), []
    settings: dict[str, Any] = {"ignore_eos": True}
    # Nothing would hit, and a cache of states takes memory. Offloading cannot be without one.
    if not (load.distinct_prompts or pool.kv_offloading_size):
        settings["enable_prefix_caching"] = False
    if "length_spread" in blank and load.arrival == "closed":
        load = replace(load, length_spread=SPREAD)
        notes.append(LENGTHS)
    narrow = pool.model and pool.model.quantization in ("fp8", "nvfp4")
    modelopt = pool.scheduler == "trtllm" or (pool.gpu and pool.gpu.fp4_tflops)
    if "kv_cache_dtype" not in run.settings and narrow and modelopt:
        settings["kv_cache_dtype"] = "fp8"
        notes.append(KV_CACHE)
    decodes = (load.concurrency or 0) / pool.replicas / pool.data_parallel_size
    needed = math.ceil(load.prompt_tokens * (1 + load.length_spread) + decodes)
    too_small = not pool.enable_chunked_prefill and pool.max_num_batched_tokens < needed
    if "max_num_batched_tokens" not in run.settings and too_small:
        settings["max_num_batched_tokens"] = needed
        notes.append(BUDGET)
    return replace(run, settings={**settings, **run.settings}, load=load, assumed=tuple(notes))
