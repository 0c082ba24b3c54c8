"""A saved plan's recommended fleet on newer traffic: its verdict, why, and what to do."""

import itertools
import shlex
from collections.abc import Callable, Iterator
from dataclasses import replace

from planner.cost.select import Costs
from planner.errors import InputError, check_range
from planner.metrics.buckets import check_scope
from planner.metrics.measured import judge_measured
from planner.metrics.notices import Code, Notice, guesses, sentences
from planner.metrics.results import BACKLOG, objective_of
from planner.sizing import evidence
from planner.sizing.bursts import burst_notices, unseen_bursts
from planner.sizing.design import design_of
from planner.sizing.drift.advice import next_step, next_step_of_rule
from planner.sizing.drift.results import CorrectedReplay, PlanCheck
from planner.sizing.drift.rule import PlannedRule
from planner.sizing.drift.step_costs import Seen, check_step_costs, replicas_seen
from planner.sizing.drift.traffic import traffic_changes
from planner.sizing.fleets import FleetDescriber, judged_fleet
from planner.sizing.question import Origin, Question
from planner.sizing.results.plan import CapacityPlan
from planner.sizing.search import Search
from planner.sizing.trial import Conditions, Evaluator, Trial
from planner.trace.trace import Trace

# What a replay says of measured latencies, where a check says more.
SUPERSEDED = {Code.LOG_DIFFERS, Code.LOG_OUT_OF_REACH, Code.LOG_SLOWER}
SCALING = ("--rate-scale", "--copies", "--prompt-scale", "--output-scale", "--active-sessions")
SHORTEST_SHARE = 0.5  # of the plan's span


def planned_flag(plan: CapacityPlan, flag: str) -> str | None:
    """The value that the plan was given for a flag such as --profile."""
    words = shlex.split(plan["reproduce"]["command"])
    return next((value for word, value in itertools.pairwise(words) if word == flag), None)


def planned_costs(
    plan: CapacityPlan, profile: str | None, step_cost: str | None
) -> tuple[str | None, str | None]:
    """The --profile and --step-cost to check with: those given, or else the plan's."""
    if profile or step_cost:
        return profile, step_cost
    return planned_flag(plan, "--profile"), planned_flag(plan, "--step-cost")


def check_plan(
    plan: CapacityPlan,
    trace: Trace,
    costs: Costs,
    *,
    served_by: int | None = None,
    origin: Origin = Origin(),  # noqa: B008
    tick: Callable[[], None] = lambda: None,
) -> PlanCheck:
    """`served_by` is how many replicas the latencies were measured on. `tick` follows replays."""
    check_range("--served-by", served_by, 1, 100_000)
    question, notices = _question(plan, trace)
    objectives, design = question.objectives(), design_of(question.given(), question, costs)
    for objective in objectives:
        check_scope(trace, objective)
    if not trace.span_s and plan["traffic"]["span_s"]:
        raise InputError("The trace's requests all arrive at once, so it has no rate to compare.")
    fleet, evaluator = Trial(design, design.deployment.replicas), Evaluator(trace, objectives)
    search = Search(evaluator, [design], lambda trials: map(evaluator.run, trials), tick=tick)
    describer, traffic = FleetDescriber(trace, question, origin), evidence.traffic(trace)
    described = describer.describe(fleet)
    predicted = described["predicted"]

    scaling = plan.get("autoscaling")
    rule = PlannedRule.of(scaling, describer, search) if scaling and scaling["met"] else None

    seen = Seen(served_by, steady=True) if served_by else replicas_seen(trace, fleet.deployment)
    counted = bool(seen and seen.steady)
    served = replace(fleet, replicas=max(1, round(seen.replicas))) if seen else fleet
    served = rule.scaling(fleet) if rule and not counted else served
    step_costs = check_step_costs(trace, served, predicted["profile"]["band"])
    factor = step_costs["factor"] if step_costs and not step_costs["within_band"] else 1.0
    if factor < 1 and not counted:  # a fleet that has grown since looks the same
        text = "The latencies suggest faster steps, but more replicas would give them too."
        remedy = "The plan's step costs are kept. To use the faster ones, give --served-by N."
        notices.append(Notice(Code.TRACE, text, remedy, "faster"))
        factor = 1.0
    actual = _slower(fleet, factor)
    corrected = None if factor == 1 else _corrected(search, actual)
    # The plan's margins, on top of what is now known of the step costs.
    margins = plan["margins"]
    careful = _slower(fleet, factor * (1 + margins["slowdown"]))
    careful = replace(careful, conditions=Conditions(1 + margins["headroom"]))
    least = search.fewest(actual) if trace.metered else None
    bursts = unseen_bursts(search, least, actual) if least else None

    notices += burst_notices(trace, bursts, least.gpus if least else 0)
    notices += [notice for notice in describer.notices(fleet) if notice.code not in SUPERSEDED]
    notices += _unlike(plan, trace, fleet)
    scaled, of_rule = rule.check(actual) if rule else (None, [])
    notices += of_rule
    if step_costs:
        notices += _serving_fleet(seen, served, fleet)
    judged = rule.search.evaluator.objectives if rule else objectives
    measured = [judge_measured(trace, objective) for objective in judged]
    misses = {
        "measured": any(row["verdict"] == "missed" for row in measured),
        "predicted": not (scaled or corrected or described)["met"],
    }
    found: PlanCheck = {
        "plan": plan.get("name"),
        "created": plan["created"],
        "met": not any(misses.values()),
        "missed": [kind for kind in ("measured", "predicted") if misses[kind]],
        "fleet": described,
        "autoscaling": scaled,
        "measured": measured,
        "planned_holds_to_load": plan["holds_to_load"],
        "holds_to_load": search.load_limits(fleet)[0],
        "traffic": traffic,
        "changes": traffic_changes(plan, traffic, search, fleet, predicted["prefix_hit_rate"]),
        "step_costs": step_costs,
        "corrected": corrected,
        "unseen_bursts": bursts,
        "next_step": {"action": "keep", "replicas": None, "gpus": None, "sentence": ""},
        "guesses": guesses(notices),
        "warnings": sentences(notices),
    }
    if rule:
        found["next_step"] = next_step_of_rule(found, rule, careful)
    else:
        needed = search.fewest(careful)
        needed = needed and replace(needed, replicas=needed.replicas + margins["spare"])
        found["next_step"] = next_step(found, needed, may_shrink=not _grown_by(plan))
    return found


def _question(plan: CapacityPlan, trace: Trace) -> tuple[Question, list[Notice]]:
    """The plan's, less what the trace cannot show: metrics have no sessions or tenants."""
    fleet = plan["recommended"]
    rows = [row for row in fleet["predicted"]["slo"] if row["slo"] != BACKLOG]
    window_s, price = rows[0].get("window_s"), fleet["price_per_gpu_hour"]
    slo, notices = [], []
    for objective in map(objective_of, rows):
        absent = {"tenant": trace.tenant is None, "priority": trace.priority is None}
        if objective.of_sessions and not trace.sessions:
            text = f"{objective} was not checked: the trace has no sessions."
        elif objective.scope and absent[objective.scope]:
            text = (
                f"{objective} was checked over all requests: the trace names no {objective.scope}."
            )
            slo.append(str(replace(objective, scope=None, member=None)))
        else:
            slo.append(str(objective))
            continue
        notices.append(
            Notice(Code.NO_SAMPLES, text, "A request log can show it.", str(objective), text[:-1])
        )
    if not slo:
        raise InputError(
            "The plan's objectives are of sessions, and the trace has none. Give a log."
        )
    question = Question(
        fleet["settings"],
        slo,
        f"{window_s:.12g}s" if window_s else None,
        price=[str(price)] if price and not fleet["price_is_example"] else [],
    )
    return question, notices


def _slower(fleet: Trial, factor: float) -> Trial:
    if factor == 1:
        return fleet
    return replace(fleet, design=replace(fleet.design, cost=fleet.design.cost.scaled(factor)))


def _corrected(search: Search, actual: Trial) -> CorrectedReplay:
    judged = judged_fleet(actual, search.outcome(actual.to_completion()))
    holds = search.load_limits(actual)[0]
    return {"met": judged["met"], "slo": judged["slo"], "holds_to_load": holds}


def _grown_by(plan: CapacityPlan) -> str:
    """The flags that made the plan's traffic other than it was logged."""
    return " ".join(f"{flag} {value}" for flag in SCALING if (value := planned_flag(plan, flag)))


def _unlike(plan: CapacityPlan, trace: Trace, fleet: Trial) -> Iterator[Notice]:
    """Differences in how the two were made, which would pass for changes in the traffic."""
    then = plan["traffic"]
    if evidence.step_cost_digest(fleet.design.cost) != plan["reproduce"]["step_cost_sha256"]:
        text = (
            "The step costs are not those that the plan was made with, as after a calibration or "
            "an upgrade. What that does to the headroom is counted under bursts."
        )
        yield Notice(Code.TRACE, text, "Plan again, for a new baseline.", "step costs")
    if trace.prefix_reuse == "unknown" and plan["recommended"]["predicted"]["prefix_hit_rate"]:
        text = "The plan counted on cache hits, and this trace does not say whether it had any."
        remedy = "Log cached tokens, or give --prefix-hit-rate."
        yield Notice(Code.REUSE_UNKNOWN, text, remedy, "plan", "no cache hits, unlike the plan")
    if flags := _grown_by(plan):
        text = (
            f"The plan's figures are of its log after {flags}, which a check does not add itself."
        )
        yield Notice(Code.TRACE, text, "Give that here too, to keep the same room.", "scaled")
    if trace.span_s < SHORTEST_SHARE * then["span_s"]:
        text = "The trace is under half as long as the plan's, and may not hold the peak."
        yield Notice(Code.TRACE, text, "Check a stretch that does.", "span")


def _serving_fleet(seen: Seen | None, served: Trial, fleet: Trial) -> Iterator[Notice]:
    remedy = "If that is wrong, give --served-by N."
    if served.deployment.autoscale:
        text = "The latencies are taken to be of a fleet that ran the plan's scaling rule."
        yield Notice(Code.TRACE, text, "If its size was fixed, give --served-by N.", "served")
    elif seen is None:
        text = f"The latencies are taken to be of the plan's own {fleet.replicas:,} replicas."
        yield Notice(Code.TRACE, text, remedy, "served")
    elif abs(seen.replicas - fleet.replicas) > 0.1:
        text = (
            f"The traffic was served by {seen.replicas:.3g} replicas on average, and the plan has "
            f"{fleet.replicas:,}. Step costs were compared on {served.replicas:,}, with the plan's "
            "GPUs and settings."
        )
        yield Notice(Code.TRACE, text, remedy, "served")
