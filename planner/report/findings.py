"""A plan in words and table rows, the same in the terminal, the report and the dashboard."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

from planner.deployment import NO_BUDGET
from planner.report.wording import count, ms, step_costs, verdict

Json = Mapping[str, Any]
Fact = tuple[str, str]

SIZE_AND_LIMITS = ("gpu", "tp", "replicas", "max_num_seqs", "max_num_batched_tokens")
UNKNOWN_ERROR = "the error of these step costs is not known"
NO_RATE = "not known: the requests all arrive at once, so there is no rate to raise"
SLO_HEADER = ("SLO", "Predicted", "Verdict", "Worst window")


def size(fleet: Json) -> str:
    return f"{fleet['gpus']:,} × {fleet['gpu_label']}"


def layout(fleet: Json) -> str:
    if not (prefill := fleet["prefill_replicas"]):
        return f"{count(fleet['replicas'], 'replica')} at TP {fleet['tp']}"
    tp = fleet["settings"].get("prefill_tp", fleet["tp"])
    return (
        f"{count(prefill, 'prefill replica')} at TP {tp} and "
        f"{count(fleet['replicas'], 'decode replica')} at TP {fleet['tp']}"
    )


def budget(fleet: Json) -> str:
    tokens = fleet["max_num_batched_tokens"]
    return "unlimited" if tokens == NO_BUDGET else str(tokens)


def limits(fleet: Json) -> str:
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
    ending = f"{'0' * (rest < 10)}{rest:.5g}"
    return f"{hours}:{minutes:02}:{ending}" if hours else f"{minutes}:{ending}"


def predicted(check: Json) -> str:
    if "growth_per_s" in check:
        return f"grows {check['growth_per_s']:.3g} requests/s"
    if "attained" in check:  # rounded down, so that a miss never reads as its target
        figure = f"{math.floor(round(check['attained'] * 1e4, 6)) / 100:g}%"
    elif 1 < (check["use"] or 0) < 1.01:  # or a narrow miss would be rounded to its limit
        figure = f"{math.ceil(check['value_ms'] * 100) / 100:,.10g} ms"
    else:
        figure = "no samples" if check["value_ms"] == 0 else ms(check["value_ms"], "unserved")
    scope = next((name for name in ("tenant", "priority") if check["slo"].endswith(f"@{name}")), "")
    return f"{figure} ({scope} {check[scope]!r})" if scope in check else figure


def worst_window(check: Json) -> str:
    if not (window := check.get("worst_window")):
        return ""
    start, width = window["start_s"], window["window_s"]
    over = "" if window["met"] else ", past the limit"
    return f"{predicted(window)} in {clock(start)}–{clock(start + width)}{over}"


def slo_rows(checks: list[Json]) -> list[tuple[str, ...]]:
    return [(c["slo"], predicted(c), verdict(c["met"]), worst_window(c)) for c in checks]


def misses(checks: list[Json]) -> str:
    def phrase(check: Json) -> str:
        if "growth_per_s" in check:
            return f"backlog {predicted(check)}"
        unserved = check["value_ms"] is None and "attained" not in check
        return f"{check['slo']} {'by unserved requests' if unserved else f'at {predicted(check)}'}"

    return "; ".join(phrase(check) for check in checks if not check["met"])


def margins(plan: Json) -> str:
    """What the recommended fleet holds against."""
    margin = plan["margins"]
    parts = [
        f"steps {margin['slowdown']:.0%} slower than predicted" if margin["slowdown"] else "",
        f"{margin['headroom']:.0%} more traffic" if margin["headroom"] else "",
        f"{count(margin['spare'], 'replica')} out of service" if margin["spare"] else "",
    ]
    held = " and ".join(", ".join(filter(None, parts)).rsplit(", ", 1))
    return f"Meets the SLO with {held}." if held else "Meets the SLO, with no margin for error."


def gpus_range(plan: Json) -> str:
    low, high = plan["gpus_range"]
    return f"{low:,}" if low == high else f"{low:,} to {high:,}"


def price(fleet: Json) -> str:
    if not fleet["price_per_gpu_hour"]:
        return "no price; give one with --price"
    rate = f"{money(fleet['price_per_gpu_hour'])} per GPU-hour"
    return f"an example price of {rate}; set --price" if fleet["price_is_example"] else rate


def decision(plan: Json) -> list[Fact]:
    """What stands beside the recommendation: the least that would do, the doubt and the cost."""
    fleet, least, fewer = plan["recommended"], plan["minimum"], plan["one_fewer"]
    minimum = f"{size(least)}: {layout(least)}, {limits(least)}."
    if fewer:
        outcome = "also meets it" if fewer["met"] else f"misses ({misses(fewer['slo'])})"
        minimum += f" One replica fewer {outcome}."
    band = least["predicted"]["profile"]["band"]
    spread = f"{gpus_range(plan)} × {least['gpu_label']} over the ±{band:.0%} error of step costs"
    if least["predicted"]["profile"]["time_outside_range"] > 0.01:
        spread += ", widened for steps larger than any measured"
    cost = price(fleet)
    if fleet["cost_per_month"]:
        cost = (
            f"{money(fleet['cost_per_month'])} a month, {money(fleet['cost_per_million_tokens'])} "
            f"per million tokens in and out, at {cost}"
        )
    return [
        ("Minimum", minimum),
        ("Range", spread if band else f"none: {UNKNOWN_ERROR}"),
        ("Cost", cost),
    ]


def stress_results(plan: Json) -> list[Fact]:
    facts = [("Breaks at", _breaks(plan)), ("Losing a replica", _loss(plan))]
    grown = (f"{row['gpus'] or 'no number of'} at {row['load']:g}×" for row in plan["growth"])
    growth = f"{', '.join(grown)} the traffic, same settings and margins"
    facts.append(("GPUs for growth", growth if plan["traffic"]["span_s"] else NO_RATE))
    if plan["schedule"]:
        facts.append(("Autoscaling", autoscaling(plan["schedule"])))
    if plan["current"]:
        facts.insert(0, ("Today", today(plan["current"])))
    return facts


def basis(plan: Json) -> Fact:
    return "Step costs", step_costs(plan["profile"])


def _breaks(plan: Json) -> str:
    if not plan["traffic"]["span_s"]:
        return NO_RATE
    if not (breaks := plan["breaks"]):
        return f"not found: it holds even at {plan['holds_to_load']:g}× the traffic"
    first = "the backlog grows" if breaks["first"] == "backlog" else f"{breaks['first']} is missed"
    return f"{breaks['load']:g}× the traffic, where {first}. {breaks.get('sentence') or ''}".strip()


def _loss(plan: Json) -> str:
    loss = plan["replica_loss"]
    if plan["recommended"]["replicas"] == 1:
        return "stops the service, since there is only one. --spare 1 adds another."
    when = f"at the peak ({clock(round(loss['at_s']))})"
    if loss["met"]:
        windows = (check["worst_window"] for check in loss["slo"])
        worst = misses([w for w in windows if w["start_s"] + w["window_s"] > loss["at_s"]])
        return (
            f"{when} leaves the SLO met{worst and f', though its worst window misses ({worst})'}."
        )
    return f"{when} misses the SLO ({misses(loss['slo'])}). --spare adds replicas for that."


def autoscaling(schedule: Json) -> str:
    needed = [period["replicas"] for period in schedule["periods"] if period["replicas"]]
    each, saving = f"each {duration(schedule['period_s'])}", schedule["saving"]
    if not needed:
        return f"no fleet meets the SLO in {each} taken alone"
    spread = " to ".join(map(str, sorted({min(needed), max(needed)})))
    gain = f"{saving:.0%} fewer GPU-hours than" if saving >= 0.005 else "no saving over"
    text = f"{spread} replicas, resized {each}: {gain} a fixed fleet"
    if unmet := len(schedule["periods"]) - len(needed):
        text += f"; no fleet meets the SLO in {count(unmet, 'period')} taken alone"
    return text


def today(current: Json) -> str:
    fleet = f"{size(current)} ({layout(current)})"
    if current["met"]:
        doubt = "" if current["holds_at_slow_end"] else ", but not at the slow end of the band"
        return f"{fleet} holds{doubt}."
    text = f"{fleet} misses ({misses(current['predicted']['slo'])})."
    if not (fix := current["fix"]):
        return f"{text} Flags alone do not fix it."
    others = changes(fix, current)
    return f"{text} Flags alone fix it: {layout(fix)}, {limits(fix)}{others and f', {others}'}."


def changes(fleet: Json, other: Json) -> str:
    """The settings in which a fleet differs from another, beyond its size and limits."""
    return ", ".join(
        f"{name.replace('_', '-')} {value}"
        for name, value in fleet["settings"].items()
        if name not in SIZE_AND_LIMITS and value != other["settings"].get(name, other.get(name))
    )


def family(fleet: Json, among: list[Json]) -> str:
    """What tells a fleet apart from the others, besides its size and limits."""
    settings = fleet["settings"]
    varied = [
        name
        for name in dict.fromkeys(name for other in among for name in other["settings"])
        if name not in (*SIZE_AND_LIMITS, "max_model_len")
        and len({other["settings"].get(name) for other in among}) > 1
    ]
    words = [f"{name.replace('_', '-')} {settings[name]}" for name in varied if name in settings]
    gpu = [fleet["gpu_label"]] if len({other["gpu"] for other in among}) > 1 else []
    return ", ".join([*gpu, f"TP {fleet['tp']}", *words])


def runners_up(plan: Json) -> list[Fact]:
    """The cheapest fleet of each other GPU type, scheduler or router that was searched."""

    def kind(fleet: Json) -> tuple[Any, ...]:
        return fleet["gpu"], fleet["scheduler"], fleet["router"], bool(fleet["prefill_replicas"])

    least, best = plan["minimum"], dict[tuple[Any, ...], Json]()
    for fleet in sorted(plan["candidates"], key=lambda fleet: not fleet["met"]):
        best.setdefault(kind(fleet), fleet)
    facts, chosen = [], (kind(least), kind(plan["recommended"]))
    for fleet in (fleet for key, fleet in best.items() if key not in chosen):
        others = [fleet[name] for name in ("scheduler", "router") if fleet[name] != least[name]]
        cost = fleet["cost_per_month"] and f"{money(fleet['cost_per_month'])} a month"
        if cost and least["cost_per_month"]:  # the recommended fleet's would include margins
            cost += f" against the minimum's {money(least['cost_per_month'])}"
        text = ", ".join(filter(None, (layout(fleet), *others, cost)))
        facts.append(
            ("Runner-up", f"{size(fleet)} with no margin: {text}. {candidate_outcome(fleet)}.")
        )
    return facts


def candidate_outcome(candidate: Json) -> str:
    """Why a candidate won or lost."""
    return {
        "recommended": "Recommended",
        "minimum": "The minimum",
        "misses": f"Misses: {misses(candidate['slo'])}",
        "less headroom": "Meets it, but takes no more extra traffic than the minimum",
        "costs more": "Meets it, but costs more than the minimum",
    }[candidate["role"]]


def made(plan: Json) -> str:
    return f"{plan['created'][:16].replace('T', ' ')} UTC"


def overview(plan: Json) -> list[Fact]:
    """The figures by which plans are compared."""
    fleet, traffic = plan["recommended"], plan["traffic"]
    checks = fleet["predicted"]["slo"]
    return [
        ("Made", made(plan)),
        ("Model", fleet["model"] or "–"),
        ("Traffic", f"{count(traffic['requests'], 'request')} in {duration(traffic['span_s'])}"),
        ("Recommended", size(fleet)),
        ("Layout", f"{layout(fleet)}, {fleet['scheduler']}, {fleet['router']}"),
        ("Limits", limits(fleet)),
        ("Minimum", size(plan["minimum"])),
        ("Range", gpus_range(plan)),
        ("Cost a month", money(fleet["cost_per_month"])),
        ("Price", price(fleet)),
        ("Per million tokens", money(fleet["cost_per_million_tokens"])),
        ("Holds to", f"{plan['holds_to_load']:g}× the traffic" if traffic["span_s"] else "–"),
        basis(plan),
        *((check["slo"], predicted(check)) for check in checks),
    ]


def comparison(plans: Sequence[Json]) -> list[tuple[str, ...]]:
    """A row for each figure, and a column for each plan."""
    columns = [dict(overview(plan)) for plan in plans]
    labels = dict.fromkeys(label for column in columns for label in column)
    return [(label, *(column.get(label, "–") for column in columns)) for label in labels]
