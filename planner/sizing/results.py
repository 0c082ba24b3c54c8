"""The keys of a plan, as `--json` prints it and as it is saved. Reading one needs no simulator."""

from typing import Any, Literal, NotRequired, TypedDict

from planner.catalog.split import Split
from planner.metrics.results import (
    LabelledAttribution,
    ProfileUsed,
    ReplaySummary,
    ReplicaCount,
    SloRow,
)

POOLS = "pools"  # the setting of the alternatives of --search split, which lists no sizes

Role = Literal[
    "recommended",
    "minimum",
    "misses",
    "less simple",
    "less sure",
    "less headroom",
    "costs more",
    "unpriced",
]


class FleetSpec(TypedDict):
    gpus: int
    gpu: str | None
    gpu_label: str
    scheduler: str
    replicas: int
    tp: int
    # Plans that were saved by release 1 lack these.
    dp: NotRequired[int]
    ep: NotRequired[int]
    pp: NotRequired[int]
    nodes: NotRequired[int | None]  # of both pools; None without a GPU
    prefill_tp: NotRequired[int | None]  # None without a prefill pool
    prefill_dp: NotRequired[int | None]
    prefill_ep: NotRequired[int | None]
    prefill_pp: NotRequired[int | None]
    prefill_nodes: NotRequired[int | None]
    kv_offloading_size: NotRequired[float | None]
    max_num_seqs: int
    max_num_batched_tokens: int
    router: str
    prefill_replicas: int
    cost_per_month: float | None
    settings: dict[str, Any]  # the flags that give this fleet


class JudgedFleet(FleetSpec):
    met: bool
    use: float | None
    slo: list[SloRow]


class Candidate(JudgedFleet):
    role: Role


class AlternativeFleet(JudgedFleet):
    """Its verdicts are at the central step cost, with every spare in service."""

    slowdown: float  # that it covers: the same share of its own error band
    launch_command: str
    check_command: str


class Alternative(TypedDict):
    """A value that was searched, and the fleet to buy with it under the plan's margins."""

    setting: str
    value: Any
    chosen: bool
    recommended: AlternativeFleet | None
    reason: str | None  # why there is none


class ChangedLimit(TypedDict):
    """A limit of the recommended fleet that is not the default, and what putting it back does."""

    setting: str
    value: int
    instead_of: int | None  # None if that would not start, or not hold the longest request
    listed: bool  # the values were the user's, and `instead_of` is the nearest to the default
    gpus_without: int | None  # under the same margins; None if no number does
    holds_to_load_without: float | None  # if it takes no more GPUs


class PredictedFleet(FleetSpec):
    model: str | None
    met: bool
    price_per_gpu_hour: float | None
    price_is_example: bool
    cost_per_million_tokens: float | None
    cost_per_million_output_tokens: float | None
    cost_is_of_whole_log: NotRequired[bool]  # of which only the busiest stretch was replayed
    launch_command: str
    replay_command: str
    predicted: ReplaySummary  # what `replay_command` prints with --json


class CurrentFleet(PredictedFleet):
    holds_at_slow_end: bool
    fix: PredictedFleet | None


class Margins(TypedDict):
    slowdown: float
    band: float
    headroom: float
    spare: int


class SearchSummary(TypedDict):
    minimized: Literal["cost", "gpus"]
    designs: int
    replays: int
    left_out: list[str]
    larger_layouts: NotRequired[list[str]]  # of which one replica costs more than the minimum


class BreakingPoint(TypedDict):
    load: float
    first: str  # the `slo` of the row that is missed by most
    binding: str | None
    sentence: str | None


class LoadPoint(TypedDict):
    load: float
    met: bool
    slo: list[SloRow]


class LoadSweep(TypedDict):
    holds_to_load: float
    breaks: BreakingPoint | None
    load_curve: list[LoadPoint]


class ReplicaLoss(TypedDict):
    at_s: float
    met: bool
    slo: list[SloRow]
    unserved: int
    replay_command: str


class GrowthRow(TypedDict):
    load: float
    replicas: int | None  # None if no fleet meets the SLO
    gpus: int | None


class SchedulePeriod(TypedDict):
    start_s: float
    end_s: float
    requests_per_s: float
    replicas: int | None


class ScalingSchedule(TypedDict):
    period_s: float
    periods: list[SchedulePeriod]
    saving: float


class Decoding(TypedDict):
    tpot_ms: float | None  # the mean
    batch_size: float


class SpeculationPoint(TypedDict):
    load: float
    requests_per_s: float
    drafts: Decoding
    plain: Decoding


class Speculation(TypedDict):
    """The recommended fleet with drafts and without.

    Drafts pay where they lower mean TPOT, up to any load from which only plain decoding holds.
    """

    num_speculative_tokens: int
    acceptance_length: float
    method: str
    pays: Literal["throughout", "never", "in part"]  # over the loads of `curve`
    starts_paying: SpeculationPoint | None  # if it does not pay under the lightest load
    stops_paying: SpeculationPoint | None  # from which on it does not
    holds_to_load: dict[str, float | None]  # with `drafts`, and `plain`; as in `Headroom`
    gpus: dict[str, int | None]  # the same two, at the recommended layout, limits and margins
    curve: list[SpeculationPoint]


class WaitingClients(TypedDict):
    """Of the recommended fleet in a closed loop."""

    concurrency: int | None  # None if they follow the trace's sessions
    requests_per_s: float
    throughput_given_up: float | None  # the share, against an idle fleet
    default_objective: str | None  # that the plan added, for want of one on sessions


class SessionCapacity(TypedDict):
    active_sessions: int  # the most that were found to meet the SLO, with no replica lost
    at_slow_end: int  # of the error band
    limit_found: bool  # False if it holds the most that were tried
    replay_command: str


class SessionCapacities(TypedDict):
    recommended: SessionCapacity
    current: SessionCapacity | None


class CacheOption(TypedDict):
    router: str
    kv_offloading_size: float
    host_gib_per_node: float  # in a node whose GPUs are all used
    gpus: int | None  # None if it misses on `most_gpus`
    prefix_hit_rate: float | None
    recommended: bool


class CacheSearch(TypedDict):
    """The recommended design and margins, with each router and size of host memory."""

    host_gib_per_node: float | None  # the most that was allowed; None if it was not searched
    most_gpus: int  # that were tried
    options: list[CacheOption]


class RuleTried(TypedDict):
    min: int
    max: int
    target: float
    mean_replicas: float
    cost_per_month: float | None
    use: float  # of the tightest limit, in the worst window and under the worst margin


class Autoscaling(TypedDict):
    """The recommended design under a scaling rule, beside the fixed size that does as well."""

    rule: str  # as `--autoscale` takes it
    met: bool  # in every window, with and without the plan's margins
    window_s: float
    gpu_hours: float  # over the trace, at the central step cost
    replica_count: ReplicaCount
    start_replicas: int  # the size at which to start it
    fixed_replicas: int
    fixed_gpu_hours: float
    reserved_replicas: int | None  # None without a reserved price
    reserved_gpus: int | None
    cost_per_month: float | None
    fixed_cost_per_month: float | None  # at the lower of the two prices
    saving_per_month: float | None
    saving: float  # as a share of that cost, or without a price of those GPU-hours
    replay_command: str
    predicted: ReplaySummary  # what that prints with --json --no-explain
    series: dict[str, list[float]]
    rules_tried: list[RuleTried]  # the last few of the search, all of which hold
    replays: int


class StressResults(LoadSweep):
    replica_loss: ReplicaLoss
    growth: list[GrowthRow]
    schedule: ScalingSchedule | None


class UnseenBursts(TypedDict):
    """What bursts within the intervals of metrics would do, at the central step cost."""

    interval_s: float
    burstiness: float  # the CV of the gaps that was tried; the plan's own traffic has 1
    gpus: int | None  # the minimum then, at the same settings; None if no number meets the SLO
    recommended_holds: bool


class DecidingStretch(TypedDict):
    start_s: float
    end_s: float
    requests: int
    gpus_without: int  # the minimum's design, replayed on the rest of the trace


class Sampling(TypedDict):
    measured: bool  # False if the requests come at too few moments to compare stretches
    bounded: bool  # False if another sample may miss on any number of replicas
    recommended_covers: bool  # the high end of the range for the traffic
    log_multiple: int  # about how many times as much log would settle the count; 1 if this does
    deciding_stretch: DecidingStretch | None


class TrafficRange(TypedDict):
    gpus_range_traffic: list[int]
    gpus_range_overall: list[int]
    sampling: Sampling


class RequestRate(TypedDict):
    mean: float | None
    peak: float | None
    peak_window_s: float


class TrafficSummary(TypedDict):
    """What `trace inspect --json` prints, and series to chart."""

    format: str
    time_unit: str
    requests: int
    prompt_tokens: int
    output_tokens: int
    span_s: float
    skipped: dict[str, int]
    requests_per_s: RequestRate
    arrival_gap_cv: float | None
    prompt_length: dict[str, float]
    output_length: dict[str, float]
    tokens_per_hash: int | None
    reusable_prefix_tokens: int | None
    prefix_reuse: NotRequired[str]  # plans that were saved by release 1 lack these two
    synthetic: NotRequired[bool]
    synthesized: NotRequired[bool]
    interval_s: NotRequired[float | None]  # of the metrics that it was synthesized from
    sessions: NotRequired[int]
    session_turns: NotRequired[dict[str, float] | None]
    think_s: NotRequired[dict[str, float] | None]
    active_sessions: NotRequired[int | None]  # as --active-sessions asked
    warnings: list[str]
    rate_series: list[float]
    length_edges: list[float]
    prompt_counts: list[int]
    output_counts: list[int]


class SloTimeline(TypedDict):
    slo: str
    window_s: float
    start_s: list[float]
    value: list[float | None]


class ModelUsed(TypedDict):
    name: str
    quantization: str
    kv_cache_dtype: str
    max_model_len: int | None


class ProfileDetails(ProfileUsed):
    coverage: dict[str, int] | None
    held_out_error: dict[str, float]
    provenance: list[str]


class Reproduction(TypedDict):
    command: str
    files: dict[str, str]  # SHA-256 by name
    trace_sha256: str
    step_cost_sha256: str


class Evidence(TypedDict):
    traffic: TrafficSummary
    timeline: list[SloTimeline]
    attribution: LabelledAttribution | None
    engine: str
    model: ModelUsed | None
    profile: ProfileDetails
    reproduce: Reproduction


class PlanHeader(TypedDict):
    format: int
    servecast: str
    created: str
    name: NotRequired[str]  # given when it is saved


class CapacityPlan(PlanHeader, StressResults, Evidence):
    minimum: PredictedFleet
    recommended: PredictedFleet
    gpus_range: list[int]
    gpus_range_traffic: NotRequired[list[int]]  # the minimum on another sample of the traffic
    gpus_range_overall: NotRequired[list[int]]  # from step costs and traffic together
    sampling: NotRequired[Sampling]
    range_slowdown: NotRequired[float]  # at its high end: under the band if no fleet covers that
    margins: Margins
    one_fewer: JudgedFleet | None
    current: CurrentFleet | None
    search: SearchSummary
    candidates: list[Candidate]
    alternatives: NotRequired[list[Alternative]]
    changed_limits: NotRequired[list[ChangedLimit]]
    check_command: NotRequired[str]
    speculation: NotRequired[Speculation | None]
    clients: NotRequired[WaitingClients | None]
    session_capacity: NotRequired[SessionCapacities | None]
    caching: NotRequired[CacheSearch | None]
    autoscaling: NotRequired[Autoscaling | None]
    gpus_range_reuse: NotRequired[list[int] | None]  # the minimum with most reuse, and with none
    unseen_bursts: NotRequired[UnseenBursts | None]  # None unless the trace came from metrics
    guesses: NotRequired[list[str]]  # as in a replay's summary
    warnings: list[str]


class BestAttainable(SloRow):
    fleet: FleetSpec


class NoPlan(TypedDict):
    """What stands in a plan's place when no fleet meets the SLO."""

    minimum: None
    recommended: None
    gpus_range: None
    gpus_range_traffic: None
    reason: str
    best_attainable: list[BestAttainable]
    closest: JudgedFleet
    session_capacity: SessionCapacity | None  # of `closest`, if --replicas fixed its size
    warnings: list[str]


class Quantile(TypedDict):
    slower: float  # the share of samples above `ms`
    ms: float


class SlowestRequest(TypedDict):
    request: int
    arrival_s: float
    first_token_s: float


class ExaminedFleet(PredictedFleet):
    """What the dashboard shows of one fleet."""

    distributions: dict[str, list[Quantile]]  # by metric
    slowest: SlowestRequest | None
    largest_step: dict[str, int]  # by the fields of a profile's coverage
    reserved_replicas: int | None  # in its cost; None without a reserved price


class Explanation(TypedDict):
    attribution: LabelledAttribution | None  # its sentence is of the latency that misses, if any
    series: dict[str, list[Any]]
    longest_wait_ms: float


class Headroom(TypedDict):
    holds_to_load: float | None  # None if it misses even under the lightest load tried
    breaks_at_load: float | None
    active_sessions: int | None  # to which it holds, where so many are kept active
    steady: bool | None  # whether the verdict survives the error band; None without a band


def parallelism(split: Split) -> str:
    """How a replica is spread over its GPUs, as in TP 2 × DP 4 + EP 8."""
    sizes = {"TP": split.tp, "DP": split.dp, "PP": split.pp}
    text = " × ".join(f"{name} {size}" for name, size in sizes.items() if size > 1) or "TP 1"
    return f"{text} + EP {split.ep}" if split.ep > 1 else text


def split_of(fleet: FleetSpec) -> Split:
    dealt = fleet["tp"] if fleet["settings"].get("enable_expert_parallel") else 1
    return Split(fleet["tp"], fleet.get("dp", 1), fleet.get("ep", dealt), fleet.get("pp", 1))


def prefill_split_of(fleet: FleetSpec) -> Split | None:
    if not fleet["prefill_replicas"]:
        return None
    main, settings = split_of(fleet), fleet["settings"]
    return Split(
        fleet.get("prefill_tp") or settings.get("prefill_tp", main.tp),
        fleet.get("prefill_dp") or 1,
        fleet.get("prefill_ep") or 1,
        fleet.get("prefill_pp") or settings.get("prefill_pipeline_parallel_size", main.pp),
    )
