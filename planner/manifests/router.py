"""The container that deals requests to the replicas, and to both pools if there are two."""

from collections.abc import Iterator, Sequence

import yaml

from planner.deployment import flag
from planner.deployment.spec import RANK_ROUTERS
from planner.engines.gateways import (
    HAPROXY,
    SGLANG_GATEWAY,
    STICKY,
    TRTLLM_PROXY,
    VLLM_ROUTER,
    difference,
)
from planner.manifests.containers import CONFIG_FOLDER, START_S, Container, image
from planner.manifests.fleet import PORT, Fleet

BOOTSTRAP_PORT = 8998  # where SGLang's decode servers meet a prefill server
_STICKY = (
    "balance leastconn",
    "stick-table type string len 128 size 1m expire 4h",
    "stick on req.hdr(X-Session-ID)",
)
_HAPROXY = f"""\
resolvers dns
  parse-resolv-conf
  accepted_payload_size 8192
listen servers
  mode http
  bind :{PORT}
  monitor-uri /liveness
  timeout connect 5s
  timeout client 30m
  timeout server 30m
  option redispatch
  default-server resolvers dns init-addr none
"""


def router(fleet: Fleet, discovery: Sequence[str]) -> Container:
    """`discovery` finds the servers: flags, or HAProxy's lines. TensorRT-LLM's proxy needs none."""
    main, gateway = fleet.deployment, fleet.gateway
    assert gateway
    policy, words, files = gateway.policy(main.router, vars(main)), [*gateway.command], {}
    if gateway is TRTLLM_PROXY:
        words += ["--config_file", f"{CONFIG_FOLDER}/proxy.yaml"]
        words += ["--server_start_timeout", str(START_S)]
        files["proxy.yaml"] = _proxy_config(policy.name)
    elif gateway is HAPROXY:
        words.append(f"{CONFIG_FOLDER}/haproxy.cfg")
        balance = _STICKY if policy.name == STICKY else [f"balance {policy.name}"]
        files["haproxy.cfg"] = _HAPROXY + "".join(f"  {line}\n" for line in (*balance, *discovery))
    else:
        words += ["--host", "0.0.0.0", "--port", str(PORT), "--policy", policy.name]
        words += [word for name, value in policy.options for word in (flag(name), str(value))]
        words += [gateway.two_pools] if main.prefill_replicas else []
        words += [*_ranks(fleet), *discovery]
    return Container(gateway.image or image(main), words, files=files)


def _proxy_config(policy: str) -> str:
    config = {
        "hostname": "0.0.0.0",
        "port": PORT,
        "backend": "pytorch",
        "disagg_cluster": {"cluster_uri": f"http://localhost:{PORT}"},
        "context_servers": {"router": {"type": policy}},
        "generation_servers": {"router": {"type": policy}},
    }
    return yaml.safe_dump(config, sort_keys=False)


def _ranks(fleet: Fleet) -> list[str]:
    """The flags that let it choose a data-parallel rank, where it should and can."""
    ranks = {pool.split.dp for pool in fleet.pools}
    if fleet.deployment.router not in RANK_ROUTERS or ranks == {1}:
        return []
    if fleet.gateway is SGLANG_GATEWAY:
        return ["--dp-aware"]
    if fleet.deployment.scheduler == "vllm" and len(ranks) == 1:
        return ["--intra-node-data-parallel-size", str(*ranks)]
    return []


def router_notes(fleet: Fleet) -> Iterator[str]:
    main, gateway = fleet.deployment, fleet.gateway
    if not gateway:
        return
    if differs := difference(gateway, main.router):
        yield differs
    if gateway is VLLM_ROUTER and gateway.policies[main.router].name == "cache_aware":
        yield "vllm-router has a server tokenize each prompt first. That time is not in the plan."
    has_ranks = any(pool.split.dp > 1 for pool in fleet.pools)
    if main.router in RANK_ROUTERS and has_ranks and not _ranks(fleet):
        yield (
            "The replay's router chose a data-parallel rank too. This one chooses only the "
            "replica, so fewer prompts will find their prefix cached."
        )
    if gateway is TRTLLM_PROXY:
        yield (
            "The servers register with the proxy through --disagg_cluster_uri, which "
            "TensorRT-LLM calls a prototype. It was read in its source, and never started."
        )
