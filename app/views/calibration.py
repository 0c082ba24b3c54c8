"""Where step costs come from, how well they fit, and whether they cover the traffic."""

import shlex
from dataclasses import asdict, replace

import streamlit as st

from app import controls, gate, links, offered, profiles, session, ui
from app.logs import KEPT_FOR
from app.scenario import WhatIf
from app.settings import LABELS, NONE, as_text
from app.state import Ref
from calibration.cli.display import profile_facts, profile_lines
from calibration.serving import runs
from calibration.steps.composed import architecture
from calibration.steps.profile import RAW, Calibration, fit_run
from calibration.steps.residuals import fit_chart, residual_panels
from calibration.steps.summary import summarize, summary_lines
from planner.catalog.gpus import GPUS
from planner.cost.bundled import ENGINES, bundled_profile, serving
from planner.cost.profile import Profile
from planner.engines import deploy
from planner.errors import InputError
from planner.report import findings, wording
from planner.report.escape import as_argument
from planner.store.costs import BUNDLED
from planner.store.store import open_store
from planner.store.tables import Run

EXTENTS = {"tokens": "Batched tokens", "sequences": "Sequences", "kv_tokens": "KV tokens"}
VALIDATED = ("ttft_mean_ms", "ttft_p99_ms", "tpot_mean_ms", "tpot_p99_ms", "throughput_rps")
USUAL = (
    *(("quantization", "none"), ("kv_cache_dtype", "auto")),
    *(("enable_expert_parallel", False), ("data_parallel_size", 1)),
)
UPLOADED, SAVED = "your upload", "saved"


def page() -> None:
    visitor = session.current()
    with st.sidebar:
        choice = st.container()
        gate.upload_steps("steps")
        ui.text("", "It is fitted for this browser tab alone, until you save it.")
    gate.notes()
    for problem in visitor.problems:
        ui.notice("error", problem)
    with open_store() as store:
        saved = {row.name: row for row in store.list_profiles()}
    listed = {
        **{(UPLOADED, name): fit.calibration.profile for name, fit in visitor.fitted.items()},
        **{(SAVED, name): row.profile() for name, row in saved.items()},
        **{
            (BUNDLED, profile.name.removesuffix("-datasheet")): profile
            for profile in (bundled_profile(gpu, e) for gpu in GPUS.values() for e in ENGINES)
        },
    }
    labels = {f"{name} ({kind})": (kind, name) for kind, name in listed}
    in_use = _in_use()
    wanted = (
        visitor.inspected,
        visitor.state.profile and in_use,
        *reversed(visitor.fitted),
        in_use,
    )
    matches = (label for name in wanted for label, shown in labels.items() if shown[1] == name)
    label = next(matches, next(iter(labels)))
    choice.selectbox(
        "Profile",
        list(labels),
        help="Bundled ones serve every model; the others are fitted to your own measurements.",
        **controls.bound("shown", label, lambda k: setattr(visitor, "inspected", labels[k][1])),
    )
    kind, name = labels[label]
    profile = listed[kind, name]
    _heading(profile, kind, name, name == in_use)
    ui.facts(profile_lines(profile_facts(profile, None))[1:-1])
    calibration = visitor.fitted[name].calibration if kind == UPLOADED else None
    if kind == SAVED and (run_id := saved[name].run_id):
        with open_store() as store:
            run = store.run(run_id)
        calibration = _refit(f"{run.digest} {run.updated_at}", name.endswith(RAW), run)
    if kind != BUNDLED:
        _summary(profile, calibration, stored=kind == SAVED)
    ui.warnings(list(dict.fromkeys(_doubts(profile, calibration))))
    if calibration:
        _fit(calibration)
    else:
        ui.text(
            "", "It holds no timed steps to plot. Import a harness file to see a fit's residuals."
        )
    _coverage(profile)
    if kind == BUNDLED:
        _validation()
    ui.heading("Provenance")
    ui.items(dict.fromkeys(profile.provenance + (serving().provenance if kind == BUNDLED else ())))
    _commands(kind, name)


def _in_use() -> str | None:
    """The name of the profile that prices the What-if fleet."""
    state = session.current().state
    try:
        profile = profiles.costs(state).of(deploy(state.deployment())).profile
    except InputError:
        return state.profile.name if state.profile else None
    return profile.name.removesuffix("-datasheet")


def _doubts(profile: Profile, calibration: Calibration | None) -> list[str]:
    """As `calibrate fit` prints them, with those of the fit itself first."""
    of_the_fit = (
        [w for w in calibration.warnings if w not in profile.caveats] if calibration else []
    )
    return [*(w.replace("--plot", "The chart below") for w in of_the_fit), *profile.caveats]


def _heading(profile: Profile, kind: str, name: str, in_use: bool) -> None:
    source = wording.SOURCES.get(profile.source, profile.source)
    used = "What-if and Size use it now." if in_use else "It is not in use."
    ui.title(f"Profile {profile.name}", f"Step costs {source}. {used}")
    with st.container(horizontal=True):
        tip = "What-if and Size then price steps with it, on its model and GPU."
        use = st.button("Use in What-if", "use", tip, type="primary")
        st.download_button(
            "Download",
            profile.to_json,
            name if kind == UPLOADED else f"{offered.file_name(name)}.json",
            help="The file that `--profile` takes.",
            on_click="ignore",
        )
        becomes = "is stored, but is not" if profile.withheld else "becomes"
        tip = f"It {becomes} the default for its model and GPU, for all who use this database."
        save = kind == UPLOADED and st.button("Save for everyone", "keep", tip)
        may_insist = kind == UPLOADED and profile.withheld and not profile.withheld.final
        insist = bool(may_insist) and st.button("Make it the default anyway", "insist")
    if save or insist:
        profiles.save(name, insist)
        st.rerun()
    if use:
        _use(profile, Ref(BUNDLED) if kind == BUNDLED else Ref(name, profiles.digest(profile)))


def _use(profile: Profile, ref: Ref) -> None:
    """On the model and GPU that it is for, which the search then holds too."""
    visitor = session.current()
    flags = asdict(profile.target) if profile.target else {}
    if profile.target and profile.target.model not in offered.models():
        flags["model"] = NONE
    flags["gpu"] = profile.gpu if profile.gpu in offered.gpus() else NONE
    read, problems = links.checked(flags)
    state, moved = replace(visitor.state, profile=ref, step_cost=None), []
    for name in flags:
        value = None if (name, read[name]) in USUAL else read[name]
        if value != state.get(name):
            moved.append(f"{LABELS[name]} {as_text(read[name])}")
        state = state.chosen(name, value)
    notes = [f"Set to what the profile is for: {', '.join(moved)}."] if moved else []
    visitor.open(state, problems, notes)
    st.switch_page("views/what_if.py")


@st.cache_resource(max_entries=4, ttl=KEPT_FOR, show_spinner="Fitting")
def _refit(version: str, raw: bool, _run: Run) -> Calibration:
    with open_store() as store:
        return fit_run(store, _run, raw)


def _summary(profile: Profile, calibration: Calibration | None, stored: bool) -> None:
    summary = summarize(profile, architecture(calibration.run) if calibration else None)
    ui.heading("What it changes")
    ui.facts(summary_lines(summary, stored))
    if stored:
        ui.command(summary["next"])


def _fit(calibration: Calibration) -> None:
    ui.heading(
        "Measured against fitted",
        "Each step of the run as it was measured, and as predicted by a fit that did not see it.",
    )
    left, right = st.columns((3, 2), gap="medium")
    with left:
        ui.chart(fit_chart(calibration), 320)
    with right:
        errors = calibration.fit.errors().itertuples()
        rows = [(e.phase, f"{e.steps:,}", f"{e.mean:.1%}", f"{e.p90:.1%}") for e in errors]
        ui.table(("Held-out error", "Steps", "Mean", "p90"), rows)
    ui.heading("Residuals", "A trend along an axis shows a cost that the fit has missed.")
    ui.side_by_side(residual_panels(calibration), 260)


def _coverage(profile: Profile) -> None:
    ui.heading("Covered range, against what the trace needs")
    if not profile.coverage:
        ui.text("This profile does not say which steps were measured.")
        return
    state = session.current().state
    try:
        fleet = WhatIf.of(state).examine()
    except InputError as error:
        ui.notice("warning", f"The What-if fleet cannot be replayed. {error}")
        return
    covered, needed = asdict(profile.coverage), fleet["largest_step"]
    rows = [
        (
            label,
            f"{covered[k]:,}",
            f"{needed[k]:,}",
            "covered" if needed[k] <= covered[k] else "extrapolated",
        )
        for k, label in EXTENTS.items()
    ]
    ui.table(("Largest step", "Measured up to", "The trace needs", ""), rows)
    used = fleet["predicted"]["profile"]
    ui.text(
        "",
        f"Needs are simulated: {state.trace.name} on the What-if fleet, {findings.size(fleet)}, "
        f"with shared KV blocks counted once. That replay used the step costs {used['name']}, and "
        f"{used['time_outside_range']:.1%} of its time was outside their range.",
    )


def _validation() -> None:
    ui.heading(
        "Validation against real servers",
        "Mean absolute error of bundled profiles on public runs, each server or model predicted "
        "with terms fitted without it. The table is the same for every GPU.",
    )
    rows = [
        (
            name.removesuffix("/all").replace("/", ", "),
            f"{errors['runs']:,.0f}",
            *(f"{errors[metric]:.1%}" if metric in errors else "–" for metric in VALIDATED),
        )
        for name, errors in serving().held_out_error.items()
        if name.endswith("/all")
    ]
    ui.table(("Data", "Runs", *(runs.LABELS[metric] for metric in VALIDATED)), rows)
    ui.text(
        "",
        "Past saturation a small error in step cost moves latency far more than throughput. The "
        "closed loops' TTFT is dominated by start-up bursts that their data does not describe.",
    )


def _commands(kind: str, name: str) -> None:
    if kind == UPLOADED:
        file = session.current().fitted[name].file
        lines = [["calibrate", "import", as_argument(file)], ["calibrate", "fit", "--out", name]]
    else:
        lines = [["calibrate", "show", name] if kind == SAVED else ["calibrate", "list"]]
    lines.append(["validate", "RUNS.csv", "--profile", BUNDLED if kind == BUNDLED else name])
    ui.command(*(shlex.join(["servecast", *words]) for words in lines))
    ui.text("", "The last line scores the profile on your own served runs.")


page()
