"""The servers in a Compose file."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import PurePosixPath
from typing import Any

from planner.engines.servers import shell
from planner.engines.servers.commands import (
    Files,
    Server,
)
from planner.engines.servers.containers import (
    Document,
    as_list,
    as_map,
    at,
    copies_of,
    environment_of,
    started,
    words_of,
)
from planner.errors import InputError


def in_services(compose: Document, beside: Files) -> Iterator[Server]:
    outer = _dotenv(beside(".env"))

    def filled(value: Any) -> Any:
        if isinstance(value, dict):
            return {key: filled(inner) for key, inner in value.items()}
        if isinstance(value, list):
            return list(map(filled, value))
        return shell.substitute(value, outer) if isinstance(value, str) else value

    for name, service in compose["services"].items():
        service = filled(as_map(service))
        environment: dict[str, str] = {}
        for path in as_list(service.get("env_file")):
            environment |= _dotenv(beside(str(at(path, "path") or path)))
        own = environment_of(service.get("environment"), {}, {})
        for key, value in own.items():  # one without a value is passed through
            environment[key] = outer.get(key, value) if value == shell.unset(key) else value
        inline = {
            str(at(used, "target")): at(compose, "configs", str(at(used, "source")), "content")
            for used in as_list(service.get("configs"))
        }
        files = _through(as_list(service.get("volumes")), filled(inline), beside)
        devices = as_list(at(service, "deploy", "resources", "reservations", "devices"))
        counts = (at(d, "count") or str(len(as_list(at(d, "device_ids"))) or "") for d in devices)
        gpus, group = next(counts, None), " ".join(map(str, as_list(service.get("profiles"))))
        entry, words = words_of(service.get("entrypoint")), words_of(service.get("command"))
        for server in started(str(service.get("image", "")), entry, words, environment, files):
            if "extends" in service:
                raise InputError(
                    f"{name!r} extends another. Give what `docker compose config` prints."
                )
            copies = copies_of(as_map(service.get("deploy")) | service, 1)
            yield replace(server, name=name, group=group, copies=copies, gpus=gpus)


def _dotenv(text: str | None) -> shell.Variables:
    """Unlike a shell's, its values need no quotes."""
    variables = shell.Variables()
    for name, value in re.findall(r"(?m)^[ \t]*(?:export +)?(\w+) *= *(.*)", text or ""):
        quoted = re.match(r"""(['"])(.*)\1""", value)
        bare = quoted[2] if quoted else value.partition(" #")[0].strip()
        variables[name] = bare if value.startswith("'") else shell.substitute(bare, variables)
    return variables


def _through(volumes: Sequence[Any], inline: Document, beside: Files) -> Files:
    """Finds a container's file among the `configs`, or where a volume takes it from."""

    def text(path: str) -> str | None:
        if isinstance(content := inline.get(path), str):
            return content
        for volume in volumes:
            long = at(volume, "source"), at(volume, "target")
            host, target, *_ = long if all(long) else [*str(volume).split(":"), ""]
            if target and PurePosixPath(path).is_relative_to(str(target)):
                return beside(
                    str(PurePosixPath(str(host), PurePosixPath(path).relative_to(target)))
                )
        return beside(path)

    return text
