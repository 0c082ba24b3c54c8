"""Every setting of a deployment, under each of its names, and how a value for one is read."""

from dataclasses import dataclass, fields, replace
from typing import Any

from planner.deployment import NAMED, Deployment, flag, parse_value
from planner.deployment.autoscale import rule_text
from planner.deployment.json_flags import as_json
from planner.engines.aliases import ALIASES
from planner.engines.registry import ENGINES, SCHEDULERS
from planner.engines.speculation import method_named
from planner.errors import check_range, unknown


@dataclass(frozen=True)
class Setting:
    annotation: Any  # of what a user gives: a name, for a model or GPU
    help: str = ""
    aliases: tuple[str, ...] = ()  # that mean the same under every engine
    within: tuple[float, float] | None = None
    choices: tuple[str, ...] = ()


SETTINGS = {
    item.name: Setting(
        str if item.name in (*NAMED, "autoscale") else item.type,
        **{note: value for note, value in item.metadata.items() if note != "needs"},
    )
    for item in fields(Deployment)
}
SETTINGS["scheduler"] = replace(SETTINGS["scheduler"], choices=SCHEDULERS)
# An engine's own names take its own values, so their limits are checked once they are translated.
ACCEPTED = SETTINGS | {
    alias: Setting(SETTINGS[name].annotation)
    for alias, meanings in ALIASES.items()
    for name in meanings.values()
}
ACCEPTED |= {
    word: Setting(kind) for each in ENGINES.values() for word, kind in each.own_words.items()
}
_NAME_OF = {alias: name for name, setting in SETTINGS.items() for alias in setting.aliases}
_NAME_OF["from_vllm"] = "from_server"


def canonical(key: str) -> str:
    """The name in `--some-flag`, `some-flag` or `some_flag`, with a setting's alias undone."""
    name = key.strip().lstrip("-").replace("-", "_")
    return _NAME_OF.get(name, name)


def read_setting(name: str, value: Any) -> Any:
    """A value for one of `ACCEPTED`, typed and within its limits."""
    setting = ACCEPTED[name]
    if name == "autoscale":
        return rule_text(value)
    if name == "speculative_config" and isinstance(value, dict):
        value = as_json(value)
    value = parse_value(flag(name), setting.annotation, value)
    if isinstance(value, str):
        value = value.strip()
    if name == "speculative_method" and value:
        value = method_named(value) or value
    if setting.within:
        check_range(flag(name), value, *setting.within)
    if setting.choices and value not in setting.choices:
        raise unknown(flag(name), value, setting.choices)
    return value
