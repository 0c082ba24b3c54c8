"""All that belongs to one visitor. It lives in their browser tab's session and nowhere else."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, TypeVar
from urllib.parse import parse_qs, urlencode

import streamlit as st

from app import offered
from app.offered import Source
from app.settings import ALL, NONE, OF_THE_FILE, Settings, as_text, from_query, pick, to_query
from app.uploads import Fitted
from planner.engines.settings import SETTINGS
from planner.errors import InputError
from planner.sizing.results import CapacityPlan

MAX_UPLOADS = 3  # of each kind
BASELINE = "baseline"

T = TypeVar("T")
Query = dict[str, list[str]]


@dataclass
class Session:
    settings: Settings = field(default_factory=offered.defaults)
    baseline: Settings | None = None
    problems: list[str] = field(default_factory=list)  # with the link or plan that was opened
    added: set[str] = field(default_factory=set)  # further settings on show
    uploads: dict[str, Source] = field(default_factory=dict)
    readings: dict[str, Settings] = field(default_factory=dict)  # of traces that are not chosen
    fitted: dict[str, Fitted] = field(default_factory=dict)
    sized: tuple[str, CapacityPlan] | None = None  # the last search: its inputs, and its plan
    url: Query | None = None  # as last written
    page: str = ""
    drawn: dict[str, str] = field(default_factory=dict)  # the page on which each widget last was

    def set(self, name: str, value: Any) -> None:
        """None unsets it. A browser can send what it likes, so choices are checked again."""
        self.problems = []
        if value is not None and name in ALL and ALL[name].choices:
            try:
                ALL[name].read(as_text(value))
            except InputError as error:
                self.problems = [str(error)]
                return
        if name == "trace":
            self.readings[self.settings[name]] = pick(self.settings, OF_THE_FILE)
            kept = {k: v for k, v in self.settings.items() if k not in OF_THE_FILE}
            self.settings = kept | self.readings.pop(value, {})
        changed = self.settings | {name: value}
        self.settings = {k: v for k, v in changed.items() if v not in (None, "")}

    def adopt(self, flags: Mapping[str, Any]) -> None:
        """Take a fleet's flags in place of the deployment's. They are checked as a link's are."""
        kept = {k: v for k, v in self.settings.items() if k not in SETTINGS}
        given = kept | {"model": NONE, "gpu": NONE} | dict(flags)
        self.settings, self.problems = from_query(to_query(given))

    def traces(self) -> dict[str, Source]:
        return offered.traces() | self.uploads

    def source(self, settings: Settings) -> Source:
        if found := self.traces().get(settings["trace"]):
            return found
        raise InputError(
            f"The trace {settings['trace']!r} is not here: an upload stays in the browser tab that "
            "made it. Upload it on the Traces page, or choose another trace."
        )

    def upload(self, source: Source) -> None:
        name = f"{source.path} (2)" if source.path in offered.traces() else source.path
        keep(self.uploads, name, source)
        self.set("trace", name)

    def query(self) -> Query:
        query = to_query(self.settings)
        if self.baseline:
            query[BASELINE] = [urlencode(to_query(self.baseline), doseq=True)]
        return query


def current() -> Session:
    if "session" not in st.session_state:
        st.session_state.session = Session()
    session: Session = st.session_state.session
    return session


def keep(held: dict[str, T], name: str, value: T) -> None:
    """Add an upload, and let the oldest go."""
    held.pop(name, None)
    held[name] = value
    for old in list(held)[:-MAX_UPLOADS]:
        del held[old]


def follow_url() -> None:
    """Read the URL when a link or the Back button changed it. Otherwise keep it up to date."""
    session, url = current(), {key: st.query_params.get_all(key) for key in st.query_params}
    # Changing the page empties the URL, and a control that was just moved outranks it.
    if url and url != session.url and session.url in (None, session.query()):
        settings, problems = from_query({k: v for k, v in url.items() if k != BASELINE})
        pinned, others = from_query(parse_qs(url.get(BASELINE, [""])[-1]))
        session.settings, session.problems = settings, problems + others
        session.baseline = pinned if BASELINE in url else None
    session.url = session.query()
    if url != session.url:
        st.query_params.from_dict(session.url)
