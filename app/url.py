"""Keeps the address bar and the visitor's state the same."""

from dataclasses import replace

import streamlit as st

from app import profiles, session
from app.state import State


def follow() -> None:
    """Read the URL when a link or the Back button changed it. Otherwise keep it up to date."""
    visitor, url = session.current(), {key: st.query_params.get_all(key) for key in st.query_params}
    # Changing the page empties the URL, and a control that was just moved outranks it.
    if url and url != visitor.url and visitor.url in (None, visitor.query()):
        visitor.read_url(url)
    visitor.state = identified(visitor.state)
    visitor.baseline = visitor.baseline and identified(visitor.baseline)
    visitor.url = visitor.query()
    if url != visitor.url:
        st.query_params.from_dict(visitor.url)


def identified(state: State) -> State:
    """With the digests of its trace and profile, and the names that they have here."""
    visitor = session.current()
    name = visitor.find(state.trace)
    profile = state.profile and (profiles.find(state.profile) or state.profile)
    return replace(state, trace=visitor.ref(name) if name else state.trace, profile=profile)
