"""Which series are of one server, however many jobs and pages gave them."""

from collections.abc import Iterable
from dataclasses import dataclass, field, replace

import numpy as np

from planner.trace.prometheus import names
from planner.trace.prometheus.replies import Series

Labels = tuple[tuple[str, str], ...]

STALE_S = 300  # for which Prometheus may repeat a series' last sample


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

    def is_repeated_by(self, later: "_Target") -> bool:
        """Jobs add labels of their own, and so may a new configuration of one job.

        But a label that some series of one scrape have, such as a tenant, divides the count.
        """
        if any(self.labels.get(name, value) != value for name, value in later.labels.items()):
            return False
        relabelled = self.first < later.first and self.last < min(
            later.last, later.first + STALE_S + 1
        )
        return bool(relabelled) or not self.scrapers & later.scrapers


def by_server(series: Iterable[Series]) -> tuple[dict[Labels, list[Series]], bool]:
    """With the pages of each series joined, and whether any server was scraped twice."""
    targets: dict[Labels, _Target] = {}
    for each in series:
        addressed = any(name in each.labels for name in names.ADDRESSES)
        ignored = names.PARTS | names.SCRAPERS if addressed else names.PARTS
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
    servers = [target for known in by_address.values() for target in known]
    joined = {tuple(each.labels.items()): _joined(each.series) for each in servers}
    return joined, any(len(each.scrapers) > 1 for each in servers)


def _joined(series: list[Series]) -> list[Series]:
    pieces: dict[tuple[str, Labels], list[Series]] = {}
    for each in series:
        # Prometheus 3 writes le="1.0" where it once wrote le="1".
        part = ((k, v.removesuffix(".0")) for k, v in each.labels.items() if k in names.PARTS)
        pieces.setdefault((each.name, tuple(sorted(part))), []).append(each)
    joined = []
    for same in pieces.values():
        times, index = np.unique(np.concatenate([s.times for s in same]), return_inverse=True)
        values = np.zeros(len(times))
        np.maximum.at(values, index, np.concatenate([s.values for s in same]))
        joined.append(replace(same[0], times=times, values=values))
    return joined
