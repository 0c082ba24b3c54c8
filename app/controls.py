"""Widgets for settings. The state holds the values, so that they outlive a change of page."""

from collections.abc import Callable, Iterable, Sequence
from functools import partial
from typing import Any

import streamlit as st

from app import profiles, session, ui
from app.settings import ALL, LABELS, NONE, SEARCHED, as_text
from app.state import BARE_FLEET, State, price_name
from planner.catalog.gpus import GPUS
from planner.deployment import flag
from planner.deployment.slo import Objective
from planner.sizing.question import EXAMPLE_PRICES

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


def shown(searching: bool) -> State:
    state = session.current().state
    return state.as_searched() if searching else state


def control(
    name: str, unset: str = "default", step: float | None = None, searching: bool = False
) -> None:
    """`unset` is what shows in the place of no value."""
    setting, value = ALL[name], shown(searching).get(name)
    held = searching and name in SEARCHED
    store = partial(session.current().set, name, searching=searching)
    key, needed = f"held {name}" if held else name, name in (*BARE_FLEET, "rate_scale", "spare")
    tip = f"{setting.help} On the command line: `{flag(name)}`."
    common: dict[str, Any] = {"label": setting.label, "help": tip, "placeholder": unset}
    if setting.choices:
        labels = {key: gpu.label for key, gpu in GPUS.items()} if name.endswith("gpu") else {}
        st.selectbox(
            options=list(dict.fromkeys([*setting.choices(), *[value] * (value is not None)])),
            index=0 if needed else None,  # None lets it be cleared
            format_func=lambda choice: labels.get(choice, as_text(choice)),
            **common,
            **bound(key, value, store),
        )
    elif setting.kind is str:
        st.text_input(**common, **bound(key, value or "", store))
    else:
        low, high = map(setting.kind, setting.within)
        st.number_input(
            min_value=low,
            max_value=high,
            value="min" if needed and not held else None,
            step=step,
            format="%g" if setting.kind is float else None,
            **common,
            **bound(key, value, store),
        )


def row(*widgets: Callable[[], None]) -> None:
    columns = st.columns(len(widgets), gap="xsmall", vertical_alignment="bottom")
    for column, widget in zip(columns, widgets, strict=True):
        with column:
            widget()


def trace() -> None:
    visitor = session.current()
    traces, name = visitor.traces(), visitor.find(visitor.state.trace)
    st.selectbox(
        LABELS["trace"],
        list(traces),
        0 if name else None,
        lambda name: traces[name].label,
        help="The Traces page takes uploads.",
        placeholder="choose one",
        **bound("trace", name, visitor.choose),
    )


def profile() -> None:
    visitor, refs = session.current(), profiles.refs()
    found = visitor.state.profile and profiles.find(visitor.state.profile)
    st.selectbox(
        LABELS["profile"],
        list(refs),
        None,
        help="Where step costs come from. By default the newest saved one that fits.",
        placeholder="default",
        **bound(
            "profile",
            found.name if found and found.name in refs else None,
            lambda name: visitor.set("profile", refs.get(name)),
        ),
    )


def price(gpu: str, kind: str = "price", label: str = "") -> None:
    """Each GPU has its own, which stays with it when another is chosen."""
    visitor, name = session.current(), price_name(gpu)
    example = EXAMPLE_PRICES.get(name) if kind == "price" else None

    def store(dollars: float | None) -> None:
        prices = {**visitor.state.get(kind), name: dollars}
        visitor.set(kind, {each: price for each, price in prices.items() if price})

    st.number_input(
        label or f"{LABELS[kind]} of {gpu_label(gpu)} ($/h)",
        0.0,
        1e6,
        None,
        0.1,
        "%g",
        help="What you pay for one GPU-hour, in dollars. Each GPU has its own.",
        placeholder=f"{example:g}, an example" if example else "none",
        **bound(f"{kind} {name}", visitor.state.get(kind).get(name), store),
    )


def gpu_label(gpu: str) -> str:
    return GPUS[gpu].label if gpu in GPUS else "a GPU" if gpu == NONE else price_name(gpu)


def more(names: Iterable[str], label: str, searching: bool = False) -> None:
    """Any that is set stays in sight. The others are added from a list."""
    visitor, names = session.current(), sorted(names, key=LABELS.__getitem__)
    visitor.added.update(shown(searching).pick(names))
    for name in names:
        if name in visitor.added:
            control(name, searching=searching)
            ui.text("", ALL[name].help)
    st.selectbox(
        label,
        [name for name in names if name not in visitor.added],
        None,
        LABELS.__getitem__,
        placeholder="Add a setting",
        help="The command line's other flags. Clear one to return to its default.",
        **bound(label, None, visitor.added.add),
    )


def is_tail(text: str, metrics: Sequence[str] = TAILS) -> bool:
    return text.startswith(tuple(f"{metric}.p99=" for metric in metrics)) and "@" not in text


def tail_limit(metric: str) -> None:
    visitor = session.current()
    slo = visitor.state.slo
    own = [text for text in slo if is_tail(text, [metric])]

    def store(limit: float | None) -> None:
        place = slo.index(own[0]) if own else len(slo)
        new = [f"{metric}.p99={limit:.3f}ms"] if limit else []
        visitor.enter("slo", [*slo[:place], *new, *(t for t in slo[place:] if t not in own)])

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


def other_objectives() -> None:
    visitor = session.current()
    tails, others = ([t for t in visitor.state.slo if is_tail(t) == tail] for tail in (True, False))
    st.multiselect(
        LABELS["slo"],
        list(dict.fromkeys([*OTHER_OBJECTIVES, *others])),
        accept_new_options=True,
        placeholder="Pick or type one",
        help="Anything that `--slo` takes, such as `e2e.mean=5s@tenant`.",
        **bound("objectives", others, lambda texts: visitor.enter("slo", [*tails, *texts])),
    )
