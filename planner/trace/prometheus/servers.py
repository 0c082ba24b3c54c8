"""Which series are of one server, however many jobs and pages gave them."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field, replace

import numpy as np

from planner.trace.prometheus import names
from planner.trace.prometheus.replies import Series
from planner.trace.prometheus.twins import are_telling, are_twins
from planner.trace.table import printable

Labels = tuple[tuple[str, str], ...]

STALE_S = 300  # for which Prometheus may repeat a series' last sample
ONE_JOB = "as with `trace fetch --match job=NAME`"
SAME = "whose counters are the same, and so count once."
DIFFERENT = (
    "whose counters are not shown to be the same, and so are added up. If they are of one engine, "
    f"keep one address, {ONE_JOB}."
)


@dataclass
class _Target:
    """The series that have one set of labels, and then those found to count the same."""

    labels: dict[str, str]
    series: list[Series] = field(default_factory=list)
    scrapers: set[Labels] = field(default_factory=set)
    first: float = np.inf
    last: float = -np.inf

    def add(self, series: Series) -> None:
        self.series.append(series)
        self.scrapers.add(tuple(sorted(p for p in series.labels.items() if p[0] in names.SCRAPERS)))
        self.first, self.last = min(self.first, series.times[0]), max(self.last, series.times[-1])

    @property
    def pod(self) -> str | None:
        return next((self.labels[name] for name in names.PODS if name in self.labels), None)

    @property
    def host(self) -> str:
        return self.labels.get("instance", "").rsplit(":", 1)[0]

    def contradictions(self, other: "_Target") -> set[str]:
        return {k for k, value in other.labels.items() if self.labels.get(k, value) != value}

    def is_repeated_by(self, later: "_Target") -> bool:
        """Jobs add labels of their own, and so may a new configuration of one job.

        But a label that some series of one scrape have, such as a tenant, divides the count.
        """
        if self.contradictions(later):
            return False
        relabelled = self.first < later.first and self.last < min(
            later.last, later.first + STALE_S + 1
        )
        return bool(relabelled) or not self.scrapers & later.scrapers

    def is_beside(self, later: "_Target") -> bool:
        """Of two in one pod: whether they are up together, and differ only in their address."""
        moved = any(self.labels.get(name) != later.labels.get(name) for name in names.PORTS)
        return moved and self.contradictions(later) <= names.PORTS and later.first <= self.last

    def counts_as(self, other: "_Target") -> bool:
        """Two ports of one host are often two engines, so they take more proof."""
        ours, theirs = _joined(self.series), _joined(other.series)
        pairs = [(ours[key], theirs[key]) for key in ours if key in theirs]
        telling = self.host != other.host or are_telling(one for one, _ in pairs)
        return telling and are_twins(pairs)


def by_server(series: Iterable[Series]) -> tuple[dict[Labels, list[Series]], list[str]]:
    """With the pages of each series joined, and notes on those that may be scraped twice."""
    targets = _by_address(series)
    twice = "Some servers were scraped by two jobs or replicas. Each counts once."
    notes = [twice] if any(len(each.scrapers) > 1 for each in targets) else []
    by_pod: dict[object, list[_Target]] = {}
    merged, apart = set[str](), set[str]()
    for target in sorted(targets, key=lambda each: each.first):
        pod = target.pod or target.labels.get("instance", "")
        known = by_pod.setdefault(pod or id(target), [])
        beside = [each for each in known if each.is_beside(target)]
        if same := next((each for each in beside if each.counts_as(target)), None):
            merged.add(pod)
            for each in target.series:
                same.add(each)
        else:
            known.append(target)
            if beside:
                apart.add(pod)
    for pods, outcome in ((merged, SAME), (apart, DIFFERENT)):
        if pods:
            more = f" and {len(pods) - 1:,} more were" if len(pods) > 1 else " was"
            notes.append(
                f"Pod {printable(min(pods))}{more} scraped at several addresses, {outcome}"
            )
    servers = [target for known in by_pod.values() for target in known]
    joined = {tuple(each.labels.items()): [*_joined(each.series).values()] for each in servers}
    return joined, [*notes, *_unproven(servers)]


def _by_address(series: Iterable[Series]) -> list[_Target]:
    targets: dict[Labels, _Target] = {}
    for each in series:
        addressed = any(name in each.labels for name in names.ADDRESSES)
        ignored = names.PARTS | names.SCRAPERS if addressed else names.PARTS
        if ":" not in each.labels.get("instance", ""):  # without a port, it may be of two engines
            ignored -= names.PORTS
        labels = tuple(sorted(pair for pair in each.labels.items() if pair[0] not in ignored))
        if len(each.times):
            targets.setdefault(labels, _Target(dict(labels))).add(each)
    by_address: dict[object, list[_Target]] = {}
    for labels, target in sorted(targets.items(), key=lambda item: item[1].first):
        address = target.labels.get("instance") or target.labels.get("pod") or labels
        known = by_address.setdefault(address, [])
        if same := next((each for each in known if each.is_repeated_by(target)), None):
            same.labels |= target.labels
            for each in target.series:
                same.add(each)
        else:
            known.append(target)
    return [target for known in by_address.values() for target in known]


def _unproven(servers: list[_Target]) -> Iterator[str]:
    """Where pods have no names, two jobs' addresses may be of the same servers."""
    for model in {each.labels.get(names.MODEL) for each in servers if not each.pod}:
        alike = (each for each in servers if each.labels.get(names.MODEL) == model)
        jobs = [{dict(labels).get("job") for labels in each.scrapers} for each in alike]
        if not set.intersection(*jobs):
            yield (
                "Several jobs scrape one model at different addresses, and no pod label says "
                "whether those are the same servers. All are counted. If they are the same, keep "
                f"one job, {ONE_JOB}."
            )
            return


def _joined(series: list[Series]) -> dict[tuple[str, Labels], Series]:
    pieces: dict[tuple[str, Labels], list[Series]] = {}
    for each in series:
        # Prometheus 3 writes le="1.0" where it once wrote le="1".
        part = ((k, v.removesuffix(".0")) for k, v in each.labels.items() if k in names.PARTS)
        pieces.setdefault((each.name, tuple(sorted(part))), []).append(each)
    joined = {}
    for key, same in pieces.items():
        times, index = np.unique(np.concatenate([s.times for s in same]), return_inverse=True)
        values = np.zeros(len(times))
        np.maximum.at(values, index, np.concatenate([s.values for s in same]))
        joined[key] = replace(same[0], times=times, values=values)
    return joined
