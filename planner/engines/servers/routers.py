"""The `--router` that a manifest or a Compose file runs."""

import re
from collections.abc import Iterator, Mapping, Sequence
from itertools import pairwise
from pathlib import PurePosixPath
from typing import Any

from planner.deployment import Deployment
from planner.deployment.documents import read_yaml
from planner.engines.gateways import (
    HAPROXY,
    STICKY,
    THRESHOLDS,
    TRTLLM_PROXY,
    Gateway,
    Policy,
    difference,
    gateway_of,
)
from planner.engines.servers.containers import Document, as_list, as_map, at, snake_case, words_of
from planner.engines.settings import read_setting
from planner.engines.syntax import Flags

Routing = tuple[dict[str, Any], list[str]]  # settings and warnings


def router_in(objects: Sequence[Document], planned: Mapping[str, Any]) -> Routing | None:
    """A router that was `planned` counts while the flags are still those written for it."""
    found = list(_gateways(objects))
    if not found:
        return None
    gateway, flags = found[0]
    policies = {
        own.get(f"{pool}_policy") or own.get("policy") or each.default
        for each, own in found
        for pool in ("prefill", "decode")
    }
    if len(policies) > 1:
        return {}, ["The file has several routing policies, and one is replayed. Give --router."]
    name = policies.pop()
    thresholds = {
        f"router_{key}": read_setting(f"router_{key}", flags[key])
        for key in THRESHOLDS
        if key in flags and "$" not in flags[key]
    }
    for router in filter(None, (planned.get("router"), "least-loaded")):
        if _runs(gateway.policy(router, planned), name, thresholds):
            settings = {key: value for key, value in planned.items() if key.startswith("router")}
            own = settings if router == planned.get("router") else {"router": router}
            return own, list(filter(None, [difference(gateway, router)]))
    if not (router := gateway.routers.get(name)):
        return {}, [f"The router's policy {name[:40]!r} is not modelled. Give a --router like it."]
    changed = {key: value for key, value in thresholds.items() if value != getattr(Deployment, key)}
    doubts = [difference(gateway, router)] if gateway.policies[router].name == name else []
    return {"router": router, **(changed if name == "cache_aware" else {})}, [*filter(None, doubts)]


def _runs(policy: Policy, name: str, thresholds: Mapping[str, Any]) -> bool:
    wanted = {f"router_{key}": value for key, value in policy.options if key in THRESHOLDS}
    return policy.name == name and wanted.items() <= thresholds.items()


def _gateways(objects: Sequence[Document]) -> Iterator[tuple[Gateway, Flags]]:
    for each in objects:
        pods = as_list(at(each, "spec", "template", "spec", "containers"))
        for container in map(as_map, (*pods, *as_map(each.get("services")).values())):
            words = [
                w for key in ("entrypoint", "command", "args") for w in words_of(container.get(key))
            ]
            if words[1:2] == ["-c"] and len(words) == 3:  # a shell's script
                words = words[2].split()
            if gateway := gateway_of(words) or gateway_of([str(container.get("image"))]):
                split = [part for word in words for part in word.split("=", 1)]
                flags = {snake_case(k.lstrip("-")): v for k, v in pairwise(split) if k[:1] == "-"}
                path = flags.get("config_file") or flags.get("c") or flags.get("f", "")
                if gateway is TRTLLM_PROXY:
                    yield gateway, _proxy_policies(_file(objects, path))
                elif gateway is not HAPROXY:
                    yield gateway, flags
                elif config := _file(objects, path):  # otherwise it may serve anything
                    yield gateway, _balance(config)


def _file(objects: Sequence[Document], path: str) -> str:
    name = PurePosixPath(path).name
    texts = (at(o, "data", name) or at(o, "configs", name, "content") for o in objects)
    return str(next(filter(None, texts), ""))


def _proxy_policies(config: str) -> Flags:
    if not (found := read_yaml(config)):
        return {"policy": "in another file"}
    sections = {"prefill_policy": "context_servers", "decode_policy": "generation_servers"}
    return {key: str(at(found[0], own, "router", "type") or "") for key, own in sections.items()}


def _balance(config: str) -> Flags:
    name = " and ".join(dict.fromkeys(re.findall(r"(?m)^[ \t]*balance +(\S+)", config)))
    return {"policy": STICKY if name == "leastconn" and "stick on" in config else name}
