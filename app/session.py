"""All that belongs to one visitor. It lives in their browser tab's session and nowhere else."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, field, replace
from itertools import count
from typing import Any, TypeVar
from urllib.parse import parse_qs, urlencode

import streamlit as st

from app import links, offered
from app.links import Query
from app.offered import Source
from app.settings import ALL, LABELS, OF_THE_FILE, SEARCHED, as_text
from app.state import DIGITS, Flags, Ref, State
from app.uploads import Fitted
from planner.errors import InputError
from planner.metrics.results import SloRow
from planner.sizing.results.plan import CapacityPlan

MAX_UPLOADS = 3  # of each kind
BASELINE = "baseline"

T = TypeVar("T")


@dataclass
class Session:
    state: State = field(default_factory=State.first)
    baseline: State | None = None
    problems: list[str] = field(default_factory=list)  # with the link or plan that was opened
    notes: list[str] = field(default_factory=list)  # what the last change did besides
    uploads: dict[str, Source] = field(default_factory=dict)
    put_away: dict[Ref, Flags] = field(default_factory=dict)  # of traces that are not chosen
    fitted: dict[str, Fitted] = field(default_factory=dict)
    inspected: str | None = None  # the profile that the Calibration page shows
    sized: tuple[State, CapacityPlan] | None = None  # the last search
    expected: tuple[State, list[SloRow]] | None = None  # what a plan found for the fleet opened
    added: set[str] = field(default_factory=set)  # further settings on show
    url: Query | None = None  # as last written
    page: str = ""
    drawn: dict[str, str] = field(default_factory=dict)  # the page on which each widget last was

    def open(self, state: State, problems: Sequence[str] = (), notes: Sequence[str] = ()) -> None:
        self.state, self.problems, self.notes = state, list(problems), list(notes)

    def arrive(self, page: str) -> None:
        if page != self.page:
            self.page, self.inspected = page, None

    def set(self, name: str, value: Any, searching: bool = False) -> None:
        """None unsets it. A browser can send what it likes, so choices are checked again."""
        if value is not None and name in ALL and ALL[name].choices:
            try:
                ALL[name].read(as_text(value))
            except InputError as error:
                self.problems = [str(error)]
                return
        change = self.state.holding if searching and name in SEARCHED else self.state.chosen
        self.open(change(name, value))

    def enter(self, name: str, texts: Sequence[str]) -> None:
        """Text that is read as a link's parameter is."""
        try:
            self.open(self.state.changed(links.read(name, texts, self.state)))
        except InputError as error:
            self.problems = [str(error)]

    def traces(self) -> dict[str, Source]:
        return offered.traces() | self.uploads

    def find(self, trace: Ref) -> str | None:
        """Its name here. Its own is tried first, which spares reading the other files."""
        traces = self.traces()
        names = sorted(traces, key=lambda name: name != trace.name)
        if not trace.digest:
            return trace.name if trace.name in traces else None
        return next((name for name in names if trace.matches(name, traces[name].digest)), None)

    def ref(self, name: str) -> Ref:
        return Ref(name, self.traces()[name].digest[:DIGITS])

    def source(self, trace: Ref) -> Source:
        if name := self.find(trace):
            return self.traces()[name]
        if trace.name in self.traces():
            raise InputError(
                f"The file {trace.name!r} here is not the one that these settings were made with: "
                "its content differs."
            )
        raise InputError(
            f"The trace {trace.name!r} is not here: an upload lasts only as long as its browser "
            "tab, and a reload ends that. Upload it again, under any name, to go on."
        )

    def choose(self, name: str, as_it_is_read: bool = False) -> None:
        """Another trace. What belongs to one file is put away with it, unless `as_it_is_read`."""
        if name not in self.traces():
            return None
        old, new, own = self.state.trace, self.ref(name), self.state.pick(OF_THE_FILE)
        if as_it_is_read or old.digest == new.digest:
            return self.open(replace(self.state, trace=new))
        self.put_away[old] = own
        restored = dict.fromkeys(OF_THE_FILE) | dict(self.put_away.pop(new, {}))
        listed = ", ".join(f"{LABELS[k]} {as_text(v)}" for k, v in own.items())
        notes = [f"Put away with {old.name}, since they were set for it: {listed}."] if own else []
        return self.open(self.state.changed(restored | {"trace": new}), notes=notes)

    def upload(self, source: Source) -> None:
        old, traces = self.state.trace, self.traces()
        awaited, newer = (
            not self.find(old),
            source.path == getattr(traces.get(old.name), "path", ""),
        )
        names = (f"{source.path} ({number})" for number in count(2))
        name = source.path
        while name in traces and (name not in self.uploads or traces[name].digest != source.digest):
            name = next(names)
        in_use = [self.baseline.trace.name] if self.baseline else []
        gone = keep(self.uploads, name, replace(source, label=f"{name} (your upload)"), in_use)
        self.choose(name, newer or (awaited and (not old.digest or old.name == source.path)))
        if awaited and old.digest and old.digest != self.state.trace.digest:
            self.notes.append(
                f"This is not the {old.name} that was asked for: its content differs."
            )
        self.notes += gone

    def query(self) -> Query:
        query = links.to_query(self.state)
        if self.baseline:
            query[BASELINE] = [urlencode(links.to_query(self.baseline), doseq=True)]
        return query

    def read_url(self, url: Query) -> None:
        state, problems = links.from_query({k: v for k, v in url.items() if k != BASELINE})
        pinned, others = links.from_query(parse_qs(url.get(BASELINE, [""])[-1]))
        self.open(state, problems + others)
        self.baseline = pinned if BASELINE in url else None


def current() -> Session:
    if "session" not in st.session_state:
        st.session_state.session = Session()
    session: Session = st.session_state.session
    return session


def keep(held: dict[str, T], name: str, value: T, in_use: Collection[str]) -> list[str]:
    """Add an upload. Over the limit, the oldest that is not in use goes, and a sentence says so."""
    held.pop(name, None)
    gone = [old for old in held if old not in in_use][: max(0, len(held) + 1 - MAX_UPLOADS)]
    for old in gone:
        del held[old]
    held[name] = value
    return [f"A tab holds {MAX_UPLOADS} uploads, so {old} was let go." for old in gone]
