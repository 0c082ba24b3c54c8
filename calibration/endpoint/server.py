"""What a server says of itself, and how it answers a first request."""

import asyncio
import json
import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from calibration.endpoint.client import Client, ServerError, Stream, now
from planner.engines.servers.logged_pool import known_model, tokens_in_blocks
from planner.errors import InputError, unknown

SAMPLE = re.compile(r"^((?:vllm|sglang):\w+)(?:\{(.*)\})? (\d[\d.]*(?:e[-+]?\d+)?)$", re.MULTILINE)
LABEL = re.compile(r'(\w+)="([^"]*)"')
SGLANG_SETTINGS = {
    "max_total_num_tokens": "kv_cache_tokens",
    "max_running_requests": "max_num_seqs",
    "chunked_prefill_size": "max_num_batched_tokens",
    "page_size": "block_size",
    "enable_mixed_chunk": "enable_mixed_chunk",
}
# Running requests, waiting ones, and prompt tokens so far.
ACTIVITY = {
    "vllm": ("num_requests_running", "num_requests_waiting", "prompt_tokens_total"),
    "sglang": ("num_running_reqs", "num_queue_reqs", "prompt_tokens_total"),
}
GREETING = (16, 25)  # prompt and output tokens
SETTLE_S = 3.0


@dataclass(frozen=True)
class Endpoint:
    model: str  # as it is served
    engine: str
    settings: dict[str, Any] = field(default_factory=dict)  # of `Deployment`, as far as it says
    has_metrics: bool = False
    speculates: bool = False

    @property
    def is_sglang(self) -> bool:
        return self.settings.get("scheduler") == "sglang"

    def warnings(self) -> list[str]:
        if self.has_metrics:
            return []
        remedy = " Start SGLang with --enable-metrics." if self.is_sglang else ""
        return [f"The server shows no metrics, so other traffic on it may go unnoticed.{remedy}"]


@dataclass(frozen=True)
class Activity:
    requests: int  # running or waiting
    prompt_tokens: int  # since the server started


async def survey(client: Client, served_name: str | None, given: Mapping[str, Any]) -> Endpoint:
    """Read the model list, version and metrics. This puts no load on the engine.

    `given` holds settings of `Deployment`.
    """
    async with client.session():
        listed = _json(await client.get("/v1/models")).get("data")
        version = _json(await _optional(client, "/version")).get("version")
        metrics = SAMPLE.findall(await _optional(client, "/metrics"))
        info = {} if metrics else _json(await _optional(client, "/info"))
        families = {name.partition(":")[0] for name, _, _ in metrics}
        arguments: dict[str, Any] = {}
        for path in () if "vllm" in families else ("/server_info", "/get_server_info"):
            arguments = arguments or _json(await _optional(client, path))
    if info.get("router") == "text-generation-router":
        raise InputError(
            "TGI cannot be measured: it takes no token ids, and cannot be made to write outputs of "
            "a set length. Give `validate` or `calibrate refine` a benchmark's results instead."
        )
    model = given.get("model")
    cards = {
        card["id"]: card
        for card in (listed if isinstance(listed, list) else ())
        if isinstance(card, dict) and isinstance(card.get("id"), str)
    }
    client.model = _choose(client.url, cards, served_name, getattr(model, "source", model))
    caches = [dict(LABEL.findall(labels)) for name, labels, _ in metrics if "cache_config" in name]
    ranks = {dict(LABEL.findall(labels)).get("dp_rank") for _, labels, _ in metrics} - {None}
    engines = {cache.get("engine") for cache in caches} or ranks
    if len(engines) > 1 or arguments.get("dp_size", 1) != 1:
        raise InputError(
            f"{client.url} deals requests to several engines, so no batch can be told. "
            "Give the URL of one replica, started without data parallelism."
        )
    settings = _cache_settings(caches[0], given) if caches else {}
    if isinstance(length := cards[client.model].get("max_model_len"), int):
        settings["max_model_len"] = length
    if cards[client.model].get("owned_by") == "sglang" or "sglang" in families:
        return _sglang(client.model, arguments, metrics, settings)
    is_vllm = metrics or cards[client.model].get("owned_by") == "vllm"
    engine = f"vLLM {version or ''}".strip() if is_vllm else "an OpenAI-compatible server"
    speculates = any(name.startswith("vllm:spec_decode") for name, _, _ in metrics)
    return Endpoint(client.model, engine, settings, bool(metrics), speculates)


def _sglang(
    model: str, arguments: dict[str, Any], metrics: list[Any], settings: dict[str, Any]
) -> Endpoint:
    """Two of its gauges bear the names of arguments, for where /server_info is closed."""
    gauges = {name.removeprefix("sglang:"): round(float(value)) for name, _, value in metrics}
    arguments = gauges | {name: value for name, value in arguments.items() if value is not None}
    for theirs, ours in SGLANG_SETTINGS.items():
        if isinstance(value := arguments.get(theirs), int) and value > 0:
            settings[ours] = value
    engine = f"SGLang {arguments.get('version') or ''}".strip()
    speculates = bool(arguments.get("speculative_algorithm"))
    return Endpoint(model, engine, settings | {"scheduler": "sglang"}, bool(metrics), speculates)


async def greet(client: Client) -> None:
    """Warm the server up, and learn how it counts and bundles tokens."""
    try:
        stream = await client.complete(Stream(*GREETING))
    except ServerError as error:
        if error.status not in (400, 422):
            raise
        client.stream_options = {"include_usage": True}  # the rest is vLLM's own
        stream = await client.complete(Stream(*GREETING))
    if len(stream.times) < 3:
        raise ServerError(
            "The server's tokens arrive all at once. Turn off any gateway's buffering."
        )
    client.added_tokens = max(0, stream.prompt_tokens - GREETING[0])
    client.tokens_per_chunk = (stream.generated - 1) / (len(stream.times) - 1)


async def settled(client: Client, server: Endpoint) -> Activity | None:
    """The server's activity, once it has dropped the requests that we closed."""
    deadline, first = now() + SETTLE_S, None
    if server.is_sglang or not server.has_metrics:  # SGLang's gauges are some steps behind
        await asyncio.sleep(SETTLE_S / 3)
    if not server.has_metrics:
        return None
    family = "sglang" if server.is_sglang else "vllm"
    while True:
        metrics = SAMPLE.findall(await client.get("/metrics"))
        first = first or metrics
        running, waiting, prompts = (
            round(sum(float(value) for name, _, value in metrics if name == f"{family}:{wanted}"))
            for wanted in ACTIVITY[family]
        )
        if not running + waiting or now() > deadline:
            # An idle SGLang may show its last batch for 30 s. Real work would move some counter.
            stale = server.is_sglang and metrics == first
            return Activity(0 if stale else running + waiting, prompts)
        await asyncio.sleep(0.2)


def disturbed(before: Activity | None, after: Activity | None, prompt_tokens_sent: int) -> bool:
    """Whether anyone else's requests were there at the start, or came since."""
    if not (before and after):
        return False
    return before.requests > 0 or after.prompt_tokens - before.prompt_tokens > prompt_tokens_sent


async def _optional(client: Client, path: str) -> str:
    try:
        return await client.get(path)
    except ServerError:
        return ""


def _json(text: str) -> dict[str, Any]:
    try:
        return dict(json.loads(text))
    except (ValueError, TypeError):
        return {}


def _choose(url: str, cards: dict[str, Any], served_name: str | None, model: str | None) -> str:
    if not cards:
        raise InputError(f"{url}/v1/models lists no model. Give an OpenAI-compatible server's URL.")
    if served_name and served_name not in cards:
        raise unknown("--served-model-name", served_name, cards)
    if served_name or model in cards:
        return str(served_name or model)
    if len(cards) > 1:
        raise InputError(f"{url} serves {', '.join(cards)}. Choose one with --served-model-name.")
    return next(iter(cards))


def _cache_settings(labels: dict[str, str], given: Mapping[str, Any]) -> dict[str, Any]:
    number = {name: int(value) for name, value in labels.items() if value.isdecimal()}
    in_blocks = number.get("num_gpu_blocks", 0) * number.get("block_size", 0)
    found = {
        "kv_cache_tokens": number.get("kv_cache_size_tokens") or in_blocks or None,
        "block_size": number.get("block_size"),
        "kv_cache_dtype": labels.get("cache_dtype"),
        "enable_prefix_caching": {"True": True, "False": False}.get(
            labels.get("enable_prefix_caching", "")
        ),
    }
    found = {name: value for name, value in found.items() if value is not None}
    # Neither figure is --kv-cache-tokens for a model with windows or recurrent layers.
    if in_blocks and (model := known_model(given)):
        found["kv_cache_tokens"] = tokens_in_blocks(
            model, {**given, **found}, number["num_gpu_blocks"]
        )
    return found
