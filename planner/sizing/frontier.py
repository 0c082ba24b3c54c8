"""Cost per token against speed per user: each layout of each GPU, at several sizes, on one trace.

More replicas make smaller batches, so each user's tokens come faster and each token costs more.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import TypedDict

from planner.cost.select import Costs
from planner.deployment import flag
from planner.deployment.slo import Objective
from planner.errors import InputError
from planner.metrics.buckets import check_scope
from planner.metrics.notices import Code, Notice, guesses, sentences
from planner.metrics.results import BACKLOG
from planner.sizing.design import Design
from planner.sizing.fleets import FleetDescriber
from planner.sizing.question import Origin, Question
from planner.sizing.results.fleets import PredictedFleet
from planner.sizing.search import Search
from planner.sizing.space import build_space
from planner.sizing.trial import Evaluator, Trial
from planner.trace.trace import Trace

# Any fleet meets this that serves every request, and whose backlog does not grow.
KEEPS_UP = Objective.parse("e2e.max=1000000s")
SIZES = (1, 1.25, 1.5, 2, 3, 4)  # multiples of the fewest replicas that keep up
LEAST_GAIN = 1.02  # in speed, for which a larger size is still drawn
MOST_FAMILIES = 60


class FrontierPoint(TypedDict):
    family: int  # the points of one differ only in their replicas
    tokens_per_s_per_user: float  # 1 / mean TPOT
    cost_per_million_tokens: float
    fleet: PredictedFleet


class Frontier(TypedDict):
    points: list[FrontierPoint]
    left_out: list[str]
    guesses: list[str]
    warnings: list[str]


def frontier(
    trace: Trace,
    question: Question,
    costs: Costs,
    origin: Origin = Origin(),  # noqa: B008
    progress: Callable[[float], None] = lambda done: None,
) -> Frontier:
    """At the central step cost, with no margins, and with the engine's limits unless given."""
    sized = [name for name in ("replicas", "autoscale") if question.settings.get(name)]
    settings = {k: v for k, v in question.settings.items() if k not in sized}
    words = [word for word in question.search if word != "autoscale"]
    question = replace(question, settings=settings, search=words, reserved_price=())
    for objective in question.objectives():
        check_scope(trace, objective)
    space = build_space(trace, question, costs)
    firsts = list({design.family: design for design in reversed(space.designs)}.values())[::-1]
    designs = [design for design in firsts if all(design.prices)]
    unpriced = [d.deployment.gpu for d in firsts if not all(d.prices)]
    names = dict.fromkeys(gpu.label if gpu else "the GPU" for gpu in unpriced)
    left_out = [f"There is no price for {name}. Give one with --price." for name in names]
    if not designs:
        raise InputError(" ".join(left_out))
    left_out += [f"{flag(name)}, since each curve is of several fixed sizes." for name in sized]
    if len(designs) > MOST_FAMILIES:
        raise InputError(f"That is over {MOST_FAMILIES} layouts. Compare fewer GPUs or settings.")
    describer, points = FleetDescriber(trace, question, origin), list[tuple[Trial, FrontierPoint]]()
    for index, design in enumerate(designs):

        def tick(done: float = index / len(designs)) -> None:
            progress(done)

        points += _curve(design, describer, tick)
    if not points:
        raise InputError("No fleet serves every request and has a speed to draw. See its replay.")
    cheapest = min(
        points, key=lambda p: (not p[1]["fleet"]["met"], p[1]["cost_per_million_tokens"])
    )
    notices = [*describer.notices(cheapest[0]), *space.untried]
    fleets = [point["fleet"] for _, point in points]
    if len({fleet["gpu"] for fleet in fleets}) > 1 and any(f["price_is_example"] for f in fleets):
        text = "GPU types were compared at example prices."
        notices.append(Notice(Code.EXAMPLE_PRICES, text, "Give your own with --price."))
    return {
        "points": [point for _, point in points],
        "left_out": [*left_out, *space.left_out],
        "guesses": guesses(notices),
        "warnings": sentences(notices),
    }


def _curve(
    design: Design, describer: FleetDescriber, tick: Callable[[], None]
) -> Iterator[tuple[Trial, FrontierPoint]]:
    def fewest(objectives: Sequence[Objective], guess: int) -> Trial | None:
        evaluator = Evaluator(describer.trace, objectives)
        search = Search(evaluator, [design], lambda trials: map(evaluator.run, trials), tick=tick)
        return search.fewest(Trial(design, guess))

    if not (least := fewest([KEEPS_UP], 1)):
        return
    meeting = fewest(describer.question.objectives(), least.replicas)
    sizes = {math.ceil(least.replicas * multiple) for multiple in SIZES}
    needed, fastest = meeting.replicas if meeting else least.replicas, 0.0
    for replicas in sorted({*sizes, needed}):
        fleet = describer.describe(trial := Trial(design, replicas))
        tick()
        predicted, cost = fleet["predicted"], fleet["cost_per_million_tokens"]
        behind = any(check["slo"] == BACKLOG for check in predicted["slo"])
        if behind or not (cost and (tpot_ms := predicted["tpot_ms"]["mean"])):
            continue
        if (speed := 1000 / tpot_ms) < LEAST_GAIN * fastest and replicas > needed:
            return
        fastest = max(fastest, speed)
        point: FrontierPoint = {
            "family": design.family,
            "tokens_per_s_per_user": speed,
            "cost_per_million_tokens": cost,
            "fleet": fleet,
        }
        yield trial, point


def efficient(points: Sequence[FrontierPoint]) -> list[FrontierPoint]:
    """Those that no other beats in both cost and speed, the cheapest first."""
    best: list[FrontierPoint] = []
    for point in sorted(
        points, key=lambda p: (round(p["cost_per_million_tokens"], 9), -p["tokens_per_s_per_user"])
    ):
        if not best or point["tokens_per_s_per_user"] > best[-1]["tokens_per_s_per_user"]:
            best.append(point)
    return best
