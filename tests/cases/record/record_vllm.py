"""Record the decisions of the installed vLLM V1 scheduler, with no model or GPU.

Usage: python record_vllm.py CASE_DIR [CASE_DIR ...]

Reads config.json and requests.csv; writes steps.csv.gz and expected.csv.

The clock counts whole nanoseconds. Only running a batch takes time. With async
scheduling two batches may be outstanding: they run back to back, so batch n+1
is chosen, and arrivals are read, at the moment batch n-1 ends.

Optional keys of config.json (checked with vLLM 0.33.0 only):
  num_speculative_tokens, acceptance_length: speculate, with scripted acceptance.
  pipeline_parallel_size: equal stages, each holding one batch at a time.
  model: a file beside config.json, whose layer_types decide the KV cache groups.
  host_blocks, load_ns: offload to so many blocks of host memory, each loaded in that time.
"""

from __future__ import annotations

import argparse
import csv
import gzip
import json
import os
import tempfile
from collections import deque
from dataclasses import dataclass, field
from decimal import Decimal
from pathlib import Path
from typing import Any

NS = 10**9
STEP_NS, TOKEN_NS, CONTEXT_NS = 5_000_000, 20_000, 40
TIE_MARGIN_NS = 1_000  # least distance between an arrival and a step boundary
PRIVATE_TOKENS = 10**9  # token ids from here up belong to one request each
SCHEDULER_KEYS = (
    "max_num_seqs",
    "max_num_batched_tokens",
    "enable_chunked_prefill",
    "long_prefill_token_threshold",
    "policy",
    "scheduler_reserve_full_isl",
    "watermark",
    "async_scheduling",
)
STEP_HEADER = "step,start_s,request_id,scheduled_tokens,computed_before,preempted"
RESULT_HEADER = "request_id,first_token_s,finish_s,preemptions,cached_tokens,generated_tokens"


@dataclass
class Job:
    """One row of requests.csv, and what happened to it."""

    arrival_ns: int
    request: Any
    output_token: int
    token_ns: list[int] = field(default_factory=list)
    cached_tokens: int = 0
    verify_steps: int = 0


@dataclass
class Link:
    """Stands in for the connector's worker. Loads take turns, and stores take no time."""

    load_ns: int
    free: int = 0
    jobs: list[tuple[int, int, str | None]] = field(default_factory=list)  # end, id, load's owner

    def submit(self, batch: Any, start: int) -> None:
        self.jobs += [(0, job, None) for job in batch.kv_connector_metadata.store_jobs]
        for number, job in batch.kv_connector_metadata.load_jobs.items():
            self.free = max(self.free, start) + self.load_ns * len(job.dst_spec.block_ids)
            self.jobs.append((self.free, number, job.req_id))

    def report(self, now: int) -> Any:
        from vllm.distributed.kv_transfer.kv_connector.v1.offloading import common
        from vllm.v1.outputs import KVConnectorOutput

        done = [job for job in self.jobs if job[0] <= now]
        self.jobs = [job for job in self.jobs if job[0] > now]
        meta = common.OffloadingWorkerMetadata(completed_jobs={job[1]: 1 for job in done})
        loaded = {name for _, _, name in done if name}
        return KVConnectorOutput(finished_recving=loaded, kv_connector_worker_meta=meta)


def seconds(ns: int) -> str:
    return f"{ns // NS}.{ns % NS:09d}"


def full_attention_group(block_size: int) -> Any:
    """Describe one full-attention layer. vLLM 0.35 reshaped these classes."""
    import torch
    from vllm.v1 import kv_cache_interface as kv
    from vllm.v1.core.single_type_kv_cache_manager import FullAttentionManager

    shape = {"num_kv_heads": 1, "head_size": 8, "dtype": torch.bfloat16}
    if hasattr(kv, "FullAttentionSpec"):
        spec = kv.FullAttentionSpec(block_size=block_size, **shape)
        return kv.KVCacheGroupSpec(["layer"], spec)
    spec = kv.AttentionSpec(block_size=block_size, **shape)
    manager = kv.ManagerConfig(FullAttentionManager, FullAttentionManager.Params())
    return kv.KVCacheGroup({"layer": spec}, manager, block_size)


def hybrid_cache(full: Any, model: dict[str, Any], blocks: int) -> Any:
    """Describe each layer, and let vLLM's own planner group them."""
    import torch
    from vllm.v1 import kv_cache_interface as kv
    from vllm.v1.attention.backends.utils import resolve_kv_cache_layout
    from vllm.v1.core import kv_cache_planning as planning
    from vllm.v1.core.kv_cache_utils import generate_scheduler_kv_cache_config
    from vllm.v1.core.single_type_kv_cache_manager import register_all_kvcache_specs

    cache = full.cache_config
    shape = {
        "block_size": cache.block_size,
        "num_kv_heads": model["num_key_value_heads"],
        "head_size": model["head_dim"],
        "dtype": torch.bfloat16,
    }
    kinds = {"full_attention": kv.FullAttentionSpec(**shape)}
    page = kinds["full_attention"].page_size_bytes
    if "sliding_attention" in model["layer_types"]:
        window = model["sliding_window"]
        kinds["sliding_attention"] = kv.SlidingWindowSpec(sliding_window=window, **shape)
    if "linear_attention" in model["layer_types"]:
        cache.mamba_block_size, cached = full.model_config.max_model_len, {}
        if cache.enable_prefix_caching:  # with kernels that can leave a checkpoint inside a chunk
            cache.mamba_block_size, cache.mamba_cache_mode = cache.block_size, "align"
            cached = {
                "mamba_cache_mode": "align",
                "num_prefill_checkpoint_blocks": 1,
                "prefill_checkpoint_alignment": 1,
            }
        kinds["linear_attention"] = kv.MambaSpec(
            block_size=cache.mamba_block_size,
            shapes=((1,),),  # any state that fits a page is padded to one
            dtypes=(torch.bfloat16,),
            page_size_padded=page,
            num_speculative_blocks=full.num_speculative_tokens,
            **cached,
        )
    layers = {f"layers.{n}": kinds[kind] for n, kind in enumerate(model["layer_types"])}
    cache.num_gpu_blocks_override = blocks
    full.scheduler_config.disable_hybrid_kv_cache_manager = False  # as on a GPU
    register_all_kvcache_specs(full)
    resolve_kv_cache_layout(full, [["LBHNC"]], list(layers.values()))
    groups = planning.get_global_kv_cache_groups(full, [layers])
    memory = page * len(layers) * blocks
    plans = planning.get_kv_cache_configs(full, [layers], [memory], groups)
    return generate_scheduler_kv_cache_config(plans)


def optional_configs(case: dict[str, Any]) -> dict[str, Any]:
    """The parts of VllmConfig that speculation and pipelining add."""
    from vllm import config

    parts: dict[str, Any] = {}
    stages = case.get("pipeline_parallel_size", 1)
    drafts = case.get("num_speculative_tokens", 0)
    if stages > 1:
        parts["parallel_config"] = config.ParallelConfig(
            pipeline_parallel_size=stages, distributed_executor_backend="mp"
        )
    if drafts:
        if stages > 1:
            raise ValueError("speculation inside a pipeline is not modelled")
        if not 100 <= acceptance_percent(case) <= 100 * (drafts + 1):
            raise ValueError("acceptance_length must lie between 1 and drafts + 1")
        parts["speculative_config"] = config.SpeculativeConfig(
            method="ngram", num_speculative_tokens=drafts
        )
    if blocks := case.get("host_blocks"):
        parts["kv_transfer_config"] = config.KVTransferConfig(
            kv_connector="OffloadingConnector",
            kv_role="kv_both",
            kv_connector_extra_config={"cpu_bytes_to_use": blocks},
        )
    return parts


def acceptance_percent(case: dict[str, Any]) -> int:
    """Tokens that 100 verify steps emit."""
    value = Decimal(str(case.get("acceptance_length", 1))) * 100
    if value % 1:
        raise ValueError("acceptance_length has more than two decimal places")
    return int(value)


def build_scheduler(case: dict[str, Any], model: dict[str, Any] | None = None) -> Any:
    """Make the real scheduler, with a dummy model description."""
    from vllm import config
    from vllm.v1 import kv_cache_interface as kv
    from vllm.v1.structured_output import StructuredOutputManager

    length, block_size = case["max_model_len"], case["block_size"]
    dummy = {"architectures": ["LlamaForCausalLM"], "model_type": "llama"}
    with tempfile.TemporaryDirectory() as folder:
        text = json.dumps({**dummy, "max_position_embeddings": length})
        Path(folder, "config.json").write_text(text)
        full = config.VllmConfig(
            model_config=config.ModelConfig(
                model=folder, skip_tokenizer_init=True, max_model_len=length
            ),
            cache_config=config.CacheConfig(
                block_size=block_size,
                enable_prefix_caching=case["enable_prefix_caching"],
                prefix_cache_retention_interval=case.get("prefix_cache_retention_interval", 0),
            ),
            scheduler_config=config.SchedulerConfig(
                max_model_len=length,
                is_encoder_decoder=False,
                **{key: case[key] for key in SCHEDULER_KEYS},
            ),
            device_config=config.DeviceConfig(device="cpu"),
            **optional_configs(case),
        )
    for key in SCHEDULER_KEYS:
        if getattr(full.scheduler_config, key) != case[key]:
            raise ValueError(f"this vLLM build overrode {key}")
    full.cache_config.num_gpu_blocks = case["num_gpu_blocks"]
    sizes = {"block_size": block_size}
    if model:
        from vllm.v1.core.kv_cache_utils import resolve_kv_cache_block_sizes

        cache = hybrid_cache(full, model, case["num_gpu_blocks"])
        step, hashed = resolve_kv_cache_block_sizes(cache, full)
        sizes = {"block_size": step, "hash_block_size": hashed}
    else:
        cache = kv.KVCacheConfig(
            num_blocks=case["num_gpu_blocks"],
            kv_cache_tensors=[],
            kv_cache_groups=[full_attention_group(block_size)],
        )
    scheduler = full.scheduler_config.get_scheduler_cls()(
        vllm_config=full,
        kv_cache_config=cache,
        structured_output_manager=StructuredOutputManager(full),
        **sizes,
    )
    if blocks := case.get("host_blocks"):  # there are no tensors to size it by
        manager = scheduler.connector.connector_scheduler.manager
        manager.__init__(num_chunks=blocks)
    return scheduler


def load_jobs(path: Path, case: dict[str, Any]) -> dict[str, Job]:
    """Turn rows into requests. Each hash id stands for tokens_per_hash tokens."""
    from vllm import SamplingParams
    from vllm.utils.hashing import sha256
    from vllm.v1.core.kv_cache_utils import get_request_block_hasher, init_none_hash
    from vllm.v1.request import Request

    hasher = None
    if case["enable_prefix_caching"]:
        init_none_hash(sha256)
        hasher = get_request_block_hasher(case["block_size"], sha256)
    jobs: dict[str, Job] = {}
    for index, row in enumerate(csv.DictReader(path.read_text().splitlines())):
        name, length = row["request_id"], int(row["prompt_tokens"])
        if name in jobs or not 0 < length < case["max_model_len"]:
            raise ValueError(f"{name}: repeated id or unusable prompt length")
        private = PRIVATE_TOKENS + index
        hashes = json.loads(row.get("hash_ids") or "[]")
        shared = [h for h in hashes for _ in range(case["tokens_per_hash"])]
        request = Request(
            request_id=name,
            prompt_token_ids=(shared + [private] * length)[:length],
            sampling_params=SamplingParams(max_tokens=int(row["output_tokens"]), ignore_eos=True),
            pooling_params=None,
            arrival_time=float(row["arrival_s"]),
            priority=int(row["priority"]),
            block_hasher=hasher,
        )
        jobs[name] = Job(int(Decimal(row["arrival_s"]) * NS), request, private)
    return jobs


def sample(job: Job, drafts: int, percent: int) -> list[int]:
    """The tokens of one step. The scheduler itself drops those past the limit."""
    if job.request.is_prefill_chunk:
        return []
    if not drafts:
        return [job.output_token]
    n = job.verify_steps = job.verify_steps + 1
    due = n * percent // 100 - (n - 1) * percent // 100
    return [job.output_token] * min(due, drafts + 1)


def fake_output(batch: Any, jobs: dict[str, Job], were_running: set[str], percent: int) -> Any:
    """Sample for each request that this batch brings up to date."""
    from vllm.v1.outputs import ModelRunnerOutput

    names = list(batch.num_scheduled_tokens)
    drafts = {  # a request admitted just now has only padding, which never passes
        name: len(tokens)
        for name, tokens in batch.scheduled_spec_decode_tokens.items()
        if name in were_running
    }
    extra = {}
    if "req_id_to_index" in ModelRunnerOutput.__dataclass_fields__:  # before 0.34
        extra["req_id_to_index"] = {name: index for index, name in enumerate(names)}
    return ModelRunnerOutput(
        req_ids=names,
        sampled_token_ids=[sample(jobs[name], drafts.get(name, 0), percent) for name in names],
        **extra,
    )


def propose_drafts(scheduler: Any, batch: Any, jobs: dict[str, Job]) -> None:
    """Hand over a full set of drafts. The async scheduler assumes them by itself."""
    from vllm.v1.outputs import DraftTokenIds

    count, names = scheduler.num_spec_tokens, list(batch.num_scheduled_tokens)
    if count and names and not scheduler.scheduler_config.async_scheduling:
        tokens = [[jobs[name].output_token] * count for name in names]
        scheduler.update_draft_token_ids(DraftTokenIds(names, tokens))


def run_stages(free: list[int], now: int, cost: int) -> tuple[int, int]:
    """Send a batch through every stage in turn; return its start and its end."""
    share, rest = divmod(cost, len(free))
    if rest:
        raise ValueError("a stage would not take whole nanoseconds")
    start = max(now, free[0])
    for stage, since in enumerate(free):
        now = free[stage] = max(now, since) + share
    return start, now


def replay(scheduler: Any, jobs: dict[str, Job], percent: int, link: Link | None) -> list[str]:
    """Run every job to its end and return the lines of the step table."""
    pending = deque(sorted(jobs.values(), key=lambda job: job.arrival_ns))
    depth = scheduler.vllm_config.max_concurrent_batches
    outstanding: deque[tuple[int, Any, Any]] = deque()
    lines: list[str] = []
    stage_free = [0] * scheduler.parallel_config.pipeline_parallel_size
    now = step = empty_calls = 0
    while pending or outstanding or scheduler.has_requests():
        if not outstanding and not scheduler.has_requests():
            now = max(now, pending[0].arrival_ns)
        elif link and link.jobs and empty_calls > 2 * depth:  # it spins until something happens
            coming = [pending[0].arrival_ns] if pending else []
            now, empty_calls = max(now, min([min(link.jobs)[0], *coming])), 0
        while pending and pending[0].arrival_ns <= now:
            scheduler.add_request(pending.popleft().request)
        if scheduler.has_requests():
            were_running = {request.request_id for request in scheduler.running}
            batch = scheduler.schedule()
            busy = bool(batch.num_scheduled_tokens)
            cost, rows = STEP_NS if busy else 0, []
            for name, count in batch.num_scheduled_tokens.items():
                before = jobs[name].request.num_computed_tokens - count
                cost += TOKEN_NS * count + CONTEXT_NS * before
                rows.append(f"{name},{count},{before},0")
            victims = sorted(batch.preempted_req_ids or ())
            rows.extend(f"{name},0,0,1" for name in victims)
            start, end = run_stages(stage_free, now, cost)
            if link:
                link.submit(batch, start)
            lines.extend(f"{step},{seconds(start)},{row}" for row in rows)
            step += bool(busy or victims)
            empty_calls = 0 if busy else empty_calls + 1
            if empty_calls > 100:
                raise RuntimeError("the scheduler makes no progress")
            output = fake_output(batch, jobs, were_running, percent)
            outstanding.append((end, batch, output))
            if len(outstanding) < depth and (busy or scheduler.has_requests()):
                continue
        end, batch, output = outstanding.popleft()
        if end > now:
            if any(abs(j.arrival_ns - end) < TIE_MARGIN_NS for j in jobs.values()):
                raise ValueError(f"an arrival nearly ties with {seconds(end)} s")
            now = end
        if link:
            output.kv_connector_output = link.report(now)
        for bundle in scheduler.update_from_output(batch, output).values():
            for item in bundle.outputs:
                job = jobs[item.request_id]
                job.token_ns.extend(now for _ in item.new_token_ids)
                if item.prefill_stats is not None:
                    job.cached_tokens = item.prefill_stats.num_cached_tokens
        propose_drafts(scheduler, batch, jobs)
    return lines


def record(folder: Path) -> None:
    case = json.loads((folder / "config.json").read_text())
    jobs = load_jobs(folder / "requests.csv", case)
    model = None
    if "model" in case:
        model = json.loads((folder / case["model"]).read_text())
    scheduler = build_scheduler(case, model)
    link = Link(case["load_ns"]) if "host_blocks" in case else None
    steps = [STEP_HEADER, *replay(scheduler, jobs, acceptance_percent(case), link), ""]
    packed = gzip.compress("\n".join(steps).encode(), mtime=0)
    (folder / "steps.csv.gz").write_bytes(packed)
    results = [
        f"{name},{seconds(job.token_ns[0])},{seconds(job.token_ns[-1])},"
        f"{job.request.num_preemptions},{job.cached_tokens},{len(job.token_ns)}"
        for name, job in jobs.items()
    ]
    (folder / "expected.csv").write_text("\n".join([RESULT_HEADER, *results, ""]))


def main() -> None:
    parser = argparse.ArgumentParser(description="Record vLLM scheduler decisions.")
    parser.add_argument("cases", nargs="+", type=Path, metavar="CASE_DIR")
    folders = parser.parse_args().cases
    os.environ.update(VLLM_NO_USAGE_STATS="1", DO_NOT_TRACK="1", HF_HUB_OFFLINE="1")
    os.environ.setdefault("VLLM_LOGGING_LEVEL", "ERROR")
    for folder in folders:
        try:
            record(folder)
            print(f"recorded {folder.name}")
        except (ValueError, RuntimeError) as error:
            print(f"could not record {folder.name}: {error}")


if __name__ == "__main__":
    main()
