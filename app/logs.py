"""Parsed traces, which visitors share. The first is read before anyone asks for it."""

from contextlib import suppress
from threading import Thread

import streamlit as st

from app import offered
from app.offered import Source
from planner.errors import InputError
from planner.trace.options import ReadOptions
from planner.trace.read import read_trace
from planner.trace.trace import Trace

KEPT_TRACES = 4
KEPT_FOR = "1h"


def read(source: Source, reading: ReadOptions) -> Trace:
    """Whoever asks during a reading waits for it."""
    return _read(repr((source.digest, reading)), source, reading)


@st.cache_resource(max_entries=KEPT_TRACES, ttl=KEPT_FOR, show_spinner=False)
def _read(key: str, _source: Source, _reading: ReadOptions) -> Trace:
    return read_trace(_source.content, _reading, _source.path)


def read_ahead() -> Thread:
    """The trace that a new visitor sees, while their browser loads."""

    def first() -> None:
        with suppress(InputError):  # the page says why, and offers to map the columns
            read(next(iter(offered.traces().values())), ReadOptions())

    thread = Thread(target=first, daemon=True)
    thread.start()
    return thread
