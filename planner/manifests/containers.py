"""One replica's containers, as both Kubernetes and Compose start them."""

import json
import math
import re
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from itertools import takewhile

import yaml

from planner.deployment import Deployment
from planner.deployment.json_flags import as_json
from planner.engines import engine_of
from planner.engines.gateways import TRTLLM_PROXY
from planner.engines.hardware import is_amd
from planner.engines.launch import Start, starts
from planner.engines.trtllm import with_options
from planner.manifests.fleet import PORT, Fleet, pool_name

CONFIG_FOLDER = "/etc/servecast"
WEIGHTS_CACHE = "/root/.cache/huggingface"
DRAIN_S = 300  # for requests in flight, when a replica is stopped
START_S = 3600  # to download and load the weights
# Each platform puts its own for these. No user's text has a NUL.
OWN_ADDRESS, HEAD_ADDRESS, ROUTER_ADDRESS = "\0own\0", "\0head\0", "\0router\0"
_ANYWHERE = ["--host", "0.0.0.0", "--port", str(PORT)]
_VLLM_DRAINS = (0, 18)  # the first release with --shutdown-timeout
_MEMORY_GIB, _SHARED_GIB = 8, 4  # for each GPU


@dataclass(frozen=True)
class Container:
    image: str
    words: list[str]
    environment: Mapping[str, str] = field(default_factory=dict)
    files: Mapping[str, str] = field(default_factory=dict)  # in CONFIG_FOLDER, by name


@dataclass(frozen=True)
class Replica:
    pool: Deployment
    leader: Container  # on the node that takes requests
    worker: Container | None  # on the second node, if its engine starts each by itself
    notes: list[str]

    @property
    def gpus(self) -> int:
        """Of one container, as are the sizes below."""
        return min(self.pool.gpus_per_replica, self.pool.gpus_per_node)

    @property
    def offloaded_gib(self) -> int:
        per_gpu = 0 if self.pool.role == "decode" else self.pool.host_gib_per_gpu
        return self.gpus * math.ceil(per_gpu)

    @property
    def memory_gib(self) -> int:
        return self.gpus * _MEMORY_GIB + self.offloaded_gib

    @property
    def shared_gib(self) -> int:
        """vLLM keeps offloaded KV in /dev/shm."""
        return self.gpus * _SHARED_GIB + self.offloaded_gib


def replicas(fleet: Fleet) -> list[Replica]:
    """One of each pool, the prefill pool first."""
    return [_replica(fleet, start) for start in starts(fleet.deployment, lambda pool: HEAD_ADDRESS)]


def literal(text: str, addresses: Mapping[str, str]) -> str:
    """Kubernetes and Compose both expand variables, and both read `$$` as a dollar sign."""
    return re.sub(r"\$|\0\w+\0", lambda match: addresses.get(match[0], "$$"), text)


def image(pool: Deployment) -> str:
    stated = pool.engine_version or engine_of(pool).version or ""
    release = re.match(r"v?(\d+\.\d+)(\.\d+)?((?:\.post|rc)\d+)?", stated)
    assert release  # a deployment refuses any other version
    version = release[1] + (release[2] or ".0") + (release[3] or "")
    if pool.scheduler == "trtllm":
        return f"nvcr.io/nvidia/tensorrt-llm/release:{version}"
    if pool.scheduler == "vllm":
        return f"vllm/vllm-openai{'-rocm' if is_amd(pool.gpu) else ''}:v{version}"
    family = "mi35x" if pool.gpu and "mi35" in pool.gpu.name else "mi30x"
    return f"lmsysorg/sglang:v{version}{f'-rocm10-{family}' if is_amd(pool.gpu) else ''}"


def _replica(fleet: Fleet, start: Start) -> Replica:
    pool, containers = start.pool, []
    for words in start.nodes[:2]:
        variables = list(takewhile(re.compile("[A-Z_]+=").match, words))
        environment = dict(word.split("=", 1) for word in variables)
        bare = Container(image(pool), words[len(variables) :], environment)
        containers.append(SERVED[pool.scheduler](fleet, pool, bare))
    notes = [f"Of the {pool_name(pool)} pool's command: {note}." for note in start.notes]
    return Replica(pool, containers[0], next(iter(containers[1:]), None), notes)


def _vllm(fleet: Fleet, pool: Deployment, bare: Container) -> Container:
    words = [*bare.words, *_ANYWHERE]
    if fleet.engine.release(pool.engine_version) >= _VLLM_DRAINS:  # or it aborts its requests
        words += ["--shutdown-timeout", str(DRAIN_S)]
    channel = {"VLLM_NIXL_SIDE_CHANNEL_HOST": OWN_ADDRESS} if pool.role else {}
    return replace(bare, words=words, environment={**bare.environment, **channel})


def _sglang(fleet: Fleet, pool: Deployment, bare: Container) -> Container:
    return replace(bare, words=["python3", *bare.words[1:], *_ANYWHERE, "--enable-metrics"])


def _trtllm(fleet: Fleet, pool: Deployment, bare: Container) -> Container:
    words, stated = with_options(bare.words)
    options = json.loads(as_json(stated)) | {"return_perf_metrics": True}
    if pool.role:  # it registers with the proxy, under the address that it listens on
        words += ["--host", OWN_ADDRESS, "--port", str(PORT), "--server_role"]
        words += ["context" if pool.role == "prefill" else "generation"]
        words += ["--disagg_cluster_uri", f"http://{ROUTER_ADDRESS}:{PORT}"]
        if TRTLLM_PROXY.policies[pool.router].name == "kv_cache_aware":
            options.setdefault("kv_cache_config", {})["event_buffer_max_size"] = 1024
    else:
        words += _ANYWHERE
    if pool.autoscale and pool.autoscale.metric == "kv":
        options["enable_iter_perf_stats"] = True
    name = f"{pool_name(pool)}-options.yaml"
    words += ["--extra_llm_api_options", f"{CONFIG_FOLDER}/{name}"]
    return replace(bare, words=words, files={name: yaml.safe_dump(options, sort_keys=False)})


SERVED: dict[str, Callable[[Fleet, Deployment, Container], Container]] = {
    "vllm": _vllm,
    "sglang": _sglang,
    "trtllm": _trtllm,
}


def container_notes(fleet: Fleet) -> Iterator[str]:
    """What holds wherever they are started."""
    main = fleet.deployment
    yield from (note for replica in replicas(fleet) for note in replica.notes)
    if not main.model:
        yield "The plan has no --model. Put the checkpoint's name for MODEL."
    if main.quantization not in (None, "fp8", "mxfp4"):
        yield (
            f"The plan is for {main.quantization} weights, which no engine makes as it loads. "
            "Check that the command names a checkpoint in that format."
        )
    if fleet.local_paths:
        yield (
            "A checkpoint is mounted from the path that was planned with. Every node needs that "
            "path, as a folder with the weights and the tokenizer."
        )
    if main.scheduler == "sglang" and any(is_amd(pool.gpu) for pool in fleet.pools):
        yield "SGLang's ROCm tags change with ROCm. This one follows the form of release 0.5.23."
    if main.scheduler == "vllm" and fleet.engine.release(main.engine_version) < _VLLM_DRAINS:
        yield "This vLLM has no --shutdown-timeout, so stopping a replica may abort its requests."
