"""A Compose file: the whole fleet if it fits on one node, and otherwise one node's replicas."""

from collections.abc import Iterator
from dataclasses import replace
from itertools import count, islice
from typing import Any

from planner.engines.gateways import HAPROXY, SGLANG_GATEWAY, TRTLLM_PROXY
from planner.engines.hardware import is_amd
from planner.engines.servers.fleet import ASSUMED
from planner.manifests.containers import (
    CONFIG_FOLDER,
    DRAIN_S,
    OWN_ADDRESS,
    ROUTER_ADDRESS,
    START_S,
    WEIGHTS_CACHE,
    Container,
    Replica,
    literal,
    replicas,
)
from planner.manifests.fleet import PORT, Fleet, digest, pool_name
from planner.manifests.router import BOOTSTRAP_PORT, router

Service = dict[str, Any]

_ROUTER = "router"
_CHECK = "import sys, urllib.request; urllib.request.urlopen(sys.argv[1])"


def compose_file(whole: Fleet) -> dict[str, Any]:
    fleet, gpus, services = _on_one_node(whole), count(), {}
    total = whole.deployment.replicas
    assumed = whole.assumed(**({"replicas": total} if fleet.deployment.replicas < total else {}))
    files: dict[str, str] = {}
    for replica in replicas(fleet):
        files |= replica.leader.files
        for index in range(replica.pool.replicas):
            name = f"{pool_name(replica.pool)}-{index}"
            services[name] = _server(fleet, replica, name, [*map(str, islice(gpus, replica.gpus))])
            services[name].setdefault("labels", {})[ASSUMED] = literal(assumed, {})
    if fleet.gateway:
        container = router(fleet, _urls(fleet, list(services)))
        healthy = {name: {"condition": "service_healthy"} for name in services}
        waits = {} if fleet.gateway is TRTLLM_PROXY else {"depends_on": healthy}
        services[_ROUTER] = _service(container, _ROUTER) | waits
        files |= container.files
    # Nothing here asks for a key, so it is not opened to the network.
    list(services.values())[-1]["ports"] = [f"127.0.0.1:{PORT}:{PORT}"]
    configs = {name: {"content": literal(text, {})} for name, text in files.items()}
    compose = {"name": fleet.name, "services": services, "volumes": {"weights": {}}}
    return compose | ({"configs": configs} if configs else {})


def _on_one_node(fleet: Fleet) -> Fleet:
    main = fleet.deployment
    fitting = min(main.replicas, main.gpus_per_node // main.gpus_per_replica)
    return replace(fleet, deployment=replace(main, replicas=fitting))


def _service(container: Container, name: str) -> Service:
    addresses = {OWN_ADDRESS: name, ROUTER_ADDRESS: _ROUTER}
    words = [literal(word, addresses) for word in container.words]
    service: Service = {"image": container.image, "entrypoint": words[:1], "command": words[1:]}
    own = {key: literal(value, addresses) for key, value in container.environment.items()}
    if container.files:  # with a label, so that it is started anew when one changes
        service["configs"] = [
            {"source": file, "target": f"{CONFIG_FOLDER}/{file}"} for file in container.files
        ]
        service["labels"] = {"servecast/files": digest(str(container.files))}
    return service | ({"environment": own} if own else {}) | {"restart": "unless-stopped"}


def _server(fleet: Fleet, replica: Replica, name: str, gpus: list[str]) -> Service:
    service = _service(replica.leader, name)
    service["environment"] = {"HF_TOKEN": None, **service.get("environment", {})}
    reservations: dict[str, Any] = {"memory": f"{replica.memory_gib}g"}
    if is_amd(replica.pool.gpu):
        service["environment"]["HIP_VISIBLE_DEVICES"] = ",".join(gpus)
        service |= {"devices": ["/dev/kfd", "/dev/dri"], "group_add": ["video"]}
        service["security_opt"] = ["seccomp=unconfined"]
    else:
        device = {"driver": "nvidia", "device_ids": gpus, "capabilities": ["gpu"]}
        reservations["devices"] = [device]
    paths = [literal(path, {}) for path in fleet.local_paths]
    return service | {
        "deploy": {"resources": {"reservations": reservations}},
        "shm_size": f"{replica.shared_gib}g",
        "ulimits": {"memlock": -1},
        "volumes": [
            f"weights:{WEIGHTS_CACHE}",
            *({"type": "bind", "source": p, "target": p, "read_only": True} for p in paths),
        ],
        "healthcheck": {
            "test": ["CMD", "python3", "-c", _CHECK, f"http://{name}:{PORT}/health"],
            "interval": "10s",
            "timeout": "30s",
            "start_period": f"{START_S}s",
        },
        "stop_grace_period": f"{DRAIN_S}s",
    }


def _urls(fleet: Fleet, names: list[str]) -> list[str]:
    if fleet.gateway is HAPROXY:
        return [f"server {name} {name}:{PORT} check" for name in names]
    if not fleet.deployment.prefill_replicas:
        return ["--worker-urls", *(f"http://{name}:{PORT}" for name in names)]
    words = []
    for name in names:
        role = name.partition("-")[0]
        words += [f"--{role}", f"http://{name}:{PORT}"]
        if role == "prefill" and fleet.gateway is SGLANG_GATEWAY:
            words.append(str(BOOTSTRAP_PORT))
    return words


def compose_notes(fleet: Fleet) -> Iterator[str]:
    main, here = fleet.deployment, _on_one_node(fleet).deployment.replicas
    if here < main.replicas:
        yield (
            f"compose.yaml starts {here} of the {main.replicas} replicas, which fill one node. "
            "Start the rest on other nodes, and give one router all their addresses."
        )
    if main.prefill_replicas:
        yield (
            "Under Compose each container sees only its own GPUs, so KV may cross between the "
            "pools through host memory, and more slowly than was planned."
        )
