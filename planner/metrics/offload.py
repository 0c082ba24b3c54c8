"""What host memory did for a replay."""

from collections.abc import Iterator

from planner.engines import capacity, engine_of
from planner.engines.host_pool import host_pool
from planner.metrics.notices import Code, Notice
from planner.replay import Replay

# A server of 8 GPUs commonly has 2 TiB, and needs a part of that for other things.
PLAUSIBLE_GIB_PER_GPU = 200

_STANDS_IN = {
    "by-layer": "A step is taken to last as long as its loads or its compute, whichever is longer.",
    "before-step": (
        "A step is taken to wait for its loads. The real one copies only what the GPU evicts, and "
        "so holds more."
    ),
}


def offload_hit_rate(replay: Replay) -> float:
    """The share of prompt tokens that were loaded from the host."""
    return int(replay.measured.loaded.sum()) / int(replay.requests["prompt"].sum())


def offloading_notices(replay: Replay) -> Iterator[Notice]:
    pool = replay.deployment.prefill_pool or replay.deployment
    if not (host := host_pool(pool)):
        return
    if host.node_gib > (most := PLAUSIBLE_GIB_PER_GPU * pool.gpus_per_node):
        text = (
            f"Offloading takes {host.node_gib:,.0f} GiB of host memory on a node, where few can "
            f"spare more than {most:,}."
        )
        yield Notice(Code.HOST_MEMORY, text, "Check your nodes, or lower --kv-offloading-size.")
    if host.blocks < (blocks := capacity(pool).blocks or 0):
        text = (
            f"The host cache is {host.blocks / blocks:.0%} of the GPU's, and is replayed as a copy "
            "of the latest prompts, so it adds little."
        )
        yield Notice(Code.HOST_MEMORY, text, "Raise --kv-offloading-size, or leave it out.")
    if rule := _STANDS_IN.get(host.loading):
        label = engine_of(pool).label
        text = f"{label}'s host cache is replayed as vLLM's keeps blocks, and is unchecked. {rule}"
        yield Notice(Code.OFFLOADING_STANDS_IN, text)
    if replay.measured.loaded.any():
        text = (
            "Offloading may gain less than this. In the one published run that it is compared "
            "with, TTFT was up to several times the replay's."
        )
        remedy = "Check the hit rate on one real replica before you buy fewer GPUs for it."
        yield Notice(Code.OFFLOADING_STANDS_IN, text, remedy, "measured")
