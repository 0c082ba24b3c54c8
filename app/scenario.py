"""From settings to the calls that the command line makes, behind bounded caches.

Visitors share the caches, but a key holds the digest of an upload, so only its owner can ask.
"""

from collections.abc import Callable, Iterator
from concurrent.futures import CancelledError, ThreadPoolExecutor, wait
from contextlib import contextmanager
from dataclasses import dataclass, fields
from threading import Event
from typing import Any, Self

import streamlit as st
from streamlit.runtime.scriptrunner import add_script_run_ctx, get_script_run_ctx

from app import profiles, session
from app.offered import Source
from app.settings import OF_THE_FILE, SHAPING, Settings, deployment, pick
from planner.cost.profile import Cost
from planner.cost.select import Costs
from planner.deployment import Deployment
from planner.engines import deploy
from planner.metrics.results import StepTimeline
from planner.metrics.steps import steps_between
from planner.report.escape import as_argument
from planner.sizing import evidence, whatif
from planner.sizing.question import Origin, Question, as_flags
from planner.sizing.results import ExaminedFleet, Headroom, TrafficSummary
from planner.trace.options import ReadOptions, Shape
from planner.trace.read import read_trace
from planner.trace.shape import reshape
from planner.trace.summary import cache_hit_rates
from planner.trace.trace import Trace

KEPT_TRACES = 4
KEPT_RESULTS = 64  # of each kind; none grows with the trace
KEPT_FOR = "1h"

_keep_result = st.cache_data(max_entries=KEPT_RESULTS, ttl=KEPT_FOR, show_spinner=False)


@dataclass(frozen=True)
class Traffic:
    source: Source
    reading: ReadOptions
    shape: Shape
    words: list[str]  # the arguments that name, read and shape it

    @classmethod
    def of(cls, settings: Settings) -> Self:
        reading, shape = (pick(settings, (f.name for f in fields(k))) for k in (ReadOptions, Shape))
        source, flags = session.current().source(settings), pick(settings, OF_THE_FILE + SHAPING)
        words = as_flags({k: v for k, v in flags.items() if (k, v) != ("rate_scale", 1)})
        return cls(
            source, ReadOptions(**reading), Shape(**shape), [as_argument(source.path), *words]
        )

    def load(self) -> Trace:
        key = repr((self.source.version, self.source.path, self.reading))
        return reshape(_read(key, self), self.shape)

    def describe(self) -> TrafficSummary:
        return _describe(repr(self), self)

    def hit_rates(self) -> dict[str, Any] | None:
        return _hit_rates(repr(self), self)


@st.cache_resource(max_entries=KEPT_TRACES, ttl=KEPT_FOR, show_spinner="Reading the trace")
def _read(key: str, _traffic: Traffic) -> Trace:
    return read_trace(_traffic.source.content, _traffic.reading, _traffic.source.path)


@_keep_result
def _describe(key: str, _traffic: Traffic) -> TrafficSummary:
    return evidence.traffic(_traffic.load())


@_keep_result
def _hit_rates(key: str, _traffic: Traffic) -> dict[str, Any] | None:
    return cache_hit_rates(_traffic.load())


def origin(settings: Settings) -> Origin:
    traffic = Traffic.of(settings)
    on_disk = [] if isinstance(traffic.source.content, bytes) else [traffic.source.path]
    return Origin([*traffic.words, *profiles.words(settings)], on_disk)


def question(settings: Settings, **asked: Any) -> Question:
    asked.setdefault("price", [f"{price:.15g}" for price in pick(settings, ["price"]).values()])
    return Question(deployment(settings), settings["slo"], settings.get("slo_window"), **asked)


@dataclass(frozen=True)
class WhatIf:
    """One fleet on one trace."""

    traffic: Traffic
    question: Question
    origin: Origin
    costs: Costs
    deployment: Deployment
    cost: Cost

    @classmethod
    def of(cls, settings: Settings) -> Self:
        asked, costs = question(settings), profiles.costs(settings)
        fleet = deploy(asked.settings)
        return cls(Traffic.of(settings), asked, origin(settings), costs, fleet, costs.of(fleet))

    @property
    def key(self) -> str:
        return repr((self.traffic, self.question, self.origin, self.deployment, self.cost))

    def examine(self) -> ExaminedFleet:
        return _examine(self.key, self)

    @contextmanager
    def headroom(self) -> Iterator[Callable[[], Headroom]]:
        """Yield the function that waits for it. Its dozen replays run while the page draws."""
        pool, left = (
            ThreadPoolExecutor(1, "", add_script_run_ctx, (None, get_script_run_ctx())),
            Event(),
        )

        def tick() -> None:
            if left.is_set():
                raise CancelledError

        def result() -> Headroom:
            while not wait([job], 0.1).done:
                session.current()  # where Streamlit ends a run that the visitor has moved on from
            return job.result()

        job = pool.submit(_headroom, self.key, self, self.traffic.load(), tick)
        try:
            yield result
        finally:
            left.set()
            pool.shutdown(wait=False)

    def steps(
        self, window_s: tuple[float, float], replica: int | None, request: int
    ) -> StepTimeline:
        return _steps(self.key, self, window_s, replica, request)


@_keep_result
def _examine(key: str, _of: WhatIf) -> ExaminedFleet:
    return whatif.examine(_of.traffic.load(), _of.question, _of.costs, _of.origin)


@_keep_result
def _headroom(key: str, _of: WhatIf, _trace: Trace, _tick: Callable[[], None]) -> Headroom:
    return whatif.headroom(_trace, _of.question, _of.costs, _tick)


@_keep_result
def _steps(
    key: str, _of: WhatIf, window_s: tuple[float, float], replica: int | None, request: int
) -> StepTimeline:
    return steps_between(_of.traffic.load(), _of.deployment, _of.cost, window_s, replica, request)
