"""What Compose and Kubernetes say alike of a container. A part may be absent or of any type."""

import re
import shlex
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from planner.deployment import flag, parse_value
from planner.deployment.json_flags import as_json
from planner.engines.servers import shell
from planner.engines.servers.commands import (
    Files,
    Server,
    in_command,
    of_entry_point,
)
from planner.engines.syntax import UNSET, unresolved
from planner.errors import InputError

Document = dict[str, Any]

_COPIES = ("replicas", "replicaCount", "minReplicas", "scale")


def started(
    image: str, entry: list[str], words: list[str], environment: dict[str, str], files: Files
) -> list[Server]:
    found = list(in_command(entry + words, environment, files))
    if not (found or entry):
        found = list(of_entry_point(image, words, environment, files))
    return [replace(server, image=image) for server in found]


def environment_of(
    entries: Any, maps: Mapping[str, Document], known: Mapping[str, str]
) -> shell.Variables:
    """From a mapping, a list of `NAME=value`, or Kubernetes' list. A secret's value is unknown."""
    variables = shell.Variables(known)
    for entry in entries.items() if isinstance(entries, dict) else as_list(entries):
        if isinstance(entry, dict):
            name, value = str(entry.get("name")), entry.get("value")
            if reference := as_map(at(entry, "valueFrom", "configMapKeyRef")):
                value = at(maps, str(reference.get("name")), str(reference.get("key")))
        elif isinstance(entry, tuple):
            name, value = entry
        else:
            name, equals, value = str(entry).partition("=")
            value = value if equals else None
        fallback = known.get(name, shell.unset(name))
        variables[name] = fallback if value is None else with_variables(str(value), variables)
    return variables


def with_variables(word: str, variables: shell.Variables) -> str:
    """Kubernetes writes a variable as `$(NAME)`, and a dollar sign as `$$`."""

    def value(match: re.Match[str]) -> str:
        if not match[1]:
            return "$"
        unknown = shell.unset(match[1]) if match[1].isupper() else match[0]  # or a shell's command
        return variables.spend(str(variables.get(match[1], unknown)))

    return re.sub(r"\$\$|\$\((\w+)\)", value, word)


def copies_of(node: Document, outer: int) -> int:
    for key in _COPIES:
        if isinstance(text := node.get(key), str):
            if UNSET in text:
                raise unresolved(text, key)
            count: int = parse_value(key, int, text)
            return max(count, 1) if key == "minReplicas" else count
    return outer


def as_words(keys: Mapping[str, Any]) -> list[str]:
    """The arguments that a mapping of flags stands for."""
    words = []
    for key, value in keys.items():
        name = flag(snake_case(key))
        if isinstance(value, list):
            words += [name, *map(str, value)] if value else []
        elif value is not None:
            words.append(f"{name}={as_json(value) if isinstance(value, dict) else value}")
    return words


def words_of(value: Any) -> list[str]:
    if isinstance(value, dict):
        return as_words({key.lstrip("-"): inner for key, inner in value.items()})
    if not isinstance(value, str):
        return [str(word) for word in as_list(value)]
    try:
        return shlex.split(re.sub(r"\\\s+(?=-)|\\\n", " ", value))
    except ValueError:
        raise InputError("A container's command has an unclosed quote. Close it.") from None


def snake_case(key: Any) -> str:
    name = str(key).replace("LoRA", "Lora").replace("-", "_")
    return re.sub(r"(?<=[a-z])(?=[A-Z])", "_", name).lower()


def at(node: Any, *keys: str) -> Any:
    for key in keys:
        node = as_map(node).get(key)
    return node


def as_map(value: Any) -> Document:
    return value if isinstance(value, dict) else {}


def as_list(value: Any) -> list[Any]:
    if value is None:
        return []
    return value if isinstance(value, list) else [value]
