"""How vendors and gateways count tokens, as data. To add one, add an entry to CONVENTIONS.

A usage object has two main counts, of the prompt and of the output, and may have shares: cached
tokens, reasoning tokens and so on. The patterns here match keys, as `table.key` makes them.
"""

import functools
import re
from collections.abc import Collection
from enum import Enum
from typing import NamedTuple

from planner.trace.table import key


class Convention(NamedTuple):
    prompt: str
    output: str
    apart: str = ""  # the shares that the main counts leave out; they include all others


EVERY_SHARE = "."
# As Anthropic, Bedrock and Gemini name theirs. OpenAI's `cached_tokens` is inside its count.
BY_NAME = "cache(read|write|creation)(inputtoken|ephemeral)|thought|tooluseprompt"
# Spellings that some writers keep apart and others do not.
PERHAPS_APART = re.compile("^(?!.*details).*cache(read|write|creation)")

# The first whose prompt count ends a column's name applies, however deeply that is nested.
CONVENTIONS = (
    Convention("usage_details.input", "usage_details.output", EVERY_SHARE),  # Langfuse
    Convention("gen_ai.usage.input_tokens", "gen_ai.usage.output_tokens"),  # OpenTelemetry
    # OpenAI chat, LiteLLM, vLLM and SGLang keep nothing apart. These two shares are Helicone's.
    Convention("prompt_tokens", "completion_tokens", "^promptcache(read|write)"),
    Convention("prompt_tokens", "generated_tokens"),
    Convention("prompt_tokens", "output_tokens"),
    Convention("input_tokens", "output_tokens", BY_NAME),  # Anthropic, Converse, OpenAI Responses
    Convention("input.inputTokenCount", "output.outputTokenCount", BY_NAME),  # Bedrock's log
    Convention("inputTokenCount", "outputTokenCount", BY_NAME),
    Convention("promptTokenCount", "candidatesTokenCount", BY_NAME),  # Gemini
    Convention("promptTokenCount", "responseTokenCount", BY_NAME),
    Convention("tokens_prompt", "tokens_completion"),  # OpenRouter
    Convention("token_count.prompt", "token_count.completion"),  # OpenInference
    Convention("prompt_eval_count", "eval_count"),  # Ollama
    Convention("usage.input", "usage.output", BY_NAME),
    Convention("tokens.input", "tokens.output", BY_NAME),
)
UNKNOWN_WRITER = Convention("", "", BY_NAME)
MAIN_COUNTS = {key(name) for known in CONVENTIONS for name in known[:2]}


class Role(Enum):
    """What a column counts. The first pattern found in its name decides."""

    REST = "uncached|no(n|t)?cache|cachemiss"  # follows from the others
    WRITE_5M = "cache.*5m"
    WRITE_1H = "cache.*1h"
    WRITE = "cache(creat|write)|writecache"
    READ = "cacheread|readcache|cachehittokens|(token|input|prompt).*cached|cached.*token"
    REASONING = "reasoning|thought|thinking"
    TOOL_USE = "tool(useprompt|tokencount|$)"
    MEDIA = "image|audio|video|nummedia"
    TOTAL = "^(details|metadata|tokens|.*tokencount)?total$|totaltoken(s|count)$"
    PART = "(?<!con)text|prediction"  # of a main count
    CHOICES = "^(.*(request|body|parameters|params|config))?(n|bestof)$|(choice|candidate)s?count$"


COUNTS = re.compile(
    "tokens|tokencount|tokendetails|usage.|evalcount|cache(d$|read|write|creation|hit)"
    f"|(num|count)(images|media)|imagecount|{Role.CHOICES.value}"
)
# Money, limits, rates and sums over many requests.
HARMLESS = re.compile(
    "cost|price|limit|remaining|budget|(?<!mini)max[a-z]{0,10}tokens|tokens?per|per(sec|token)"
    "|latency|duration|totaltokenusage|byok|modelmap"
    "|(usd|ms|seconds|time|rate|ratio|ids?|key|tier|geo)$"
)
SUMMED = re.compile("(total|sum|avg|average|mean|median|cumulative|p\\d\\d)(of)?$")


def bears_on_load(column: str) -> bool:
    return bool(COUNTS.search(column)) and not HARMLESS.search(column)


@functools.lru_cache(4096)
def role_of(column: str) -> Role | None:
    name = column.rpartition("usage")[2]
    return next((role for role in Role if re.search(role.value, name)), None)


def convention_of(column: str) -> Convention:
    """The convention of a column of prompt lengths."""
    return next((c for c in CONVENTIONS if column.endswith(key(c.prompt))), UNKNOWN_WRITER)


def usage_objects(present: Collection[str]) -> list[tuple[str, str]]:
    """The pairs of prompt and output columns, the outermost first."""
    pairs: dict[tuple[str, str], None] = {}
    for column in sorted(filter(bears_on_load, present), key=lambda name: (len(name), name)):
        for known in CONVENTIONS:
            parent = column.removesuffix(key(known.prompt))
            output = parent + key(known.output)
            whole = role_of(column) is None and not SUMMED.search(parent)
            if parent != column and output in present and whole:
                pairs[column, output] = None
    return list(pairs)
