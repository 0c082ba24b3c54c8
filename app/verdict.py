"""The top of the What-if page: each objective, cost and headroom, against a baseline's."""

from app.ui import Tile
from planner.report import findings, wording
from planner.report.findings import Json
from planner.sizing.whatif import LIGHTER_LOADS


def tiles(fleet: Json, room: Json | None, before: Json | None, had: Json | None) -> list[Tile]:
    """`room` is the fleet's margins, once they are known, and `had` the baseline's."""
    earlier = {check["slo"]: check for check in before["predicted"]["slo"]} if before else {}
    checks = [_check(check, earlier.get(check["slo"])) for check in fleet["predicted"]["slo"]]
    return [*checks, _cost(fleet, before), _headroom(room, had)]


def _check(check: Json, before: Json | None) -> Tile:
    if growth := check.get("growth_per_s"):
        return Tile("Backlog", f"+{growth:.3g} / s", "requests pile up without end", met=False)
    note, change = f"worst window: {findings.worst_window(check)}", ""
    if before:
        change = _change(check["value_ms"], before["value_ms"], findings.predicted(before))
    return Tile(check["slo"], findings.predicted(check), note, change, check["met"])


def _cost(fleet: Json, before: Json | None) -> Tile:
    cost, change = fleet["cost_per_month"], ""
    if before:
        change = _change(cost, before["cost_per_month"], findings.money(before["cost_per_month"]))
    return Tile("Cost a month", findings.money(cost), findings.price(fleet), change)


def _headroom(room: Json | None, had: Json | None) -> Tile:
    if not room:
        return Tile("Headroom", "…", "replaying other loads")
    holds = room["holds_to_load"]
    if holds is None:
        note = f"misses even at {LIGHTER_LOADS[-1]:.0%} of this traffic"
    elif room["breaks_at_load"] is None:
        note = f"holds even at {holds:g}× this traffic"
    else:
        note = f"meets the SLO up to {holds:g}× this traffic"
    return Tile("Headroom", _extra(room), note, f"was {_extra(had)}" if had else "")


def _extra(room: Json) -> str:
    if (holds := room["holds_to_load"]) is None:
        return "none"
    return f"{'' if room['breaks_at_load'] else 'over '}{holds - 1:+,.0%}".replace("-", "−")


def _change(now: float | None, before: float | None, shown: str) -> str:
    if not (now and before):
        return f"was {shown}"
    if abs(change := now / before - 1) < 0.005:
        return "as in the baseline"
    return f"{'▲' if change > 0 else '▼'} {abs(change):,.0%} from {shown}"


def binding(fleet: Json) -> str:
    """What binds. If an objective is missed, it is said of the latency that misses."""
    if not (causes := fleet["attribution"]):
        return "No request could be served."
    missed = [check["slo"] for check in fleet["predicted"]["slo"] if not check["met"]]
    if missed and "." in missed[0].partition("=")[0] and "%" not in missed[0]:
        causes = causes["ttft" if missed[0].startswith("ttft") else "e2e"]
    return str(causes["sentence"])


def basis(fleet: Json, room: Json | None) -> str:
    """Where the figures came from, and whether the error of step costs could turn the verdict."""
    profile = fleet["predicted"]["profile"]
    text = f"Predicted by simulation. Step costs {wording.step_costs(profile)}."
    if not room or room["steady"] is None:
        return text
    steps = f"if steps are {profile['band']:.0%} {'slower' if fleet['met'] else 'faster'}"
    if room["steady"]:
        return f"{text} The verdict is the same {steps}."
    return f"{text} A close call: the SLO is {'missed' if fleet['met'] else 'met'} {steps}."
