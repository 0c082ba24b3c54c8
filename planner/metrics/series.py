"""A replay over time. Needs a replay with `explain=True`."""

from typing import Any

import numpy as np

from planner.errors import check_range
from planner.metrics.scaling import mean_counts, size_over_time
from planner.replay import Replay
from planner.simulator import timeline
from planner.simulator.jit import Array
from planner.simulator.run import Measured
from planner.trace.trace import NS

MAX_POINTS = timeline.BINS // 2


def series(replay: Replay, points: int = 200) -> dict[str, list[Any]]:
    """Columns with one value for each of `points` equal stretches; None where there is none.

    `time_s` is each stretch's start, from the first arrival. `queue` is the mean number of waiting
    requests in the fleet, `batch_size` that of running ones on a busy rank, and `kv_use` the
    share of blocks in use. Latencies are those of the completed requests that arrived in it.
    An autoscaler adds the columns of `size_over_time`.
    """
    if not replay.settings.explain:
        raise ValueError("Time series need replay(..., explain=True).")
    check_range("The number of points", points, 1, MAX_POINTS)
    arrival, done, deployment = replay.requests["arrival"], replay.completed, replay.deployment
    origin = int(arrival.min())
    end = max(int(arrival.max()), int(replay.requests["last_token"].max()), origin + 1)
    width = (end - origin) / points
    edges = np.arange(points + 1) * width
    levels = _levels(replay.measured, origin + edges)
    queue = levels[timeline.WAITING]
    if replay.prefill:
        queue = queue + _levels(replay.prefill.measured, origin + edges)[timeline.WAITING]
    stretch = np.minimum((arrival - origin) // width, points - 1).astype(np.int64)
    live = np.full(points, float(deployment.replicas))
    if lives := replay.lives:
        live = mean_counts(lives.ready - origin, lives.gone - origin, edges)
    elif deployment.fail_replica_at_s is not None:
        live -= np.clip((edges[1:] - deployment.fail_replica_at_s * NS) / width, 0, 1)
    blocks = replay.kv.blocks * replay.settings.ranks * live if replay.capacity.blocks else np.nan
    with np.errstate(invalid="ignore", divide="ignore"):
        columns = {
            "time_s": edges[:-1] / NS,
            "arrivals_per_s": np.bincount(stretch, minlength=points) / width * NS,
            "unserved_per_s": np.bincount(stretch[~done], minlength=points) / width * NS,
            "queue": queue / width,
            "batch_size": levels[timeline.RUNNING] / levels[timeline.BUSY],
            "kv_use": np.minimum(levels[timeline.BLOCKS] / width / blocks, 1),
        }
    for metric in ("ttft", "tpot", "e2e"):
        values = replay.latency_ms(metric)
        kept = np.isfinite(values)
        pair = _percentiles(values[kept], stretch[kept], points)
        columns[f"{metric}_p50_ms"], columns[f"{metric}_p99_ms"] = pair
    found = {
        name: np.where(np.isfinite(column), column, np.array(None)).tolist()
        for name, column in columns.items()
    }
    sizes = size_over_time(replay, points) if lives else {}
    return found | {name: column for name, column in sizes.items() if name not in found}


def _levels(measured: Measured, edges: Array) -> list[Array]:
    """The simulator's bins, dealt out among other edges."""
    sums = np.vstack((np.zeros(len(timeline.LEVELS)), np.cumsum(measured.bins, axis=0)))
    # A replay ends partway through its last bin.
    ends = np.minimum(measured.bin_edges, edges[-1])
    last = int(np.argmax(ends == ends[-1])) + 1
    return [np.diff(np.interp(edges, ends[:last], level[:last])) for level in sums.T]


def _percentiles(values: Array, stretch: Array, points: int) -> Array:
    """The median and p99 of each stretch."""
    order = np.argsort(stretch, kind="stable")
    pieces = np.split(values[order], np.searchsorted(stretch[order], np.arange(1, points)))
    return np.array([np.percentile(p, (50, 99)) if len(p) else (np.nan,) * 2 for p in pieces]).T
