"""Every server's series, added up into the fleet's traffic and measured latencies."""

import math
import unicodedata
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np

from planner.errors import InputError
from planner.trace.intervals import Floats, Histogram, Intervals, check_steps
from planner.trace.prometheus import names
from planner.trace.prometheus.counters import FEW, Server, date
from planner.trace.prometheus.replies import RAW, Series
from planner.trace.prometheus.servers import Labels, by_server

FORMAT = "prometheus"
MOST_MISSING = 0.2  # of the range
MOST_APART = 0.1  # two counts of the same requests, which differ by those in flight
PREFILLS_ONLY = 1.01  # output tokens a request
FEWEST_PREFILLS = 0.05  # of the requests that are decoded; a router may let short ones skip it


@dataclass(frozen=True)
class Traffic:
    server: Server
    requests: Floats
    prompt: Histogram
    output: Histogram


def intervals_of(series: Sequence[Series], only_model: str | None) -> tuple[Intervals, list[str]]:
    series, notes = _of_model(series, only_model)
    grouped, repeats = by_server(series)
    notes += repeats
    grid = _grid(grouped)
    servers = [Server(labels, each, grid) for labels, each in grouped.items()]
    served = [found for server in servers if (found := _traffic(server))]
    if not served:
        raise InputError("Its counters count no request in the range. Choose a range with traffic.")
    if prefills := _prefill_pools(served):
        served = [each for each in served if not any(each is other for other in prefills)]
        notes.append(
            f"{len(prefills):,} servers make one token a request at most. They are taken for a "
            "prefill pool, whose requests the others count again: only their cache hits are read, "
            "and no latencies."
        )
    requests = np.sum([each.requests for each in served], axis=0)
    servers = [each.server for each in served]
    latencies, unread = ({}, []) if prefills else _latencies(servers)
    hit_rate, unknown = _hit_rate(prefills or served)
    started = latencies["ttft"].counts.sum(axis=1) if "ttft" in latencies else None
    if started is not None and abs(started.sum() / requests.sum() - 1) > MOST_APART:
        notes += _unfinished(started.sum(), requests.sum())
        started = None
    intervals = Intervals(
        FORMAT,
        servers[0].step_s,
        requests,
        Histogram.total([each.prompt for each in served]),
        Histogram.total([each.output for each in served]),
        hit_rate,
        started,
        latencies,
        _present(servers),
        max(server.scrape_s for server in servers),
    )
    notes += [*_holes(servers, grid), *_events(servers, requests.sum()), *_doubts(intervals)]
    return intervals, [*notes, *unread, *unknown]


def _of_model(series: Sequence[Series], only: str | None) -> tuple[Sequence[Series], list[str]]:
    def folded(name: str) -> str:
        return unicodedata.normalize("NFC", name).casefold()

    models = sorted({each.labels.get(names.MODEL, "") for each in series} - {""})
    listed = ", ".join(repr(name[:80]) for name in models[:8]) + (", …" if models[8:] else "")
    if not only:
        mixed = f"The metrics mix models, all counted as one: {listed}. Choose with --only-model."
        return series, [mixed] if len(models) > 1 else []
    kept = [each for each in series if folded(each.labels.get(names.MODEL, "")) == folded(only)]
    if not kept:
        raise InputError(f"No series is for model {only!r}. It has {listed or 'no model_name'}.")
    return kept, []


def _grid(servers: dict[Labels, list[Series]]) -> Floats:
    """The instants that bound the intervals. A range query's own, if there was only one."""
    times = [each.times for series in servers.values() for each in series]
    longest = max(times, key=len, default=np.empty(0))
    if len(longest) < 2:
        raise InputError(
            "No counter has two samples, so it shows no traffic. Check the query's range and step."
        )
    step = round(float(np.median(np.diff(longest))), 3)
    first, last = min(each[0] for each in times), max(each[-1] for each in times)
    check_steps(step, (last - first) / step, "Query with a step")
    return np.asarray(first + step * np.arange(math.ceil((last - first) / step - 1e-3) + 1))


def _traffic(server: Server) -> Traffic | None:
    """None for a server that was idle."""
    if not any(np.ptp(each.values) or (server.late and each.values[0]) for each in server.series):
        return None
    found = {"prompt": server.histogram(names.PROMPT), "output": server.histogram(names.OUTPUT)}
    counts = [each.counts.sum(axis=1) for each in found.values() if each]
    ended = server.counter(*names.ENDED)
    if (requests := counts[0] if counts else ended) is None:
        raise InputError(
            f"There is no count of requests for {server.name}: it needs vllm:request_success_total "
            f"or sglang:num_requests_total. {RAW}"
        )
    _check_ranges(server)
    totals = [each.sum() for each in (*counts, ended) if each is not None]
    if max(totals) - min(totals) > MOST_APART * max(totals) + FEW:
        raise InputError(
            f"The counters of {server.name} disagree: one has {min(totals):,.0f} requests, another "
            f"{max(totals):,.0f}. Some series are missing. {RAW}"
        )
    if not min(totals[: len(counts) or 1]):
        return None
    lengths = []
    for (side, histogram), name in zip(
        found.items(), (names.PROMPT_TOKENS, names.OUTPUT_TOKENS), strict=True
    ):
        tokens = server.counter(name)
        if tokens is not None and (not histogram or np.isnan(histogram.sums).any()):
            histogram = replace(histogram or Histogram.unbinned(requests, tokens), sums=tokens)
        if not histogram:
            raise InputError(
                f"There is no count of {side} tokens for {server.name}: it needs {name}, or the "
                f"histogram of their lengths. {RAW}"
            )
        lengths.append(histogram)
    return Traffic(server, requests, *lengths)


def _prefill_pools(served: Sequence[Traffic]) -> list[Traffic]:
    """Not a classifier beside the model, nor a pod that has answered only a few probes."""
    by_model: dict[str | None, tuple[list[Traffic], list[Traffic]]] = {}
    for each in served:
        pools = by_model.setdefault(each.server.labels.get(names.MODEL), ([], []))
        pools[bool(each.output.sums.sum() <= PREFILLS_ONLY * each.requests.sum())].append(each)
    found = []
    for decoding, prefilling in by_model.values():
        decoded, prefilled = (sum(t.requests.sum() for t in p) for p in (decoding, prefilling))
        found += prefilling if 0 < FEWEST_PREFILLS * decoded <= prefilled else []
    return found


def _check_ranges(server: Server) -> None:
    """Separate queries must cover the same time, or one's tokens would go to another's requests."""
    timed = (*names.PROMPT, *names.OUTPUT, *names.LATENCIES["ttft"])
    histograms = tuple(f"{name}_" for name in timed)
    counters = (names.PROMPT_TOKENS, names.OUTPUT_TOKENS, *names.ENDED[:2])
    for name in dict.fromkeys(each.name for each in server.series):
        if name.startswith(histograms) or name in counters:
            first, last = server.span(name)
            missed = np.interp(
                [server.first, first, last, server.last], server.times, server.counted
            )
            apart = max(first - server.first, server.last - last)
            if apart > 2 * server.step_s + 60 and (
                missed[0] != missed[1] or missed[2] != missed[3]
            ):
                raise InputError(
                    f"{name} of {server.name} covers only {date(first)} to {date(last)}, of "
                    f"{date(server.first)} to {date(server.last)}. Query all over the same range."
                )


def _latencies(servers: Sequence[Server]) -> tuple[dict[str, Histogram], list[str]]:
    """Those that every server measured, and a note on any that only some did."""
    latencies, partial = {}, []
    for metric, choices in names.LATENCIES.items():
        found = [each for server in servers if (each := server.histogram(choices, unit=1000))]
        if 0 < len(found) < len(servers):
            partial.append(metric.upper())
        elif found and (total := Histogram.total(found)).counts.any():
            latencies[metric] = total
    note = f"Only some servers have a histogram of {' and '.join(partial)}, so that is not read."
    return latencies, [note] if partial else []


def _hit_rate(served: Sequence[Traffic]) -> tuple[Floats | None, list[str]]:
    counted = [found for each in served if (found := _hits(each))]
    if not counted:
        return None, []
    hits, asked, requests = np.sum(counted, axis=0)
    if not asked.any():  # prefix caching was off, which says nothing of what it would hit
        return None, []
    usual = np.full(len(hits), hits.sum() / asked.sum())
    rate = np.divide(hits, asked, out=usual, where=asked > 0).clip(0, 1)
    share = requests.sum() / sum(each.requests.sum() for each in served)
    note = f"Cache hits were counted for {share:.0%} of requests. The rest are taken to hit alike."
    return rate, [note] if share < 0.99 else []


def _hits(traffic: Traffic) -> tuple[Floats, Floats, Floats] | None:
    """Hits, what they are a share of, and requests, in the intervals where hits were counted."""
    server = traffic.server
    for name, of in names.HITS:
        hits, asked = server.counter(name), server.counter(of)
        if hits is not None and asked is not None:
            (first, last), (since, until) = server.span(name), server.span(of)
            first = since if name == names.MADE_ON_FIRST_HIT else max(first, since)
            whole = (server.grid[1:] >= first) & (server.grid[:-1] < min(last, until))
            return hits * whole, asked * whole, traffic.requests * whole
    return None


def _present(servers: Sequence[Server]) -> Floats | None:
    """A pod's data-parallel ranks have series of their own, and so each is a server."""
    if not all(server.address for server in servers):
        return None
    return np.asarray(np.sum([server.is_up() for server in servers], 0), float)


def _holes(servers: Sequence[Server], grid: Floats) -> Iterator[str]:
    times = np.unique(np.concatenate([server.times for server in servers]))
    gaps, step = np.diff(times), servers[0].step_s
    if (missing := gaps[gaps > 2.5 * step].sum()) > 0:
        at = int(gaps.argmax())
        text = (
            f"No server has samples for {missing / 60:,.1f} of {np.ptp(grid) / 60:,.1f} minutes, "
            f"the longest from {date(times[at])} to {date(times[at + 1])}."
        )
        if missing > MOST_MISSING * np.ptp(grid):
            raise InputError(f"{text} Use a range that Prometheus has whole.")
        yield f"{text} What the counters gained meanwhile is spread evenly, which hides any peak."
    elif count := sum((np.diff(server.times) > 2.5 * step).any() for server in servers):
        yield f"{count:,} servers miss some samples. What they served meanwhile is spread evenly."


def _events(servers: Sequence[Server], requests: float) -> Iterator[str]:
    if restarts := sum(len(server.restarts) for server in servers):
        yield (
            f"Counters were reset {restarts:,} times, as by a restart. What a server did between "
            "its last scrape and each reset is not counted."
        )
    if old := [server for server in servers if server.late and not server.young]:
        yield (
            f"{len(old):,} servers appear late with counts from before, first {old[0].name} at "
            f"{date(old[0].first)}. What they served until then is missing."
        )
    refused = sum(found.sum() for s in servers if (found := s.counter(names.REFUSED)) is not None)
    if refused:
        yield (
            f"Rejected requests ({refused:,.0f}) were demand too: with them, the rate would be "
            f"{refused / requests:.1%} higher."
        )


def _unfinished(started: float, ended: float) -> list[str]:
    if started < ended + FEW:
        return []
    return [
        f"{started:,.0f} requests had a first token, but only {ended:,.0f} ended and are replayed. "
        "The rest were cancelled or are still running, so the load is understated."
    ]


def _doubts(intervals: Intervals) -> Iterator[str]:
    if intervals.resolution_s > intervals.step_s:
        yield (
            f"The query's step of {intervals.step_s:g} s is shorter than a scrape, about "
            f"{intervals.resolution_s:.0f} s, so repeated samples were left out."
        )
    busy = np.flatnonzero(intervals.requests)
    steps, usual = np.diff(busy), np.median(intervals.requests[busy])
    caught_up = (steps > 1) & (intervals.requests[busy[1:]] > 0.8 * steps * usual)
    if usual >= 10 and caught_up.any():
        yield (
            f"{caught_up.sum():,} times, the counters stand still and then catch up at once. If "
            "scrapes were missed, those bursts are false; `servecast trace fetch` avoids them."
        )
    if ttft := intervals.latency_ms.get("ttft"):
        counts = ttft.counts.sum(axis=1)
        queued = counts[ttft.sums > 1000 * intervals.blind_s * counts].sum() / counts.sum()
        if queued > 0.01:
            yield (
                f"For {queued:.0%} of requests, mean TTFT was longer than an interval. Counters "
                "follow what a full fleet served, not what arrived, so the peak is understated."
            )
