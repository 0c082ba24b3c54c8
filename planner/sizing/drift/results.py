"""The keys of `plans check --json`. Reading them needs no simulator."""

from typing import Literal, TypedDict

from planner.metrics.results import MeasuredLatency, MeasuredSlo, ReplicaCount, SloRow
from planner.sizing.results.evidence import TrafficSummary
from planner.sizing.results.fleets import PredictedFleet
from planner.sizing.results.sampling import UnseenBursts

Factor = Literal["rate", "prompt length", "output length", "hit rate", "bursts"]
Action = Literal["keep", "add replicas", "remove replicas", "plan again", "investigate"]


class TrafficChange(TypedDict):
    factor: Factor
    planned: float | None  # requests a second, tokens, a share, or the peak over the mean rate
    now: float | None
    # What it multiplied the fleet's `holds_to_load` by. That of bursts is whatever the others
    # leave unexplained. None where the fleet holds at no load, or at every load tried.
    effect: float | None


class StepCostCheck(TypedDict):
    """Measured latencies, against a replay of the replicas that served them."""

    replicas: int | None  # None if the plan's scaling rule was replayed
    latencies: list[MeasuredLatency]
    fitted_to: str  # the metric that gave `factor`
    factor: float  # the multiple of every step's cost at which the replay matches it
    band: float
    within_band: bool


class CorrectedReplay(TypedDict):
    """The plan's fleet at the step costs that were measured."""

    met: bool
    slo: list[SloRow]
    holds_to_load: float | None


class RuleCheck(TypedDict):
    """The plan's scaling rule, at the measured step costs if `corrected` is."""

    rule: str
    met: bool
    window_s: float  # in each of which it is judged
    slo: list[SloRow]
    gpu_hours: float
    replica_count: ReplicaCount
    planned_replica_count: ReplicaCount


class NextStep(TypedDict):
    action: Action
    replicas: int | None  # or a rule's max, that keep the plan's margins; None if no number does
    gpus: int | None
    sentence: str


class PlanCheck(TypedDict):
    plan: str | None
    created: str  # when the plan was
    met: bool
    missed: list[Literal["measured", "predicted"]]
    fleet: PredictedFleet  # the recommended one, on the new traffic
    autoscaling: RuleCheck | None  # if the plan has a rule that held, which then decides
    measured: list[MeasuredSlo]
    planned_holds_to_load: float
    holds_to_load: float | None  # None if it misses even under the lightest load tried
    traffic: TrafficSummary
    changes: list[TrafficChange]
    step_costs: StepCostCheck | None  # None without measured latencies
    corrected: CorrectedReplay | None  # None unless step costs are outside their band
    unseen_bursts: UnseenBursts | None
    next_step: NextStep
    guesses: list[str]
    warnings: list[str]
