"""A scenario file: named configurations to replay side by side.

Its keys are the flags of `servecast replay`. Those at the top apply to every configuration, and
each configuration may override any of them.
"""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, fields
from difflib import get_close_matches
from functools import cache
from pathlib import Path
from typing import Any

from planner.cost.profile import Cost
from planner.deployment import NAMED, Deployment, flag, parse_value
from planner.deployment.documents import read_text, read_yaml
from planner.deployment.json_flags import as_json
from planner.deployment.slo import Objective, parse_slo
from planner.engines import deploy
from planner.engines.aliases import translate
from planner.engines.servers import read_server
from planner.engines.settings import ACCEPTED, canonical, read_setting
from planner.errors import InputError
from planner.store.costs import load_costs
from planner.trace.options import ReadOptions, Shape
from planner.trace.read import read_trace
from planner.trace.shape import reshape
from planner.trace.trace import Trace

MAX_BYTES = 2**20
_OTHER_KEYS: dict[str, Any] = {
    **{field.name: field.type for field in (*fields(ReadOptions), *fields(Shape))},
    **dict.fromkeys(("trace", "slo"), str | list[str]),
    **dict.fromkeys(("slo_window", "step_cost", "profile", "from_server"), str),
}
_KEYS = (*ACCEPTED, *_OTHER_KEYS)
_ONLY_AT_THE_TOP = ("description", "configurations")


@dataclass(frozen=True)
class Configuration:
    trace: Trace
    deployment: Deployment
    cost: Cost
    objectives: list[Objective]


@dataclass(frozen=True)
class Scenario:
    description: str
    configurations: dict[str, Configuration]


def read_scenario(path: Path, trace: Path | None = None, db: str | None = None) -> Scenario:
    """Check the whole file, and load what it names. `trace` replaces the file's own."""
    with _at(str(path)):
        document = _parse(path)
        description, named = (document.pop(key, None) for key in _ONLY_AT_THE_TOP)
        shared = _flags(document, path.parent, _ONLY_AT_THE_TOP)
        if not isinstance(named, dict) or not named:
            raise InputError("Add `configurations:`, and under it a name and flags for each one.")
        if not isinstance(description, str | None):
            raise InputError("description must be text.")
        read, configurations = cache(read_trace), {}
        for name, own in named.items():
            with _at(f"configuration {str(name)!r}"):
                flags = _merged(shared, _flags({} if own is None else own, path.parent))
                if trace:
                    flags["trace"] = str(trace)
                configurations[str(name)] = _configuration(flags, path.parent, read, db)
    return Scenario((description or "").strip(), configurations)


@contextmanager
def _at(place: str) -> Iterator[None]:
    try:
        yield
    except InputError as error:
        raise InputError(f"{place}: {error}") from error


def _parse(path: Path) -> dict[Any, Any]:
    documents = read_yaml(read_text(path, MAX_BYTES))
    if len(documents) != 1 or not isinstance(documents[0], dict):
        raise InputError("Not a scenario. It needs the keys `trace` and `configurations`.")
    return documents[0]


def _flags(entries: Any, folder: Path, others: tuple[str, ...] = ()) -> dict[str, Any]:
    if not isinstance(entries, dict):
        raise InputError("Write its flags as `key: value`, such as `max-num-seqs: 64`.")
    flags = {}
    for key, value in entries.items():
        name = canonical(str(key))
        if name not in _KEYS:
            raise InputError(f"Unknown key {str(key)!r}. {_suggestion(name, others)}")
        if name in flags:
            raise InputError(f"{key} is given twice. Keep one.")
        flags[name] = None if value is None else _located(name, read_key(name, value), folder)
    return flags


def _suggestion(name: str, others: tuple[str, ...]) -> str:
    if name.startswith("no_") and name[3:] in _KEYS:
        return f"Write `{name[3:].replace('_', '-')}: false`."
    near = get_close_matches(name.lower(), [*_KEYS, *others], n=1)
    listed = "`servecast replay --help` lists the flags that can be keys."
    return f"Did you mean {near[0].replace('_', '-')!r}?" if near else listed


def read_key(name: str, value: Any) -> Any:
    """A value for any flag of `servecast replay` that says what to replay."""
    if name == "hf_overrides" and isinstance(value, dict):
        value = as_json(value)
    if name in ACCEPTED:
        return read_setting(name, value)
    return parse_value(flag(name), _OTHER_KEYS[name], value)


def _located(name: str, value: Any, folder: Path) -> Any:
    """Paths count from the scenario's folder."""
    if name == "trace":
        return tuple(str(folder / each) for each in ([value] if isinstance(value, str) else value))
    if name in (*NAMED, "profile") and value.endswith((".json", ".toml")):
        return str(folder / value)
    return value


def _merged(shared: Mapping[str, Any], own: Mapping[str, Any]) -> dict[str, Any]:
    """Undo aliases first, so that a configuration overrides a setting under any of its names."""
    scheduler = {
        "scheduler": own.get("scheduler") or shared.get("scheduler") or Deployment.scheduler
    }
    flags = translate({**shared, **scheduler}) | translate({**own, **scheduler})
    flags["scheduler"] = own.get("scheduler") or shared.get("scheduler")  # or a server's own
    return {name: value for name, value in flags.items() if value is not None}


def _configuration(
    flags: Mapping[str, Any], folder: Path, read: Any, db: str | None
) -> Configuration:
    def among(names: Any) -> dict[str, Any]:
        return {name: value for name, value in flags.items() if name in names}

    if not flags.get("trace"):
        raise InputError("No trace. Add `trace: PATH` to the file, or give --trace.")
    slo = flags.get("slo")
    objectives = parse_slo([slo] if isinstance(slo, str) else slo, flags.get("slo_window"))
    server = read_server(flags.get("from_server"), among(ACCEPTED), folder=folder)
    deployment = deploy(server.settings)
    cost = load_costs(flags.get("profile"), flags.get("step_cost"), db).of(deployment)
    trace = read(flags["trace"], ReadOptions(**among(ReadOptions.__annotations__)))
    trace = reshape(trace, Shape(**among(Shape.__annotations__)))
    return Configuration(trace.warn(*server.warnings), deployment, cost, objectives)
