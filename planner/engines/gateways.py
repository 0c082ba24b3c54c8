"""The programs that deal requests to replicas, and how each is told a `--router`."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from planner.deployment import Deployment
from planner.deployment.spec import PROMPT_ROUTERS, RANK_ROUTERS

# Those of the cache-aware policy, which `--router approximate-prefix` has with `router_` before.
THRESHOLDS = ("cache_threshold", "balance_abs_threshold", "balance_rel_threshold", "max_tree_size")


@dataclass(frozen=True)
class Policy:
    name: str
    options: tuple[tuple[str, Any], ...] = ()
    differs: str = ""  # how it is not the router that was replayed


@dataclass(frozen=True)
class Gateway:
    label: str
    command: tuple[str, ...]
    recognized: str  # in a command line or an image's name
    image: str | None  # None for the engine's own
    policies: Mapping[str, Policy]  # by our name for the router
    routers: Mapping[str, str]  # our nearest router to each of its policies
    default: str  # policy
    two_pools: str = ""  # the flag for them

    def policy(self, router: str, settings: Mapping[str, Any]) -> Policy:
        if (policy := self.policies[router]) is not _CACHE_AWARE:
            return policy
        names = {name: f"router_{name}" for name in THRESHOLDS}
        stated = {name: settings.get(own, getattr(Deployment, own)) for name, own in names.items()}
        return Policy(policy.name, tuple(stated.items()))


_CACHE_AWARE = Policy("cache_aware")
_EAGER = (("cache_threshold", 0.0), ("balance_abs_threshold", 4), ("balance_rel_threshold", 1.5))
_SHARED = {
    "round-robin": Policy("round_robin"),
    "random": Policy("random"),
    "approximate-prefix": _CACHE_AWARE,
    # It goes by load alone whenever any two replicas' loads differ.
    "least-loaded": Policy(
        "cache_aware", (("balance_abs_threshold", 0), ("balance_rel_threshold", 1.0))
    ),
    "power-of-two": Policy(
        "power_of_two",
        differs="it may compare loads that it polled up to 30 s ago, where the replay compares "
        "the requests in flight",
    ),
    "prefix-aware": Policy(
        "cache_aware",
        _EAGER,
        "it guesses a replica's cache from the prompts that it sent there, where the replay sees "
        "the cache itself",
    ),
    "weighted-prefix": Policy(
        "cache_aware",
        _EAGER,
        "it follows the longest match until loads part, and weighs neither queues nor free KV. "
        "The replay's is the endpoint picker of Kubernetes' Gateway API, which is installed apart",
    ),
}
_ROUTERS = {
    "round_robin": "round-robin",
    "random": "random",
    "power_of_two": "power-of-two",
    "cache_aware": "approximate-prefix",
}
VLLM_ROUTER = Gateway(
    "vllm-router",
    ("vllm-router",),
    r"vllm-router|vllm_router\.launch_router",
    "vllm/vllm-router:v0.1.17",
    _SHARED
    | {
        "session-affinity": Policy(
            "sticky_least_loaded",
            differs="clients must send an X-Session-ID header, and a new session goes to the "
            "replica with the fewest sessions, where the replay counts requests",
        )
    },
    _ROUTERS | {"sticky_least_loaded": "session-affinity", "kv_aware": "prefix-aware"},
    "cache_aware",
    "--vllm-pd-disaggregation",
)
SGLANG_GATEWAY = Gateway(
    "SGLang's gateway",
    ("python3", "-m", "sglang_router.launch_router"),
    r"sglang_router\.launch_router|sglang-router|sgl-model-gateway",
    "lmsysorg/sgl-model-gateway:v0.3.2",
    _SHARED
    | {
        "session-affinity": Policy(
            "manual",
            (("assignment_mode", "min_load"),),
            "clients must name their session in an X-SMG-Routing-Key header",
        )
    },
    _ROUTERS | {"manual": "session-affinity"},
    "cache_aware",
    "--pd-disaggregation",
)
_BY_LOAD = Policy("load_balancing")
_BY_CACHE = Policy("kv_cache_aware", differs="it weighs cached blocks against load by its own rule")
TRTLLM_PROXY = Gateway(
    "TensorRT-LLM's proxy",
    ("trtllm-serve", "disaggregated"),
    r"trtllm-serve disaggregated",
    None,
    {
        "round-robin": Policy("round_robin"),
        "random": Policy("round_robin", differs="it takes replicas in turn"),
        "least-loaded": _BY_LOAD,
        "power-of-two": Policy(_BY_LOAD.name, differs="it takes the least loaded of all replicas"),
        **dict.fromkeys(RANK_ROUTERS, _BY_CACHE),
    },
    {
        "round_robin": "round-robin",
        "load_balancing": "least-loaded",
        "kv_cache_aware": "prefix-aware",
    },
    "round_robin",
)
STICKY = "leastconn with a stick table"
_BLIND = Policy(
    "leastconn", differs="it ignores prefixes, so fewer prompts will find theirs cached"
)
HAPROXY = Gateway(
    "HAProxy",
    ("haproxy", "-W", "-db", "-f"),
    r"haproxy",
    "haproxy:3.2.25",
    {
        "round-robin": Policy("roundrobin"),
        "random": Policy("random(1)"),
        "power-of-two": Policy("random(2)"),
        "least-loaded": Policy("leastconn"),
        "session-affinity": Policy(STICKY, differs="clients must send an X-Session-ID header"),
        **dict.fromkeys(("prefix-aware", *PROMPT_ROUTERS), _BLIND),
    },
    {
        "roundrobin": "round-robin",
        "random(1)": "random",
        "random(2)": "power-of-two",
        "random": "power-of-two",
        "leastconn": "least-loaded",
        STICKY: "session-affinity",
    },
    "roundrobin",
)
GATEWAYS = (VLLM_ROUTER, SGLANG_GATEWAY, TRTLLM_PROXY, HAPROXY)


def gateway_for(scheduler: str, two_pools: bool) -> Gateway:
    """TensorRT-LLM has none for one pool, and refuses the fields that the other engines' add."""
    if scheduler == "trtllm":
        return TRTLLM_PROXY if two_pools else HAPROXY
    return SGLANG_GATEWAY if scheduler == "sglang" else VLLM_ROUTER


def gateway_of(words: Sequence[str]) -> Gateway | None:
    """The one that a command starts, or that an image is named after."""
    start = " ".join(word for word in words[:4] if not re.search(r"\s", word))
    found = (g for g in GATEWAYS if re.search(rf"(?:^|[ /])(?:{g.recognized})(?:$|[ :@])", start))
    return next(found, None)


def difference(gateway: Gateway, router: str) -> str | None:
    if not (policy := gateway.policies[router]).differs:
        return None
    return (
        f"The {router} router is run as the {policy.name} policy of {gateway.label}, which "
        f"differs: {policy.differs}. With it the fleet may need more GPUs than were planned."
    )
