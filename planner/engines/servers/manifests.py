"""The servers in a Compose file, Kubernetes manifests, a Helm chart's values or a config file."""

import re
import shlex
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import PurePosixPath
from typing import Any

from planner.deployment import flag, parse_value
from planner.deployment.documents import as_json
from planner.engines.dialect import UNSET, unresolved
from planner.engines.servers import shell
from planner.engines.servers.commands import (
    Files,
    Server,
    dialect_of_flags,
    dialect_of_image,
    in_command,
    of_entry_point,
)
from planner.errors import InputError

Document = dict[str, Any]

_COPIES = ("replicas", "replicaCount", "minReplicas", "scale")
_ARGUMENTS = ("args", "extraArgs", "additionalArgs")
_NAME_AN_ENGINE = ("runtime", "engine", "modelCommand", "modelFormat")
_OF_A_CONTAINER = {"image", "repository", "entrypoint", "command", *_ARGUMENTS, *_NAME_AN_ENGINE}
_SKIPPED = r"init\w*|extraInit|\w*Probe|lifecycle|metadata|status|routerSpec|cacheserverSpec"
_NO_SERVERS = ("ConfigMap", "Secret", "Job", "CronJob")
_AUTOSCALERS = ("HorizontalPodAutoscaler", "ScaledObject")
# Charts and operators that write the command line themselves take flags as keys.
_ALL_FLAGS = ("vllmConfig", "sglangConfig", "engineArgs", "vllmArgs")
_SOME_FLAGS = ("model", "modelArtifacts", "workerSpec", "vllm", "sglang", "config", "engine")
_FLAG = (
    r"\w+_parallel_size|[tpde]p_size|max_model_len|max_num_\w+|gpu_memory_utilization|quantization"
    r"|(kv_cache_)?dtype|mem_fraction_static|context_length|enforce_eager|model(_path)?"
    r"|enable_(lora|prefix_caching|chunked_prefill|expert_parallel)"
)
_MODEL = r"model_(url|id|uri)|storage_uri|uri|url"
_MOUNTED_MODEL = "/mnt/models"  # where KServe puts what `storageUri` names


@dataclass(frozen=True)
class _Context:
    """What a container has from the objects around it."""

    files: Files
    maps: Mapping[str, Document]  # the data of each ConfigMap
    name: str = ""
    copies: int = 1
    spans_nodes: bool = False
    keyed: tuple[str, ...] = ()  # flags that were written as keys
    warnings: tuple[str, ...] = ()


def in_documents(documents: Sequence[Any], beside: Files) -> list[Server]:
    listed = (item for each in documents for item in _list(_at(each, "items")) or [each])
    objects = [each for each in listed if isinstance(each, dict)]
    kinds = [str(each.get("kind")) for each in objects]
    maps = {_name(o): _map(o.get("data")) for o in objects if o.get("kind") == "ConfigMap"}
    mounted = {name: str(text) for data in maps.values() for name, text in data.items()}
    context = _Context(lambda path: mounted.get(PurePosixPath(path).name) or beside(path), maps)
    if set(kinds) & set(_AUTOSCALERS):
        context = replace(context, warnings=(_autoscaled("An autoscaler"),))
    runtimes = {_name(o): o for o in objects if str(o.get("kind")).endswith("ServingRuntime")}
    found: list[Server] = []
    for kind, document in zip(kinds, objects, strict=True):
        if isinstance(document.get("services"), dict):
            found += _compose(document["services"], beside)
        elif kind not in _NO_SERVERS and not ("InferenceService" in kinds and "Runtime" in kind):
            spanning = kind == "LeaderWorkerSet" or kind.endswith("InferenceService")
            own = replace(context, name=_name(document), spans_nodes=spanning)
            found += _walk(_with_runtime(document, runtimes), own)
    if not found and len(objects) == 1 and (dialect := dialect_of_flags(as_words(objects[0]))):
        return [Server(dialect, as_words(objects[0]))]  # what the engine's own --config takes
    return found


def as_words(keys: Mapping[str, Any]) -> list[str]:
    """The arguments that a mapping of flags stands for."""
    words = []
    for key, value in keys.items():
        name = flag(_snake(key))
        if isinstance(value, list):
            words += [name, *map(str, value)] if value else []
        elif value is not None:
            words.append(f"{name}={as_json(value) if isinstance(value, dict) else value}")
    return words


def _compose(services: Document, beside: Files) -> Iterator[Server]:
    outer = _dotenv(beside(".env"))

    def filled(value: Any) -> Any:
        if isinstance(value, dict):
            return {key: filled(inner) for key, inner in value.items()}
        if isinstance(value, list):
            return list(map(filled, value))
        return shell.substitute(value, outer) if isinstance(value, str) else value

    for name, service in services.items():
        service = filled(_map(service))
        environment: dict[str, str] = {}
        for path in _list(service.get("env_file")):
            environment |= _dotenv(beside(str(_at(path, "path") or path)))
        own = _environment(service.get("environment"), {}, {})
        for key, value in own.items():  # one without a value is passed through
            environment[key] = outer.get(key, value) if value == shell.unset(key) else value
        files = _through(_list(service.get("volumes")), beside)
        devices = _list(_at(service, "deploy", "resources", "reservations", "devices"))
        gpus = next((_at(device, "count") for device in devices), None)
        entry, words = _words(service.get("entrypoint")), _words(service.get("command"))
        for server in _started(str(service.get("image", "")), entry, words, environment, files):
            if "extends" in service:
                raise InputError(
                    f"{name!r} extends another. Give what `docker compose config` prints."
                )
            copies = _copies(_map(service.get("deploy")) | service, 1)
            yield replace(server, name=name, copies=copies, gpus=gpus)


def _dotenv(text: str | None) -> shell.Variables:
    """Unlike a shell's, its values need no quotes."""
    variables = shell.Variables()
    for name, value in re.findall(r"(?m)^[ \t]*(?:export +)?(\w+) *= *(.*)", text or ""):
        quoted = re.match(r"""(['"])(.*)\1""", value)
        bare = quoted[2] if quoted else value.partition(" #")[0].strip()
        variables[name] = bare if value.startswith("'") else shell.substitute(bare, variables)
    return variables


def _through(volumes: Sequence[Any], beside: Files) -> Files:
    """Finds a container's file where a volume takes it from."""

    def text(path: str) -> str | None:
        for volume in volumes:
            long = _at(volume, "source"), _at(volume, "target")
            host, target, *_ = long if all(long) else [*str(volume).split(":"), ""]
            if target and PurePosixPath(path).is_relative_to(str(target)):
                return beside(
                    str(PurePosixPath(str(host), PurePosixPath(path).relative_to(target)))
                )
        return beside(path)

    return text


def _with_runtime(document: Document, runtimes: Mapping[str, Document]) -> Document:
    """KServe adds a predictor's arguments and variables to those of its runtime."""
    if document.get("kind") == "LLMInferenceService":  # it runs vLLM without saying so
        for pool in map(_map, (document.get("spec"), _at(document, "spec", "prefill"))):
            containers = _list(_at(pool, "template", "containers")) or [pool]
            _map(containers[0]).setdefault("runtime", "vllm")
    model = _map(_at(document, "spec", "predictor", "model"))
    for container in _list(_at(runtimes.get(str(model.get("runtime"))), "spec", "containers"))[:1]:
        base = _map(container)
        joined = {key: _list(base.get(key)) + _list(model.get(key)) for key in ("args", "env")}
        model.update(base | model | joined)
    return document


def _walk(node: Any, context: _Context) -> list[Server]:
    if isinstance(node, list):
        return [server for item in node for server in _walk(item, context)]
    if not isinstance(node, dict) or "false" in (node.get("enabled"), node.get("create")):
        return []
    keyed, warnings = _keyed(node)
    context = replace(
        context,
        name=context.name or str(node.get("name") or ""),
        copies=_copies(node, context.copies),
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
        for server in _walk(inner, replace(context, name=key) if key == "prefill" else context)
    ]


def _keyed(node: Document) -> tuple[list[str], list[str]]:
    """The flags among a mapping's keys, and warnings of what else there bears on capacity."""
    keys, warnings = {}, []
    for section in (node, *(_map(node.get(name)) for name in _SOME_FLAGS)):
        for key, value in section.items():
            name = _snake(key)
            if not isinstance(value, str):
                continue
            if re.fullmatch(_MODEL, name) and (name.startswith("model") or value.startswith("hf:")):
                keys["model"] = value.removeprefix("hf://").partition(":")[0]
            elif re.fullmatch(_FLAG, name):
                keys[name] = value
    for kind, size in _map(node.get("parallelism")).items():
        keys["enable_expert_parallel" if kind == "expert" else f"{kind}_parallel_size"] = size
    config = _map(node.get("vllmConfig"))
    if "modelURL" in node and config and not config.get("enablePrefixCaching"):
        keys["enable_prefix_caching"] = "false"
        warnings.append("The chart turns prefix caching off unless enablePrefixCaching is true.")
    for name in _ALL_FLAGS:
        keys |= {k: v for k, v in _map(node.get(name)).items() if k not in (*_ARGUMENTS, "v1")}
    if _at(node, "lmcacheConfig", "enabled") == "true":
        keys["kv_transfer_config"] = "lmcache"
    scalers = (_at(node, name, "enabled") for name in ("keda", "autoscaling"))
    if "true" in scalers or node.get("maxReplicas") not in (None, node.get("minReplicas", "1")):
        warnings.append(_autoscaled("Autoscaling"))
    return as_words(keys), warnings


def _container(node: Document, context: _Context) -> list[Server]:
    named = _map(node.get("image")) or node  # charts give an image in parts
    image = f"{named['repository']}:{named.get('tag')}" if "repository" in named else None
    image = image or str(node.get("image") or "")
    shared: dict[str, str] = {}
    for source in _list(node.get("envFrom")):
        data = context.maps.get(str(_at(source, "configMapRef", "name")), {})
        shared |= {name: str(value) for name, value in data.items()}
    environment = _environment(node.get("env"), context.maps, shared)
    sections = (node, *(_map(node.get(name)) for name in (*_ALL_FLAGS, *_SOME_FLAGS[3:])))
    words = [word for each in sections for name in _ARGUMENTS for word in _words(each.get(name))]
    entry = _words(node.get("command") or named.get("command"))
    entry, words = ([_filled(word, environment) for word in each] for each in (entry, words))
    found = _started(image, entry, words, environment, context.files)
    if not (found or entry) and (words or context.keyed):  # a chart or operator writes the command
        engines = (str(_at(node, key, "name") or node.get(key)) for key in _NAME_AN_ENGINE)
        dialect = next(filter(None, map(dialect_of_image, engines)), None)
        if not dialect and "repository" in named:
            dialect = dialect_of_flags(context.keyed, image)
        found = [Server(dialect, words, environment, image, files=context.files)] if dialect else []
    keyed = list(context.keyed)
    if (uri := environment.get("STORAGE_URI", "")).startswith("hf://"):
        keyed.append(f"--model={uri.removeprefix('hf://')}")
    extra = _words(environment.get("VLLM_ADDITIONAL_ARGS"))  # KServe's
    limits = _map(_at(node, "resources", "limits"))
    return [
        replace(
            server,
            words=_after_keys(keyed, [*server.words, *extra]),
            name=context.name,
            copies=context.copies,
            spans_nodes=context.spans_nodes,
            gpus=limits.get("nvidia.com/gpu", node.get("requestGPU")),
            warnings=(*context.warnings, *server.warnings),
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


def _started(
    image: str, entry: list[str], words: list[str], environment: dict[str, str], files: Files
) -> list[Server]:
    found = list(in_command(entry + words, environment, files))
    if not (found or entry):
        found = list(of_entry_point(image, words, environment, files))
    return [replace(server, image=image) for server in found]


def _environment(
    entries: Any, maps: Mapping[str, Document], known: Mapping[str, str]
) -> shell.Variables:
    """From a mapping, a list of `NAME=value`, or Kubernetes' list. A secret's value is unknown."""
    variables = shell.Variables(known)
    for entry in entries.items() if isinstance(entries, dict) else _list(entries):
        if isinstance(entry, dict):
            name, value = str(entry.get("name")), entry.get("value")
            if reference := _map(_at(entry, "valueFrom", "configMapKeyRef")):
                value = _at(maps, str(reference.get("name")), str(reference.get("key")))
        elif isinstance(entry, tuple):
            name, value = entry
        else:
            name, equals, value = str(entry).partition("=")
            value = value if equals else None
        fallback = known.get(name, shell.unset(name))
        variables[name] = fallback if value is None else _filled(str(value), variables)
    return variables


def _filled(word: str, variables: shell.Variables) -> str:
    """Kubernetes writes a variable as `$(NAME)`."""

    def value(match: re.Match[str]) -> str:
        return variables.spend(str(variables.get(match[1], shell.unset(match[1]))))

    return re.sub(r"\$\(([A-Z_][A-Z\d_]*)\)", value, word)


def _copies(node: Document, outer: int) -> int:
    for key in _COPIES:
        if isinstance(text := node.get(key), str):
            if UNSET in text:
                raise unresolved(text, key)
            count: int = parse_value(key, int, text)
            return max(count, 1) if key == "minReplicas" else count
    return outer


def _autoscaled(what: str) -> str:
    return f"{what} is in the file, but a fixed number of replicas is replayed. --replicas sets it."


def _words(value: Any) -> list[str]:
    if isinstance(value, dict):
        return as_words({key.lstrip("-"): inner for key, inner in value.items()})
    if not isinstance(value, str):
        return [str(word) for word in _list(value)]
    try:
        return [word for word in shlex.split(value) if word.strip()]
    except ValueError:
        raise InputError("A container's command has an unclosed quote. Close it.") from None


def _snake(key: Any) -> str:
    name = str(key).replace("LoRA", "Lora").replace("-", "_")
    return re.sub(r"(?<=[a-z])(?=[A-Z])", "_", name).lower()


def _name(document: Document) -> str:
    return str(_at(document, "metadata", "name") or "")


def _at(node: Any, *keys: str) -> Any:
    for key in keys:
        node = _map(node).get(key)
    return node


def _map(value: Any) -> Document:
    return value if isinstance(value, dict) else {}


def _list(value: Any) -> list[Any]:
    if value is None:
        return []
    return value if isinstance(value, list) else [value]
