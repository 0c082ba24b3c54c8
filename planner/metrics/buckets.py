"""An objective is judged in buckets: one for each window, and tenant or priority, that it names."""

from dataclasses import dataclass, replace
from itertools import pairwise

import numpy as np

from planner.deployment.slo import Objective
from planner.errors import InputError
from planner.metrics.samples import Samples, gaps
from planner.metrics.sessions import session_values
from planner.replay import Replay, replay
from planner.simulator.jit import Array
from planner.trace.trace import NS, Trace, offsets_of

OUTSIDE = -1
MAX_GROUPS = 2048  # histograms of gaps in one replay; each takes a quarter of a megabyte
WINDOWS_S = (1, 10, 60, 300, 3600, 86_400)


@dataclass(frozen=True)
class Buckets:
    objective: Objective
    of_request: Array  # each request's bucket, or OUTSIDE
    start_s: Array  # each bucket's window, counted from the first request sent
    member: Array  # each bucket's tenant or priority

    def __len__(self) -> int:
        return len(self.start_s)

    def total(self, values: Array | None = None) -> Array:
        """Sum a figure of the leading requests in each bucket, or count all requests."""
        if values is not None and not (self.objective.scope or self.objective.window_s):
            return values.sum(keepdims=True)
        buckets = self.of_request[: None if values is None else len(values)]
        return np.bincount(buckets + 1, values, len(self) + 1)[1:]

    def groups(self, first: int = 0) -> Array:
        """Groups for a replay to keep gaps by, that tell apart the buckets from `first` on."""
        chosen = (self.of_request >= first) & (self.of_request < first + MAX_GROUPS)
        return np.where(chosen, self.of_request - first + 1, 0)


@dataclass(frozen=True)
class BucketFigures:
    """One entry for each bucket. A bucket without samples uses none of its limit."""

    value: Array  # milliseconds, or for an attainment the share of requests that meet it
    use: Array  # the share of the limit that is used up
    samples: Array


def as_sent(result: Replay) -> Trace:
    """The requests at the times that they were sent, which in a closed loop the replay decides."""
    trace, sent_ns = result.trace, result.requests["arrival"]
    if np.array_equal(sent_ns, trace.arrival_ns):
        return trace
    order = np.argsort(sent_ns, kind="stable")
    return replace(trace.take(order), arrival_ns=sent_ns[order])


def buckets_of(result: Replay, objective: Objective) -> Buckets:
    return split_into_buckets(result.trace, objective, result.requests["arrival"])


def split_into_buckets(trace: Trace, objective: Objective, sent_ns: Array) -> Buckets:
    members, keys = np.array([""]), np.zeros(len(trace), np.int64)
    if not (objective.scope or objective.window_s):
        return Buckets(objective, keys, np.zeros(1), members)
    if objective.scope:
        members, keys = np.unique(_column(trace, objective), return_inverse=True)
    inside = members[keys] == objective.member if objective.member else np.ones(len(trace), bool)
    width_ns = round((objective.window_s or 0) * NS)
    if width_ns:
        keys = keys + (sent_ns - sent_ns.min()) // width_ns * len(members)
    used = np.unique(keys[inside])
    of_request = np.searchsorted(used, keys)
    of_request[~inside] = OUTSIDE
    window, member = np.divmod(used, len(members))
    return Buckets(objective, of_request, window * (width_ns / NS), members[member])


def check_scope(trace: Trace, objective: Objective) -> None:
    """Refuse an objective about nobody: it would always be met."""
    if objective.of_sessions and not (trace.sessions and trace.sessions.count):
        raise InputError(
            f"The SLO {objective} needs sessions, and the trace has none. "
            "Name their column with --columns session_id=COLUMN."
        )
    if not objective.scope:
        return
    members = np.unique(_column(trace, objective)).tolist()
    if objective.member and objective.member not in members:
        shown = ", ".join(map(repr, members[:10])) + (", …" if len(members) > 10 else "")
        raise InputError(
            f"No request has the {objective.scope} {objective.member!r} of the SLO {objective}. "
            f"The trace has {shown}."
        )


def _column(trace: Trace, objective: Objective) -> Array:
    column = trace.tenant if objective.scope == "tenant" else trace.priority
    if column is None:
        raise InputError(
            f"The SLO {objective} needs a {objective.scope} column, and the trace has none. "
            f"Name one with --columns {objective.scope}=COLUMN."
        )
    return column.astype(str)


def usual_window_s(trace: Trace) -> float:
    """The longest round window that the trace holds five of."""
    return max((width for width in WINDOWS_S if 5 * width <= trace.span_s), default=WINDOWS_S[0])


def windowed(trace: Trace, objective: Objective) -> Objective:
    return replace(objective, window_s=objective.window_s or usual_window_s(trace))


def figures(result: Replay, buckets: Buckets) -> BucketFigures:
    return figures_of(buckets, *bucket_samples(result, buckets))


def figures_of(buckets: Buckets, values: Array, counts: Array, bucket: Array) -> BucketFigures:
    objective = buckets.objective
    pool, sizes = by_bucket(values, counts, bucket, len(buckets))
    filled = sizes > 0
    starts, size = (np.cumsum(sizes) - sizes)[filled], sizes[filled]
    value = np.zeros(len(buckets))
    if objective.percentile is None:
        value[filled] = np.bincount(bucket, values * counts, len(buckets))[filled] / size
    else:
        value[filled] = pool.at(starts + rank(objective, size))
    if not objective.attainment:
        return BucketFigures(value, value / objective.limit_ms, sizes)
    return BucketFigures(np.bincount(bucket, values <= 1, len(buckets)) / sizes, value, sizes)


def by_bucket(values: Array, counts: Array, bucket: Array, count: int) -> tuple[Samples, Array]:
    """One bucket's samples after another's, each in order, and how many each has."""
    if (counts != 1).any():
        order = np.lexsort((values, bucket))
        return Samples(values[order], counts[order]), np.bincount(bucket, counts, count)
    # Sorting values is ten times quicker than sorting their places.
    in_order = (bucket[:-1] <= bucket[1:]).all()
    values = values.copy() if in_order else values[np.argsort(bucket, kind="stable")]
    sizes = np.bincount(bucket, minlength=count)
    for start, end in pairwise(offsets_of(sizes).tolist()):
        values[start:end].sort()
    return Samples(values, counts), sizes.astype(float)


def rank(objective: Objective, size: Array) -> Array:
    """The place, from 0 among `size` sorted samples, that decides a percentile or attainment."""
    assert objective.percentile is not None
    share = objective.percentile / 100
    if objective.attainment:
        return np.maximum(np.ceil(np.round(share * size, 6)) - 1, 0)
    return np.round(share * (size - 1), 6)


def request_use(result: Replay, objective: Objective) -> Array:
    """The largest share of a limit that each request used."""
    use = np.zeros(len(result.requests))
    for metric, limit in objective.limits_ms:
        if metric != "itl" and not objective.of_sessions:
            latency = result.latency_ms(metric)
            np.fmax(use, np.divide(latency, limit, out=latency), out=use)
    return use


def on_time(result: Replay, objective: Objective) -> Array:
    """Which requests are within the objective's limits, or none of its concern."""
    within = request_use(result, objective) <= 1
    if objective.member:
        within |= _column(result.trace, objective) != objective.member
    return within


def bucket_samples(result: Replay, buckets: Buckets) -> tuple[Array, Array, Array]:
    """Values, their counts and their buckets."""
    objective = buckets.objective
    if objective.metric == "itl":
        parts = [_gaps(result, buckets, first) for first in range(0, len(buckets) or 1, MAX_GROUPS)]
        values, counts, bucket = map(np.concatenate, zip(*parts, strict=True))
        return values, counts, bucket
    if objective.attainment:
        values = request_use(result, objective)
    elif objective.of_sessions:
        values = session_values(result, objective.metric)
    else:
        values = result.latency_ms(objective.metric)
    kept = ~np.isnan(values) & (buckets.of_request != OUTSIDE)
    rows = slice(None) if kept.all() else kept  # a week of requests has no room for copies
    return values[rows], np.ones(kept.sum(), np.int8), buckets.of_request[rows]


def _gaps(result: Replay, buckets: Buckets, first: int) -> tuple[Array, Array, Array]:
    """The simulator pools gaps by group. If its groups cut across the buckets, replay again."""
    wanted, kept = buckets.groups(first), result.requests["group"]
    renamed = np.zeros(kept.max() + 1, np.int64)
    renamed[kept] = wanted
    if (renamed[kept] != wanted).any():
        result = replay(result.trace, result.deployment, result.cost, groups=wanted)
        renamed = np.arange(MAX_GROUPS + 1)
    values, counts, group = gaps(result)
    inside = renamed[group] > 0
    return values[inside], counts[inside], renamed[group][inside] + first - 1
