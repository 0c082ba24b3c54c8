"""The known formats, as data. To add one, add an entry to FORMATS.

Column names match whatever their letter case, spaces and punctuation; dots reach into nested JSON.
"""

from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from planner.trace.arrays import Text
from planner.trace.blis import with_prefix_groups
from planner.trace.fields import ALIASES
from planner.trace.table import key

# Given a log's fields and their decimal marks, the fields that follow from them.
Derive = Callable[[Mapping[str, Text], Mapping[str, str]], dict[str, Text]]

FAILED, REJECTED, CANCELLED = "failed", "rejected (HTTP 429)", "cancelled or incomplete"
WARM_UP, NOT_GENERATION = "warm-up", "not text generation"
NOTHING = r"|-|null|none|nil|nan|n/?a|\[\]|\{\}"
TRUE = r"(true|yes|t|1(\.0)?)\.?"


class Skip(NamedTuple):
    """Leave out the rows where one of `columns` matches `pattern`, or (`unless`) does not."""

    reason: str
    columns: str
    pattern: str
    unless: bool = False
    spared_by: str = ""  # columns that keep a row if they are filled


@dataclass(frozen=True)
class Format:
    name: str
    marks: str  # columns that identify it; `a|b` is either
    columns: Mapping[str, str] = field(default_factory=dict)  # a row's first non-blank one is read
    unit: str | None = None  # of numeric times, where the column's name has none
    latency_unit: str = "s"
    think_unit: str = "s"
    ignored: str = ""  # common names that mean something else here
    tokens_per_hash: int | None = None
    skips: tuple[Skip, ...] = ()
    derive: Derive | None = None
    yaml_header: bool = False  # whether a file beside it counts the warm-up requests
    unique_ids: bool = False  # whether lines with one id are one request, whatever their counts
    own_clocks: bool = False  # whether each session counts time from its own start
    caveat: str = ""  # given when its times are used
    doubt: str = ""  # given always

    @property
    def benchmark(self) -> bool:
        return self.caveat == LOAD_GENERATOR


STATUS = "status status_code http_status response_code response.status_code response.status"
# OpenAI's Responses calls a reply incomplete when it was served up to max_output_tokens.
STOPPED_AT_LIMIT = "incomplete_details.reason response.incomplete_details.reason"
COMMON_SKIPS = (
    Skip(REJECTED, STATUS, r"429(\.0)?"),
    Skip(FAILED, STATUS, r"[45]\d\d(\.0)?|(error|fail|timeout|timed.out|rejected).*"),
    Skip(CANCELLED, STATUS, r"(incomplete|cancel|abort).*", spared_by=STOPPED_AT_LIMIT),
    Skip(CANCELLED, "cancelled canceled data.cancelled", TRUE),
    Skip(
        NOT_GENERATION,
        "call_type operation endpoint",
        ".*(embed(ding|content|$)|rerank|count.?tokens).*",
    ),
    Skip(NOT_GENERATION, "run_type", "chain|tool|retriever|embedding|prompt|parser"),  # LangSmith
    Skip("start of a stream, before its output is counted", "type", "message_start"),
    Skip(FAILED, "success", "false"),
    Skip(FAILED, "error errors error_code", rf"{NOTHING}|false|no|ok|0(\.0)?", unless=True),
)
NO_STARTS = "The recorded sessions have no start times"
LOAD_GENERATOR = (
    "These arrivals come from a load generator, and under a concurrency cap they follow the "
    "tested server's speed. They suit calibration better than sizing."
)


def _fields(arrival: str, prompt: str, output: str, **others: str) -> dict[str, str]:
    return {"arrival": arrival, "prompt_tokens": prompt, "output_tokens": output, **others}


AZURE = _fields("TIMESTAMP", "ContextTokens", "GeneratedTokens")
HASHED = _fields("timestamp", "input_length", "output_length")
BENCH = _fields("start_times", "input_lens", "output_lens", ttft="ttfts", e2e="latencies")
GEN_AI = (
    "gen_ai.usage.input_tokens gen_ai.usage.prompt_tokens",
    "gen_ai.usage.output_tokens gen_ai.usage.completion_tokens",
)

FORMATS = (
    Format("native", "arrival_s prompt_tokens output_tokens"),
    Format(
        "azure",
        "ContextTokens GeneratedTokens NumImages",
        AZURE | {"images": "NumImages"},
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
        HASHED | {"tenant": "type", "turn_id": "chat_id", "previous_turn_id": "parent_chat_id"},
        unit="s",
        tokens_per_hash=16,
    ),
    Format(
        "mooncake",
        "input_length output_length session_id delay",
        HASHED | {"think": "delay"},
        "ms",
        think_unit="ms",
        tokens_per_hash=512,
        doubt="Each input_length was read as a whole prompt. If it is only what the turn adds, as "
        "in a file for AIPerf, the load is understated: add the session's earlier tokens to it.",
    ),
    Format(
        "mooncake",
        "timestamp input_length output_length hash_ids",
        HASHED,
        "ms",
        tokens_per_hash=512,
    ),
    Format(
        "weka",
        "session_time_s hash_ranges",  # as `weka.session_rows` names them
        {"arrival": "session_time_s"},
        own_clocks=True,
        caveat=f"{NO_STARTS}, so all of them start at zero. To size a fleet, draw traffic from "
        "them: servecast trace generate --from FILE --active-sessions N.",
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
            priority="priority vllm_priority",
            sent="send_time_us",
            first_token="first_chunk_time_us",
            finish="last_chunk_time_us",
        ),
        derive=with_prefix_groups,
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
            session_id="metadata.x_correlation_id",  # a conversation_id may be played many times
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
        "langfuse",
        "type start_time parent_observation_id|provided_model_name|usage_details.input",
        _fields(
            "start_time",
            "usage_details.input usage.input prompt_tokens input_usage",
            "usage_details.output usage.output completion_tokens output_usage",
            request_id="id",
            model="provided_model_name model",
            first_token="completion_start_time",
            finish="end_time",
            trace="trace_id",
            span="id",
            parent="parent_observation_id",
        ),
        skips=(
            Skip(NOT_GENERATION, "type", "generation", unless=True),
            Skip(FAILED, "level", "error"),
        ),
        unique_ids=True,
    ),
    Format(
        "claude-code",
        "type sessionId uuid message.role|message.id",
        {"response_id": "message.id"},
        skips=(
            Skip(NOT_GENERATION, "type", "assistant", unless=True),
            Skip(NOT_GENERATION, "message.model", "<synthetic>"),
        ),
        unique_ids=True,
    ),
    Format("bedrock", "modelId input.inputTokenCount", unique_ids=True),
    Format(
        "openrouter",
        "tokens_prompt|native_tokens_prompt|data.native_tokens_prompt",
        _fields(
            "created_at",
            "native_tokens_prompt tokens_prompt data.native_tokens_prompt",
            "native_tokens_completion tokens_completion data.native_tokens_completion",
            model="model_permaslug model",
        ),
    ),
    Format(
        "gemini-interactions",
        "usage.total_input_tokens usage.total_thought_tokens",
        _fields("created", "usage.total_input_tokens", "usage.total_output_tokens"),
    ),
    Format(
        "openai-batch",
        "custom_id response.status_code",
        caveat="These times are when the vendor ran the batch, not when its requests were needed. "
        "To set a pace of your own, give --rate.",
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
            session_id="session.id gen_ai.conversation.id langfuse.session.id",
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
        ignored="thread.id",  # the operating system's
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
USAGE_BUCKETS = Format(  # which `buckets` recognises by its rows
    "usage buckets",
    "has_more",
    _fields(
        "bucket_start window_start period_start interval_start starting_at time_bucket bucket "
        "minute hour",
        "total_input_tokens total_prompt_tokens sum_input_tokens sum_prompt_tokens "
        "input_tokens_sum prompt_tokens_sum ProcessedPromptTokens",
        "total_output_tokens total_completion_tokens sum_output_tokens sum_completion_tokens "
        "output_tokens_sum completion_tokens_sum",
        tenant="project_id",
    ),
)


def detect(present: Collection[str], chosen: Mapping[str, str]) -> Format:
    """The format that these columns mark, without the units of those that the user replaces."""

    def marked(known: Format) -> bool:
        marks = (mark.split("|") for mark in known.marks.split())
        return all(any(key(name) in present for name in either) for either in marks)

    found = next(filter(marked, FORMATS), ANY_TABLE)
    columns = {ALIASES.get(name, name) for name in chosen}
    if "arrival" in columns:
        found = replace(found, unit="s" if "arrival_s" in chosen else None)
    if {"ttft", "e2e"} & columns:
        found = replace(found, latency_unit="ms")
    return found
