"""Why the chosen fleet won over the others that were searched."""

from collections.abc import Sequence
from typing import Any

from planner.deployment import flag
from planner.report.findings import (
    SIZE_AND_LIMITS,
    Fact,
    budget,
    changes,
    layout,
    misses,
    money,
    size,
)
from planner.report.wording import Marked, count, plain
from planner.sizing.results.fleets import (
    POOLS,
    Alternative,
    Candidate,
    FleetSpec,
    parallelism,
    prefill_split_of,
    split_of,
)
from planner.sizing.results.plan import CapacityPlan

ALTERNATIVE_HEADER = ("With", "Fleet to buy", "Seqs / tokens", "A month", "Outcome")
_TIES = {
    "less simple": "its layout is harder to run",
    "unpriced": "its GPU has no price",
    "less sure": "its step costs are less sure",
    "less headroom": "it takes no more extra traffic",
}


def family(fleet: FleetSpec, among: Sequence[FleetSpec]) -> str:
    """What tells a fleet apart from the others, besides its size and limits."""
    settings = fleet["settings"]
    varied = [
        name
        for name in dict.fromkeys(name for other in among for name in other["settings"])
        if name not in (*SIZE_AND_LIMITS, "max_model_len")
        and len({other["settings"].get(name) for other in among}) > 1
    ]
    words = [
        f"{name.replace('_', '-')} {plain(settings[name])}" for name in varied if name in settings
    ]
    gpu = [fleet["gpu_label"]] if len({other["gpu"] for other in among}) > 1 else []
    return ", ".join([*gpu, _layouts(fleet), *words])


def _layouts(fleet: FleetSpec) -> str:
    main, prefill = split_of(fleet), prefill_split_of(fleet)
    if prefill and prefill != main:
        return f"{parallelism(main)} after prefill at {parallelism(prefill)}"
    return parallelism(main)


def _kind(fleet: FleetSpec) -> tuple[Any, ...]:
    drafts = fleet["settings"].get("num_speculative_tokens", 0)
    return (
        fleet["gpu"],
        fleet["scheduler"],
        fleet["router"],
        bool(fleet["prefill_replicas"]),
        drafts,
    )


def _passing_first(plan: CapacityPlan) -> list[Candidate]:
    """Those that pass from the cheapest, and then the others from the dearest."""
    fleets = plan["candidates"]
    return [f for f in fleets if f["met"]] + [f for f in reversed(fleets) if not f["met"]]


def runners_up(plan: CapacityPlan) -> list[Fact]:
    """The fleet to buy with each other value that was searched."""
    if "alternatives" not in plan:
        return _minimums(plan)
    facts, spent = [], plan["recommended"]["cost_per_month"]
    for row in (row for row in plan["alternatives"] if not row["chosen"]):
        if not (fleet := row["recommended"]):
            facts.append(("Runner-up", f"None with {_choice(row)}. {row['reason']}"))
            continue
        text = f"{size(fleet)} with {_choice(row)} and the same margins: {layout(fleet)}"
        if fleet["cost_per_month"]:
            text += f", {money(fleet['cost_per_month'])} a month"
            text += f" against {money(spent)}" if spent else ""
        facts.append(("Runner-up", f"{text}."))
    return facts


def _choice(row: Alternative) -> str:
    if row["setting"] == POOLS:
        return "a prefill pool" if row["value"] > 1 else "one pool"
    return f"{row['setting'].replace('_', '-')} {plain(row['value'])}"


def alternative_rows(plan: CapacityPlan) -> list[tuple[str, ...]]:
    rows: list[tuple[str, ...]] = []
    for row in plan.get("alternatives", []):
        if not (fleet := row["recommended"]):
            rows.append((_choice(row), "None", "–", "–", row["reason"] or ""))
            continue
        settings = filter(None, (layout(fleet), changes(fleet, plan["recommended"])))
        rows.append(
            (
                _choice(row),
                f"{size(fleet)}: {', '.join(settings)}",
                f"{fleet['max_num_seqs']} / {budget(fleet)}",
                money(fleet["cost_per_month"]),
                Marked("Recommended", "met")
                if row["chosen"]
                else f"Holds with steps {fleet['slowdown']:.0%} slower"
                if fleet["slowdown"]
                else "Holds",
            )
        )
    return rows


def why_these_limits(plan: CapacityPlan) -> list[Fact]:
    """What each limit that the search changed buys."""
    facts, fleet = [], plan["recommended"]
    for limit in plan.get("changed_limits", []):
        without, holds = limit["gpus_without"], limit["holds_to_load_without"]
        usual = "the listed value nearest the default" if limit["listed"] else "the default"
        other = f"With {usual}, {limit['instead_of']},"
        if not limit["instead_of"]:
            gain = (
                f"is needed. With {usual}, the engine would not start, not take every request, or "
                "have too small a KV cache to rely on."
            )
        elif not without:
            gain = f"is needed. {other} no number of these replicas meets the SLO."
        elif without > fleet["gpus"]:
            saved = count(without - fleet["gpus"], "GPU")
            gain = f"saves {saved}. {other} the same margins take {without:,}."
        elif (holds or 0) >= plan["holds_to_load"]:
            gain = f"buys nothing at this size. {other} the fleet does as well."
        else:
            gain = (
                f"adds headroom. {other} the fleet holds to {holds or 0:g}× the traffic, not "
                f"{plan['holds_to_load']:g}×."
            )
        facts.append(("Why this flag", f"{flag(limit['setting'])} {limit['value']} {gain}"))
    return facts


def _minimums(plan: CapacityPlan) -> list[Fact]:
    """A plan that release 1 saved has only each rival's minimum."""
    least, best = plan["minimum"], dict[tuple[Any, ...], Candidate]()
    for fleet in _passing_first(plan):
        best.setdefault(_kind(fleet), fleet)
    facts, chosen = [], (_kind(least), _kind(plan["recommended"]))
    for fleet in (fleet for key, fleet in best.items() if key not in chosen):
        pairs = (fleet["scheduler"], least["scheduler"]), (fleet["router"], least["router"])
        others = [own for own, minimums in pairs if own != minimums]
        cost = f"{money(fleet['cost_per_month'])} a month" if fleet["cost_per_month"] else ""
        if cost and least["cost_per_month"]:  # the recommended fleet's would include margins
            cost += f" against the minimum's {money(least['cost_per_month'])}"
        text = ", ".join(filter(None, (layout(fleet), *others, cost)))
        facts.append(("Runner-up", f"{size(fleet)} with no margin: {text}. {outcome(fleet)}."))
    return facts


def why_this_layout(plan: CapacityPlan) -> list[Fact]:
    """Nothing, where TP was the only choice."""
    least, fleet = plan["minimum"], plan["recommended"]
    best: dict[str, Candidate] = {}
    for rival in _passing_first(plan):
        if _kind(rival) == _kind(least) and rival["role"] != "recommended":
            best.setdefault(parallelism(split_of(rival)), rival)
    larger, won = plan["search"].get("larger_layouts", []), parallelism(split_of(least))
    splits = [split_of(each) for each in (least, fleet, *best.values())]
    if not larger and all(split.dp * split.ep * split.pp == 1 for split in splits):
        return []
    best.pop(won, None)
    by_verdict: dict[str, list[str]] = {}
    for name, rival in best.items():
        by_verdict.setdefault(_verdict(rival), []).append(name)
    if larger:
        by_verdict["the smallest fleet is larger"] = larger
    engine = least["scheduler"] + (" and a prefill pool" if least["prefill_replicas"] else "")
    parts = [f"With {engine}, {won} meets the SLO on {count(least['gpus'], 'GPU')}."]
    for verdict, names in by_verdict.items():
        parts.append(f"At {' or '.join(sorted(names, key=len))} {verdict}.")
    if best and least["prefill_replicas"]:
        parts.append("Other limits might save those some GPUs, but not enough to win.")
    if split_of(fleet) != split_of(least):
        parts.append(
            f"With the margins, nothing beats the {fleet['gpus']:,} of {fleet['scheduler']} at "
            f"{parallelism(split_of(fleet))}, and no simpler layout matches it."
        )
    return [("Why this layout", " ".join(parts))]


def _verdict(rival: Candidate) -> str:
    if rival["role"] in _TIES:
        return f"as many do, but {_TIES[rival['role']]}"
    if rival["met"]:
        return f"it takes {rival['gpus']:,}"
    return f"{rival['gpus']:,} miss ({misses(rival['slo'])})"


def outcome(candidate: Candidate) -> str:
    """Why a candidate won or lost."""
    return {
        "recommended": Marked("Recommended", "met"),
        "minimum": "The minimum",
        "misses": f"Misses: {misses(candidate['slo'])}",
        "less simple": "Meets it, but the minimum's layout is simpler",
        "unpriced": "Meets it, but has no price to compare",
        "less sure": "Meets it, but the minimum's step costs are surer",
        "less headroom": "Meets it, but takes no more extra traffic than the minimum",
        "costs more": "Meets it, but costs more than the minimum",
    }[candidate["role"]]
