"""A fleet from the text that starts it: a manifest, Compose file, command line or start-up log."""

from dataclasses import replace

import streamlit as st

from app import links, offered, session
from app.settings import NONE, SEARCHED
from planner.catalog.models import is_built_in
from planner.deployment import Autoscale
from planner.engines.servers import read_pasted
from planner.errors import InputError

OF_THE_CLIENTS = ("closed_loop", "concurrency", "acceptance_length", "max_tokens", "timeout_s")


def form() -> None:
    with st.form("paste", border=False):
        st.text_area(
            "Manifest, Compose file, command line or start-up log",
            key="pasted",
            height=160,
            help="Of vLLM or SGLang. Nothing in it is run, and no file that it names is opened.",
        )
        st.text_input("Server", key="pasted name", placeholder="its name, if there are several")
        st.form_submit_button("Use it in What-if", key="read pasted", on_click=_take)


def _take() -> None:
    visitor, notes = session.current(), []
    state = visitor.state

    def model_for(name: str | None) -> str:
        if name and (name in offered.models() or is_built_in(name)):
            return name
        own = state.fleet["model"] if state.fleet["model"] != NONE else offered.first_model()
        stated = f"the model {name[:80]!r}, which is not offered here" if name else "no model"
        notes.append(f"It names {stated}, so the model is still {own}. Check that.")
        return str(own)

    try:
        config = read_pasted(st.session_state.pasted, st.session_state["pasted name"], model_for)
        rule = config.settings.get("autoscale")
        start = {"replicas": Autoscale.parse(rule).min} if rule else {}
    except InputError as error:
        visitor.problems = [str(error).replace("adding its name to the path", "giving “Server”")]
        return
    kept = state.pick(("gpu", "seed", *OF_THE_CLIENTS))
    if not config.settings.get("num_speculative_tokens"):
        kept.pop("acceptance_length", None)
    fleet, problems = links.checked(kept | start | config.settings)
    held = {name: value for name, value in state.held.items() if name in SEARCHED}
    read = "The fleet is now that of the pasted text, on the GPU that is chosen here."
    visitor.open(replace(state, fleet=fleet, held=held), problems, [read, *notes, *config.warnings])
    st.session_state.pasted = ""  # it may hold a key
