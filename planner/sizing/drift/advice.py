"""The one thing to do after a check."""

from dataclasses import replace

from planner.sizing.drift.results import Action, NextStep, PlanCheck
from planner.sizing.drift.rule import PlannedRule
from planner.sizing.trial import Trial

SPARE_ENOUGH = 0.8  # a fleet is worth shrinking if this share of it would do


def next_step(found: PlanCheck, needed: Trial | None, may_shrink: bool) -> NextStep:
    """`needed` keeps the plan's margins, at the measured step costs.

    A fleet that was planned for growth is not told to shrink.
    """
    return _step(found, *_action(found, needed, may_shrink), needed)


def next_step_of_rule(found: PlanCheck, planned: PlannedRule, careful: Trial) -> NextStep:
    """`careful` is the fixed fleet under the plan's margins, at the measured step costs."""
    most = replace(careful, replicas=planned.rule.max)
    if "predicted" not in found["missed"] and planned.holds(careful):
        if found["met"]:
            return _step(found, "keep", "Keep the scaling rule as it is.", most)
        return _step(found, "investigate", _unexplained(found, "slow starts, "), most)
    why = "still meets the SLO, but not with the plan's margins" if found["met"] else "misses"
    needed = planned.search.fewest(careful)
    if needed and needed.replicas > most.replicas and planned.holds(careful, needed.replicas):
        raised = f"Raise its max from {most.replicas:,} to {_size(needed)}."
        return _step(found, "add replicas", f"The scaling rule {why}. {raised}", needed)
    again = "Run `servecast plan --search autoscale` on this trace, for a new rule."
    return _step(found, "plan again", f"The scaling rule {why}. {again}", None)


def _step(found: PlanCheck, action: Action, sentence: str, needed: Trial | None) -> NextStep:
    if (costs := found["step_costs"]) and not costs["within_band"]:
        sentence += (
            " Step costs are outside their error band: check that the servers run the plan's "
            "settings, then measure them with `servecast calibrate endpoint` and plan again."
        )
    return {
        "action": action,
        "replicas": needed.replicas if needed else None,
        "gpus": needed.gpus if needed else None,
        "sentence": sentence,
    }


def _action(found: PlanCheck, needed: Trial | None, may_shrink: bool) -> tuple[Action, str]:
    planned, costs, bursts = found["fleet"]["replicas"], found["step_costs"], found["unseen_bursts"]
    if not needed:
        return "plan again", (
            "No number of these replicas meets the SLO with the plan's margins. Run `servecast "
            "plan` on this trace, which also searches layouts and limits."
        )
    size = _size(needed)
    if needed.replicas > planned:
        why = "still meets the SLO, but not with the plan's margins" if found["met"] else "misses"
        return "add replicas", f"The fleet {why}. Raise its replicas from {planned:,} to {size}."
    if "measured" in found["missed"] and costs and (costs["replicas"] or planned) < planned:
        return "add replicas", (
            f"Only {costs['replicas']:,} of the plan's {planned:,} replicas were serving, and they "
            "missed the SLO. Run them all."
        )
    if "measured" in found["missed"]:
        return "investigate", _unexplained(found)
    if found["missed"]:  # a router can deal some traffic better to fewer replicas
        return "plan again", "The fleet misses, though fewer replicas do not. Add --search router."
    safe = not bursts or (bursts["gpus"] is not None and bursts["gpus"] <= needed.gpus)
    if may_shrink and safe and needed.replicas <= SPARE_ENOUGH * planned:
        return "remove replicas", (
            f"If this trace holds your peak, replicas can go from {planned:,} to {size} and keep "
            "the plan's margins."
        )
    return "keep", "Keep the fleet as it is."


def _size(fleet: Trial) -> str:
    return f"{fleet.replicas:,} ({fleet.gpus:,} GPUs)"


def _unexplained(found: PlanCheck, also: str = "") -> str:
    hidden = "bursts shorter than a scrape, " if found["unseen_bursts"] else ""
    return (
        "The servers missed the SLO, and neither the traffic nor the step costs explain it. "
        f"Look for {also}{hidden}uneven routing, restarts, and delay ahead of the engine."
    )
