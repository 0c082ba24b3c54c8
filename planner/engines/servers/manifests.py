"""The servers in YAML: Kubernetes manifests, a chart's values, Compose or a config file."""

import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import PurePosixPath
from typing import Any

from planner.engines.servers.commands import (
    Files,
    Server,
    syntax_of_flags,
    syntax_of_image,
)
from planner.engines.servers.compose import in_services
from planner.engines.servers.containers import (
    Document,
    as_list,
    as_map,
    as_words,
    at,
    copies_of,
    environment_of,
    snake_case,
    started,
    with_variables,
    words_of,
)
from planner.engines.servers.settings import listed
from planner.engines.vllm.config import SYNTAX as VLLM

_ARGUMENTS = ("args", "extraArgs", "additionalArgs")
_NAME_AN_ENGINE = ("runtime", "engine", "modelCommand", "modelFormat")
_OF_A_CONTAINER = {"image", "repository", "entrypoint", "command", *_ARGUMENTS, *_NAME_AN_ENGINE}
_SKIPPED = r"init\w*|extraInit|\w*Probe|lifecycle|metadata|status|routerSpec|cacheserverSpec"
_POOLS = ("prefill", "decode")
_NO_SERVERS = ("ConfigMap", "Secret", "Job", "CronJob")
# Charts and operators that write the command line themselves take flags as keys.
_ALL_FLAGS = ("vllmConfig", "sglangConfig", "engineArgs", "vllmArgs")
_SOME_FLAGS = (
    "model",
    "modelArtifacts",
    "workerSpec",
    "vllm",
    "sglang",
    "config",
    "engine",
    "server",
)
_FLAG = (
    r"\w+_parallel_size|[tpde]p_size|max_model_len|max_num_\w+|gpu_memory_utilization|quantization"
    r"|(kv_cache_)?dtype|mem_fraction_static|context_length|enforce_eager|model(_path)?"
    r"|enable_(lora|prefix_caching|chunked_prefill|expert_parallel)"
)
# A chart's own names for settings, and flags under a key that is not known to hold arguments.
_LIKE_A_FLAG = re.compile(
    rf"{_FLAG}|[tpd]p|.*(tensor_parallel|gpu_mem|model_len|batched_tok|specul|offload|kv_cache"
    r"|quantiz|block_size|prefix_cach|chunked_prefill).*"
)
_MODEL = r"model_(url|id|uri)|storage_uri|uri|url"
_MOUNTED_MODEL = "/mnt/models"  # where KServe puts what `storageUri` names


@dataclass(frozen=True)
class _Context:
    """What a container has from the objects around it."""

    files: Files
    maps: Mapping[str, Document]  # the data of each ConfigMap
    name: str = ""
    group: str = ""
    copies: int = 1
    spans_nodes: bool = False
    keyed: tuple[str, ...] = ()  # flags that were written as keys
    warnings: tuple[str, ...] = ()


def in_documents(objects: Sequence[Document], beside: Files) -> list[Server]:
    kinds = [str(each.get("kind")) for each in objects]
    maps = {_name(o): as_map(o.get("data")) for o in objects if o.get("kind") == "ConfigMap"}
    mounted = {name: str(text) for data in maps.values() for name, text in data.items()}
    context = _Context(lambda path: mounted.get(PurePosixPath(path).name) or beside(path), maps)
    runtimes = {_name(o): o for o in objects if str(o.get("kind")).endswith("ServingRuntime")}
    found: list[Server] = []
    for kind, document in zip(kinds, objects, strict=True):
        if isinstance(document.get("services"), dict):
            found += in_services(document, beside)
        elif kind not in _NO_SERVERS and not ("InferenceService" in kinds and "Runtime" in kind):
            spanning = kind == "LeaderWorkerSet" or kind.endswith("InferenceService")
            own = replace(context, name=_name(document), spans_nodes=spanning)
            if kind == "DaemonSet":
                own = replace(own, warnings=("A DaemonSet runs on every node. Give --replicas.",))
            servers = _walk(_with_runtime(document, runtimes), own)
            found += servers if "kind" in document else _with_unread(document, servers)
    if not found and len(objects) == 1 and (syntax := syntax_of_flags(as_words(objects[0]))):
        return [Server(syntax, as_words(objects[0]))]  # what the engine's own --config takes
    return found


def _with_unread(values: Document, servers: list[Server]) -> list[Server]:
    """Only a chart's templates know what becomes of its values."""
    read = " ".join(word for server in servers for word in server.words).replace("_", "-")
    unread = [key for key, flag in _flag_like(values, "") if flag.replace("_", "-") not in read]
    if not unread:
        return servers
    keys = listed(list(dict.fromkeys(unread)))
    doubt = f"The values have {keys} not read. Give what `helm template` prints."
    return [replace(server, warnings=(*server.warnings, doubt)) for server in servers]


def _flag_like(node: Any, key: str) -> Iterator[tuple[str, str]]:
    """Each key that seems to set a flag, with that flag."""
    if _is_off(node) or re.fullmatch(_SKIPPED, key) or node in (None, "", {}, []):
        return
    if key != "model" and _LIKE_A_FLAG.fullmatch(snake_case(key)):
        yield key, f"--{snake_case(key)}"
    elif isinstance(node, dict):
        for name, inner in node.items():
            yield from _flag_like(inner, str(name))
    elif isinstance(node, list):
        for inner in node:
            yield from _flag_like(inner, key)
    else:
        for name in re.findall(r"--([a-z][\w-]*)", str(node)):
            if name != "model" and _LIKE_A_FLAG.fullmatch(snake_case(name)):
                yield key, f"--{name}"


def _is_off(node: Any) -> bool:
    return "false" in (at(node, "enabled"), at(node, "create"))


def _with_runtime(document: Document, runtimes: Mapping[str, Document]) -> Document:
    """KServe adds a predictor's arguments and variables to those of its runtime."""
    if document.get("kind") == "LLMInferenceService":  # it runs vLLM without saying so
        for pool in map(as_map, (document.get("spec"), at(document, "spec", "prefill"))):
            containers = as_list(at(pool, "template", "containers")) or [pool]
            as_map(containers[0]).setdefault("runtime", "vllm")
    model = as_map(at(document, "spec", "predictor", "model"))
    for container in as_list(at(runtimes.get(str(model.get("runtime"))), "spec", "containers"))[:1]:
        base = as_map(container)
        joined = {key: as_list(base.get(key)) + as_list(model.get(key)) for key in ("args", "env")}
        model.update(base | model | joined)
    return document


def _walk(node: Any, context: _Context) -> list[Server]:
    if isinstance(node, list):
        return [server for item in node for server in _walk(item, context)]
    if not isinstance(node, dict) or _is_off(node):
        return []
    keyed, warnings = _keyed(node)
    context = replace(
        context,
        name=context.name or str(node.get("name") or ""),
        copies=copies_of(node, context.copies),
        keyed=(*context.keyed, *keyed),
        warnings=(*context.warnings, *warnings),
    )
    if _OF_A_CONTAINER & node.keys() and (found := _container(node, context)):
        return found
    # A group's leader has the whole command, and its workers only join it.
    leads = {"leaderTemplate", "template"} & node.keys()
    return [
        server
        for key, inner in node.items()
        if not re.fullmatch(_SKIPPED, str(key)) and not (leads and str(key).startswith("worker"))
        for server in _walk(
            inner, replace(context, name=key, group=key) if key in _POOLS else context
        )
    ]


def _keyed(node: Document) -> tuple[list[str], list[str]]:
    """The flags among a mapping's keys, and warnings of what else there bears on capacity."""
    keys, warnings = {}, []
    for section in (node, *(as_map(node.get(name)) for name in _SOME_FLAGS)):
        for key, value in section.items():
            name = snake_case(key)
            if not isinstance(value, str):
                continue
            if re.fullmatch(_MODEL, name) and (name.startswith("model") or value.startswith("hf:")):
                keys["model"] = value.removeprefix("hf://").partition(":")[0]
            elif re.fullmatch(_FLAG, name):
                keys[name] = value
    for kind, size in as_map(node.get("parallelism")).items():
        keys["enable_expert_parallel" if kind == "expert" else f"{kind}_parallel_size"] = size
    config = as_map(node.get("vllmConfig"))
    if "modelURL" in node and config and not config.get("enablePrefixCaching"):
        keys["enable_prefix_caching"] = "false"
        warnings.append("The chart turns prefix caching off unless enablePrefixCaching is true.")
    for name in _ALL_FLAGS:
        keys |= {k: v for k, v in as_map(node.get(name)).items() if k not in (*_ARGUMENTS, "v1")}
    if at(node, "lmcacheConfig", "enabled") == "true":
        keys["kv_transfer_config"] = "lmcache"
    scalers = (at(node, name, "enabled") for name in ("keda", "autoscaling"))
    if "true" in scalers or node.get("maxReplicas") not in (None, node.get("minReplicas", "1")):
        warnings.append(
            "Autoscaling is in the file, but its rule is not read. Give it with --autoscale."
        )
    return as_words(keys), warnings


def _container(node: Document, context: _Context) -> list[Server]:
    named = as_map(node.get("image")) or node  # charts give an image in parts
    image = f"{named['repository']}:{named.get('tag')}" if "repository" in named else None
    image = image or str(node.get("image") or "")
    shared: dict[str, str] = {}
    warnings = list(context.warnings)
    for source in as_list(node.get("envFrom")):
        if (name := at(source, "configMapRef", "name")) and str(name) not in context.maps:
            warnings.append(
                f"The ConfigMap {str(name)[:60]!r} is not in the file, so any variable that it "
                "sets is taken to be unset. Add it."
            )
        shared |= {key: str(value) for key, value in context.maps.get(str(name), {}).items()}
    environment = environment_of(node.get("env"), context.maps, shared)
    sections = (node, *(as_map(node.get(name)) for name in (*_ALL_FLAGS, *_SOME_FLAGS[3:])))
    words = [word for each in sections for name in _ARGUMENTS for word in words_of(each.get(name))]
    entry = words_of(node.get("command") or named.get("command"))
    entry, words = ([with_variables(word, environment) for word in each] for each in (entry, words))
    found = started(image, entry, words, environment, context.files)
    if not (found or entry) and (words or context.keyed):  # a chart or operator writes the command
        engines = (str(at(node, key, "name") or node.get(key)) for key in _NAME_AN_ENGINE)
        syntax = next(filter(None, map(syntax_of_image, engines)), None)
        if "modelURL" in node:  # vLLM's production stack, whatever the image
            syntax = VLLM
        if not syntax and "repository" in named:
            syntax = syntax_of_flags(context.keyed, image)
        found = [Server(syntax, words, environment, image, files=context.files)] if syntax else []
    keyed = list(context.keyed)
    if (uri := environment.get("STORAGE_URI", "")).startswith("hf://"):
        keyed.append(f"--model={uri.removeprefix('hf://')}")
    extra = words_of(environment.get("VLLM_ADDITIONAL_ARGS"))  # KServe's
    limits = as_map(at(node, "resources", "requests")) | as_map(at(node, "resources", "limits"))
    if any(re.search(r"/mig-|gpu\.shared|gpumem", str(name)) for name in limits):
        warnings.append("Each container asks for a part of a GPU, but a whole one is replayed.")
    return [
        replace(
            server,
            words=_after_keys(keyed, [*server.words, *extra]),
            name=context.name,
            group=context.group,
            copies=context.copies,
            spans_nodes=context.spans_nodes,
            gpus=limits.get("nvidia.com/gpu") or limits.get("amd.com/gpu", node.get("requestGPU")),
            warnings=(*warnings, *server.warnings),
        )
        for server in found
    ]


def _after_keys(keyed: Sequence[str], words: Sequence[str]) -> list[str]:
    """Arguments prevail over keys, but for a model that is only the place where a key's is put."""
    models = [word for word in keyed if word.startswith("--model=")]
    own = list(words)
    if own and not own[0].startswith("-"):
        own[0] = f"--model={own[0]}"
    return [*keyed, *own, *(models if any(_MOUNTED_MODEL in word for word in own) else ())]


def _name(document: Document) -> str:
    return str(at(document, "metadata", "name") or "")
