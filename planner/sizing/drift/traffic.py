"""How the traffic differs from the plan's, and what each difference does to the headroom.

A saved plan keeps only figures of its trace. So each change is undone in the new trace, one after
another, and the load that the fleet holds is found again.
"""

from dataclasses import replace

from planner.sizing.bursts import search_of
from planner.sizing.drift.results import Factor, TrafficChange
from planner.sizing.results.evidence import TrafficSummary
from planner.sizing.results.plan import CapacityPlan
from planner.sizing.search import MAX_LOAD, Search
from planner.sizing.trial import Trial
from planner.trace.shape import assume_hit_rate, fullest, scale_lengths
from planner.trace.trace import NS, Trace

NOTICEABLE = 0.02  # a smaller change is within the precision of a load


def traffic_changes(
    plan: CapacityPlan, now: TrafficSummary, search: Search, fleet: Trial, hits: float
) -> list[TrafficChange]:
    """`hits` is the fleet's hit rate on the new traffic."""
    then, trace = plan["traffic"], search.evaluator.trace
    planned_hits = plan["recommended"]["predicted"]["prefix_hit_rate"]

    def holds(other: Trace) -> float | None:
        found = (search if other is trace else search_of(other, search)).load_limits(fleet)[0]
        return found if found and found < MAX_LOAD else None

    def change(factor: Factor, was: float | None, is_: float | None, effect: float | None) -> None:
        changes.append({"factor": factor, "planned": was, "now": is_, "effect": effect})

    changes: list[TrafficChange] = []
    rates = then["requests_per_s"]["mean"], now["requests_per_s"]["mean"]
    change("rate", *rates, _ratio(*rates))
    undone, load = trace, holds(trace)
    lengths: tuple[tuple[Factor, float, float], ...] = (
        ("prompt length", then["prompt_length"]["mean"], now["prompt_length"]["mean"]),
        ("output length", then["output_length"]["mean"], now["output_length"]["mean"]),
    )
    for factor, was, is_ in lengths:
        before = load
        if abs(was / is_ - 1) > NOTICEABLE:
            scales = (was / is_, 1.0) if factor == "prompt length" else (1.0, was / is_)
            load = holds(undone := scale_lengths(undone, *scales))
        change(factor, was, is_, _ratio(before, load))

    effect: float | None = 1.0
    if abs(hits - planned_hits) > NOTICEABLE:  # both as one common text, to compare like with like
        bare = replace(undone, prefixes=None)
        effect = _ratio(*(holds(assume_hit_rate(bare, rate)) for rate in (hits, planned_hits)))
    change("hit rate", planned_hits, hits, effect)

    rate = changes[0]["effect"]
    explained = (
        plan["holds_to_load"] * rate * effect if rate and effect and plan["breaks"] else None
    )
    window_s = then["requests_per_s"]["peak_window_s"]
    peak = fullest(trace.arrival_ns, round(window_s * NS))[1] / window_s
    planned_peak = _ratio(then["requests_per_s"]["peak"], rates[0])
    now_peak = _ratio(peak, rates[1]) if trace.span_s >= window_s else None
    change("bursts", planned_peak, now_peak, _ratio(load, explained))
    return changes


def _ratio(value: float | None, base: float | None) -> float | None:
    return value / base if value and base else None
