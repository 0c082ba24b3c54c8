"""From a state to the calls that the command line makes, behind bounded caches.

Visitors share the caches, but a key is made from a file, so only one who holds it can ask.
"""

from collections.abc import Callable, Iterator
from concurrent.futures import CancelledError, ThreadPoolExecutor, wait
from contextlib import contextmanager, suppress
from dataclasses import dataclass, fields
from functools import cached_property
from threading import Event
from typing import Any, Self

import streamlit as st
from streamlit.runtime.scriptrunner import add_script_run_ctx, get_script_run_ctx

from app import logs, profiles, session
from app.logs import KEPT_FOR, KEPT_TRACES
from app.offered import Source
from app.settings import OF_THE_FILE, SHAPING
from app.state import State
from planner.cost.profile import Cost
from planner.cost.select import Costs
from planner.deployment import Deployment
from planner.engines import deploy
from planner.metrics.results import StepTimeline
from planner.metrics.steps import steps_between
from planner.replay import explains_quickly
from planner.report.escape import as_argument
from planner.sizing import evidence, whatif
from planner.sizing.question import Origin, Question, as_flags
from planner.sizing.results.evidence import TrafficSummary
from planner.sizing.results.whatif import ExaminedFleet, Explanation, Headroom
from planner.trace.options import ReadOptions, Shape
from planner.trace.preview import preview
from planner.trace.shape import fullest, reshape
from planner.trace.summary import cache_hit_rates
from planner.trace.trace import NS, Trace

KEPT_RESULTS = 64  # of each kind; none grows with the trace

keep_result = st.cache_data(max_entries=KEPT_RESULTS, ttl=KEPT_FOR, show_spinner=False)


@dataclass(frozen=True)
class Traffic:
    source: Source
    reading: ReadOptions
    shape: Shape
    words: list[str]  # the arguments that name, read and shape it

    @classmethod
    def of(cls, state: State) -> Self:
        reading, shape = (state.pick(f.name for f in fields(kind)) for kind in (ReadOptions, Shape))
        source = session.current().source(state.trace)
        scale = {"rate_scale": state.rate_scale} if state.rate_scale != 1 else {}
        words = as_flags(state.pick(OF_THE_FILE) | scale | state.pick(SHAPING))
        return cls(
            source, ReadOptions(**reading), Shape(**shape), [as_argument(source.path), *words]
        )

    @property
    def key(self) -> str:
        return repr((self.source.digest, self.reading, self.shape))

    def load(self) -> Trace:
        return _shaped(self.key, self)

    def describe(self) -> TrafficSummary:
        return _describe(self.key, self)

    def hit_rates(self) -> dict[str, Any] | None:
        return _hit_rates(self.key, self)

    def busiest_start_s(self, seconds: float) -> float:
        arrivals = self.load().arrival_ns
        return int(arrivals[fullest(arrivals, round(seconds * NS))[0]] - arrivals[0]) / NS


@st.cache_resource(max_entries=KEPT_TRACES, ttl=KEPT_FOR, show_spinner="Reading the trace")
def _shaped(key: str, _traffic: Traffic) -> Trace:
    return reshape(logs.read(_traffic.source, _traffic.reading), _traffic.shape)


@keep_result
def _describe(key: str, _traffic: Traffic) -> TrafficSummary:
    return evidence.traffic(_traffic.load())


@keep_result
def _hit_rates(key: str, _traffic: Traffic) -> dict[str, Any] | None:
    return cache_hit_rates(_traffic.load())


def columns(source: Source) -> dict[str, list[str]]:
    return _columns(source.digest, source)


@keep_result
def _columns(key: str, _source: Source) -> dict[str, list[str]]:
    return preview(_source.content)


def origin(state: State) -> Origin:
    traffic = Traffic.of(state)
    on_disk = [] if isinstance(traffic.source.content, bytes) else [traffic.source.path]
    return Origin([*traffic.words, *profiles.words(state)], on_disk)


@dataclass(frozen=True)
class Sizing:
    """A question for a search."""

    traffic: Traffic
    question: Question
    origin: Origin
    costs: Costs
    key: str

    @classmethod
    def of(cls, state: State) -> Self:
        asked = state.as_searched()
        traffic, question, whence = Traffic.of(asked), state.question(), origin(asked)
        key = repr((traffic.key, question, whence, profiles.version(state)))
        return cls(traffic, question, whence, profiles.costs(state), key)


@dataclass(frozen=True)
class WhatIf:
    """One fleet on one trace."""

    state: State
    traffic: Traffic
    question: Question
    origin: Origin
    costs: Costs
    deployment: Deployment
    cost: Cost

    @classmethod
    def of(cls, state: State) -> Self:
        asked, costs = state.what_if(), profiles.costs(state)
        fleet = deploy(asked.settings)
        return cls(state, Traffic.of(state), asked, origin(state), costs, fleet, costs.of(fleet))

    @cached_property
    def _replay_key(self) -> str:
        return repr((self.traffic.key, self.deployment, self.cost))

    @cached_property
    def key(self) -> str:
        return repr((self._replay_key, self.question, self.origin))

    @property
    def is_long(self) -> bool:
        """Whether what takes more than one plain replay should wait until it is asked for."""
        return not explains_quickly(self.traffic.load(), self.deployment)

    @property
    def _verdict_key(self) -> str:
        return repr((self._replay_key, self.question.objectives()))

    def examine(self) -> ExaminedFleet:
        return _examine(self.key, self)

    def explain(self) -> Explanation:
        return _explain(self._verdict_key, self)

    @contextmanager
    def headroom(self) -> Iterator[Callable[[], Headroom]]:
        """Yield the function that waits for it. Its replays run while the page draws."""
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

        met = self.examine()["met"]
        job = pool.submit(_headroom, self._verdict_key, self, self.traffic.load(), met, tick)
        try:
            yield result
        finally:
            left.set()
            pool.shutdown(wait=False)

    def steps(
        self, window_s: tuple[float, float], replica: int | None, request: int
    ) -> StepTimeline:
        return _steps(self._replay_key, self, window_s, replica, request)


@keep_result
def _examine(key: str, _of: WhatIf) -> ExaminedFleet:
    return whatif.examine(_of.traffic.load(), _of.question, _of.costs, _of.origin)


@keep_result
def _explain(key: str, _of: WhatIf) -> Explanation:
    checks = _of.examine()["predicted"]["slo"]
    return whatif.explain(_of.traffic.load(), _of.question, _of.costs, checks)


@keep_result
def _headroom(
    key: str, _of: WhatIf, _trace: Trace, _met: bool, _tick: Callable[[], None]
) -> Headroom:
    return whatif.headroom(_trace, _of.question, _of.costs, _met, _tick)


@keep_result
def _steps(
    key: str, _of: WhatIf, window_s: tuple[float, float], replica: int | None, request: int
) -> StepTimeline:
    return steps_between(_of.traffic.load(), _of.deployment, _of.cost, window_s, replica, request)


@keep_result
def _remembered(key: str, _found: Any = None) -> Any:
    if _found is None:
        raise LookupError  # which is not cached
    return _found


def remember(key: str, found: object) -> None:
    """Keep a search's result for whoever asks the same of the same file, as after a reload."""
    _remembered(key, found)


def recalled(key: str) -> Any:
    with suppress(LookupError):
        return _remembered(key)
    return None
