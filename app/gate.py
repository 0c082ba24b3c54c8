"""No figures are shown for a question other than the one that was asked."""

from collections.abc import Callable

import streamlit as st
from streamlit.runtime.uploaded_file_manager import UploadedFile

from app import profiles, session, ui, uploads
from planner.errors import InputError

LOGS = "CSV, JSON, Parquet or xlsx, or Prometheus' replies; plain, gzip or zstd."
STEPS = "The .jsonl that `python -m calibration.harness` writes on your GPU."


def notes() -> None:
    for note in session.current().notes:
        ui.notice("warning", note)


def check(needs_costs: bool = True) -> None:
    """Stops the page at what could not be read or is not here, and offers the way on."""
    visitor = session.current()
    state = visitor.state
    notes()
    for problem in visitor.problems:
        ui.notice("error", problem)
    if visitor.problems:
        st.button("Continue with the settings shown", "continue", on_click=visitor.problems.clear)
        st.stop()
    try:
        visitor.source(state.trace)
    except InputError as error:
        ui.notice("error", str(error))
        upload_log("awaited log")
        if (name := state.trace.name) in visitor.traces():
            label = "Use the file that is here, with these settings"
            st.button(label, "namesake", on_click=visitor.choose, args=(name, True))
        st.stop()
    try:
        if needs_costs and state.profile:
            profiles.costs(state)
    except InputError as error:
        ui.notice("error", str(error))
        upload_steps("awaited steps")
        label = "Use the default step costs instead"
        st.button(label, "no profile", on_click=visitor.set, args=("profile", None))
        st.stop()


def upload_log(key: str) -> None:
    def take(file: UploadedFile) -> None:
        session.current().upload(uploads.request_log(file.name, file.getvalue()))

    _uploader("Upload a request log or metrics", key, LOGS, take)


def upload_steps(key: str) -> None:
    _uploader("Import a harness file", key, STEPS, lambda f: profiles.upload(f.name, f.getvalue()))


def _uploader(label: str, key: str, tip: str, take: Callable[[UploadedFile], None]) -> None:
    numbered = f"{key} {st.session_state.get(key, 0)}"

    def changed() -> None:
        if file := st.session_state[numbered]:
            # A new key empties the widget, which is then ready for the next file.
            st.session_state[key] = st.session_state.get(key, 0) + 1
            try:
                take(file)
            except InputError as error:
                session.current().problems = [str(error)]

    st.file_uploader(label, key=numbered, help=tip, on_change=changed)
