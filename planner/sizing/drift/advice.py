"""The one thing to do after a check."""

from planner.sizing.drift.results import Action, NextStep, PlanCheck
from planner.sizing.trial import Trial

SPARE_ENOUGH = 0.8  # a fleet is worth shrinking if this share of it would do


def next_step(found: PlanCheck, needed: Trial | None, may_shrink: bool) -> NextStep:
    """`needed` keeps the plan's margins, at the measured step costs.

    A fleet that was planned for growth is not told to shrink.
    """
    action, sentence = _action(found, needed, may_shrink)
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
    size = f"{needed.replicas:,} ({needed.gpus:,} GPUs)"
    if needed.replicas > planned:
        why = "still meets the SLO, but not with the plan's margins" if found["met"] else "misses"
        return "add replicas", f"The fleet {why}. Raise its replicas from {planned:,} to {size}."
    if "measured" in found["missed"] and costs and costs["replicas"] < planned:
        return "add replicas", (
            f"Only {costs['replicas']:,} of the plan's {planned:,} replicas were serving, and they "
            "missed the SLO. Run them all."
        )
    if "measured" in found["missed"]:
        hidden = "bursts shorter than a scrape, " if bursts else ""
        return "investigate", (
            "The servers missed the SLO, and neither the traffic nor the step costs explain it. "
            f"Look for {hidden}uneven routing, restarts, and delay ahead of the engine."
        )
    if found["missed"]:  # a router can deal some traffic better to fewer replicas
        return "plan again", "The fleet misses, though fewer replicas do not. Add --search router."
    safe = not bursts or (bursts["gpus"] is not None and bursts["gpus"] <= needed.gpus)
    if may_shrink and safe and needed.replicas <= SPARE_ENOUGH * planned:
        return "remove replicas", (
            f"If this trace holds your peak, replicas can go from {planned:,} to {size} and keep "
            "the plan's margins."
        )
    return "keep", "Keep the fleet as it is."
