"""Widgets for settings. The session holds the values, so that they outlive a change of page."""

from collections.abc import Callable, Iterable, Sequence
from functools import partial
from typing import Any

import streamlit as st

from app import offered, profiles, session, ui
from app.settings import ALL, DRAWING, OF_THE_FILE, as_text
from planner.catalog.gpus import GPUS
from planner.deployment.slo import Objective
from planner.errors import InputError

SEARCHED = ("replicas", "tp", "max_num_seqs", "max_num_batched_tokens")
FIRST = ("trace", "model", "gpu", "rate_scale", "scheduler", "router", *SEARCHED)
LAYOUT = ("data_parallel_size", "pipeline_parallel_size", "enable_expert_parallel")
GROUPS = {  # folded away until one of their settings is set
    "Autoscaling": ("autoscale",),
    "Sessions and cache": ("closed_loop", "active_sessions", "concurrency", "kv_offloading_size"),
    "Layout": LAYOUT,
    "Prefill pool": tuple(f"prefill_{name}" for name in ("replicas", "tp", *LAYOUT)),
    "Speculation": ("num_speculative_tokens", "acceptance_length", "speculative_method"),
}
GROUPED = [name for names in GROUPS.values() for name in names]
TAILS = ("ttft", "tpot")
OTHER_OBJECTIVES = (
    "ttft.p50=200ms",
    "itl.p99=100ms",
    "e2e.p99=30s",
    "99%:ttft=500ms,tpot=50ms",
    "session.p90=1.2x",
)


def bound(key: str, value: Any, store: Callable[[Any], None]) -> dict[str, Any]:
    """The arguments that make a widget show `value`, and hand a new one to `store`."""
    visitor = session.current()
    # On another page the browser has forgotten the value, though the server has not.
    moved, visitor.drawn[key] = visitor.drawn.get(key) != visitor.page, visitor.page
    if moved or key not in st.session_state or st.session_state[key] != value:
        st.session_state[key] = value
    return {"key": key, "on_change": lambda: store(st.session_state[key])}


def control(name: str, unset: str = "default", step: float | None = None) -> None:
    """`unset` is what shows in the place of no value."""
    visitor, setting = session.current(), ALL[name]
    value, store = visitor.settings.get(name), partial(visitor.set, name)
    needed = name in offered.defaults()
    common: dict[str, Any] = {"label": setting.label, "help": setting.help, "placeholder": unset}
    choices: Sequence[Any] | None = setting.choices() if setting.choices else None
    labels = {key: gpu.label for key, gpu in GPUS.items()} if name.endswith("gpu") else {}
    if name == "trace":
        labels = {key: source.label for key, source in visitor.traces().items()}
        choices = list(labels)
    elif name == "profile":
        choices = profiles.names()
    if choices is not None:
        st.selectbox(
            options=choices,
            index=0 if needed and value in choices else None,  # None lets it be cleared
            format_func=lambda choice: labels.get(choice, as_text(choice)),
            **common,
            **bound(name, value if value in choices else None, store),
        )
    elif setting.kind is str:
        st.text_input(**common, **bound(name, value or "", store))
    else:
        low, high = map(setting.kind, setting.within)
        st.number_input(
            min_value=low,
            max_value=high,
            value="min" if needed else None,
            step=step,
            format="%g" if setting.kind is float else None,
            **common,
            **bound(name, value, store),
        )


def row(*widgets: Callable[[], None]) -> None:
    for column, widget in zip(st.columns(len(widgets), gap="xsmall"), widgets, strict=True):
        with column:
            widget()


def sidebar(searching: bool = False) -> None:
    """With `searching`, it leaves out what a search chooses."""
    with st.sidebar:
        control("trace", "choose one")
        control("model")
        row(partial(control, "gpu"), partial(control, "rate_scale", step=0.25))
        if not searching:
            row(partial(control, "replicas"), partial(control, "tp"))
        row(*(partial(_tail_limit, metric) for metric in TAILS))
        router = "the best" if searching else "round-robin"
        row(partial(control, "scheduler", "vllm"), partial(control, "router", router))
        if not searching:
            row(*(partial(control, name) for name in SEARCHED[2:]))
        _other_objectives()
        for label, names in GROUPS.items():
            _group(label, names, searching)
        elsewhere = {*FIRST, *GROUPED, *OF_THE_FILE} - set(DRAWING[1:])
        more(name for name in ALL if name not in elsewhere)


def _group(label: str, names: Sequence[str], searching: bool) -> None:
    visitor = session.current()
    if any(name in visitor.settings for name in names):
        visitor.added.add(label)  # so that it stays open when its last setting is cleared
    with st.expander(label, expanded=label in visitor.added):
        for name in names:
            searched = searching and name in (*LAYOUT, "kv_offloading_size")
            control(name, "searched" if searched else "default")


def more(names: Iterable[str], label: str = "More settings") -> None:
    """Any that is set stays in sight. The others are added from a list."""
    visitor, names = session.current(), sorted(names)
    shown = [name for name in names if name in visitor.settings or name in visitor.added]
    for name in shown:
        visitor.added.add(name)
        control(name)
        ui.text("", ALL[name].help)
    st.selectbox(
        label,
        [name for name in names if name not in shown],
        None,
        lambda name: ALL[name].label,
        placeholder="Add a flag",
        help="The command line's other flags. Clear one to return to its default.",
        **bound(label, None, visitor.added.add),
    )


def _is_tail(text: str, metrics: Sequence[str] = TAILS) -> bool:
    return text.startswith(tuple(f"{metric}.p99=" for metric in metrics)) and "@" not in text


def _tail_limit(metric: str) -> None:
    visitor = session.current()
    slo = visitor.settings["slo"]
    own = [text for text in slo if _is_tail(text, [metric])]

    def store(limit: float | None) -> None:
        place = slo.index(own[0]) if own else len(slo)
        new = [f"{metric}.p99={limit:.3f}ms"] if limit else []
        _set_slo([*slo[:place], *new, *(text for text in slo[place:] if text not in own)])

    meaning = {"ttft": "their first token", "tpot": "each later token, on average"}[metric]
    st.number_input(
        f"{metric.upper()} p99 (ms)",
        min_value=0.0,
        value=None,
        step={"ttft": 50.0, "tpot": 5.0}[metric],
        format="%g",
        placeholder="no limit",
        help=f"SLO: 99% of requests wait no longer than this for {meaning}.",
        **bound(metric, min((Objective.parse(t).limit_ms for t in own), default=None), store),
    )


def _other_objectives() -> None:
    slo = session.current().settings["slo"]
    tails, others = ([text for text in slo if _is_tail(text) == tail] for tail in (True, False))
    st.multiselect(
        "Other objectives",
        list(dict.fromkeys([*OTHER_OBJECTIVES, *others])),
        accept_new_options=True,
        placeholder="Pick or type one",
        help="Anything that `--slo` takes, such as `e2e.mean=5s@tenant`.",
        **bound("objectives", others, lambda texts: _set_slo([*tails, *texts])),
    )


def _set_slo(texts: Sequence[str]) -> None:
    visitor = session.current()
    try:
        visitor.set("slo", list(dict.fromkeys(str(Objective.parse(text)) for text in texts)))
    except InputError as error:
        visitor.problems = [str(error)]


def stop_at_problems() -> None:
    """No figures are shown for settings other than those that were asked for."""
    visitor = session.current()
    for problem in visitor.problems:
        ui.notice("error", problem)
    if visitor.problems:
        st.button("Continue with the settings shown", on_click=visitor.problems.clear)
        st.stop()
