"""What a plan rests on: its traffic, model and step costs."""

from typing import NotRequired, TypedDict

from planner.metrics.results import (
    LabelledAttribution,
    ProfileUsed,
)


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
