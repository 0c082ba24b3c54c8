"""Sarathi-Serve."""

from collections.abc import Iterator

from planner.deployment import Pool
from planner.engines.engine import Engine, Launch, Settings
from planner.engines.hardware import newer_layers


def _refusals(pool: Pool) -> Iterator[str]:
    yield from newer_layers(pool)
    if pool.model and pool.model.layers % pool.pipeline_parallel_size:
        yield f"--pipeline-parallel-size does not divide the model's {pool.model.layers} layers"


def _amend(pool: Pool, stated: Settings) -> Settings:
    # Its own default is two stages.
    return {"tp": pool.tp, "pipeline_parallel_size": pool.pipeline_parallel_size, **stated}


SARATHI = Engine(
    name="sarathi",
    label="Sarathi-Serve",
    sorts_for_top_p=lambda release: True,
    policy="decode-first",
    allocates_whole_prompt=True,
    defaults={
        "max_num_seqs": 128,
        "max_num_batched_tokens": 512,
        "watermark": 0.01,
        "enable_prefix_caching": False,
        "async_scheduling": False,
    },
    flags={"max_num_batched_tokens": "--chunk-size"},
    refusals=_refusals,
    launch=Launch(
        "python -m sarathi.entrypoints.openai.api_server --model_config_model",
        phrases={
            "tp": "--parallel_config_tensor_parallel_size {}",
            "pipeline_parallel_size": "--parallel_config_pipeline_parallel_size {}",
            "max_num_batched_tokens": (
                "--scheduler_config_type SARATHI --sarathi_scheduler_config_chunk_size {}"
            ),
            "max_num_seqs": "--sarathi_scheduler_config_max_num_seqs {}",
            "max_model_len": "--model_config_max_model_len {}",
            "gpu_memory_utilization": "--worker_config_gpu_memory_utilization {}",
        },
        amend=_amend,
    ),
)
