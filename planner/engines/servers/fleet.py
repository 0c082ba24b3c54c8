"""What a file says of the fleet around its servers: the router, the autoscaler and the plan."""

from collections.abc import Mapping, Sequence
from typing import Any

from planner.catalog.gpus import GPUS
from planner.deployment.json_flags import json_object
from planner.engines.gateways import THRESHOLDS
from planner.engines.servers.autoscalers import rule_for
from planner.engines.servers.commands import Server
from planner.engines.servers.containers import Document, as_map, at
from planner.engines.servers.routers import router_in
from planner.engines.settings import read_setting
from planner.engines.syntax import Flags

KUBERNETES_FILE = "kubernetes.yaml"
# An annotation, or a Compose label, with the settings of a plan that no server is told.
ASSUMED = "servecast/assumed"
UNTOLD = (
    *("gpu", "prefill_gpu", "quantization", "top_p_sampling", "acceptance_length", "swap_gb_s"),
    *("kv_link_gb_s", "router", *(f"router_{name}" for name in THRESHOLDS)),
)


def around(
    objects: Sequence[Document],
    chosen: Sequence[tuple[Server, Flags]],
    servers: Sequence[Server],
    stated: Mapping[str, Any],
    given: Mapping[str, Any],
    counts_copies: bool,
) -> tuple[dict[str, Any], list[str]]:
    """Settings to add to those `stated` of the `chosen` among a file's `servers`, and warnings."""
    assumed = _assumed(objects, [each.name for each, _ in chosen])
    fleet_size = assumed.pop("replicas", None)
    found = {name: value for name, value in assumed.items() if name not in stated}
    warnings = []
    if len(chosen) < len(servers):  # a router may be another server's
        objects = [each for each in objects if "scaleTargetRef" in as_map(each.get("spec"))]
    if "router" not in given and (routing := router_in(objects, assumed)):
        found = {name: value for name, value in found.items() if not name.startswith("router")}
        found |= routing[0]
        warnings += routing[1]
    if "autoscale" not in given:
        rule, doubts = rule_for(
            objects, {s.name: _is_one_replica(s, flags, stated) for s, flags in chosen}
        )
        warnings += doubts if counts_copies else []
        if rule and counts_copies:
            found["autoscale"] = read_setting("autoscale", rule)
        elif (rule or doubts) and not counts_copies:
            warnings.append("The file's autoscaler is left out. --search autoscale plans one.")
    if fleet_size and counts_copies and len(chosen) == len(servers) and "replicas" not in given:
        found["replicas"] = fleet_size
        warnings.append(
            f"The file starts one node's {len(chosen)} of a plan's {fleet_size} replicas. All "
            "are replayed; --replicas sets another number."
        )
    if not stated.get("num_speculative_tokens"):
        found.pop("acceptance_length", None)
    return {name: value for name, value in found.items() if name not in given}, warnings


def _is_one_replica(server: Server, flags: Flags, stated: Mapping[str, Any]) -> bool:
    """Of the main pool. A dense model's data-parallel ranks are several."""
    ranks = {flags.get(name, "1") for name in ("data_parallel_size", "dp_size", "attn_dp_size")}
    whole = ranks == {"1"} or "data_parallel_size" in stated
    return whole and server.syntax.role(flags) != "prefill"


def _assumed(objects: Sequence[Document], names: list[str]) -> dict[str, Any]:
    texts = (
        at(each, "metadata", "annotations", ASSUMED)
        if at(each, "metadata", "name") == name
        else at(each, "services", name, "labels", ASSUMED)
        for each in objects
        for name in names
    )
    members = json_object(str(next(filter(None, texts), "{}")), ASSUMED)
    return {
        name: read_setting(name, value)
        for name, value in members.items()
        if name in (*UNTOLD, "replicas") and (not name.endswith("gpu") or str(value) in GPUS)
    }
