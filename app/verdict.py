"""The top of the What-if page: each objective, cost and headroom, against a baseline's."""

from app.ui import Tile
from planner.metrics.results import SloRow
from planner.report import findings, wording
from planner.sizing.results.whatif import ExaminedFleet, Headroom
from planner.sizing.search import LIGHTER_LOADS

USELESS_BAND = 0.5


def tiles(
    fleet: ExaminedFleet,
    headroom: Headroom | None,
    before: ExaminedFleet | None,
    headroom_before: Headroom | None,
    pending: str,
) -> list[Tile]:
    """`headroom` is None until the headroom is known, and `pending` then says why."""
    earlier = {check["slo"]: check for check in before["predicted"]["slo"]} if before else {}
    checks = [_check(check, earlier.get(check["slo"])) for check in fleet["predicted"]["slo"]]
    margin = _headroom(headroom, headroom_before) if headroom else Tile("Headroom", "…", pending)
    return [*checks, *_given_up(fleet, before), _cost(fleet, before), margin]


def _given_up(fleet: ExaminedFleet, before: ExaminedFleet | None) -> list[Tile]:
    def share(of: ExaminedFleet | None) -> float | None:
        sessions = of["predicted"].get("sessions") if of else None
        return sessions["throughput_given_up"] if sessions else None

    if (now := share(fleet)) is None:
        return []
    change = "" if (earlier := share(before)) is None else f"was {earlier:.1%}"
    return [Tile("Throughput given up", f"{now:.1%}", "by sessions, against an idle fleet", change)]


def _check(check: SloRow, before: SloRow | None) -> Tile:
    if growth := check.get("growth_per_s"):
        return Tile("Backlog", f"+{growth:.3g} / s", "requests pile up without end", met=False)
    note, change = f"worst window: {findings.worst_window(check)}", ""
    if before:
        now, earlier = (each.get("slowdown", each["value_ms"]) for each in (check, before))
        change = _change(now, earlier, findings.predicted(before))
    return Tile(check["slo"], findings.predicted(check), note, change, check["met"])


def _cost(fleet: ExaminedFleet, before: ExaminedFleet | None) -> Tile:
    cost, change = fleet["cost_per_month"], ""
    if before:
        change = _change(cost, before["cost_per_month"], findings.money(before["cost_per_month"]))
    note = findings.price(fleet)
    if (reserved := fleet["reserved_replicas"]) is not None:
        note = f"{wording.count(reserved, 'replica')} reserved, any others at {note}"
    return Tile("Cost a month", findings.money(cost), note, change)


def _headroom(headroom: Headroom, headroom_before: Headroom | None) -> Tile:
    holds = headroom["holds_to_load"]
    if holds is None:
        note = f"misses even at {LIGHTER_LOADS[-1]:.0%} of this traffic"
    elif headroom["breaks_at_load"] is None:
        note = f"holds even at {holds:g}× this traffic"
    elif sessions := headroom["active_sessions"]:
        note = f"meets the SLO up to {wording.count(sessions, 'active session')}"
    else:
        note = f"meets the SLO up to {holds:g}× this traffic"
    return Tile(
        "Headroom",
        _extra(headroom),
        note,
        f"was {_extra(headroom_before)}" if headroom_before else "",
    )


def _extra(headroom: Headroom) -> str:
    if (holds := headroom["holds_to_load"]) is None:
        return "none"
    return f"{'' if headroom['breaks_at_load'] else 'over '}{holds - 1:+,.0%}".replace("-", "−")


def _change(now: float | None, before: float | None, shown: str) -> str:
    if not (now and before):
        return f"was {shown}"
    if abs(change := now / before - 1) < 0.005:
        return "as in the baseline"
    return f"{'▲' if change > 0 else '▼'} {abs(change):,.0%} from {shown}"


def basis(fleet: ExaminedFleet, headroom: Headroom | None) -> str:
    """Where the figures came from, and whether the error of step costs could turn the verdict."""
    profile = fleet["predicted"]["profile"]
    text = f"Predicted by simulation. Step costs {wording.step_costs(profile)}."
    if profile["band"] >= USELESS_BAND:
        return f"{text} That error is too wide for the verdict to mean much. Measure again."
    if not headroom or headroom["steady"] is None:
        return text
    steps = f"if steps are {profile['band']:.0%} {'slower' if fleet['met'] else 'faster'}"
    if headroom["steady"]:
        return f"{text} The verdict is the same {steps}."
    return f"{text} A close call: the SLO is {'missed' if fleet['met'] else 'met'} {steps}."
