"""The pieces that pages are made of. All text is escaped, since Markdown would act on a file's."""

import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from functools import cache
from html import escape
from pathlib import Path
from typing import Any, Literal, NamedTuple

import altair
import streamlit as st

from app.messages import with_controls
from planner.report.theme import chart_spec
from planner.report.wording import Marked, count, verdict

LINE = 100  # characters of a command that fit a laptop's screen
WARNINGS_SHOWN = 3
NARROW_TABLE = 3  # columns that fit a phone

# Checking every chart against Vega-Lite's schema would take most of a redraw.
altair.utils.schemapi.disable_debug_mode()


class Tile(NamedTuple):
    name: str
    value: str
    note: str = ""
    change: str = ""  # against the baseline
    met: bool | None = None


def style() -> None:
    st.html(Path(__file__).with_name("style.css"))


def _show(html: str) -> None:
    st.html(f'<div class="sc">{html}</div>')


def _tag(name: str, text: str) -> str:
    return f"<{name}>{escape(text)}</{name}>" if text else ""


def _advice(name: str, text: str) -> str:
    return _tag(name, with_controls(text))


def _marked(text: str) -> str:
    if isinstance(text, Marked):
        return f'<span class="{text.mark}">{escape(text)}</span>'
    return escape(text)


def title(text: str, note: str = "") -> None:
    _show(_tag("h2", text) + _tag("small", note))


def heading(text: str, note: str = "") -> None:
    _show(_tag("h3", text) + _tag("small", note))


def text(body: str, note: str = "") -> None:
    _show(_advice("p", body) + _advice("small", note))


def notice(kind: Literal["info", "warning", "error"], body: str) -> None:
    role = "alert" if kind == "error" else "status"
    _show(f'<p class="notice {kind}" role="{role}">{escape(with_controls(body))}</p>')


def caution(body: str) -> None:
    _show(f'<p class="caution">{escape(with_controls(body))}</p>')


def warnings(found: Sequence[str]) -> None:
    """They are ranked, so the lesser ones are folded away."""
    for warning in found[:WARNINGS_SHOWN]:
        notice("warning", warning)
    if rest := found[WARNINGS_SHOWN:]:
        with st.expander(count(len(rest), "lesser warning")):
            for warning in rest:
                notice("warning", warning)


def items(lines: Iterable[str]) -> None:
    _show(f"<ul>{''.join(_tag('li', line) for line in lines)}</ul>")


def facts(rows: Iterable[tuple[str, str]]) -> None:
    cells = (f"<dt>{escape(name)}</dt><dd>{escape(with_controls(v))}</dd>" for name, v in rows)
    _show(f"<dl>{''.join(cells)}</dl>")


def tiles(shown: Iterable[Tile]) -> None:
    cells = (
        f"<div>{'' if t.met is None else _marked(verdict(t.met))}{_tag('small', t.name)}"
        f"{_tag('b', t.value)}{_tag('em', t.change)}{_advice('small', t.note)}</div>"
        for t in shown
    )
    _show(f'<div class="tiles">{"".join(cells)}</div>')


def table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> None:
    """On a phone, each row of a wide one becomes a card, whose cells carry their columns' names."""

    def cell(name: str, text: str) -> str:
        return f'<td data-column="{escape(name)}">{_marked(text)}</td>'

    head = "".join(f"<th>{escape(name)}</th>" for name in header)
    body = "".join(f"<tr>{''.join(map(cell, header, row))}</tr>" for row in rows)
    kind = "wide" if len(header) > NARROW_TABLE else "narrow"
    _show(f'<div class="scroll"><table class="{kind}"><tr>{head}</tr>{body}</table></div>')


def code(lines: str) -> None:
    """A box for each command, since each node's is copied by itself."""
    for line in lines.splitlines():
        st.code(_continued(line), language=None, wrap_lines=True)


def _continued(line: str) -> str:
    """Continued before a flag, since a browser would break the line at a flag's own hyphens."""
    rows = [""]
    for part in re.findall(r"(?:'[^']*'|\"[^\"]*\"|#.*|(?! --).)+| ", line):
        if len(rows[-1] + part) > LINE and part.startswith("--"):
            rows[-1] += "\\"
            rows.append("  ")
        rows[-1] += part
    return "\n".join(rows)


@contextmanager
def folded(label: str, key: str, opened: bool = False) -> Iterator[bool]:
    """Yields whether it is open. What is closed need not be worked out, sent or drawn."""
    with (box := st.expander(label, opened, key=key, on_change="rerun")):
        yield bool(box.open)


@contextmanager
def progress(doing: str) -> Iterator[Callable[[float], None]]:
    """Drawing is also where Streamlit stops a run that the visitor has moved on from."""
    place = st.empty()

    def advance(done: float) -> None:
        place.progress(done, f"{doing}. Moving any control stops it.")

    advance(0.0)
    try:
        yield advance
    finally:
        place.empty()


def command(*lines: str) -> None:
    heading("The same from the command line")
    code("\n".join(lines))


@cache
def _look() -> dict[str, Any]:
    """The report's, set tighter. Streamlit adds the colours of text in its light or dark theme."""
    look: dict[str, Any] = chart_spec(altair.Chart().mark_point())["config"]
    look["axis"] |= {"labelPadding": 4, "titlePadding": 6, "titleFontSize": 12, "labelFontSize": 11}
    return look | {
        "title": {"fontSize": 14, "anchor": "start", "offset": 8},
        "legend": {"labelFontSize": 12, "offset": 6, "padding": 0, "labelLimit": 260},
    }


def chart(drawn: Any, height: int = 250) -> None:
    """As wide as its column. `height` includes its axes, title and legend."""
    fitted = {
        "height": height,
        "padding": dict.fromkeys(("left", "right", "top", "bottom"), 3),
        "autosize": {"type": "fit", "contains": "padding"},
    }
    spec = drawn.to_dict(validate=False) | fitted | {"config": _look()}
    st.vega_lite_chart(spec=spec, width="stretch")


def side_by_side(charts: Sequence[Any], height: int = 250, most: int = 3) -> None:
    across = 2 if len(charts) == 4 else min(len(charts), most)
    for start in range(0, len(charts), across or 1):
        for column, drawn in zip(st.columns(across), charts[start : start + across], strict=False):
            with column:
                chart(drawn, height)
