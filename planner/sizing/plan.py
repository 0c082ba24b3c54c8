"""From a trace and a question to a plan: one JSON value that everything else is drawn from."""

import hashlib
import threading
from collections.abc import Callable
from dataclasses import replace
from datetime import UTC, datetime

from planner import __version__
from planner.catalog.gpus import GPUS
from planner.cost.select import Costs
from planner.errors import InputError, unknown
from planner.metrics.buckets import check_scope
from planner.metrics.guesses import reuse_could_matter
from planner.metrics.notices import guesses, sentences
from planner.sizing import FORMAT, autoscaling, clients, evidence, rivals, stress
from planner.sizing.alternatives import alternatives
from planner.sizing.bursts import unseen_bursts
from planner.sizing.caching import Setups
from planner.sizing.current import assess_current
from planner.sizing.design import Design, design_of
from planner.sizing.fleets import FleetDescriber, judged_fleet
from planner.sizing.promises import broken_promise, check_can_grow, each_and_all, with_spares
from planner.sizing.question import Origin, Question
from planner.sizing.results.agents import SessionCapacities
from planner.sizing.results.fleets import JudgedFleet
from planner.sizing.results.plan import CapacityPlan, PlanHeader
from planner.sizing.search import Search
from planner.sizing.shortlist import shortlisted
from planner.sizing.space import Space, build_space
from planner.sizing.speculation import assess_speculation
from planner.sizing.traffic import traffic_notices, traffic_range
from planner.sizing.trial import Conditions, Evaluator, Trial
from planner.sizing.tuning import changed_limits, with_more_headroom
from planner.sizing.unattainable import Unattainable
from planner.sizing.warnings import fleet_notices, missed, plan_notices, reuse_decides
from planner.sizing.workers import workers
from planner.trace.trace import Trace

SLOW_SIDES = (1.0, 0.5, 0.0)  # how much of the band to cover, if no fleet covers it all


class _Progress:
    """A search cannot count its replays ahead, so each stage creeps toward its share of the bar."""

    def __init__(self, report: Callable[[float], None] | None) -> None:
        self.report, self.thread = report, threading.current_thread()
        self.done = self.goal = 0.0

    def stage(self, goal: float) -> None:
        self.done, self.goal = self.goal, goal
        self.tick()

    def tick(self) -> None:
        if self.report and threading.current_thread() is self.thread:
            self.done += (self.goal - self.done) / 200
            self.report(self.done)


def make_plan(
    trace: Trace,
    question: Question,
    costs: Costs,
    *,
    origin: Origin = Origin(),  # noqa: B008
    cluster: str | None = None,
    progress: Callable[[float], None] | None = None,
) -> CapacityPlan:
    """Raises `Unattainable` if no fleet meets the SLO. `progress` hears from this thread only."""
    asked, question = question, clients.guarded(question, trace)
    objectives, bar = question.objectives(), _Progress(progress)
    for objective in objectives:
        check_scope(trace, objective)
    check_can_grow(trace, question.load(), question.given().get("concurrency"))
    space = build_space(trace, question, costs)
    autoscaling.check_question(trace, question, space.designs)
    setups, today = Setups.of(trace, question, space.designs), question.today()
    left_out = [*space.left_out, *sentences(setups.untried)]
    current = None if today is None else design_of(today, question, costs)
    evaluator, describer = Evaluator(trace, objectives), FleetDescriber(trace, question, origin)
    with workers(evaluator, cluster) as run:
        by_cost, held = _by_cost(question, space), "replicas" in question.given()
        replicas = space.designs[0].deployment.replicas if held else None
        search = Search(evaluator, space.designs, run, by_cost, replicas, tick=bar.tick)
        bar.stage(0.4)
        every, all_setups = search, setups  # the runners-up and the limits need every design
        search, setups, narrowed = shortlisted(search, setups, cluster)
        if not (found := setups.cheapest(search, Conditions())):
            raise Unattainable.of(setups.fullest(search), Conditions(), describer, left_out)
        minimum = setups.plainest(search, found)
        search = setups.like(search, minimum)
        bar.stage(0.75)
        # Steps beyond what the profile measured widen its band.
        band = minimum.design.cost.band
        widened = describer.describe(minimum)["predicted"]["profile"]["band"]
        band_scale = widened / band if band > 1e-9 else 1.0
        fast, slow = _range(search, setups, minimum, band_scale)
        robust = _robust(
            replace(search, spare=question.spare), setups, minimum, question.load(), band_scale
        )
        if not robust:
            loaded = Conditions(question.load())
            raise Unattainable.of(setups.fullest(search), loaded, describer, left_out)
        promised = each_and_all(robust.conditions)
        recommended = with_spares(search, robust, question.spare, promised) or Trial(
            robust.design, robust.replicas + question.spare
        )
        tuning = setups.like(search, robust)
        design = with_more_headroom(tuning, robust, recommended, question.spare)
        if robust.conditions == minimum.conditions and not question.spare:
            minimum = replace(robust, design=design)
        robust, recommended = (replace(each, design=design) for each in (robust, recommended))
        with_reuse = _with_most_reuse(search, minimum)
        notices = [
            *missed(broken_promise(search, recommended, question.spare, promised)),
            *reuse_decides(minimum, with_reuse),
        ]
        bar.stage(1.0)
        free, inputs = replace(search, replicas=None), evidence.of_inputs(describer, recommended)
        kin = replace(all_setups.like(every, robust), replicas=None)
        changed = changed_limits(kin, robust, recommended, question)
        dearer = search.expense(minimum if question.spare else robust)
        bought = replace(all_setups.like(every, minimum), spare=question.spare, at_least=dearer)
        others, fleets = alternatives(
            bought, all_setups, space, describer, robust.conditions, recommended
        )
        candidates = rivals.candidates(search, minimum, recommended, fleets)
        current_fleet = assess_current(free, current, describer, costs, setups) if current else None
        caching = setups.compared(free, robust, question.spare)
        capacities = _session_capacities(free, recommended, current, describer, band_scale)
        stressed = stress.stress_test(free, recommended, robust, describer)
        drafts = assess_speculation(free, recommended, robust, describer, costs)
        fewer = _one_fewer(search, minimum)
        bursts = unseen_bursts(search, minimum, recommended)
        cost_range = [min(fast.gpus, minimum.gpus), max(slow.gpus, minimum.gpus)]
        sampled = traffic_range(search, minimum, recommended, cost_range, bursts)
        notices += traffic_notices(trace, sampled, bursts, minimum)
        replays = len({trial.to_completion() for trial in search.tried})
    scaling, doubts = autoscaling.plan_autoscaling(describer, robust, cluster, bar.tick)
    notices += [*doubts, *narrowed, *all_setups.untried]
    created = datetime.now(UTC).isoformat(timespec="seconds")
    plan: CapacityPlan = {
        **PlanHeader(format=FORMAT, servecast=__version__, created=created),
        "minimum": describer.describe(minimum),
        "recommended": describer.describe(recommended),
        "gpus_range": cost_range,
        **sampled,
        "range_slowdown": slow.conditions.slowdown(minimum.design) - 1,
        "margins": {
            "slowdown": robust.conditions.slowdown(robust.design) - 1,
            "band": robust.design.cost.band * band_scale,
            "headroom": round(question.load() - 1, 9),
            "spare": question.spare,
        },
        "one_fewer": fewer,
        "current": current_fleet,
        **stressed,
        "search": {
            "minimized": "cost" if by_cost else "gpus",
            "designs": len(space.designs),
            "replays": replays,
            "left_out": space.left_out,
            "larger_layouts": rivals.larger_layouts(search, minimum),
        },
        "candidates": candidates,
        "alternatives": others,
        "changed_limits": changed,
        "check_command": describer.check_command(recommended, robust.conditions),
        "speculation": drafts,
        "clients": clients.waiting_clients(describer, recommended, asked),
        "session_capacity": capacities,
        "caching": caching,
        "autoscaling": scaling,
        "gpus_range_reuse": [min(with_reuse.gpus, minimum.gpus), minimum.gpus]
        if with_reuse
        else None,
        **inputs,
        "unseen_bursts": bursts,
        "guesses": [],
        "warnings": [],
    }
    notices += fleet_notices(describer, recommended, minimum, current)
    notices += clients.unguarded(question, plan["clients"])
    notices += plan_notices(plan, question, space, trace, recommended)
    plan["guesses"], plan["warnings"] = guesses(notices), sentences(notices)
    bar.stage(1.0)
    return plan


def default_name(plan: CapacityPlan) -> str:
    """The same question about the same trace gets the same name."""
    fleet, inputs = plan["recommended"], plan["reproduce"]
    digest = hashlib.sha256(f"{inputs['command']} {inputs['trace_sha256']}".encode()).hexdigest()
    return "-".join(filter(None, (fleet["model"], fleet["gpu"], digest[:6])))


def _by_cost(question: Question, space: Space) -> bool:
    gpus = space.gpus()
    comparable = len(gpus) > 1 and all(question.price_of(gpu)[0] for gpu in gpus)
    by_cost = question.minimize == "cost" or (not question.minimize and comparable)
    known = [*GPUS, *(gpu.name for gpu in gpus if gpu)]
    for name in question.prices():
        if name and name not in known:
            raise unknown("GPU in --price:", name, dict.fromkeys(known))
    for gpu in gpus:
        if by_cost and not question.price_of(gpu)[0]:
            named = f"{gpu.name}=" if gpu else ""
            raise InputError(
                f"Comparing costs needs a price. Give --price {named}DOLLARS_PER_HOUR."
            )
    return by_cost


def _range(
    search: Search, setups: Setups, minimum: Trial, band_scale: float
) -> tuple[Trial, Trial]:
    """The fewest GPUs of the minimum's type at the fast and the slow end of the error band."""
    if not any(design.cost.band for design in search.designs):
        return minimum, minimum
    gpu = minimum.design.deployment.gpu
    search = replace(search, designs=[d for d in search.designs if d.deployment.gpu == gpu])
    fast = setups.cheapest(
        replace(search, lookback=1), Conditions(band_position=-band_scale), minimum
    )
    return fast or minimum, _slowest(search, setups, minimum, 1.0, band_scale) or minimum


def _slowest(
    search: Search, setups: Setups, minimum: Trial, load: float, band_scale: float
) -> Trial | None:
    """The cheapest fleet at the slowest step cost at which any can pass."""
    search = replace(search, at_least=replace(search, spare=0).expense(minimum))
    for band_position in (
        SLOW_SIDES if any(design.cost.band for design in search.designs) else (0.0,)
    ):
        conditions = Conditions(load, band_position * band_scale)
        if conditions == minimum.conditions and not search.spare:
            return minimum
        if found := setups.cheapest(search, conditions, minimum):
            return found
    return None


def _robust(
    search: Search, setups: Setups, minimum: Trial, load: float, band_scale: float
) -> Trial | None:
    found = _slowest(search, setups, minimum, load, band_scale)
    if found and (found.design, found.replicas) != (minimum.design, minimum.replicas):
        search = replace(search, at_least=replace(search, spare=0).expense(minimum))
        found = setups.plainest(search, found)
    return found and setups.to_run(search, found)


def _session_capacities(
    search: Search,
    recommended: Trial,
    current: Design | None,
    describer: FleetDescriber,
    band_scale: float,
) -> SessionCapacities | None:
    if not (carried := clients.session_capacity(search, recommended, describer, band_scale)):
        return None
    today = Trial(current, current.deployment.replicas) if current else None
    return {
        "recommended": carried,
        "current": clients.session_capacity(search, today, describer) if today else None,
    }


def _with_most_reuse(search: Search, minimum: Trial) -> Trial | None:
    """About the least that would do if prompts shared all that their lengths make plausible."""
    if not reuse_could_matter(search.evaluator.trace, minimum.deployment):
        return None
    likely = [d for d in search.likely_designs() if d.deployment.gpu == minimum.deployment.gpu]
    search = replace(search, designs=[minimum.design, *likely], lookback=1)
    return search.cheapest(Conditions(most_reuse=True), minimum)


def _one_fewer(search: Search, minimum: Trial) -> JudgedFleet | None:
    if minimum.replicas == 1:
        return None
    fewer = replace(minimum, replicas=minimum.replicas - 1).to_completion()
    return judged_fleet(fewer, search.outcome(fewer))
