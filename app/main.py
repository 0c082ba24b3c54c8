"""What Streamlit runs: the frame around every page."""

import streamlit as st

from app import session, ui, url
from planner.errors import InputError

PAGES = {
    "what_if": "What-if",
    "size": "Size",
    "frontier": "Cost and speed",
    "traces": "Traces",
    "calibration": "Calibration",
    "saved_plans": "Saved plans",
}

st.set_page_config(layout="wide", initial_sidebar_state=330)
pages = [st.Page(f"views/{name}.py", title=title) for name, title in PAGES.items()]
page = st.navigation(pages, position="top")
ui.style()
try:
    url.follow()
    session.current().arrive(page.title)
    page.run()
except InputError as error:
    ui.notice("error", str(error))
