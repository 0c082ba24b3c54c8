"""The fields of a request, the names that logs commonly give them, and `--columns`."""

import re

from planner.errors import InputError, unknown
from planner.trace.table import key

LENGTHS = ("prompt_tokens", "output_tokens")
HOW_TO_MAP = "--columns arrival=NAME,prompt_tokens=NAME,output_tokens=NAME"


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
    f"{_with_units('timestamp time', 'utc')} request_timestamp event_time time_generated "
    "create_time logging_time request_created_at event_timestamp",
    "prompt_tokens": _nested("prompt_tokens input_tokens") + " input_length prompt_length "
    "input_len prompt_len num_prompt_tokens num_input_tokens prompt_token_count "
    "input_token_count tokens_in in_tokens context_tokens request_tokens isl",
    "output_tokens": _nested("output_tokens completion_tokens") + " output_length output_len "
    "completion_length num_output_tokens num_completion_tokens completion_token_count "
    "output_token_count tokens_out out_tokens generated_tokens response_tokens osl",
    "cached_tokens": "",  # found by `usage`, unless the user names it
    "request_id": "request_id",
    "response_id": "response_id generation_id message_id",
    "session_id": "session_id conversation_id gen_ai.conversation.id thread_id "
    "litellm_session_id metadata.session_id metadata.conversation_id",
    "think": _with_units("think think_time", "s ms us") + " think_time",
    "agent_id": "agent_id",
    "turn_id": "turn_id",
    "previous_turn_id": "previous_turn_id previous_response_id previous_interaction_id",
    "priority": "priority",
    "tenant": "tenant tenant_id team_id team customer_id customer",
    "model": "model model_name model_id gen_ai.request.model request.model "
    "request.body.model llm.model_name",
    "max_tokens": "max_tokens max_completion_tokens gen_ai.request.max_tokens",
    "hash_ids": "hash_ids",
    "hash_ranges": "hash_ranges",
    "prefix_source": "prefix_source",
    "synthetic": "synthetic",
    "synthesized": "synthesized",
    "tokens_per_hash": "tokens_per_hash",
    "ttft": _with_units("ttft time_to_first_token", "ms s"),
    "e2e": _with_units("e2e e2e_latency latency duration", "ms s"),
    # These two are of usage buckets. `buckets` finds the count, unless the user names it.
    "period_end": "end_time end ending_at period_end window_end bucket_end",
    "requests": "",
}
# Other fields that formats name: `sent`, `first_token` and `finish` are instants from which
# latencies follow; `trace`, `span` and `parent` link spans; `model_group` also names the model.

# Fields that a response carries itself, so that they are nested as deeply as its usage.
IN_RESPONSE = {
    "arrival": "timestamp start_time created created_at create_time time ts",
    "model": "model model_version",
    "response_id": "id response_id",
}
ALIASES = {"arrival_s": "arrival", "time": "arrival", "timestamp": "arrival"}
ALIASES |= {"prompt": "prompt_tokens", "output": "output_tokens"}
ALIASES |= {"ttft_ms": "ttft", "e2e_ms": "e2e", "think_s": "think"}
NEXT_FIELD = re.compile(rf",(?=\s*(?:{'|'.join([*COMMON, *ALIASES])})\s*=)")


def may_be_in_response(name: str) -> bool:
    ends = "timestamp|starttime|created(at)?|createtime|model(version)?|(response|message|body)id"
    return name.endswith((".id", ".time", ".ts")) or bool(re.search(f"({ends})$", key(name)))


def parse_columns(text: str | None) -> dict[str, str]:
    """Read `--columns` into the user's column for each field. A column's name may hold commas."""
    chosen = {}
    for part in NEXT_FIELD.split(text) if text else ():
        name, _, column = (word.strip() for word in part.partition("="))
        if not column:
            raise InputError(
                f"Cannot read {part!r} in --columns. Write FIELD=COLUMN, as in "
                "arrival=ts,prompt_tokens=in,output_tokens=out."
            )
        check_field(name)
        chosen[name] = column
    return chosen


def check_field(name: str) -> None:
    if name not in COMMON and name not in ALIASES:
        raise unknown("--columns field", name, COMMON, "The field comes first: FIELD=COLUMN.")
