"""The flags that describe a deployment and its step cost, built from `Deployment`'s fields."""

from dataclasses import dataclass, field, make_dataclass
from typing import TYPE_CHECKING, Annotated, Any

from typer import Context, Option

from planner.cli.db import DbOption
from planner.deployment import flag, plain_kind
from planner.engines.settings import ACCEPTED, SETTINGS, read_setting

if TYPE_CHECKING:
    from planner.cost.select import Costs

_METAVARS = {int: "INTEGER", float: "FLOAT", str: "TEXT"}

FromVllm = Annotated[
    str | None,
    Option(
        "--from-server",
        "--from-vllm",
        metavar="FILE|COMMAND",
        help="Take unset engine flags from vLLM's or SGLang's log, script, Compose file, Helm "
        "values or manifest, or from 'vllm serve …' in quotes.",
    ),
]


def _option(name: str) -> tuple[str, Any, Any]:
    setting, own = ACCEPTED[name], name in SETTINGS
    kind, words = plain_kind(setting.annotation), (name, *setting.aliases)
    names = [flag(word) for word in words]
    if not own:  # an engine's own flag may have underscores
        names = list(dict.fromkeys([*names, f"--{name}"]))
    elif kind is bool:
        names = [f"{each}/--no-{each[2:]}" for each in names]
    names += [f"-{word}" for word in words if len(word) == 2]  # vLLM's -tp and -pp
    choices = f" One of {', '.join(setting.choices)}." if setting.choices else ""
    option = Option(
        *names,
        help=setting.help + choices,
        metavar=_METAVARS.get(kind),
        show_default=False,
        hidden=not own,  # the manual lists the engines' own; --help is long enough without them
    )
    # Unset flags stay None, since their defaults depend on the GPU and the scheduler.
    taken: Any = bool if kind is bool else str
    return name, Annotated[taken | None, option], field(default=None)


class _Warned:
    __slots__ = ("warnings",)  # about the server that was read; `vars` gives only settings


def _read(options: Any) -> None:
    """Type the flags, fill in the unset ones from a server's, and leave only settings."""
    values, options.warnings = vars(options), ()
    searches = values.pop("context").command.name == "plan"  # for the number of replicas
    for name, value in values.items():
        if name in ACCEPTED and value is not None:
            values[name] = read_setting(name, value)
    if source := values.pop("from_vllm"):
        from planner.engines.servers import read_server

        config = read_server(source, values, counts_copies=not searches)
        options.warnings = config.warnings
        values.update(config.settings)


def _options_without(*left_out: str) -> type:
    options = [_option(name) for name in ACCEPTED if name not in left_out]
    return make_dataclass(
        "DeploymentOptions",
        [("context", Context), ("from_vllm", FromVllm, field(default=None)), *options],
        bases=(_Warned,),
        namespace={"__post_init__": _read},
    )


if TYPE_CHECKING:
    DeploymentOptions = Any
    MeasuredOptions = Any
else:
    DeploymentOptions = _options_without("seed")  # which comes with the trace's flags
    # Of a server that was measured, under a load that the measurements describe.
    MeasuredOptions = _options_without("seed", "concurrency")


@dataclass(frozen=True)
class CostOptions:
    profile: Annotated[
        str | None,
        Option(help="A stored profile's name, a profile file, or 'bundled'. Default: the newest."),
    ] = None
    step_cost: Annotated[
        str | None,
        Option(help="Replace the profile, as in base_ms=5,token_ms=0.02,context_ms=0.00004."),
    ] = None
    db: DbOption = None

    def load(self) -> "Costs":
        from planner.store.costs import load_costs

        return load_costs(self.profile, self.step_cost, self.db)
