"""The engines' own names for our settings, any of which is accepted with any engine."""

from typing import Any

from planner.deployment import Pool, flag
from planner.engines.engine import Settings
from planner.engines.registry import ENGINES
from planner.engines.speculation import method_named
from planner.errors import InputError


def _key(word: str) -> str:
    return word.lstrip("-").replace("-", "_").lower()


def _aliases() -> dict[str, dict[str, str]]:
    found: dict[str, dict[str, str]] = {}
    for engine in ENGINES.values():
        for name, own in (*engine.flags.items(), *engine.other_aliases.items()):
            found.setdefault(_key(own), {})[engine.name] = name
        for word in engine.own_words:  # `interpret` replaces these
            found[word] = {}
    return found


ALIASES = _aliases()  # for each alias, the setting that it stands for under each scheduler


def translate(settings: Settings) -> dict[str, Any]:
    """Replace an engine's own names and values by ours."""
    for engine in ENGINES.values():
        settings = engine.interpret(settings)
    given = {name: value for name, value in settings.items() if name not in ALIASES}
    if method := method_named(given.get("speculative_method") or ""):
        given["speculative_method"] = method
    scheduler = given.get("scheduler", Pool.scheduler)
    for alias in (name for name in settings if name in ALIASES):
        meanings, value = ALIASES[alias], settings[alias]
        if scheduler not in meanings and len(set(meanings.values())) > 1:
            choices = " and ".join(f"{flag(name)} to {who}" for who, name in meanings.items())
            raise InputError(f"{flag(alias)} means {choices}. Give one of those instead.")
        owner = scheduler if scheduler in meanings else next(iter(meanings))
        name = meanings[owner]
        if alias.startswith("disable"):
            value = not value
        elif isinstance(value, str):
            ours = {_key(theirs): word for word, theirs in ENGINES[owner].values.items()}
            value = ours.get(_key(value), value)
        if name == "speculative_method":
            value = method_named(value) or value
        if given.setdefault(name, value) != value:
            raise InputError(f"{flag(alias)} and {flag(name)} are one setting. Give only one.")
    return given
