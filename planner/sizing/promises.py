"""A fleet is promised only what it was replayed with.

Passing is not monotone. Round-robin deals a trace of alternating long and short prompts worse to
six replicas than to five, and a batch that waits to fill is slower under less traffic.
"""

from collections.abc import Sequence
from dataclasses import replace

from planner.deployment import MAX_REPLICAS
from planner.errors import InputError
from planner.replay.clients import has_pauses
from planner.sizing.search import Search
from planner.sizing.trial import Conditions, Trial
from planner.trace.trace import Trace

MOST_LOST = 8  # every number of lost replicas up to this is replayed, and then all the spares
CONSECUTIVE = 64  # sizes that are tried one by one, before each is a tenth larger than the last


def each_and_all(margins: Conditions) -> list[Conditions]:
    """Headroom and slower steps together, each alone, and neither."""
    alone = replace(margins, load=1.0), replace(margins, band_position=0.0)
    return list(dict.fromkeys([margins, *alone, Conditions()]))


def check_can_grow(trace: Trace, load: float, clients: int | None) -> None:
    if load > 1 and not (trace.span_s or clients or has_pauses(trace)):
        raise InputError(
            "--headroom plays the trace faster, and its requests all arrive at once. Leave it "
            "out, and add requests with --copies."
        )
    if clients and clients * load > len(trace):
        raise InputError(
            f"{clients * load:,.0f} clients cannot all be busy with the trace's {len(trace):,} "
            "requests. Use a longer trace, or add requests with --copies."
        )


def cases(fleet: Trial, spare: int, conditions: Conditions) -> list[Trial]:
    losses = dict.fromkeys([spare, *range(min(spare, MOST_LOST) + 1)])
    return [Trial(fleet.design, fleet.replicas - lost, conditions) for lost in losses]


def broken_promise(
    search: Search, fleet: Trial, spare: int, promised: Sequence[Conditions]
) -> Trial | None:
    """A case in which the fleet misses, with or without its spares."""
    for conditions in promised:
        for case, outcome in search.run(cases(fleet, spare, conditions)).items():
            if not outcome.met:
                return case
    return None


def with_spares(
    search: Search, sized: Trial, spare: int, promised: Sequence[Conditions]
) -> Trial | None:
    """The smallest fleet, from `sized` and its spares on, that keeps every promise."""
    most = max(sized.replicas, search.sizes(sized.design, sized.conditions)[-1])
    replicas = sized.replicas
    while replicas <= min(most, MAX_REPLICAS - spare):
        fleet = Trial(sized.design, replicas + spare)
        if not broken_promise(search, fleet, spare, promised):
            return fleet
        replicas += 1 if replicas < sized.replicas + CONSECUTIVE else replicas // 10
    return None
