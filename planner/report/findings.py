"""A plan in words and table rows, the same in the terminal, the report and the dashboard."""

import math
from dataclasses import fields

from planner.deployment import NO_BUDGET, ParallelLayout
from planner.metrics.results import BACKLOG, MarginCase, SloRow, objective_of
from planner.report.wording import count, ms, plain, speculation, step_costs, verdict
from planner.sizing.results.fleets import (
    CurrentFleet,
    FleetSpec,
    PredictedFleet,
    parallelism,
    prefill_split_of,
    split_of,
)
from planner.sizing.results.plan import CapacityPlan
from planner.sizing.results.stress import ScalingSchedule

Fact = tuple[str, str]

LAYOUT = [pool + item.name for pool in ("", "prefill_") for item in fields(ParallelLayout)]
SIZE_AND_LIMITS = (*LAYOUT, "gpu", "replicas", "max_num_seqs", "max_num_batched_tokens")
UNKNOWN_ERROR = "the error of these step costs is not known"
NO_RATE = "not known: the requests all arrive at once, so there is no rate to raise"
SLO_HEADER = ("SLO", "Predicted", "Verdict", "Worst window")
MARGIN_HEADER = ("Replicas in service", "Traffic", "Steps", "Verdict")


def size(fleet: FleetSpec) -> str:
    return f"{fleet['gpus']:,} × {fleet['gpu_label']}"


def size_in_nodes(fleet: FleetSpec) -> str:
    nodes = fleet.get("nodes")
    return f"{size(fleet)} in {count(nodes, 'node')}" if nodes else size(fleet)


def layout(fleet: FleetSpec) -> str:
    settings, main = fleet["settings"], parallelism(split_of(fleet))
    text = f"{count(fleet['replicas'], 'replica')} at {main}"
    if prefill := prefill_split_of(fleet):
        text = (
            f"{count(fleet['prefill_replicas'], 'prefill replica')} at {parallelism(prefill)} and "
            f"{count(fleet['replicas'], 'decode replica')} at {main}"
        )
    if settings.get("autoscale"):
        text += ", autoscaled, at the peak"
    if drafts := settings.get("num_speculative_tokens"):
        text += f" ({speculation(drafts, settings['acceptance_length'])})"
    return text


def budget(fleet: FleetSpec) -> str:
    tokens = fleet["max_num_batched_tokens"]
    return "unlimited" if tokens == NO_BUDGET else str(tokens)


def limits(fleet: FleetSpec) -> str:
    return f"max-num-seqs {fleet['max_num_seqs']}, max-num-batched-tokens {budget(fleet)}"


def money(dollars: float | None) -> str:
    if dollars is None:
        return "–"
    return f"${dollars:,.0f}" if dollars >= 100 else f"${dollars:.{2 if dollars >= 0.1 else 4}f}"


def duration(seconds: float) -> str:
    for unit, length in (("h", 3600), ("min", 60)):
        if seconds >= 3 * length or (seconds and seconds % length == 0):
            return f"{round(seconds / length, 1):,g} {unit}"
    return f"{round(seconds, 3 if seconds < 10 else 0):g} s"


def clock(seconds: float) -> str:
    """A time counted from the first arrival, as in 2:05 or 13:00:00."""
    minutes, rest = divmod(round(seconds, 3), 60)
    hours, minutes = divmod(int(minutes), 60)
    ending = f"0{rest:.5g}" if rest < 10 else f"{rest:.5g}"
    return f"{hours}:{minutes:02}:{ending}" if hours else f"{minutes}:{ending}"


def predicted(check: SloRow) -> str:
    if "growth_per_s" in check:
        return f"grows {check['growth_per_s']:.3g} requests/s"
    value = check["value_ms"]
    if "attained" in check:  # rounded down, so that a miss never reads as its target
        figure = f"{math.floor(round(check['attained'] * 1e4, 6)) / 100:g}%"
    elif slowdown := check.get("slowdown"):  # rounded up, likewise
        figure = f"{math.ceil(round(slowdown * 100, 6)) / 100:,.10g}×"
    elif value and 1 < (check["use"] or 0) < 1.01:  # a narrow miss must not round to its limit
        figure = f"{math.ceil(value * 100) / 100:,.10g} ms"
    else:
        figure = "no samples" if value == 0 else ms(value, "unserved")
    worst = check.get("tenant", check.get("priority"))
    if worst is None or (objective := objective_of(check)).member:
        return figure
    return f"{figure} ({objective.scope} {worst!r})"


def router(fleet: FleetSpec) -> str:
    return f"{'an' if fleet['router'][0] in 'aeiou' else 'a'} {fleet['router']} router"


def figure_of(check: SloRow) -> float | None:
    """In its objective's own unit."""
    return check.get("attained", check.get("slowdown", check["value_ms"]))


def worst_window(check: SloRow) -> str:
    if not (window := check.get("worst_window")):
        return ""
    start, width = window["start_s"], window["window_s"]
    over = "" if window["met"] else ", past the limit"
    return f"{predicted(window)} in {clock(start)}–{clock(start + width)}{over}"


def slo_rows(checks: list[SloRow]) -> list[tuple[str, ...]]:
    return [(c["slo"], predicted(c), verdict(c["met"]), worst_window(c)) for c in checks]


def margin_rows(cases: list[MarginCase]) -> list[tuple[str, ...]]:
    return [
        (
            f"{case['replicas']:,}",
            f"{case['load']:g}×",
            f"{case['slowdown']:.0%} slower" if case["slowdown"] else "as predicted",
            verdict(True) if case["met"] else f"misses ({misses(case['slo'])})",
        )
        for case in cases
    ]


def misses(checks: list[SloRow]) -> str:
    def phrase(check: SloRow) -> str:
        if "growth_per_s" in check:
            return f"backlog {predicted(check)}"
        unserved = (
            check["value_ms"] is None and "attained" not in check and not check.get("slowdown")
        )
        return f"{check['slo']} {'by unserved requests' if unserved else f'at {predicted(check)}'}"

    return "; ".join(phrase(check) for check in checks if not check["met"])


def margins(plan: CapacityPlan) -> str:
    """What the recommended fleet holds against."""
    margin = plan["margins"]
    parts = [
        f"steps {margin['slowdown']:.0%} slower than predicted" if margin["slowdown"] else "",
        f"{margin['headroom']:.0%} more traffic" if margin["headroom"] else "",
        f"{replicas(plan['recommended'], margin['spare'])} out of service"
        if margin["spare"]
        else "",
    ]
    held = " and ".join(", ".join(filter(None, parts)).rsplit(", ", 1))
    return f"Meets the SLO with {held}." if held else "Meets the SLO, with no margin for error."


def replicas(fleet: FleetSpec, number: int) -> str:
    each = split_of(fleet).gpus
    kind = "decode replica" if fleet["prefill_replicas"] else "replica"
    return count(number, kind) + (f" of {each:,} GPUs" if each > 1 else "")


def short_margin(plan: CapacityPlan) -> str:
    """For the headline, since a looser SLO could be given the whole margin, and so more GPUs."""
    covered, band = plan["margins"]["slowdown"], plan["margins"]["band"]
    if math.isclose(covered, band, abs_tol=1e-9):
        return ""
    if covered:
        return f", with no margin for steps over {covered:.0%} slower"
    return ", with no margin for error"


def range_basis(plan: CapacityPlan) -> str:
    band = plan["minimum"]["predicted"]["profile"]["band"]
    covered = plan.get("range_slowdown", band)
    if math.isclose(covered, band, abs_tol=1e-6):
        return f"over the ±{band:.0%} error of step costs"
    return f"from steps {band:.0%} faster to {covered:.0%} slower; none holds {band:.0%} slower"


def cost_basis(fleet: PredictedFleet) -> str:
    return "in and out over the whole log" if fleet.get("cost_is_of_whole_log") else "in and out"


def overall_range(plan: CapacityPlan) -> list[int]:
    """Of the minimum. A plan that release 1 saved has only the range for step costs."""
    return plan.get("gpus_range_overall", plan["gpus_range"])


def span(ends: list[int]) -> str:
    low, high = ends
    return f"{low:,}" if low == high else f"{low:,} to {high:,}"


def gpus_range(plan: CapacityPlan) -> str:
    return span(overall_range(plan))


def price(fleet: PredictedFleet) -> str:
    if not fleet["price_per_gpu_hour"]:
        return "no price; give one with --price"
    rate = f"{money(fleet['price_per_gpu_hour'])} per GPU-hour"
    return f"an example price of {rate}; set --price" if fleet["price_is_example"] else rate


def minimum(plan: CapacityPlan) -> Fact:
    least = plan["minimum"]
    settings = filter(None, (layout(least), limits(least), changes(least, plan["recommended"])))
    text = f"{size_in_nodes(least)}: {', '.join(settings)}."
    if fewer := plan["one_fewer"]:
        outcome = "also meets it" if fewer["met"] else f"misses ({misses(fewer['slo'])})"
        text += f" One replica fewer {outcome}."
    return "Minimum", text


def stress_results(plan: CapacityPlan) -> list[Fact]:
    facts = [("Breaks at", _breaks(plan)), ("Losing a replica", _loss(plan))]
    grown = (f"{row['gpus'] or 'no number of'} at {row['load']:g}×" for row in plan["growth"])
    growth = f"{', '.join(grown)} the traffic, same settings and margins"
    facts.append(("GPUs for growth", growth if plan["traffic"]["span_s"] else NO_RATE))
    if plan["schedule"]:
        name = "Ideal scaling" if plan.get("autoscaling") else "Autoscaling"
        facts.append((name, autoscaling(plan["schedule"], plan["recommended"]["replicas"])))
    if plan["current"]:
        facts.insert(0, ("Today", today(plan["current"])))
    return facts


def basis(plan: CapacityPlan) -> Fact:
    return "Step costs", step_costs(plan["profile"])


def _breaks(plan: CapacityPlan) -> str:
    if not plan["traffic"]["span_s"]:
        return NO_RATE
    if not (breaks := plan["breaks"]):
        return f"not found: it holds even at {plan['holds_to_load']:g}× the traffic"
    first = "the backlog grows" if breaks["first"] == BACKLOG else f"{breaks['first']} is missed"
    return f"{breaks['load']:g}× the traffic, where {first}. {breaks['sentence'] or ''}".strip()


def _loss(plan: CapacityPlan) -> str:
    loss = plan["replica_loss"]
    if plan["recommended"]["replicas"] == 1:
        another = replicas(plan["recommended"], 1)
        return f"stops the service, since there is only one. --spare 1 plans for losing {another}."
    when = f"at the peak ({clock(round(loss['at_s']))})"
    if plan["recommended"]["prefill_replicas"]:
        when = f"of the decode pool {when}"
    if loss["met"]:
        windows = (check["worst_window"] for check in loss["slo"])
        worst = misses([w for w in windows if w["start_s"] + w["window_s"] > loss["at_s"]])
        doubt = f", though its worst window misses ({worst})" if worst else ""
        return f"{when} leaves the SLO met{doubt}."
    return f"{when} misses the SLO ({misses(loss['slo'])}). --spare adds replicas for that."


def autoscaling(schedule: ScalingSchedule, fixed: int) -> str:
    needed = [period["replicas"] for period in schedule["periods"] if period["replicas"]]
    each, saving = f"each {duration(schedule['period_s'])}", schedule["saving"]
    if not needed:
        return f"no fleet meets the SLO in {each} taken alone"
    spread = " to ".join(map(str, sorted({min(needed), max(needed)})))
    gain = f"{saving:.0%} fewer GPU-hours than" if saving >= 0.005 else "no saving over"
    text = f"{spread} replicas, resized {each}: {gain} a fixed fleet"
    if max(needed) > fixed:
        text += f" of {fixed:,}, which is judged on the whole trace and not on each period"
    if unmet := len(schedule["periods"]) - len(needed):
        text += f"; no fleet meets the SLO in {count(unmet, 'period')} taken alone"
    return text


def today(current: CurrentFleet) -> str:
    fleet = f"{size(current)} ({layout(current)})"
    if current["met"]:
        doubt = "" if current["holds_at_slow_end"] else ", but not at the slow end of the band"
        return f"{fleet} holds{doubt}."
    text = f"{fleet} misses ({misses(current['predicted']['slo'])})."
    if not (fix := current["fix"]):
        return f"{text} Flags alone do not fix it."
    settings = ", ".join(filter(None, (layout(fix), limits(fix), changes(fix, current))))
    return f"{text} Flags alone fix it: {settings}."


def changes(fleet: FleetSpec, other: FleetSpec) -> str:
    """The settings in which a fleet differs from another, beyond its size and limits."""
    return ", ".join(
        f"{name.replace('_', '-')} {plain(value)}"
        for name, value in fleet["settings"].items()
        if name not in SIZE_AND_LIMITS and value != other["settings"].get(name, other.get(name))
    )
