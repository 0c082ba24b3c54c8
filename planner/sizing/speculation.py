"""Where speculative decoding pays: the recommended fleet with drafts and without, under load.

Verifying drafts uses arithmetic that a small batch leaves idle, and that a large one needs. With
experts it can also lose in a small batch, where each draft wakes experts of its own.
"""

import math
from collections.abc import Callable
from dataclasses import replace
from functools import cache

from planner.cost.select import Costs
from planner.engines import capacity
from planner.errors import InputError
from planner.metrics.buckets import as_sent
from planner.metrics.samples import samples
from planner.replay import Replay
from planner.sizing.bounds import clients_wait
from planner.sizing.design import Design, design_of
from planner.sizing.drafts import METHOD, with_drafts
from planner.sizing.fleets import FleetDescriber
from planner.sizing.promises import each_and_all, with_spares
from planner.sizing.results.speculation import Decoding, Speculation, SpeculationPoint
from planner.sizing.search import Search
from planner.sizing.trial import Trial

SHARES = (0.125, 0.25, 0.5, 0.75, 1, 1.5, 2)  # of the most traffic that either fleet holds
PRECISION = 1.05  # of the load at which the two change places


def assess_speculation(
    search: Search, recommended: Trial, robust: Trial, describer: FleetDescriber, costs: Costs
) -> Speculation | None:
    """`robust` is `recommended` without its spares, under the conditions that it was sized for."""
    trace, designs = describer.trace, _designs(search, recommended, describer, costs)
    has_rate = trace.span_s or clients_wait(trace, recommended.deployment)
    if not (designs and has_rate and (trace.output_tokens > 1).any()):
        return None
    fleets = {name: Trial(design, recommended.replicas) for name, design in designs.items()}
    holds = {name: search.load_limits(fleet)[0] for name, fleet in fleets.items()}

    @cache
    def at(load: float) -> SpeculationPoint:
        drafts, plain = (
            describer.replay(fleets[name].loaded(load)) for name in ("drafts", "plain")
        )
        sent = as_sent(drafts)
        return {
            "load": load,
            "requests_per_s": len(sent) / sent.span_s if sent.span_s else 0.0,
            "drafts": _decoding(drafts),
            "plain": _decoding(plain),
        }

    drafted, plain = holds["drafts"] or 0, holds["plain"] or 0
    ceiling = drafted if plain > PRECISION * drafted else math.inf

    def pays(load: float) -> bool:
        own, other = (
            each["tpot_ms"] or math.inf for each in (at(load)["drafts"], at(load)["plain"])
        )
        return own < other and load <= ceiling

    tried = (_rounded(share * (max(drafted, plain) or 1)) for share in SHARES)
    loads = sorted({1.0, *(load for load in tried if not 1 / PRECISION < load < PRECISION)})
    paying = [index for index, load in enumerate(loads) if pays(load)]
    starts = stops = None
    if paying and paying[0] > 0:
        starts = at(_change(pays, loads[paying[0] - 1], loads[paying[0]]))
    if paying and paying[-1] < len(loads) - 1:
        stops = at(_change(pays, loads[paying[-1]], loads[paying[-1] + 1]))
    loads = sorted({*loads, *(point["load"] for point in (starts, stops) if point)})
    deployment, spare = designs["drafts"].deployment, describer.question.spare
    return {
        "num_speculative_tokens": deployment.num_speculative_tokens,
        "acceptance_length": deployment.acceptance_length or 1,
        "method": deployment.draft_method or "",
        "pays": "never" if not paying else "throughout" if all(map(pays, loads)) else "in part",
        "starts_paying": starts,
        "stops_paying": stops,
        "holds_to_load": holds,
        "gpus": {name: _gpus(search, design, robust, spare) for name, design in designs.items()},
        "curve": [at(load) for load in loads],
    }


def _designs(
    search: Search, recommended: Trial, describer: FleetDescriber, costs: Costs
) -> dict[str, Design]:
    """If the search had drafts and chose none, those are the first that it had."""
    own = recommended.design
    drafted = next((d for d in (own, *search.designs) if d.deployment.num_speculative_tokens), None)
    if not drafted:
        return {}
    drafts = 0 if drafted is own else drafted.deployment.num_speculative_tokens
    lengths = {drafts: drafted.deployment.acceptance_length or 1} if drafts else {}
    settings = {**own.flags(recommended.replicas), METHOD: drafted.settings.get(METHOD)}
    try:
        other = design_of(with_drafts(settings, drafts, lengths), describer.question, costs)
        if capacity(other.deployment).refusals:
            return {}
    except InputError:  # this engine or layout cannot draft
        return {}
    return {"drafts": own, "plain": other} if drafted is own else {"drafts": other, "plain": own}


def _decoding(result: Replay) -> Decoding:
    totals = result.measured.totals
    return {
        "tpot_ms": samples(result, "tpot").served().statistic(None),
        "batch_size": totals.sequence_time / max(1.0, totals.busy_time),
    }


def _change(pays: Callable[[float], bool], low: float, high: float) -> float:
    """The lightest load found at which the verdict is no longer that at `low`."""
    while high / low > PRECISION:
        middle = _rounded(math.sqrt(low * high))
        low, high = (middle, high) if pays(middle) == pays(low) else (low, middle)
    return high


def _rounded(load: float) -> float:
    return float(f"{load:.3g}")


def _gpus(search: Search, design: Design, robust: Trial, spare: int) -> int | None:
    fewest = search.fewest(replace(robust, design=design))
    found = with_spares(search, fewest, spare, each_and_all(robust.conditions)) if fewest else None
    return found.gpus if found else None
