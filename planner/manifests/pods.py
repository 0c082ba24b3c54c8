"""Kubernetes pod specifications: of a server, of a replica's other nodes, and of the router."""

from dataclasses import replace
from typing import Any

from planner.engines.gateways import TRTLLM_PROXY
from planner.engines.hardware import is_amd
from planner.manifests.containers import (
    CONFIG_FOLDER,
    DRAIN_S,
    HEAD_ADDRESS,
    OWN_ADDRESS,
    ROUTER_ADDRESS,
    START_S,
    WEIGHTS_CACHE,
    Container,
    Replica,
    literal,
)
from planner.manifests.fleet import PORT, Fleet, pool_name
from planner.manifests.queries import METRICS

Object = dict[str, Any]

_UNLISTED_S = 10  # for the router to notice that a pod is going
_BY_NODE = ("--node-rank", "--data-parallel-start-rank")  # a multiple of the node's index
# TensorRT-LLM starts every rank from the first node, with MPI over SSH.
_SSH_PORT, _KEY = 2222, "/etc/mpi-ssh/key"
_SSH = f"-p {_SSH_PORT} -i {_KEY} -o StrictHostKeyChecking=no"
_SSHD = (
    f"mkdir -p /run/sshd && exec /usr/sbin/sshd -D -e -p {_SSH_PORT} -h {_KEY} "
    f"-o AuthorizedKeysFile={_KEY}.pub -o StrictModes=no -o PasswordAuthentication=no"
)
_MPIRUN = """\
hosts=$LWS_LEADER_ADDRESS:{gpus}
for index in $(seq {workers}); do
  host=${{LWS_LEADER_ADDRESS%%.*}}-$index.${{LWS_LEADER_ADDRESS#*.}}
  until ssh {ssh} "$host" true; do sleep 5; done
  hosts=$hosts,$host:{gpus}
done
exec "$(command -v mpirun)" --allow-run-as-root -n {ranks} -H "$hosts" --bind-to none \\
  --mca plm_rsh_args "{ssh}" --mca orte_keep_fqdn_hostnames true \\
  -x PATH -x LD_LIBRARY_PATH -x HF_TOKEN trtllm-llmapi-launch "$@"
"""


def leader_pod(fleet: Fleet, replica: Replica) -> Object:
    """The only one, unless the replica spans nodes."""
    container, pool = replica.leader, replica.pool
    if _uses_mpi(replica):
        workers, ranks = pool.nodes_per_replica - 1, pool.gpus_per_replica
        script = _MPIRUN.format(gpus=replica.gpus, workers=workers, ranks=ranks, ssh=_SSH)
        container = replace(container, words=["sh", "-c", script, "sh", *container.words])
    health = {"httpGet": {"path": "/health", "port": "http"}, "periodSeconds": 10}
    health["timeoutSeconds"] = 30  # SGLang answers by generating a token, for up to 20 s
    probes = {
        "startupProbe": health | {"failureThreshold": START_S // 10},
        "readinessProbe": health,
        "livenessProbe": health | {"failureThreshold": 6},
    }
    return _on_gpus(fleet, replica, container, _ports() | probes)


def worker_pod(fleet: Fleet, replica: Replica) -> Object:
    """One template serves all the other nodes, so a shell works out what differs among them."""
    if not replica.worker:
        container = replace(replica.leader, words=["sh", "-c", _SSHD])
        return _on_gpus(fleet, replica, container, {})
    words = list(replica.worker.words)
    place = max(place for place, word in enumerate(words) if word in _BY_NODE)
    name, step = words.pop(place), words.pop(place)
    script = f'exec "$@" {name} $((LWS_WORKER_INDEX * {step}))'
    container = replace(replica.worker, words=["sh", "-c", script, "sh", *words])
    scraped = _ports() if METRICS[replica.pool.scheduler].on_every_node else {}
    return _on_gpus(fleet, replica, container, scraped)


def router_pod(fleet: Fleet, container: Container, namespace: str) -> Object:
    """`namespace` stands in its words for the pod's own."""
    # TensorRT-LLM's proxy is healthy only once servers have registered, through its Service.
    check = (
        {"tcpSocket": {"port": "http"}}
        if fleet.gateway is TRTLLM_PROXY
        else {"httpGet": {"path": "/liveness", "port": "http"}}
    )
    own = {
        **_container("router", container, {namespace: "$(POD_NAMESPACE)"}),
        "env": [_field("POD_NAMESPACE", "metadata.namespace")],
        **_ports(),
        "resources": {"requests": {"cpu": "2", "memory": "4Gi"}},
        "startupProbe": check | {"failureThreshold": START_S // 10},
        "readinessProbe": check,
        "livenessProbe": check,
    }
    spec = _pod(own, _config(fleet, container))
    return spec if container.files else {"serviceAccountName": f"{fleet.name}-router", **spec}


def _uses_mpi(replica: Replica) -> bool:
    return replica.pool.nodes_per_replica > 1 and not replica.worker


def _on_gpus(fleet: Fleet, replica: Replica, container: Container, more: Object) -> Object:
    pool = replica.pool
    resource = "amd.com/gpu" if is_amd(pool.gpu) else "nvidia.com/gpu"
    addresses = {
        OWN_ADDRESS: "$(POD_IP)",
        HEAD_ADDRESS: "$(LWS_LEADER_ADDRESS)",
        ROUTER_ADDRESS: fleet.name,
    }
    token = {"secretKeyRef": {"name": "hf-token", "key": "token", "optional": True}}
    gpus = {resource: replica.gpus}
    requests = {"cpu": str(2 + replica.gpus), "memory": f"{replica.memory_gib}Gi", **gpus}
    own = {
        **_container(pool_name(pool), container, addresses),
        "env": [
            {"name": "HF_TOKEN", "valueFrom": token},
            *([_field("POD_IP", "status.podIP")] if pool.role else []),
            *(
                {"name": name, "value": literal(value, addresses)}
                for name, value in container.environment.items()
            ),
        ],
        "resources": {"requests": requests, "limits": gpus},
        **more,
    }
    if pool.role or pool.nodes_per_replica > 1:  # RDMA pins memory
        own["securityContext"] = {"capabilities": {"add": ["IPC_LOCK"]}}
    shared = {"medium": "Memory", "sizeLimit": f"{replica.shared_gib}Gi"}
    volumes: dict[str, Object] = {
        "/dev/shm": {"name": "shm", "emptyDir": shared},
        WEIGHTS_CACHE: {"name": "weights", "emptyDir": {}},
        **_config(fleet, container),
    }
    for index, path in enumerate(fleet.local_paths):
        volumes[path] = {"name": f"checkpoint-{index}", "hostPath": {"path": path}}
    if _uses_mpi(replica):
        secret = {"secretName": f"{fleet.name}-ssh", "defaultMode": 0o400}
        volumes[_KEY.rpartition("/")[0]] = {"name": "ssh", "secret": secret}
    tolerations = [{"key": resource, "operator": "Exists", "effect": "NoSchedule"}]
    return _pod(own, volumes) | {"tolerations": tolerations}


def _pod(container: Object, volumes: dict[str, Object]) -> Object:
    mounts = [
        {"name": volume["name"], "mountPath": path, "readOnly": "emptyDir" not in volume}
        for path, volume in volumes.items()
    ]
    own = container | {"lifecycle": {"preStop": {"exec": {"command": ["sleep", str(_UNLISTED_S)]}}}}
    return {
        "containers": [own | {"volumeMounts": mounts} if mounts else own],
        **({"volumes": list(volumes.values())} if volumes else {}),
        "terminationGracePeriodSeconds": DRAIN_S + 3 * _UNLISTED_S,
        "enableServiceLinks": False,  # a Service named vllm would set VLLM_PORT
    }


def _container(name: str, container: Container, addresses: dict[str, str]) -> Object:
    words = [literal(word, addresses) for word in container.words]
    first_flag = next((place for place, word in enumerate(words) if word[:2] == "--"), len(words))
    arguments = {"args": words[first_flag:]} if words[first_flag:] else {}
    return {"name": name, "image": container.image, "command": words[:first_flag], **arguments}


def _config(fleet: Fleet, container: Container) -> dict[str, Object]:
    volume = {"name": "config", "configMap": {"name": fleet.name}}
    return {CONFIG_FOLDER: volume} if container.files else {}


def _ports() -> Object:
    return {"ports": [{"name": "http", "containerPort": PORT}]}


def _field(name: str, path: str) -> Object:
    return {"name": name, "valueFrom": {"fieldRef": {"fieldPath": path}}}
