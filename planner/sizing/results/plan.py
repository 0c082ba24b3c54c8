"""A whole plan, and what stands in its place when there is none."""

from typing import Literal, NotRequired, TypedDict

from planner.metrics.results import (
    SloRow,
)
from planner.sizing.results.agents import (
    CacheSearch,
    SessionCapacities,
    SessionCapacity,
    WaitingClients,
)
from planner.sizing.results.autoscaling import Autoscaling
from planner.sizing.results.evidence import Evidence
from planner.sizing.results.fleets import (
    Alternative,
    Candidate,
    ChangedLimit,
    CurrentFleet,
    FleetSpec,
    JudgedFleet,
    PredictedFleet,
)
from planner.sizing.results.sampling import Sampling, UnseenBursts
from planner.sizing.results.speculation import Speculation
from planner.sizing.results.stress import StressResults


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
