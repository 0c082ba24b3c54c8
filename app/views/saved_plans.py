"""The plans that the command line and the Size page have saved."""

import shlex

import streamlit as st

from app import checked_plan, plan, ui
from planner.report import comparison, saved
from planner.store.store import open_store

COLUMNS = ("created", "model", "traffic", "recommended", "nodes", "gpus_range", "cost_per_month")


def page() -> None:
    plans = {found["name"]: found for found in saved.list_plans()}
    ui.title("Saved plans", "As they were when saved. Only a check replays anything.")
    if not plans:
        ui.notice("info", "No plans are saved. The Size page and `servecast plan` save them.")
        ui.command("servecast plans list")
        return
    overviews = {name: comparison.overview(found) for name, found in plans.items()}
    labels = [next(iter(overviews.values()))[column][0] for column in COLUMNS]
    rows = [(name, *(facts[column][1] for column in COLUMNS)) for name, facts in overviews.items()]
    ui.table(("Name", *labels), rows)
    with st.container(horizontal=True, vertical_alignment="bottom"):
        chosen = st.multiselect(
            "Open one, or compare several",
            list(plans),
            list(plans)[:1],
            key="plans",
            placeholder="Choose plans",
            help="Two or more are shown side by side.",
        )
        with st.popover("Delete", disabled=not chosen):
            ui.text(f"Delete {', '.join(chosen)} for everyone? This cannot be undone.")
            ui.code("\n".join(_command("delete", name) for name in chosen))
            confirmed = st.button("Delete for good", "delete", type="primary", disabled=not chosen)
    if confirmed:
        with open_store() as store:
            for name in chosen:
                store.delete_plan(name)
        st.rerun()
    if len(chosen) == 1:
        found = plans[chosen[0]]
        checked_plan.show(found)
        plan.show(found, lambda: plan.state_of(found))
    elif chosen:
        ui.table(("", *chosen), comparison.side_by_side([plans[name] for name in chosen]))
    ui.command(_command(("list", "show", "compare")[min(len(chosen), 2)], *chosen))


def _command(verb: str, *names: str) -> str:
    end_of_flags = ["--"] if any(name.startswith("-") for name in names) else []
    return shlex.join(["servecast", "plans", verb, *end_of_flags, *names])


page()
