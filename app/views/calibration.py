"""Where step costs come from, how well they fit, and whether they cover the traffic."""

import shlex
from dataclasses import asdict

import streamlit as st

from app import offered, profiles, session, ui
from app.scenario import KEPT_FOR, WhatIf
from app.settings import NONE, deployment
from calibration.cli.display import profile_facts, profile_lines
from calibration.serving.runs import LABELS
from calibration.steps.composed import architecture
from calibration.steps.profile import RAW, Calibration, fit_run
from calibration.steps.residuals import fit_chart, residual_panels
from calibration.steps.summary import summarize, summary_lines
from planner.catalog.gpus import GPUS
from planner.cost.bundled import ENGINES, bundled_profile, serving
from planner.cost.profile import Profile
from planner.errors import InputError
from planner.report import findings, wording
from planner.report.escape import as_argument
from planner.store.costs import BUNDLED
from planner.store.store import open_store
from planner.store.tables import Run

EXTENTS = {"tokens": "Batched tokens", "sequences": "Sequences", "kv_tokens": "KV tokens"}
VALIDATED = ("ttft_mean_ms", "ttft_p99_ms", "tpot_mean_ms", "tpot_p99_ms", "throughput_rps")
UPLOADED, SAVED = "your upload", "saved"


def page() -> None:
    visitor = session.current()
    with st.sidebar:
        choice = st.container()
        _import()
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
    tip = "Bundled ones serve every model; the others are fitted to your own measurements."
    kind, name = labels[choice.selectbox("Profile", list(labels), key="shown", help=tip)]
    profile = listed[kind, name]
    _heading(profile, kind, name)
    ui.facts(profile_lines(profile_facts(profile, None))[1:-1])
    calibration = visitor.fitted[name].calibration if kind == UPLOADED else None
    if kind == SAVED and (run_id := saved[name].run_id):
        with open_store() as store:
            run = store.run(run_id)
        calibration = _refit(f"{run.digest} {run.updated_at}", name.endswith(RAW), run)
    if kind != BUNDLED:
        _summary(profile, calibration, stored=kind == SAVED)
    ui.warnings(profile.caveats)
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


def _import() -> None:
    visitor, key = session.current(), f"steps {st.session_state.get('imports', 0)}"
    tip = "The .jsonl that `python -m calibration.harness` writes on your GPU."
    file = st.file_uploader("Import a harness file", key=key, help=tip)
    ui.text("", "It is fitted for this browser tab alone, until you save it.")
    if not file:
        return
    try:
        with st.spinner("Fitting"):
            fitted = profiles.fit_upload(file.name, file.getvalue())
    except InputError as error:
        ui.notice("error", str(error))
        return
    session.keep(visitor.fitted, fitted.export, fitted)
    st.session_state.imports = st.session_state.get("imports", 0) + 1
    st.session_state.shown = f"{fitted.export} ({UPLOADED})"
    st.rerun()


def _heading(profile: Profile, kind: str, name: str) -> None:
    visitor = session.current()
    with st.container(horizontal=True, vertical_alignment="center"):
        source = wording.SOURCES.get(profile.source, profile.source)
        ui.title(f"Profile {profile.name}", f"Step costs {source}.")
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
        ui.notice("info", profiles.save(visitor.fitted[name], insist))
    if use:
        flags = deployment(visitor.settings) | (asdict(profile.target) if profile.target else {})
        flags["gpu"] = profile.gpu if profile.gpu in offered.gpus() else NONE
        flags["model"] = flags["model"] if flags.get("model") in offered.models() else NONE
        usual = (("quantization", "none"), ("kv_cache_dtype", "auto"))
        visitor.set("step_cost", None)
        visitor.set("profile", BUNDLED if kind == BUNDLED else name)
        visitor.adopt({k: v for k, v in flags.items() if (k, v) not in usual})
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
    settings = session.current().settings
    try:
        fleet = WhatIf.of(settings).examine()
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
        f"Needs are simulated: {settings['trace']} on the What-if fleet, {findings.size(fleet)}, "
        f"with shared KV blocks counted once. That replay used the step costs {used['name']}, and "
        f"{used['time_outside_range']:.1%} of its time was outside their range.",
    )


def _validation() -> None:
    ui.heading(
        "Validation against real servers",
        "Mean absolute error of bundled profiles on public vLLM runs, each server predicted with "
        "terms fitted without it, and no setting guessed. The table is the same for every GPU.",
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
    ui.table(("Data", "Runs", *(LABELS[metric] for metric in VALIDATED)), rows)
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
