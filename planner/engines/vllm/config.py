"""Reads a vLLM start-up log or a `vllm serve` command line into settings of `Deployment`.

Either may hold an API key, so no message quotes more than one setting.
"""

import json
import re
import shlex
from collections.abc import Mapping
from dataclasses import dataclass, fields
from os.path import isfile  # unlike Path's method, it never raises
from pathlib import Path
from typing import Any

from planner.catalog.memory import kv_bytes_per_token, with_precision
from planner.catalog.models import find_model
from planner.deployment import Deployment, flag, parse_value, plain_kind, release_of
from planner.errors import InputError

_DECLARED = {item.name: plain_kind(item.type) for item in fields(Deployment)}
READ = (
    *("model", "quantization", "kv_cache_dtype", "max_model_len"),
    *("tp", "pipeline_parallel_size", "replicas", "enable_expert_parallel"),
    *("gpu_memory_utilization", "kv_cache_tokens", "num_gpu_blocks_override", "block_size"),
    *("max_num_seqs", "max_num_batched_tokens", "long_prefill_token_threshold", "watermark"),
    *("enable_chunked_prefill", "enable_prefix_caching", "async_scheduling", "scheduling_policy"),
    *("scheduler_reserve_full_isl", "num_speculative_tokens", "prefix_cache_retention_interval"),
)
KINDS = {name: _DECLARED[name] for name in READ} | {"kv_cache_memory_bytes": int}
OURS = {
    "tensor_parallel_size": "tp",
    "data_parallel_size": "replicas",
    "dp": "replicas",
    "pp": "pipeline_parallel_size",
    "ep": "enable_expert_parallel",
    "q": "quantization",
    "model_tag": "model",
    "max_seq_len": "max_model_len",
    "chunked_prefill_enabled": "enable_chunked_prefill",
    "sc": "speculative_config",
    "spec_tokens": "num_speculative_tokens",
}
NOT_MODELLED = ("enable_lora", "kv_transfer_config", "cpu_offload_gb")
# A KV size holds only while these are as they were.
SIZE_THE_CACHE = (
    *("tp", "pipeline_parallel_size", "quantization", "kv_cache_dtype", "gpu_memory_utilization"),
)
# The members of --speculative-config, by the flags that also set them.
SPECULATIVE = {
    "method": "spec_method",
    "model": "spec_model",
    "num_speculative_tokens": "num_speculative_tokens",
}
NGRAM = ("ngram", "[ngram]", "ngram_gpu")

COMMAND = re.compile(r"\bvllm\s+serve\b|vllm\.entrypoints\.\S*api_server|vllm/vllm-openai\S*")
OPTION = re.compile(r"--?(no[-_])?([a-z][\w-]*)(?:\.([\w.-]+))?(?:=(.*))?", re.S)
STATEMENTS = {
    "max_num_batched_tokens": r"Chunked prefill is enabled with max_num_batched_tokens=(\d+)",
    "kv_cache_tokens": r"[CG]PU KV cache size: ([\d,]+) tokens",
    "async_scheduling": r"Async(?:hronous)? scheduling (?:is|will be) (enabled|disabled)",
    "spec_method": r"(?:SpeculativeConfig\(method=|'speculative_config': \{[^{}]*'method': )'(\w+)",
    "num_speculative_tokens": r"(?:num_spec_tokens=|'num_speculative_tokens': )(\d+)",
    "version": r"Initializing a V1 LLM engine \(v?([\w.+]+)",
}
MOST_CHARACTERS = 2**20  # in a line, and in a script


@dataclass(frozen=True)
class VllmConfig:
    settings: dict[str, Any]
    warnings: tuple[str, ...]


def read_vllm(source: str | Path, given: Mapping[str, Any] | None = None) -> VllmConfig:
    """`source` is a command line, or the path of a log or script. `given` settings prevail."""
    stated = _command(str(source)) if is_command(str(source)) else _file(Path(source))
    warnings = [
        f"vLLM was started with {flag(name)}, which is not modelled."
        for name in NOT_MODELLED
        if stated.get(name, "None") not in ("None", "False", "0", "0.0")
    ]
    if "config" in stated and "version" not in stated:
        warnings.append("vLLM's --config file was not read. Its start-up log has those settings.")
    found = {name: _value(name, text) for name, text in stated.items()}
    found = {name: value for name, value in found.items() if value is not None}
    warnings += _speculation_warnings(stated)
    if found.get("replicas") == 1:  # one server says nothing of how many there are
        del found["replicas"]
    if stated.get("device_config") == "cpu":
        found["async_scheduling"] = False
    if release_of(stated.get("version", "")):
        found["engine_version"] = stated["version"]

    given = {name: value for name, value in (given or {}).items() if value is not None}
    was = {"tp": 1, "pipeline_parallel_size": 1, "kv_cache_dtype": "auto"} | found
    resized = [flag(n) for n in SIZE_THE_CACHE if n in given and given[n] != was.get(n)]
    if resized and found.pop("kv_cache_tokens", None):
        warnings.append(f"The KV cache size in vLLM's log does not hold with another {resized[0]}.")
    memory, sizes = (
        found.pop("kv_cache_memory_bytes", 0),
        {"num_gpu_blocks_override", "kv_cache_tokens"},
    )
    for name in sizes if sizes & given.keys() else ():
        found.pop(name, None)
    if "num_gpu_blocks_override" in found:
        found.pop("kv_cache_tokens", None)
    settings = found | given
    if memory and "model" in settings and not sizes & settings.keys():
        settings["kv_cache_tokens"] = _tokens_in(memory, settings)
    return VllmConfig(settings, tuple(warnings))


def _speculation_warnings(stated: Mapping[str, str]) -> list[str]:
    method = stated.get("spec_method", stated.get("spec_model", "a draft model"))
    if stated.get("num_speculative_tokens", "None") != "None":
        if method in NGRAM:
            return []
        return [
            f"vLLM drafts with {method[:40]!r}, which is replayed as n-gram drafting: the time and "
            "memory that drafting takes are not charged."
        ]
    if any(stated.get(name, "None") != "None" for name in ("speculative_config", "spec_method")):
        return [
            "vLLM was started with --speculative-config, but its number of drafts is not stated. "
            "Give --num-speculative-tokens and --acceptance-length, or it is replayed without."
        ]
    return []


def _tokens_in(memory: int, settings: Mapping[str, Any]) -> int:
    """Of KV, in that many bytes on each GPU."""
    model = with_precision(find_model(settings["model"]), None, settings.get("kv_cache_dtype"))
    tp, stages = (settings.get(name) or 1 for name in ("tp", "pipeline_parallel_size"))
    return memory // kv_bytes_per_token(model, tp, stages)


def spelled_out(listed: str, model: str | None) -> tuple[str, tuple[str, ...]]:
    """Turn `replicas=6,server.log` into settings alone, which are safe to save; and warnings."""
    parts = listed.split(",")
    for index, part in enumerate(parts):
        if is_command(part) or (isfile(part) and not part.isdecimal()):  # noqa: PTH113
            config = read_vllm(",".join(parts[index:]), {"model": model})
            pairs = (f"{name}={value}" for name, value in config.settings.items())
            return ",".join([*pairs, *parts[:index]]), config.warnings
    return listed, ()


def is_command(text: str) -> bool:
    return bool(COMMAND.search(text))


def _file(path: Path) -> dict[str, str]:
    stated: dict[str, str] = {}
    try:
        with path.open(encoding="utf-8", errors="replace") as file:
            head = file.read(MOST_CHARACTERS)
            lines = (head + file.readline(MOST_CHARACTERS)).splitlines()
            while lines and "\0" not in head[:100]:
                for line in lines:
                    stated = _after(line, stated)
                lines = file.readlines(MOST_CHARACTERS)
    except OSError as error:
        name = path if " " not in str(path) else "vLLM's settings"
        raise InputError(
            f"Cannot read {name}: {error.strerror}. Give the path of vLLM's start-up log, or its "
            "command line in quotes: 'vllm serve MODEL …'."
        ) from None
    script = re.sub(r"(?m)^\s*#.*", "", head)
    if not (stated or is_command(script)):
        raise InputError(
            f"{path} holds neither vLLM's start-up lines nor a `vllm serve` command. "
            "Give the log from its beginning, uncompressed."
        )
    return stated or _command(script)


def _after(line: str, stated: dict[str, str]) -> dict[str, str]:
    """What a log has stated up to this line. A restart begins afresh."""
    if "non-default args: " in line:
        stated, pairs = {}, re.findall(r"'(\w+)': '?([^,'}]*)", line)
    elif "LLM engine (" in line:
        pairs = re.findall(r"(?<=[:,] )(\w+)='?([^,']*)", line)
    else:
        pairs = []
    # The first of a name is the server's own. Later ones are nested, as a draft model's are.
    stated |= {OURS.get(name, name): text for name, text in reversed(pairs)}
    for name, pattern in STATEMENTS.items():
        if match := re.search(pattern, line):
            stated[name] = match[1].replace(",", "")
    return stated


def _command(text: str) -> dict[str, str]:
    start = list(COMMAND.finditer(text))[-1].end()
    lexer = shlex.shlex(
        re.sub(r"\\\r?\n", " ", text[start:]), posix=True, punctuation_chars="\n&|;<>"
    )
    lexer.whitespace, lexer.commenters, lexer.whitespace_split = " \t\r", "", True
    stated: dict[str, str] = {}
    name = "model"
    try:
        for word in lexer:
            if word and word[0] in f"#{lexer.punctuation_chars}":
                break
            if option := OPTION.fullmatch(word):
                negated, name, member, value = option.groups()
                name = OURS.get(name := name.replace("-", "_"), name)
                if member and name == "speculative_config":
                    stated.setdefault(name, "{}")
                    name = SPECULATIVE.get(member.replace("-", "_"), "speculative_member")
                stated[name] = str(not negated) if value is None else value
                name = name if value is None and KINDS.get(name) is not bool else ""
            elif name or "model" not in stated:
                stated[name or "model"], name = word, ""
    except ValueError:
        raise InputError("The vLLM command line has an unclosed quote. Close it.") from None
    return _members(stated.get("speculative_config", "None")) | stated


def _members(config: str) -> dict[str, str]:
    """Of --speculative-config."""
    if config == "None":
        return {}
    try:
        members = dict(json.loads(config))
    except (ValueError, TypeError, RecursionError):
        raise InputError(
            "vLLM's --speculative-config is not a JSON object. Write it out, in single quotes."
        ) from None
    return {ours: str(members[name]) for name, ours in SPECULATIVE.items() if name in members}


def _value(name: str, text: str) -> Any:
    """None for what is unset, or is no setting of ours."""
    if name not in KINDS or text == "None" or (name == "max_model_len" and text in ("-1", "auto")):
        return None
    return parse_value(f"vLLM's {flag(name)}", KINDS[name], text)
