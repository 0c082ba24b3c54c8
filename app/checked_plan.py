"""Whether a saved plan still holds on the visitor's trace, as `servecast plans check` says."""

import shlex
from dataclasses import replace

import streamlit as st

from app import controls, gate, links, plan, profiles, scenario, session, ui
from planner.errors import InputError
from planner.report import drift, wording
from planner.sizing.drift.check import check_plan
from planner.sizing.drift.results import PlanCheck
from planner.sizing.results.plan import CapacityPlan


def show(saved: CapacityPlan) -> None:
    with ui.folded("Check it against newer traffic", "checking") as opened:
        if not opened:
            return
        gate.notes()
        controls.row(controls.trace, lambda: gate.upload_log("newer log"))
        left, right = st.columns(2, gap="xsmall")
        with left:
            controls.control("rate_scale", step=0.25)
        served_by = right.number_input(
            "Replicas that served it",
            1,
            100_000,
            None,
            key="served_by",
            help="If the file has measured latencies, and they are not of the plan's own replicas.",
            placeholder="as in the plan",
        )
        try:
            _check(saved, served_by)
        except InputError as error:
            ui.notice("error", str(error))


def _check(saved: CapacityPlan, served_by: int | None) -> None:
    planned, problems = plan.state_of(saved)
    # Nothing else stands between a stored plan and the files that it names.
    if problems := [*problems, *links.checked(saved["recommended"]["settings"])[1]]:
        raise InputError(" ".join(dict.fromkeys(problems)))
    state = replace(session.current().state, profile=planned.profile, step_cost=planned.step_cost)
    traffic, origin = scenario.Traffic.of(state), scenario.origin(state)
    ui.text("", "The trace is read, cut and scaled as in What-if. The command below says how.")
    key = repr(("check", saved["name"], saved["created"], traffic.key, origin, served_by))
    key += profiles.version(state)
    if not (found := scenario.recalled(key)) and st.button("Check", "check", type="primary"):
        with ui.progress("Replaying") as advance:
            found = check_plan(
                saved,
                traffic.load(),
                profiles.costs(state),
                served_by=served_by,
                origin=origin,
                tick=lambda: advance(0.5),
            )
        scenario.remember(key, found)
    if found:
        _draw(found)
    counted = ["--served-by", str(served_by)] if served_by else []
    seed = ["--seed", str(state.fleet["seed"])] if "seed" in state.fleet else []
    path, *flags = origin.words
    dashes = ["--"] if saved["name"].startswith("-") else []
    words = [*flags, *seed, *counted, *dashes, saved["name"], path]
    ui.code(shlex.join(["servecast", "plans", "check", *words]))


def _draw(found: PlanCheck) -> None:
    ui.heading(drift.headline(found))
    if found["guesses"]:
        ui.caution(wording.rests_on(found["guesses"]))
    for header, rows in (
        (drift.SLO_HEADER, drift.slo_rows(found)),
        (drift.CHANGE_HEADER, drift.change_rows(found)),
        (drift.COST_HEADER, drift.cost_rows(found)),
    ):
        if rows:
            ui.table(header, rows)
    ui.facts(drift.facts(found))
    ui.warnings(found["warnings"])
