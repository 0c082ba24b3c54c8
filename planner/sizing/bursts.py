"""What the bursts that metrics cannot show could do to a plan."""

from dataclasses import replace

from planner.metrics.guesses import synthesized
from planner.metrics.notices import Notice
from planner.sizing.results.sampling import UnseenBursts
from planner.sizing.search import Search
from planner.sizing.trial import Conditions, Evaluator, Trial
from planner.trace.synthesis import BURSTY, resample
from planner.trace.trace import Trace


def search_of(trace: Trace, like: Search) -> Search:
    """The same question about other traffic, asked one replay at a time."""
    evaluator = Evaluator(trace, like.evaluator.objectives)
    return Search(evaluator, like.designs, lambda each: map(evaluator.run, each), tick=like.tick)


def unseen_bursts(search: Search, minimum: Trial, recommended: Trial) -> UnseenBursts | None:
    """The same requests in bursts within each interval, at the central step cost."""
    trace = search.evaluator.trace
    if not trace.metered:
        return None
    bursty = search_of(resample(trace, burstiness=BURSTY), search)
    needed = bursty.fewest(minimum)
    return {
        "interval_s": trace.metered.intervals.blind_s,
        "burstiness": BURSTY,
        "gpus": max(needed.gpus, minimum.gpus) if needed else None,
        "recommended_holds": bursty.outcome(replace(recommended, conditions=Conditions())).met,
    }


def burst_notices(trace: Trace, found: UnseenBursts | None, minimum_gpus: int) -> list[Notice]:
    if not (found and trace.metered):
        return []
    intervals = trace.metered.intervals
    tail = "" if intervals.has_lengths else " with a longer tail of lengths"
    if found["gpus"] is None:
        effect = f"and{tail} strong ones would miss the SLO on any number of these replicas"
    elif found["gpus"] > minimum_gpus:
        effect = (
            f"and{tail} could raise the minimum from {minimum_gpus:,} GPUs to {found['gpus']:,}"
        )
    else:
        effect = f"but{tail} strong ones left the minimum as it is"
    return [synthesized(intervals, effect)]
