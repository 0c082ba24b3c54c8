"""The known formats, as data. To add one, add an entry to FORMATS.

Column names match whatever their letter case, spaces and punctuation; dots reach into nested JSON.
"""

import re
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from planner.errors import InputError, unknown
from planner.trace.arrays import Text, blanks, encode, filled, scalar, strings, to_arrow
from planner.trace.numbers import floats
from planner.trace.table import key
from planner.trace.trace import MAX_TOKENS, check_hashes

Cells = Mapping[str, Text]

FAILED, REJECTED, CANCELLED = "failed", "rejected (HTTP 429)", "cancelled or incomplete"
WARM_UP, NOT_GENERATION = "warm-up", "not text generation"
NOTHING = r"|-|null|none|nil|nan|n/?a|\[\]|\{\}"
BLIS_BLOCK = 16


class Skip(NamedTuple):
    """Leave out the rows where one of `columns` matches `pattern`, or (`unless`) does not."""

    reason: str
    columns: str
    pattern: str
    unless: bool = False


@dataclass(frozen=True)
class Format:
    name: str
    marks: str  # columns that identify it; `a|b` is either
    columns: Mapping[str, str] = field(default_factory=dict)  # a row's first non-blank one is read
    unit: str | None = None  # of numeric times, where the column's name has none
    latency_unit: str = "s"
    tokens_per_hash: int | None = None
    skips: tuple[Skip, ...] = ()
    derive: Callable[[Cells, Mapping[str, str]], dict[str, Text]] | None = (
        None  # given decimal marks
    )
    yaml_header: bool = False  # whether a file beside it counts the warm-up requests
    caveat: str = ""

    def find(self, name: str, present: Collection[str]) -> list[str]:
        """The columns that hold a field: the format's own, or else the best common name."""

        def among(names: str) -> list[str]:
            return [n for n in names.split() if all(key(p) in present for p in n.split("+"))]

        return among(self.columns.get(name, "")) or among(COMMON.get(name, ""))[:1]


def _with_units(names: str, units: str) -> str:
    return " ".join(f"{name}_{unit}" for name in names.split() for unit in units.split())


def _nested(names: str) -> str:
    parents = ("", "usage.", "response.usage.", "gen_ai.usage.", "llm.")
    return " ".join(parent + name for parent in parents for name in names.split())


TIME_UNITS = "s sec seconds ms milliseconds us ns"
ARRIVALS = "arrival arrival_time arrived_at timestamp ts start_time started_at received_at start"
COMMON = {
    "arrival": f"{_with_units(ARRIVALS, TIME_UNITS)} {ARRIVALS} created_at created datetime "
    f"date+time time date {_with_units('time offset', TIME_UNITS)} "
    f"{_with_units('timestamp time', 'utc')} request_timestamp event_time time_generated",
    "prompt_tokens": _nested("prompt_tokens input_tokens") + " input_length prompt_length "
    "input_len prompt_len num_prompt_tokens num_input_tokens prompt_token_count "
    "input_token_count tokens_in in_tokens context_tokens request_tokens isl",
    "output_tokens": _nested("output_tokens completion_tokens") + " output_length output_len "
    "completion_length num_output_tokens num_completion_tokens completion_token_count "
    "output_token_count tokens_out out_tokens generated_tokens response_tokens osl",
    "request_id": "request_id",
    "priority": "priority",
    "tenant": "tenant tenant_id team_id team customer_id customer",
    "model": "model model_name model_id gen_ai.request.model",
    "max_tokens": "max_tokens max_completion_tokens gen_ai.request.max_tokens",
    "hash_ids": "hash_ids",
    "prefix_source": "prefix_source",
    "synthetic": "synthetic",
    "tokens_per_hash": "tokens_per_hash",
    "ttft": _with_units("ttft time_to_first_token", "ms s"),
    "e2e": _with_units("e2e e2e_latency latency duration", "ms s"),
}
# Other fields that formats name: `sent`, `first_token` and `finish` are instants from which
# latencies follow; `trace`, `span` and `parent` link spans; `model_group` also names the model.

STATUS = "status status_code http_status response_code"
COMMON_SKIPS = (
    Skip(REJECTED, STATUS, r"429(\.0)?"),
    Skip(FAILED, STATUS, r"[45]\d\d(\.0)?|(error|fail|timeout|timed.out|rejected).*"),
    Skip(CANCELLED, STATUS, r"(incomplete|cancel|abort).*"),
    Skip(FAILED, "error errors", rf"{NOTHING}|false|no|ok|0(\.0)?", unless=True),
)
LOAD_GENERATOR = (
    "These arrivals come from a load generator, and under a concurrency cap they follow the "
    "tested server's speed. They suit calibration better than sizing."
)


def _blis(cells: Cells, marks: Mapping[str, str]) -> dict[str, Text]:
    """A prefix group's tokens come before `input_tokens`, and all its requests share them."""
    size = len(cells["prompt_tokens"])
    own, length, served = (
        floats(cells[name], marks[name]) if name in cells else np.zeros(size)
        for name in ("prompt_tokens", "group_tokens", "served_tokens")
    )
    group = cells.get("group", blanks(size))
    prefix = np.where(filled(group) & (length > 0), length, 0)
    prompt = np.where(~filled(group) & (served > 0), served, own + prefix)
    blocks = np.where(prefix <= MAX_TOKENS, prefix, 0).astype(np.int64) // BLIS_BLOCK
    check_hashes(int(blocks.sum()))
    ids = strings(f"{number}," for number in encode(group)[1].tolist())
    return {
        "prompt_tokens": to_arrow(prompt).cast(pa.string()),
        "hash_ids": pc.binary_repeat(ids, to_arrow(blocks)),
        "tokens_per_hash": pa.repeat(scalar(str(BLIS_BLOCK)), size),
    }


def _fields(arrival: str, prompt: str, output: str, **others: str) -> dict[str, str]:
    return {"arrival": arrival, "prompt_tokens": prompt, "output_tokens": output, **others}


AZURE = _fields("TIMESTAMP", "ContextTokens", "GeneratedTokens")
HASHED = _fields("timestamp", "input_length", "output_length")
BENCH = _fields("start_times", "input_lens", "output_lens", ttft="ttfts", e2e="latencies")
GEN_AI = (
    "gen_ai.usage.input_tokens gen_ai.usage.prompt_tokens",
    "gen_ai.usage.output_tokens gen_ai.usage.completion_tokens",
)
TRUE = r"(true|yes|t|1(\.0)?)\.?"

FORMATS = (
    Format("native", "arrival_s prompt_tokens output_tokens"),
    Format(
        "azure",
        "ContextTokens GeneratedTokens NumImages",
        AZURE,
        caveat="Images are not modelled, and Azure does not say whether their tokens are counted.",
    ),
    Format("azure", "ContextTokens GeneratedTokens", AZURE),
    Format(
        "burstgpt",
        "Request_tokens Response_tokens Log_Type|Total_tokens",
        _fields(
            "Timestamp", "Request_tokens", "Response_tokens", tenant="Log_Type", e2e="Elapsed_time"
        ),
        unit="s",
    ),
    Format(
        "bailian",
        "input_length output_length chat_id|parent_chat_id",
        HASHED | {"tenant": "type"},
        unit="s",
        tokens_per_hash=16,
    ),
    Format(
        "mooncake",
        "timestamp input_length output_length hash_ids",
        HASHED,
        "ms",
        tokens_per_hash=512,
    ),
    Format(
        "vidur",
        "num_prefill_tokens num_decode_tokens",
        _fields("arrived_at", "num_prefill_tokens", "num_decode_tokens"),
        unit="s",
    ),
    Format(
        "splitwise",
        "prompt_size token_size",
        _fields("arrival_timestamp", "prompt_size", "token_size"),
        unit="s",
        skips=(Skip(NOT_GENERATION, "request_type", r"[01](\.0)?"),),
    ),
    Format(
        "blis",
        "arrival_time_us input_tokens prefix_group|server_input_tokens",
        _fields(
            "arrival_time_us",
            "input_tokens",
            "output_tokens",
            group="prefix_group",
            group_tokens="prefix_length",
            served_tokens="server_input_tokens",
            sent="send_time_us",
            first_token="first_chunk_time_us",
            finish="last_chunk_time_us",
        ),
        derive=_blis,
        yaml_header=True,
    ),
    Format("vllm-bench", "input_lens model_id|start_times", BENCH, "s", caveat=LOAD_GENERATOR),
    Format("sglang-bench", "input_lens output_lens", BENCH),
    Format(
        "aiperf",
        "metadata.request_start_ns",
        _fields(
            "metadata.request_start_ns",
            "metrics.input_sequence_length.value",
            "metrics.output_sequence_length.value",
            request_id="metadata.x_request_id",
            ttft="metrics.time_to_first_token.value",
            e2e="metrics.request_latency.value",
        ),
        latency_unit="ms",
        skips=(
            Skip(WARM_UP, "metadata.benchmark_phase", "warm.?up.*"),
            Skip(CANCELLED, "metadata.was_cancelled", TRUE),
        ),
        caveat=LOAD_GENERATOR,
    ),
    Format(
        "guidellm",
        "request_start_time request_latency",
        _fields("request_start_time", "prompt_tokens", "output_tokens", e2e="request_latency"),
        unit="s",
        caveat=LOAD_GENERATOR,
    ),
    Format(
        "inference-perf",
        "start_time info.input_tokens|info.request_metrics.text.input_tokens",
        _fields(
            "start_time",
            "info.request_metrics.text.input_tokens info.input_tokens",
            "info.response_metrics.output_tokens info.response_info.output_tokens "
            "info.output_tokens",
            finish="end_time",
        ),
        unit="s",
        caveat=LOAD_GENERATOR,
    ),
    Format(
        "litellm",
        "startTime completion_tokens call_type|completionStartTime|model_group",
        _fields(
            "startTime",
            "prompt_tokens",
            "completion_tokens",
            request_id="request_id id",
            tenant="team_id metadata.user_api_key_team_id",
            model_group="model_group",
            first_token="completionStartTime",
            finish="endTime",
        ),
        skips=(
            Skip("answered from the gateway's cache", "cache_hit", TRUE),
            Skip(
                NOT_GENERATION, "call_type", ".*(embed|rerank|moderat|transcr|speech|image|mcp).*"
            ),
        ),
    ),
    Format(
        "opentelemetry",
        "span_id|context.span_id start_time_unix_nano|start_time",
        _fields(
            "start_time_unix_nano start_time",
            *GEN_AI,
            request_id="gen_ai.request.id gen_ai.response.id",
            ttft="gen_ai.latency.time_to_first_token",
            e2e="gen_ai.latency.e2e",
            finish="end_time_unix_nano end_time",
            trace="trace_id context.trace_id",
            span="span_id context.span_id",
            parent="parent_span_id parent_id",
        ),
        skips=(
            Skip(NOT_GENERATION, "gen_ai.operation.name", "embeddings|execute_tool"),
            Skip(FAILED, "status.code status.status_code", "2|.*error"),
        ),
        caveat="Spans are often sampled. If these are one in N, give --copies N.",
    ),
    Format(
        "envoy",
        "start_time response_code gen_ai.usage.input_tokens",
        _fields("start_time", *GEN_AI, request_id="x-request-id", e2e="duration"),
        latency_unit="ms",
    ),
)
ANY_TABLE = Format("table", "")
ALIASES = {"arrival_s": "arrival", "time": "arrival", "timestamp": "arrival"}
ALIASES |= {
    "prompt": "prompt_tokens",
    "output": "output_tokens",
    "ttft_ms": "ttft",
    "e2e_ms": "e2e",
}


def parse_columns(text: str | None) -> dict[str, str]:
    """Read `--columns` into the user's column for each field."""
    chosen = {}
    for part in text.split(",") if text else ():
        name, _, column = (word.strip() for word in part.partition("="))
        if not key(column):
            raise InputError(
                f"Cannot read {part!r} in --columns. Write FIELD=COLUMN, as in "
                "arrival=ts,prompt_tokens=in,output_tokens=out."
            )
        if name not in COMMON and name not in ALIASES:
            raise unknown("--columns field", name, COMMON, "The field comes first: FIELD=COLUMN.")
        chosen[name] = "_".join(column.split())
    return chosen


def wanted_columns(chosen: Mapping[str, str]) -> frozenset[str]:
    """Every column that a format or the user names."""
    names = [*chosen.values(), *COMMON.values(), *(skip.columns for skip in COMMON_SKIPS)]
    for known in FORMATS:
        names += [known.marks, *known.columns.values(), *(skip.columns for skip in known.skips)]
    return frozenset(map(key, re.split(r"[ |+]", " ".join(names))))


def detect(present: Collection[str], chosen: Mapping[str, str]) -> Format:
    """The format that these columns mark, with the user's choices in place of its own."""

    def marked(known: Format) -> bool:
        marks = (mark.split("|") for mark in known.marks.split())
        return all(any(key(name) in present for name in either) for either in marks)

    found = next(filter(marked, FORMATS), ANY_TABLE)
    columns = {ALIASES.get(name, name): column for name, column in chosen.items()}
    if "arrival" in columns:
        found = replace(found, unit="s" if "arrival_s" in chosen else None)
    if {"ttft", "e2e"} & columns.keys():
        found = replace(found, latency_unit="ms")
    return replace(found, columns={**found.columns, **columns})
