"""The plan's scaling rule: the recommended design, judged in every window."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

from planner.deployment import Autoscale
from planner.deployment.autoscale import MOST_SCALED, stated_in
from planner.metrics.buckets import usual_window_s
from planner.metrics.notices import Code, Notice
from planner.metrics.scaling import paid_seconds, size_over_time
from planner.replay.scaling import check_rule
from planner.sizing.billing import Tariff
from planner.sizing.design import Design
from planner.sizing.fleets import HOURS_PER_MONTH, FleetDescriber
from planner.sizing.promises import each_and_all, with_spares
from planner.sizing.question import Question
from planner.sizing.results.autoscaling import Autoscaling, RuleTried
from planner.sizing.rule_search import RuleSearch
from planner.sizing.search import Search
from planner.sizing.trial import Conditions, Evaluator, Trial
from planner.sizing.workers import workers
from planner.trace.trace import Trace

LONGEST_WINDOW_S = 3600  # by default; a longer one would hide a slow start
MOST_OF_A_DAY_S = 20 * 3600


def check_question(trace: Trace, question: Question, designs: list[Design]) -> None:
    """Refuse now what the search would refuse only at its end."""
    if question.autoscales():
        for design in {design.family: design for design in designs}.values():
            Tariff.of(question, design)
            check_rule(trace, design.deployment, _bounds(question))


def plan_autoscaling(
    describer: FleetDescriber, robust: Trial, cluster: str | None, tick: Callable[[], None]
) -> tuple[Autoscaling | None, list[Notice]]:
    """`robust` is the recommended fleet, under the conditions that it was sized for."""
    question, trace, design = describer.question, describer.trace, robust.design
    if not question.autoscales():
        return None, []
    window = question.slo_window or f"{min(usual_window_s(trace), LONGEST_WINDOW_S)}s"
    question = replace(question, slo_window=window)
    evaluator, promised = Evaluator(trace, question.objectives()), each_and_all(robust.conditions)
    with workers(evaluator, cluster) as run:
        search = Search(evaluator, [design], run, tick=tick)
        sized = search.fewest(robust)
        if not (fixed := sized and with_spares(search, sized, 0, promised)):
            text = f"There is no scaling rule: no size of this design meets the SLO every {window}."
            return None, [Notice(Code.NO_SCALING_RULE, text, "Try a longer --slo-window.")]
        start = robust.replicas if "replicas" in question.given() else None
        tariff = Tariff.of(question, design)
        rules = RuleSearch(search, design, tariff, promised, fixed.replicas, start)
        passing, rule = _choose(question, rules)
        rivals = [_tried(rules, each) for each in passing if each.min < each.max]
    describer = FleetDescriber(trace, question, describer.origin)
    found, notices = _described(describer, rules, rule, bool(passing))
    found["rules_tried"], found["replays"] = rivals, len({t.to_completion() for t in search.tried})
    return found, [*notices, *_notices(found, trace, rule)]


def _bounds(question: Question) -> Autoscale:
    widest: dict[str, Any] = {"max": MOST_SCALED, "target": 1.0}
    return Autoscale(**widest | (stated_in(text) if (text := question.rule()) else {}))


def _choose(question: Question, rules: RuleSearch) -> tuple[list[Autoscale], Autoscale]:
    """The rules that hold, and the best of them; failing that, the one to show missing."""
    bounds, text = _bounds(question), question.rule()
    whole = text is not None and {"max", "target"} <= stated_in(text).keys()
    if not question.searches_rules():
        return [bounds] if rules.holds(bounds) else [], bounds
    passing = rules.cheapest(bounds, [bounds] if whole else [])
    size = bounds.within(rules.fixed)
    return passing, passing[0] if passing else replace(bounds, min=size, max=size)


def _monthly(tariff: Tariff, hourly: float) -> float | None:
    return hourly * HOURS_PER_MONTH if tariff.priced else None


def _tried(rules: RuleSearch, rule: Autoscale) -> RuleTried:
    outcome = rules.outcome(rule, Conditions())
    return {
        "min": rule.min,
        "max": rule.max,
        "target": rule.target,
        "mean_replicas": sum(n * s for n, s in enumerate(outcome.paid_s)) / sum(outcome.paid_s),
        "cost_per_month": _monthly(rules.tariff, rules.hourly(rule, Conditions())),
        "use": max(rules.outcome(rule, conditions).use for conditions in rules.promised),
    }


def _described(
    describer: FleetDescriber, rules: RuleSearch, rule: Autoscale, met: bool
) -> tuple[Autoscaling, list[Notice]]:
    trial, tariff, design = rules.trial(rule), rules.tariff, rules.design
    result = describer.replay(trial)
    fleet, notices = describer.describe_replay(trial, result)
    predicted, paid_s = fleet["predicted"], paid_seconds(result).tolist()
    hourly, fixed_hourly = tariff.hourly(paid_s), tariff.fixed_hourly(rules.fixed)
    kept, each = tariff.to_reserve(paid_s), design.deployment.gpus_per_replica
    found: Autoscaling = {
        "rule": str(rule),
        "met": met,
        "window_s": describer.question.objectives()[0].window_s or 0,
        "gpu_hours": predicted["gpu_hours"],
        "replica_count": predicted["replica_count"],
        "start_replicas": rule.within(trial.replicas),
        "fixed_replicas": rules.fixed,
        "fixed_gpu_hours": design.gpus(rules.fixed) * predicted["duration_s"] / 3600,
        "reserved_replicas": kept if tariff.reserved else None,
        "reserved_gpus": kept * each if tariff.reserved else None,
        "cost_per_month": _monthly(tariff, hourly),
        "fixed_cost_per_month": _monthly(tariff, fixed_hourly),
        "saving_per_month": _monthly(tariff, fixed_hourly - hourly),
        "saving": 1 - hourly / fixed_hourly,
        "replay_command": fleet["replay_command"],
        "predicted": predicted,
        "series": size_over_time(result),
        "rules_tried": [],
        "replays": 0,
    }
    # The others are about the design, and the fixed fleet has them too.
    kept_notices = (n for n in notices if n.code == Code.AUTOSCALING and n.subject != "ceiling")
    return found, list(kept_notices)


def _notices(found: Autoscaling, trace: Trace, rule: Autoscale) -> Iterator[Notice]:
    if not found["met"]:
        text = f"The scaling rule {rule} misses the SLO in some window, with or without margins."
        if rule.max < found["fixed_replicas"]:
            remedy = f"Raise its max to {found['fixed_replicas']:,}."
        else:
            remedy = "--search autoscale looks for one that does not."
        yield Notice(Code.NO_SCALING_RULE, text, remedy)
    elif trace.span_s < MOST_OF_A_DAY_S:
        text = "The trace is shorter than a day, and autoscaling's monthly cost assumes it repeats."
        yield Notice(Code.AUTOSCALING, text, "Plan on a whole day or week.", "short")
