"""Three designs from the literature: Orca's continuous batching, and two of whole batches."""

from dataclasses import replace

from planner.deployment import NO_BUDGET, Pool
from planner.engines.engine import Engine


def _no_server(label: str, pool: Pool) -> str:
    return f"# {label} with {pool.max_num_seqs} slots is a design; it has no server to start."


def _triton(pool: Pool) -> str:
    delay = round(pool.batch_window_ms * 1000)
    return (
        f"# In Triton's config.pbtxt: max_batch_size: {pool.max_num_seqs} "
        f"dynamic_batching {{ max_queue_delay_microseconds: {delay} }}"
    )


ORCA = Engine(
    name="orca",
    label="Orca",
    policy="running-first",
    defaults={
        "max_num_seqs": 64,
        "max_num_batched_tokens": NO_BUDGET,
        "kv_allocation": "max-tokens",
        "enable_chunked_prefill": False,
        "enable_prefix_caching": False,
        "async_scheduling": False,
    },
    flags={"max_num_seqs": "--max-batch-size"},
    pipelines=False,
    launch=lambda pool: _no_server("Orca", pool),
)
STATIC = replace(
    ORCA,
    name="static",
    label="Static batching",
    policy="whole-batch",
    disaggregates=False,
    launch=lambda pool: _no_server("Static batching", pool),
)
DYNAMIC = replace(
    STATIC, name="dynamic", label="Dynamic batching", waits_for_batch=True, launch=_triton
)
