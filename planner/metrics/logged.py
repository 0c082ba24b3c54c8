"""Whether the latencies that a log measured contradict a replay."""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from planner.metrics.attribution import LATENCIES
from planner.metrics.measured import FEWEST, compared, logged_ms
from planner.metrics.notices import Code, Notice
from planner.replay import Replay, replay
from planner.replay.idle import apart, one_replica
from planner.simulator.jit import Array
from planner.trace.shape import sample_rows
from planner.trace.trace import Trace

CONTRADICTS = 1.5  # times the prediction, either way; several times its error on served runs
BEYOND_LOAD = 1.3  # times what the replayed fleet's own load adds to an idle replica's time
NEVER_IDLE = 1.15  # times an idle replica's TTFT, even for the fastest requests
QUEUED = 3  # times the replay's spread from fastest to typical, in an overloaded fleet's log
FEWEST_FOR_P99 = 500
FASTEST = 0.5  # the percentile of the requests that met the least traffic
CALIBRATE = "`servecast calibrate refine LOG`, with that fleet's flags, fits step costs to the log."


def contradictions(result: Replay) -> Iterator[Notice]:
    yield from _metrics_differ(result) if result.trace.metered else _differs(result)
    yield from _out_of_reach(result)
    yield from _slower(result)


def _differs(result: Replay) -> Iterator[Notice]:
    """The two distributions, which must agree if the replay is of the fleet that served the log."""
    found = []
    for metric, logged in logged_ms(result.trace).items():
        predicted = result.latency_ms(metric)
        both = _usable(logged, predicted)
        for percentile, fewest in ((50, FEWEST), (99, FEWEST_FOR_P99)):
            if both.sum() >= fewest:
                was, would = (np.percentile(ms[both], percentile) for ms in (logged, predicted))
                if max(was / would, would / was) >= CONTRADICTS:
                    name = f"p{percentile} {LATENCIES[metric]}"
                    found.append(f"{name} was {was:,.1f} ms, not {would:,.1f} ms")
                    break
    if found:
        yield Notice(
            Code.LOG_DIFFERS,
            f"The log's own measured latencies contradict the prediction: {'; '.join(found)}. If "
            "this is the fleet that served it, do not trust these figures.",
            CALIBRATE,
            guess="step costs that the log's own latencies contradict, if this fleet served it",
        )


def _metrics_differ(result: Replay) -> Iterator[Notice]:
    found = [
        f"mean {row['metric'].upper()} was {was:,.1f} ms, not {would:,.1f} ms"
        for row in compared(result)
        if max((was := row["measured_ms"]) / (would := row["predicted_ms"]), would / was)
        >= CONTRADICTS
    ]
    if found:
        yield Notice(
            Code.LOG_DIFFERS,
            f"The servers' own measured latencies contradict the prediction: {'; '.join(found)}. "
            "If this is the fleet that they were measured on, do not trust these figures.",
            "`servecast calibrate endpoint` measures a server's step costs.",
            guess="step costs that the metrics' latencies contradict, if they are of this fleet",
        )


def _out_of_reach(result: Replay) -> Iterator[Notice]:
    """What holds for a log from a fleet of any size.

    Load only slows a request, and barely slows the luckiest. So the fastest requests should take
    little more than on an idle replica, and the typical one cannot take much less.
    """
    timed = result.trace.timed or result.trace
    if timed.ttft_ms is None and timed.e2e_ms is None:
        return
    timed, rows = timed.take(sample_rows(timed)), sample_rows(result.trace)
    idle, also_idle = (_alone(trace, result) for trace in (timed, result.trace.take(rows)))
    slower, faster, busy = [], [], False
    for metric, logged in logged_ms(timed).items():
        was = _ratios(logged, idle.latency_ms(metric))
        would = _ratios(result.latency_ms(metric)[rows], also_idle.latency_ms(metric))
        if min(len(was), len(would)) < FEWEST:
            continue
        fastest, typical = np.percentile(was, (FASTEST, 50))
        # A replay starts and ends on an empty fleet, which a log need not. Decoding shows it most.
        low, usual = np.percentile(would, (FASTEST if metric == "ttft" else 10, 50))
        busy = busy or typical / fastest > QUEUED * usual / low
        if fastest >= max(CONTRADICTS, BEYOND_LOAD * low) and not busy:
            slower.append(f"{fastest:.1f}× the {LATENCIES[metric]}")
        elif typical * CONTRADICTS <= min(1, usual):  # cache hits can put that under 1
            faster.append(f"{typical:.2f}× the {LATENCIES[metric]}")
        elif metric == "ttft" and fastest > NEVER_IDLE:
            busy = True  # so no request decoded as on an idle replica
    if slower:
        text = f"even its fastest requests took {' and '.join(slower)}"
        unless = "Unless slower hardware or an always busier fleet served it, more GPUs are needed."
    elif faster:
        text = f"its typical request took only {' and '.join(faster)}"
        unless = "Unless faster hardware served it, step costs are too high or cache hits unlogged."
    else:
        return
    yield Notice(
        Code.LOG_OUT_OF_REACH,
        f"The log's own measured latencies contradict the prediction: {text} predicted for an "
        f"idle replica. {unless}",
        f"Replay the fleet that served it to tell. {CALIBRATE}",
        guess="step costs that the log's own latencies contradict",
    )


def _slower(result: Replay) -> Iterator[Notice]:
    """A busier fleet would explain it, but only a replay of that fleet can show that it does."""
    ratios = [
        np.median(each)
        for metric, logged in logged_ms(result.trace).items()
        if len(each := _ratios(logged, result.latency_ms(metric))) >= FEWEST
    ]
    if min(ratios, default=0) >= CONTRADICTS:
        yield Notice(
            Code.LOG_SLOWER,
            f"The log's own measured latencies are typically {min(ratios):.1f}× those predicted "
            "here, or more. Either a busier fleet served it, or step costs are too low.",
            f"Describe that fleet with --current to tell. {CALIBRATE}",
        )


def _alone(trace: Trace, like: Replay) -> Replay:
    """Each request by itself, with no cache hit."""
    return replay(apart(replace(trace, prefixes=None)), one_replica(like.deployment), like.cost)


def _ratios(ms: Array, against_ms: Array) -> Array:
    both = _usable(ms, against_ms)
    return ms[both] / against_ms[both]


def _usable(first: Array, second: Array) -> Array:
    return np.isfinite(first + second) & (first > 0) & (second > 0)
