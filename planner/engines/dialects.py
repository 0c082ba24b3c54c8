"""Each scheduler's defaults, and its engine's own words for our settings.

One table serves both ways: those words are accepted as aliases, and written in launch lines.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from planner.deployment.spec import NO_BUDGET, flag
from planner.errors import InputError


@dataclass(frozen=True)
class Dialect:
    label: str
    command: str = ""  # up to the model's name; none for a design that no server stands for
    defaults: Mapping[str, Any] = field(default_factory=dict)  # where they are not vLLM's
    flags: Mapping[str, str] = field(default_factory=dict)  # a `--disable-` flag negates
    values: Mapping[str, str] = field(default_factory=dict)


_CLASSIC = {
    "max_num_seqs": 64,
    "max_num_batched_tokens": NO_BUDGET,
    "kv_allocation": "max-tokens",
    "enable_chunked_prefill": False,
    "enable_prefix_caching": False,
    "async_scheduling": False,
}
_BATCH_SIZE = {"max_num_seqs": "--max-batch-size"}

DIALECTS = {
    "vllm": Dialect("vLLM", "vllm serve"),
    "sglang": Dialect(
        "SGLang",
        "python -m sglang.launch_server --model-path",
        {"max_num_seqs": 2048, "block_size": 1},
        {
            "tp": "--tp-size",
            "max_num_seqs": "--max-running-requests",
            "max_num_batched_tokens": "--chunked-prefill-size",
            "max_model_len": "--context-length",
            "kv_cache_tokens": "--max-total-tokens",
            "block_size": "--page-size",
            "scheduling_policy": "--schedule-policy",
            "enable_prefix_caching": "--disable-radix-cache",
            "async_scheduling": "--disable-overlap-schedule",
        },
        {"shortest-prompt": "shortest-prefill-first"},
    ),
    "trtllm": Dialect(
        "TensorRT-LLM",
        "trtllm-serve",
        {
            "max_num_seqs": 2048,
            "max_num_batched_tokens": 8192,
            "block_size": 32,
            "kv_allocation": "max-tokens",
            "enable_chunked_prefill": False,
        },
        {
            "tp": "--tp_size",
            "max_num_seqs": "--max_batch_size",
            "max_num_batched_tokens": "--max_num_tokens",
            "max_model_len": "--max_seq_len",
            "block_size": "--tokens_per_block",
            "kv_allocation": "--capacity_scheduler_policy",
        },
        {"max-tokens": "GUARANTEED_NO_EVICT", "paged": "MAX_UTILIZATION"},
    ),
    "tgi": Dialect(
        "TGI",
        "text-generation-launcher --model-id",
        {
            "max_num_seqs": 4096,
            "max_num_batched_tokens": 4096,
            "block_size": 1,
            "kv_allocation": "max-tokens",
            "async_scheduling": False,
        },
        {
            "tp": "--num-shard",
            **_BATCH_SIZE,
            "max_num_batched_tokens": "--max-batch-prefill-tokens",
            "max_model_len": "--max-total-tokens",
            "kv_cache_tokens": "--max-batch-total-tokens",
        },
    ),
    "sarathi": Dialect(
        "Sarathi-Serve",
        "python -m sarathi.entrypoints.openai.api_server --model_config_model",
        {
            "max_num_seqs": 128,
            "max_num_batched_tokens": 512,
            "watermark": 0.01,
            "enable_prefix_caching": False,
            "async_scheduling": False,
        },
        {"max_num_batched_tokens": "--chunk-size"},
    ),
    "orca": Dialect("Orca", defaults=_CLASSIC, flags=_BATCH_SIZE),
    "dynamic": Dialect("Dynamic batching", defaults=_CLASSIC, flags=_BATCH_SIZE),
    "static": Dialect("Static batching", defaults=_CLASSIC, flags=_BATCH_SIZE),
}


def _key(word: str) -> str:
    return word.lstrip("-").replace("-", "_").lower()


def _aliases() -> dict[str, dict[str, str]]:
    found: dict[str, dict[str, str]] = {}
    for scheduler, dialect in DIALECTS.items():
        for name, own in dialect.flags.items():
            found.setdefault(_key(own), {})[scheduler] = name
    return found | {"max_prefill_tokens": {"sglang": "max_num_batched_tokens"}}


ALIASES = _aliases()  # for each alias, the setting that it stands for under each scheduler


def translate(settings: Mapping[str, Any]) -> dict[str, Any]:
    """Replace an engine's own names and values by ours."""
    given = {name: value for name, value in settings.items() if name not in ALIASES}
    scheduler = given.get("scheduler", "vllm")
    for alias in (name for name in settings if name in ALIASES):
        meanings, value = ALIASES[alias], settings[alias]
        if scheduler not in meanings and len(set(meanings.values())) > 1:
            choices = " and ".join(f"{flag(name)} to {who}" for who, name in meanings.items())
            raise InputError(f"{flag(alias)} means {choices}. Give one of those instead.")
        owner = scheduler if scheduler in meanings else next(iter(meanings))
        name = meanings[owner]
        if alias.startswith("disable"):
            value = not value
        elif (alias, value) == ("chunked_prefill_size", -1):
            name, value = "enable_chunked_prefill", False
        elif isinstance(value, str):
            ours = {_key(theirs): word for word, theirs in DIALECTS[owner].values.items()}
            value = ours.get(_key(value), value)
        if given.setdefault(name, value) != value:
            raise InputError(f"{flag(alias)} and {flag(name)} are one setting. Give only one.")
    if "max_prefill_tokens" in settings and given.get("enable_chunked_prefill") is not False:
        raise InputError(
            "--max-prefill-tokens is modelled only with --chunked-prefill-size -1. With chunking "
            "the chunk size is the limit, so leave it out."
        )
    return given
