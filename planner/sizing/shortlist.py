"""A scaling rule needs days of traffic, which is too much to replay with every design."""

from dataclasses import replace

from planner.metrics.notices import Code, Notice
from planner.sizing.bounds import clients_wait, heaviest_rows
from planner.sizing.caching import Setups
from planner.sizing.search import Search
from planner.sizing.trial import Conditions, Evaluator, Trial
from planner.sizing.workers import workers
from planner.trace.shape import window
from planner.trace.trace import NS, Trace

LONG = 100_000  # requests
STRETCH = 10_000


def shortlisted(
    search: Search, setups: Setups, cluster: str | None
) -> tuple[Search, Setups, list[Notice]]:
    """The search with only the design that does best at the peak, if the whole trace allows it."""
    trace, question = search.evaluator.trace, setups.question
    few = len(search.designs) * len(setups.all()) == 1
    waits = clients_wait(trace, search.designs[0].deployment)
    if few or waits or len(trace) <= LONG or not question.searches_rules():
        return search, setups, []
    evaluator = Evaluator(_peak(trace), search.evaluator.objectives)
    with workers(evaluator, cluster) as run:
        brief = Search(
            evaluator, search.designs, run, search.by_cost, search.replicas, tick=search.tick
        )
        found = setups.cheapest(brief, Conditions(question.load(), band_position=1.0))
        best = setups.to_run(brief, setups.plainest(brief, found)) if found else None
    if not (best and search.fewest(Trial(best.design, best.replicas))):
        return search, setups, []
    text = (
        f"The layout, limits and router were chosen on the busiest {STRETCH:,} requests. Sizes and "
        "the scaling rule are from the whole trace."
    )
    remedy = "Without --search autoscale, every design is tried on all of it."
    notice = Notice(Code.NOT_SEARCHED, text, remedy, "shortlist")
    return replace(search, designs=[best.design]), Setups(question), [notice]


def _peak(trace: Trace) -> Trace:
    rows = heaviest_rows(trace, STRETCH)
    start_s, end_s = (trace.arrival_ns[[rows.start, rows.stop]] - trace.arrival_ns[0]) / NS
    return window(trace, start_s, end_s + 1e-6)
