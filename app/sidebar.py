"""The few controls that every question needs, and then the rest by topic."""

from collections.abc import Sequence
from functools import partial

import streamlit as st

from app import controls, offered, pasted, session, ui
from app.controls import control, row
from app.settings import ALL, DRAWING, READING, SEARCHED, SHAPING, SIZING, STRETCH

LAYOUT = ("data_parallel_size", "pipeline_parallel_size", "enable_expert_parallel")
ENGINE = ("scheduler", "router", *SEARCHED[2:], "quantization", "kv_cache_dtype", "max_model_len")
TOPICS = {
    "Objectives": ("slo_window",),
    "Traffic": (*STRETCH, *SHAPING),
    "Engine": (*ENGINE, "enable_prefix_caching"),
    "Layout": LAYOUT,
    "Prefill pool": tuple(f"prefill_{name}" for name in ("replicas", "gpu", "tp", *LAYOUT)),
    "Speculation": ("num_speculative_tokens", "acceptance_length", "speculative_method"),
    "Sessions and cache": ("closed_loop", "concurrency", "kv_offloading_size", *DRAWING),
    "Autoscaling": ("autoscale",),
    "Step costs": ("step_cost",),
}
ELSEWHERE = {
    *("model", "gpu", "rate_scale", *SIZING, *SEARCHED, *READING),
    *(name for names in TOPICS.values() for name in names),
}
WHEN_SEARCHING = {
    **dict.fromkeys(SEARCHED, "searched"),
    **dict.fromkeys(LAYOUT, "searched, for experts"),
    **dict.fromkeys(("router", "kv_offloading_size"), "searched, for shared prefixes"),
}
PRICES_IN_A_ROW = 3
EXAMPLES = {"autoscale": "min=1,max=8,target=32", "window": "10m:20m", "busiest": "10m"}


def show(searching: bool = False) -> None:
    """With `searching`, a setting that the search chooses is empty unless it is held."""
    state, field = controls.shown(searching), partial(_field, searching=searching)
    with st.sidebar:
        controls.trace()
        field("model")
        row(partial(field, "gpu"), partial(controls.price, state.fleet["gpu"], label="Price ($/h)"))
        row(partial(field, "replicas"), partial(field, "tp"))
        row(*(partial(controls.tail_limit, metric) for metric in controls.TAILS))
        control("rate_scale", step=0.25)
        for topic, names in TOPICS.items():
            _topic(topic, names, searching)
        with ui.folded("Paste a manifest", "topic paste") as opened:
            if opened:
                pasted.form()
        controls.more((name for name in ALL if name not in ELSEWHERE), "More settings", searching)


def _field(name: str, searching: bool) -> None:
    unset = f"such as {EXAMPLES[name]}" if name in EXAMPLES else "default"
    control(name, WHEN_SEARCHING.get(name, unset) if searching else unset, searching=searching)


def _topic(topic: str, names: Sequence[str], searching: bool) -> None:
    """It opens by itself when it comes to hold a setting, so that none is out of sight."""
    state, key = controls.shown(searching), f"topic {topic}"
    besides = {"Objectives": not all(map(controls.is_tail, state.slo)), "Step costs": state.profile}
    in_use, was = bool(state.pick(names) or besides.get(topic)), f"{key} in use"
    if in_use and (not st.session_state.get(was) or key not in st.session_state):
        st.session_state[key] = True
    st.session_state[was] = in_use
    with ui.folded(topic, key) as opened:
        if not opened:
            return
        if topic == "Objectives":
            controls.other_objectives()
        elif topic == "Step costs":
            controls.profile()
        for name in names:
            _field(name, searching)
        if topic == "Prefill pool" and state.get("prefill_gpu") not in (None, state.fleet["gpu"]):
            controls.price(state.fleet["prefill_gpu"])
        if topic == "Autoscaling" and state.get("autoscale") and not searching:
            for gpu in dict.fromkeys(filter(None, (state.fleet["gpu"], state.get("prefill_gpu")))):
                controls.price(gpu, "reserved_price")


def other_gpus() -> None:
    """For a page that compares GPUs: which, and the price of each."""
    visitor, state = session.current(), controls.shown(searching=True)
    st.multiselect(
        "Compare with",
        offered.gpus(),
        format_func=controls.gpu_label,
        placeholder="Other GPUs",
        help="They are compared by cost if all have a price, and otherwise by their number.",
        **controls.bound(
            "other_gpus",
            list(state.other_gpus),
            lambda gpus: visitor.enter("search", [*state.search, *(f"gpu={gpu}" for gpu in gpus)]),
        ),
    )
    in_sidebar = (state.fleet["gpu"], state.get("prefill_gpu"))
    prices([gpu for gpu in state.gpus() if gpu not in in_sidebar])


def prices(gpus: Sequence[str], kind: str = "price") -> None:
    for start in range(0, len(gpus), PRICES_IN_A_ROW):
        for column, gpu in zip(st.columns(PRICES_IN_A_ROW), gpus[start:], strict=False):
            with column:
                controls.price(gpu, kind)
