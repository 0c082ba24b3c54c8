"""The keys of a replay's results, as `--json` prints them. Reading one needs no simulator."""

from typing import Final, Literal, NotRequired, TypedDict

from planner.deployment.slo import Objective

BACKLOG: Final = "backlog"  # the `slo` of the row that a growing backlog adds

# A latency's mean and percentiles, by name. None without samples.
Statistics = dict[str, float | None]


class SloRow(TypedDict):
    """An objective's verdict where it fares worst, or the backlog's."""

    slo: str
    limit_ms: float | None
    value_ms: float | None  # None for an attainment, or if unserved requests decide it
    attained: NotRequired[float]
    slowdown: NotRequired[float | None]  # in the place of `value_ms`, for a limit such as 1.2x
    use: float | None  # the share of the limit that is used up
    met: bool
    tenant: NotRequired[str]
    priority: NotRequired[str]
    start_s: NotRequired[float]
    window_s: NotRequired[float]
    worst_window: NotRequired["SloRow"]
    growth_per_s: NotRequired[float]


class MeasuredSlo(TypedDict):
    """An objective's verdict on measured latencies. It is unclear if its limit is inside a bin."""

    slo: str
    verdict: Literal["met", "missed", "unclear", "not measured"]
    range_ms: NotRequired[list[float | None]]  # the edges of its bin; equal for a log, or a mean
    attained: NotRequired[float]
    start_s: NotRequired[float]  # of its worst window


class MeasuredLatency(TypedDict):
    metric: str
    statistic: str
    measured_ms: float
    predicted_ms: float


class Bottleneck(TypedDict):
    binding: str | None  # the part of latency to blame; None on a fleet with room to spare
    sentence: str


class LatencyBreakdown(Bottleneck):
    """Mean milliseconds of each part."""

    median: dict[str, float]  # over the tenth of completed requests around the median
    slowest: dict[str, float]  # over the slowest 1%


class Attribution(Bottleneck):
    """Its own bottleneck is that of the objective that is missed by most, if any is."""

    ttft: LatencyBreakdown
    tpot: NotRequired[LatencyBreakdown]  # for each token, if any request has a second
    e2e: LatencyBreakdown


class LabelledAttribution(Attribution):
    labels: dict[str, str]  # of the parts


class RequestCounts(TypedDict):
    offered: int
    completed: int
    rejected: int


class GroupSummary(TypedDict):
    """Of one tenant or priority."""

    requests: RequestCounts
    ttft_ms: Statistics
    tpot_ms: Statistics
    e2e_ms: Statistics
    longest_wait_ms: float | None


class SessionSummary(TypedDict):
    """Figures describe the sessions whose turns were all served."""

    count: int
    completed: int
    duration_s: Statistics  # from the first request being sent to the last answer's end
    # Against the same sessions on an idle fleet. None unless they are replayed in a closed loop.
    slowdown: Statistics | None
    throughput_given_up: float | None  # the share, for a fixed number of active sessions


class KvUse(TypedDict):
    mean: float
    peak: float


class PrefillPoolUse(TypedDict):
    busy_share: float
    link_use: float


class PoolLayout(TypedDict):
    replicas: int
    tp: int
    dp: int
    ep: int
    pp: int
    gpus: int
    nodes: int  # if it shared none with the other pool


class ReplicaCount(TypedDict):
    """Of the main pool, as paid for."""

    mean: float
    peak: int


class AutoscalerUse(TypedDict):
    rule: str  # as `--autoscale` takes it
    started: int  # replicas
    removed: int
    starting_gpu_hours: float  # parts of `gpu_hours`
    draining_gpu_hours: float
    longest_drain_s: float
    time_at_max: float  # a share


class ProfileUsed(TypedDict):
    source: str
    name: str
    engine: str
    band: float
    time_outside_range: float


class MarginCase(TypedDict):
    replicas: int  # in service
    load: float
    slowdown: float
    met: bool
    slo: list[SloRow]


class ReplaySummary(TypedDict):
    requests: RequestCounts
    ttft_ms: Statistics
    tpot_ms: Statistics
    itl_ms: Statistics
    e2e_ms: Statistics
    longest_stall_ms: float | None
    longest_wait_ms: float | None
    duration_s: float
    requests_per_s: float
    output_tokens_per_s: float
    goodput_per_s: float
    preemptions: int
    retries: int
    gpus: int  # at the peak, as are `nodes` and `layout`
    # Plans that release 1 saved lack these.
    gpu_hours: NotRequired[float]  # over `duration_s`
    replica_count: NotRequired[ReplicaCount]
    autoscaler: NotRequired[AutoscalerUse | None]
    nodes: NotRequired[int]
    layout: NotRequired[PoolLayout]
    prefill_layout: NotRequired[PoolLayout | None]
    weights_gib: NotRequired[float | None]  # on the fullest GPU of the main pool
    kv_capacity_tokens: int | None  # of one data-parallel rank
    kv_use: KvUse | None
    kv_wasted_share: float
    prefix_hit_rate: float
    offload_hit_rate: NotRequired[float]  # the part of it that came from host memory
    mean_batch_size: float
    slot_use: float
    padding_share: float
    prefill_pool: PrefillPoolUse | None
    sessions: NotRequired[SessionSummary | None]
    tenants: dict[str, GroupSummary]
    priorities: dict[str, GroupSummary]
    attribution: Attribution | None
    slo: list[SloRow]
    launch_command: str
    profile: ProfileUsed
    guesses: NotRequired[list[str]]  # what the figures rest on, in a few words each
    margins: NotRequired[list[MarginCase]]  # if `replay` was given any
    warnings: list[str]  # the decisive first


class StepRow(TypedDict):
    start_s: float
    ms: float
    prefill: int  # tokens
    decode: int
    preempted: int  # requests


class StepTimeline(TypedDict):
    replica: int
    count: int  # of the steps in the window, which may be more than are listed
    steps: list[StepRow]


def latencies(summary: ReplaySummary) -> dict[str, Statistics]:
    """By metric."""
    return {
        "ttft": summary["ttft_ms"],
        "tpot": summary["tpot_ms"],
        "itl": summary["itl_ms"],
        "e2e": summary["e2e_ms"],
    }


def objective_of(row: SloRow) -> Objective:
    """JSON holds an objective as `--slo` takes it. The backlog's row has none."""
    return Objective.parse(row["slo"], row.get("window_s"))
