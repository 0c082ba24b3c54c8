"""The flags that describe a deployment and its step cost, built from `Deployment`'s fields."""

from dataclasses import dataclass, field, fields, make_dataclass
from typing import TYPE_CHECKING, Annotated, Any

from typer import Option

from planner.cli.console import warn
from planner.cli.db import DbOption
from planner.deployment import NAMED, Deployment, flag
from planner.engines.aliases import ALIASES, translate
from planner.engines.vllm.config import read_vllm

if TYPE_CHECKING:
    from planner.cost.select import Costs


_FIELDS = {setting.name: setting for setting in fields(Deployment)}

FromVllm = Annotated[
    str | None,
    Option(
        metavar="LOG|COMMAND",
        help="Take unset engine flags from vLLM's start-up log, or from 'vllm serve …' in quotes.",
    ),
]


def _option(setting: Any) -> tuple[str, Any, Any]:
    notes = setting.metadata
    kind = str if setting.name in NAMED else setting.type
    names = [flag(name) for name in (setting.name, *notes["aliases"])]
    if kind in (bool, bool | None):
        names = [f"{name}/--no-{name[2:]}" for name in names]
    choices = f" One of {', '.join(notes['choices'])}." if notes["choices"] else ""
    option = Option(*names, help=notes["help"] + choices, show_default=False)
    # Unset flags stay None, since their defaults depend on the GPU and the scheduler.
    return setting.name, Annotated[kind | None, option], field(default=None)


def _alias(name: str) -> tuple[str, Any, Any]:
    """Another engine's flag. The manual lists these; `--help` is long enough without them."""
    kind: Any = _FIELDS[next(iter(ALIASES[name].values()))].type
    option = Option(*{flag(name): 0, f"--{name}": 0}, hidden=True)
    return name, Annotated[kind | None, option], field(default=None)


def _take_from_vllm(options: Any) -> None:
    """Fill in the unset flags, and leave only settings."""
    values = vars(options)
    if source := values.pop("from_vllm"):
        config = read_vllm(source, translate({k: v for k, v in values.items() if v is not None}))
        warn(config.warnings)
        values.update(config.settings)


if TYPE_CHECKING:
    DeploymentOptions = Any
else:
    # --seed comes with the trace's flags.
    _own = [_option(setting) for name, setting in _FIELDS.items() if name != "seed"]
    DeploymentOptions = make_dataclass(
        "DeploymentOptions",
        [("from_vllm", FromVllm, field(default=None)), *_own, *map(_alias, ALIASES)],
        namespace={"__post_init__": _take_from_vllm},
    )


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
