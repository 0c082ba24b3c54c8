"""A state as the parameters of a URL, and back; and the state of a command that a plan recorded.

Everything from outside passes through `from_query`, which admits only names that are offered.
"""

import re
import shlex
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from itertools import takewhile
from pathlib import PurePath
from typing import Any

from app.settings import ALL, NONE, SEARCHED, as_text, parameter
from app.state import BARE_FLEET, DIGITS, Flags, Ref, State, price_name, price_words
from planner.catalog.gpus import GPUS, gpu_key
from planner.deployment import NAMED, flag
from planner.deployment.slo import Objective
from planner.engines.aliases import ALIASES, translate
from planner.engines.current import parts_of
from planner.engines.settings import SETTINGS, canonical, read_setting
from planner.errors import InputError
from planner.sizing.question import Question

Query = dict[str, list[str]]
Read = tuple[State, list[str]]  # what could be read, and what was wrong with the rest

REFS = ("trace", "profile")
PRICES = ("price", "reserved_price")
ANY_SLO = ("ttft.p99=1s",)  # for a question that only parses a flag


def to_query(state: State) -> Query:
    query: dict[str, Sequence[Any]] = {}
    for name in REFS:
        if ref := state.get(name):
            query |= {name: [ref.name], f"{name}_sha256": [ref.digest] if ref.digest else []}
    query |= {name: [value] for name, value in state.pick(ALL).items()}
    query |= {name: price_words(state.get(name)) for name in PRICES}
    gpus = [f"gpu={','.join(state.other_gpus)}"] if state.other_gpus else []
    query |= {
        "slo": state.slo,
        "headroom": [f"{as_text(state.headroom)}%"] if state.headroom else [],
        "spare": [state.spare] if state.spare else [],
        "search": [*state.search, *gpus],
        "hold": [
            f"{parameter(k)}={'' if v is None else as_text(v)}" for k, v in state.held.items()
        ],
        "current": [state.current] if state.current else [],
    }
    return {parameter(name): list(map(as_text, texts)) for name, texts in query.items() if texts}


def from_query(query: Mapping[str, Sequence[str]], start: State | None = None) -> Read:
    state, problems = start or State.first(), list[str]()
    given = {canonical(key): texts for key, texts in query.items()}
    for name in REFS:
        names, digests = given.pop(name, None), given.pop(f"{name}_sha256", [""])
        if names:
            state = state.changed({name: Ref(names[-1], digests[-1][:DIGITS])})
    aliased = {}
    # A price that names no GPU is for those of the link, so they are read first.
    for name in sorted(given, key=lambda name: name in PRICES):
        with _noting(problems):
            if name in ALIASES and name not in ALL:
                aliased[name] = read_setting(name, given[name][-1])
            else:
                state = state.changed(read(name, given[name], state))
    with _noting(problems):
        stated = state.pick(name for name in given if name in SETTINGS)
        for name, value in translate(stated | aliased).items():
            if name not in stated:
                state = state.changed({name: ALL[name].read(as_text(value))})
    return state, problems


@contextmanager
def _noting(problems: list[str]) -> Iterator[None]:
    try:
        yield
    except InputError as error:
        problems.append(str(error))


def read(name: str, texts: Sequence[str], state: State) -> Flags:
    """The changes to a state that one parameter makes."""
    match name:
        case "slo":
            return {name: tuple(dict.fromkeys(str(Objective.parse(text)) for text in texts))}
        case "price" | "reserved_price":
            prices = Question(slo=ANY_SLO, price=texts).prices()
            gpus = (
                dict.fromkeys([*state.gpus(), *state.as_searched().gpus()]) if "" in prices else ()
            )
            every = prices.pop("", None)
            return {name: {price_name(gpu): every for gpu in gpus} | prices}
        case "headroom":
            return {name: round(100 * (Question(slo=ANY_SLO, headroom=texts[-1]).load() - 1), 9)}
        case "search":
            return _search(texts)
        case "hold":
            return {"held": dict(map(_held, texts))}
        case "current":
            parts = [_listed(part, name) if "=" in part else part for part in parts_of(texts[-1])]
            return {name: ",".join(parts)}
        case _ if name in ALL:
            return {name: ALL[name].read(texts[-1])}
    raise InputError(f"There is no setting {parameter(name)!r}.")


def _search(texts: Sequence[str]) -> Flags:
    words, gpus = [], list[str]()
    for text in texts:
        word = text if text.startswith("split") else _listed(text, "search")
        name, _, listed = word.partition("=")
        if name == "gpu" and listed:
            gpus += listed.split(",")
        else:
            words.append(word)
    return {"search": tuple(dict.fromkeys(words)), "other_gpus": tuple(dict.fromkeys(gpus))}


def _listed(text: str, where: str) -> str:
    """`SETTING=A,B`, once it is sure to name no file. The search reads the rest."""
    key, _, listed = text.partition("=")
    if (name := canonical(key)) not in SETTINGS:
        raise InputError(f"There is no setting {key!r} for {flag(where)}.")
    if name not in NAMED:
        return text
    values = [_named(name, value.strip()) for value in listed.split(",") if listed]
    return f"{parameter(name)}={','.join(values)}".removesuffix("=")


def _named(name: str, text: str) -> str:
    """A command may spell a built-in GPU in other ways."""
    built_in = name != "model" and gpu_key(text) in GPUS
    return str(ALL[name].read(gpu_key(text) if built_in else text))


def _held(text: str) -> tuple[str, Any]:
    key, _, value = text.partition("=")
    if (name := canonical(key)) not in (*SETTINGS, "slo_window"):
        raise InputError(f"There is no setting {key!r} to hold.")
    if not value and name in ("model", "gpu"):
        return name, NONE
    return name, ALL[name].read(value) if value else None


def checked(fleet: Flags) -> tuple[Flags, list[str]]:
    """A fleet's flags from a plan, a profile or a manifest, read as a link's are."""
    bare = replace(State.first(), fleet=BARE_FLEET)
    state, problems = from_query(_spelled({k: [as_text(v)] for k, v in fleet.items()}), bare)
    return state.fleet, problems


def _spelled(query: Query) -> Query:
    gpus = {name: [gpu_key(query[name][-1])] for name in NAMED[1:] if name in query}
    return query | {name: keys for name, keys in gpus.items() if keys[0] in GPUS}


def of_command(command: str, files: Mapping[str, str]) -> Read:
    """`command` is a plan's or a replay's, as it was recorded. `files` gives digests by path."""
    words = shlex.split(command)[2:]
    paths = list(takewhile(lambda word: not word.startswith("--"), words))
    query, rest = dict[str, list[str]](), iter(words[len(paths) :])
    for word in rest:
        name = canonical(word)
        switch = re.sub("^no_", "", name)
        if switch in ALL and ALL[switch].kind is bool:
            query[switch] = [as_text(switch == name)]
        else:
            query.setdefault(name, []).append(next(rest, ""))
    trace = Ref(PurePath(paths[0]).name, files.get(paths[0], "")[:DIGITS])
    state, problems = from_query(_spelled(query), State(trace, BARE_FLEET))
    if len(paths) > 1:
        problems.append(
            f"The plan was made from {len(paths)} files, and only the first, {trace.name}, is "
            "chosen here. Merge them with `servecast trace convert`, and upload the result."
        )
    if state.fleet["gpu"] == NONE and state.other_gpus:
        state = state.changed({"gpu": state.other_gpus[0]})
    return replace(state, held=state.pick(name for name in SEARCHED if name in query)), problems
