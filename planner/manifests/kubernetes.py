"""The Kubernetes objects that run a fleet."""

from collections.abc import Iterator

from planner.engines.gateways import HAPROXY, SGLANG_GATEWAY
from planner.engines.servers.fleet import ASSUMED
from planner.manifests.autoscaler import autoscaler_notes, scaled_object
from planner.manifests.containers import START_S, Container, Replica, replicas
from planner.manifests.fleet import PORT, Fleet, digest, pool_name
from planner.manifests.pods import Object, leader_pod, router_pod, worker_pod
from planner.manifests.router import BOOTSTRAP_PORT, router

FLEET_LABEL, POOL_LABEL = "app.kubernetes.io/instance", "app.kubernetes.io/component"
_TAKES_REQUESTS = {"servecast/role": "leader"}  # of a replica's pods
_NAMESPACE = "\0namespace\0"
_RBAC = "rbac.authorization.k8s.io"
_IN_PLACE = {"maxSurge": 0, "maxUnavailable": 1}  # a cluster seldom has a replica's GPUs to spare


def objects(fleet: Fleet) -> list[Object]:
    pools = replicas(fleet)
    found = [_workload(fleet, replica) for replica in pools]
    files = {name: text for replica in pools for name, text in replica.leader.files.items()}
    if rule := fleet.deployment.autoscale:
        found.append(scaled_object(fleet, rule, found[-1]))
    front = _servers(fleet, "server")
    if fleet.gateway:
        container, front = router(fleet, _discovery(fleet)), _labels(fleet, "router")
        template = _template(front, router_pod(fleet, container, _NAMESPACE), container)
        spec = {"replicas": 1, "selector": {"matchLabels": front}, "template": template}
        found.append(named(fleet, "apps/v1", "Deployment", "router") | {"spec": spec})
        found += [] if container.files else _access(fleet)
        files |= container.files
    if fleet.gateway is HAPROXY:
        found.append(_service(fleet, "pods", _servers(fleet, "server"), clusterIP="None"))
    found.append(_service(fleet, "", front))
    return [named(fleet, "v1", "ConfigMap") | {"data": files}, *found] if files else found


def named(fleet: Fleet, api_version: str, kind: str, part: str = "") -> Object:
    name = f"{fleet.name}-{part}" if part else fleet.name
    metadata = {"name": name, "labels": {FLEET_LABEL: fleet.name}}
    return {"apiVersion": api_version, "kind": kind, "metadata": metadata}


def _service(fleet: Fleet, part: str, selector: dict[str, str], **more: str) -> Object:
    ports = [{"name": "http", "port": PORT, "targetPort": "http"}]
    return named(fleet, "v1", "Service", part) | {
        "spec": {"selector": selector, "ports": ports, **more}
    }


def _labels(fleet: Fleet, part: str) -> dict[str, str]:
    return {FLEET_LABEL: fleet.name, POOL_LABEL: part}


def _servers(fleet: Fleet, pool: str) -> dict[str, str]:
    return _labels(fleet, pool) | _TAKES_REQUESTS


def _template(labels: dict[str, str], pod: Object, container: Container) -> Object:
    metadata = {"labels": labels}
    if container.files:  # so that pods restart when a file changes
        metadata["annotations"] = {"servecast/files": digest(str(container.files))}
    return {"metadata": metadata, "spec": pod}


def _workload(fleet: Fleet, replica: Replica) -> Object:
    pool, part = replica.pool, pool_name(replica.pool)
    leader = _template(_servers(fleet, part), leader_pod(fleet, replica), replica.leader)
    if pool.role == "prefill" and fleet.gateway is SGLANG_GATEWAY:
        leader["metadata"]["annotations"] = {"sglang.ai/bootstrap-port": str(BOOTSTRAP_PORT)}
    spec: Object = {"replicas": pool.replicas}
    if pool.nodes_per_replica == 1:
        workload = named(fleet, "apps/v1", "Deployment", part)
        spec["selector"] = {"matchLabels": _labels(fleet, part)}
        spec["strategy"] = {"type": "RollingUpdate", "rollingUpdate": _IN_PLACE}
        spec |= {"progressDeadlineSeconds": START_S, "template": leader}
    else:
        workload = named(fleet, "leaderworkerset.x-k8s.io/v1", "LeaderWorkerSet", part)
        worker = _template(_labels(fleet, part), worker_pod(fleet, replica), replica.leader)
        spec["leaderWorkerTemplate"] = {
            "size": pool.nodes_per_replica,
            "restartPolicy": "RecreateGroupOnPodRestart",
            "leaderTemplate": leader,
            "workerTemplate": worker,
        }
    if pool.role != "prefill":
        workload["metadata"]["annotations"] = {ASSUMED: fleet.assumed()}
    return workload | {"spec": spec}


def _discovery(fleet: Fleet) -> list[str]:
    if fleet.gateway is HAPROXY:  # a headless Service's name resolves to each pod that is ready
        main = fleet.deployment
        slots = 2 * (main.autoscale.max if main.autoscale else main.replicas)  # with room to grow
        host = f"{fleet.name}-pods.${{POD_NAMESPACE}}.svc.cluster.local"
        return [f'server-template pod {slots} "{host}:{PORT}" check']
    words = ["--service-discovery", "--service-discovery-namespace", _NAMESPACE]
    words += ["--service-discovery-port", str(PORT)]
    for pool in fleet.pools:
        words.append(f"--{pool.role}-selector" if pool.role else "--selector")
        words += [f"{key}={value}" for key, value in _servers(fleet, pool_name(pool)).items()]
    return words


def _access(fleet: Fleet) -> list[Object]:
    """The router watches the pods of its own namespace."""
    name = f"{fleet.name}-router"
    rules = [{"apiGroups": [""], "resources": ["pods"], "verbs": ["get", "list", "watch"]}]
    binding = {
        "roleRef": {"apiGroup": _RBAC, "kind": "Role", "name": name},
        "subjects": [{"kind": "ServiceAccount", "name": name}],
    }
    return [
        named(fleet, "v1", "ServiceAccount", "router"),
        named(fleet, f"{_RBAC}/v1", "Role", "router") | {"rules": rules},
        named(fleet, f"{_RBAC}/v1", "RoleBinding", "router") | binding,
    ]


def kubernetes_notes(fleet: Fleet) -> Iterator[str]:
    """What this fleet needs of a cluster, beyond GPUs."""
    main = fleet.deployment
    spanning = [pool for pool in fleet.pools if pool.nodes_per_replica > 1]
    if spanning:
        yield "A replica spans nodes, which needs the LeaderWorkerSet controller."
    if spanning or main.prefill_replicas:
        yield (
            "The plan assumes RDMA between nodes. Add your cluster's resource for it, such as "
            "rdma/ib, to each pod's limits, or tensors travel over TCP and miss the plan."
        )
    if any(p.gpu and p.gpu.gpus_per_link_domain > p.gpus_per_node for p in spanning):
        yield "NVLink across a rack's nodes needs a ComputeDomain, and a replica kept in one rack."
    if spanning and main.scheduler == "trtllm":
        yield (
            "TensorRT-LLM starts its ranks with mpirun over SSH. That its image has sshd is not "
            "confirmed. Make their key first: ssh-keygen -t ed25519 -N '' -f key && kubectl create "
            f"secret generic {fleet.name}-ssh --from-file=key --from-file=key.pub"
        )
    if fleet.gateway is HAPROXY:
        yield "HAProxy looks for the pods under cluster.local. Change that for another domain."
    yield from autoscaler_notes(fleet)
