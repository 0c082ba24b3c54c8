"""What a buyer signs for: one count, its cost, how it adds up, how sure it is and its basis."""

import math
from collections.abc import Iterator

from planner.metrics.results import SloRow, objective_of
from planner.report import autoscaling, findings
from planner.report.findings import Fact, clock, duration, money
from planner.report.wording import SOURCES, Row, count
from planner.sizing.results.fleets import split_of
from planner.sizing.results.plan import CapacityPlan
from planner.sizing.results.sampling import Sampling

SUM_HEADER = ("GPUs", "Why")
LIMITED = {
    "ttft": "a first token within {}",
    "tpot": "{} a token after the first",
    "e2e": "a whole answer within {}",
}
HOPELESS = 100  # times as much log


def cost(plan: CapacityPlan) -> str:
    fleet = plan["recommended"]
    if not fleet["cost_per_month"]:
        return findings.price(fleet)
    return (
        f"{money(fleet['cost_per_month'])} a month, {money(fleet['cost_per_million_tokens'])} "
        f"per million tokens {findings.cost_basis(fleet)}, at {findings.price(fleet)}"
    )


def adding_up(plan: CapacityPlan) -> list[Row]:
    """From the minimum to the count to buy, in rows that sum to it."""
    fleet, least, margins = plan["recommended"], plan["minimum"], plan["margins"]
    spares = margins["spare"] * split_of(fleet).gpus
    rest, reasons = fleet["gpus"] - spares - least["gpus"], []
    if margins["slowdown"]:
        reasons.append(f"in case GPUs are {margins['slowdown']:.0%} slower than predicted")
    if margins["headroom"]:
        reasons.append(f"for {margins['headroom']:.0%} more traffic")
    slower, same_gpu = plan["gpus_range"][1] - least["gpus"], fleet["gpu"] == least["gpu"]
    measured_apart = math.isclose(plan.get("range_slowdown", margins["band"]), margins["slowdown"])
    if len(reasons) == 2 and same_gpu and measured_apart and slower <= rest:
        added = [(slower, reasons[0]), (rest - slower, reasons[1])]
    elif not same_gpu:
        reasons.append(f"as {fleet['gpu_label']}, which costs less with these margins")
        added = [(rest, ", and ".join(reasons))]
    elif reasons or rest:
        added = [(rest, ", and ".join(reasons) or "for a fleet that holds with and without spares")]
    else:
        added = []
    if spares:
        added.append((spares, f"to run with {findings.replicas(fleet, margins['spare'])} down"))
    first = "the minimum" if same_gpu else f"the minimum, in {least['gpu_label']}"
    first = (
        "as given by --replicas" if _held_high(plan) else f"{first}: meets the SLO with no margin"
    )
    return [
        (f"{least['gpus']:,}", first),
        *((f"{n:+,}", why if n else f"needed {why}") for n, why in added),
        (f"= {fleet['gpus']:,}", "to buy"),
    ]


def range_of_need(plan: CapacityPlan) -> str:
    """The one range, and where the count to buy stands in it."""
    fleet, least, sampling = plan["recommended"], plan["minimum"], plan.get("sampling")
    low, high = findings.overall_range(plan)
    span = f"at most {high:,}" if _held_high(plan) else findings.span([low, high])
    span += f" × {least['gpu_label']}"
    text = f"The true minimum is likely {span}{', or more' if _open_ended(sampling) else ''}."
    bought, margins = f"{fleet['gpus']:,}", plan["margins"]
    if sampling and not (sampling["recommended_covers"] and sampling["bounded"]):
        return f"{text} Buying {bought} may miss the SLO on another sample of this traffic."
    if fleet["gpu"] != least["gpu"]:
        return text
    if high > fleet["gpus"]:
        return f"{text} Buying {bought} falls short if slow GPUs and a worse sample come together."
    uses = high > plan["gpus_range"][1] and (margins["headroom"] or margins["spare"])
    return f"{text} Buying {bought} covers that{', by drawing on its margins' if uses else ''}."


def _held_high(plan: CapacityPlan) -> bool:
    """Whether the size was given, and is more than the SLO needs."""
    return bool(plan["one_fewer"] and plan["one_fewer"]["met"])


def _open_ended(sampling: Sampling | None) -> bool:
    return bool(sampling and not sampling["bounded"])


def sources(plan: CapacityPlan) -> list[Fact]:
    """The range's two sources, and what would narrow the second."""
    profile, sampling = plan["minimum"]["predicted"]["profile"], plan.get("sampling")
    steps = f"{findings.span(plan['gpus_range'])} {findings.range_basis(plan)}"
    if profile["time_outside_range"] > 0.01:
        steps += ", widened for steps larger than any measured"
    facts = [
        ("From GPU speed", steps if profile["band"] else f"left out: {findings.UNKNOWN_ERROR}")
    ]
    if not (sampling and sampling["measured"]):
        why = "its requests come at too few moments" if sampling else "the plan predates it"
        return [*facts, ("From the traffic", f"left out: {why}")]
    traffic = findings.span(plan["gpus_range_traffic"]) + " or more" * _open_ended(sampling)
    traffic += " on another sample of it"
    if plan.get("unseen_bursts"):
        traffic += ", with the bursts that metrics may hide"
    return [*facts, ("From the traffic", traffic), *_narrowing(plan, sampling)]


def _narrowing(plan: CapacityPlan, sampling: Sampling) -> Iterator[Fact]:
    if stretch := sampling["deciding_stretch"]:
        digits = 0 if stretch["end_s"] - stretch["start_s"] >= 5 else 3
        start, end = (clock(round(at, digits)) for at in (stretch["start_s"], stretch["end_s"]))
        yield (
            "Decided by",
            f"{start}–{end} of the trace. Without its {count(stretch['requests'], 'request')}, "
            f"the minimum would be {stretch['gpus_without']:,}.",
        )
    times = sampling["log_multiple"]
    if plan.get("unseen_bursts") and len(set(plan["gpus_range_traffic"])) > 1:
        yield "To settle it", "size on a request log of the busiest hour."
    elif sampling["bounded"] and times > 1:
        yield "To settle it", f"size on at least {min(times, HOPELESS)} times as much log."
    elif sampling["bounded"] and sampling["recommended_covers"]:
        yield "More log", "of this kind would change little."
    elif sampling["bounded"]:
        yield "To settle it", "add headroom. A longer log may not narrow a range this small."


def basis(plan: CapacityPlan) -> list[Fact]:
    """What it rests on, but for its guesses."""
    fleet, traffic, profile = plan["recommended"], plan["traffic"], plan["profile"]
    sample = f"{count(traffic['requests'], 'request')} in {duration(traffic['span_s'])}"
    rows = fleet["predicted"]["slo"]
    slo = "; ".join(f"{_in_words(row)} (predicted {findings.predicted(row)})" for row in rows)
    if missed := [w for row in rows if (w := row.get("worst_window")) and not w["met"]]:
        width = duration(missed[0]["window_s"])
        slo += (
            f". That is over the whole trace: its worst {width} is past a limit, which "
            "--slo-window would size for"
        )
    speed = SOURCES.get(profile["source"], "as given by --step-cost")
    return [
        ("Traffic", f"{sample}, taken to be like the traffic to come."),
        ("SLO", f"{slo}."),
        ("GPU speed", f"{speed}. Every latency is simulated."),
    ]


def _in_words(row: SloRow) -> str:
    """The usual objectives, for a reader who does not know their short forms."""
    objective = objective_of(row)
    if objective.attainment or objective.scope or objective.metric not in LIMITED:
        return row["slo"]
    share = (
        "on average"
        if objective.percentile is None
        else f"for {objective.percentile:g}% of requests"
    )
    every = f" in every {duration(objective.window_s)}" if objective.window_s else ""
    return f"{LIMITED[objective.metric].format(f'{objective.limit_ms:,.10g} ms')} {share}{every}"


def renting(plan: CapacityPlan) -> list[Fact]:
    """An autoscaled fleet, against the count to buy and no other."""
    if not ((found := plan.get("autoscaling")) and autoscaling.rule_to_run(plan)):
        return []
    fleet = plan["recommended"]
    change = found["replica_count"]["mean"] / fleet["replicas"] - 1
    text = f"on {abs(change):.0%} {'more' if change > 0 else 'fewer'} replica-hours than this fleet"
    # With a reserved price, the two costs would not be at the same rates.
    if found["cost_per_month"] and found["reserved_replicas"] is None:
        text += f", for {money(found['cost_per_month'])} a month"
    every = f"every {duration(found['window_s'])}"
    return [("Or autoscale", f"to meet the SLO in {every}, {text}. The details are below.")]
