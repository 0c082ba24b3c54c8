"""Each vendor's token counts mean what its own schema says, however the log was saved."""

import json

import pandas as pd
import pytest

from planner.errors import InputError
from planner.trace.summary import summarize

TIMES = ("2026-09-14T09:00:01Z", "2026-09-14T09:00:03Z")
ANTHROPIC = {
    "input_tokens": 600,
    "cache_read_input_tokens": 320,
    "cache_creation_input_tokens": 80,
    "cache_creation": {"ephemeral_5m_input_tokens": 50, "ephemeral_1h_input_tokens": 30},
    "output_tokens": 100,
    "service_tier": "standard",
    "server_tool_use": {"web_search_requests": 0},
}
CHAT = {
    "prompt_tokens": 1000,
    "completion_tokens": 100,
    "total_tokens": 1100,
    "prompt_tokens_details": {"cached_tokens": 320, "audio_tokens": 0},
    "completion_tokens_details": {"reasoning_tokens": 40, "rejected_prediction_tokens": 3},
}
GEMINI = {
    "promptTokenCount": 900,
    "cachedContentTokenCount": 320,
    "toolUsePromptTokenCount": 100,
    "candidatesTokenCount": 60,
    "thoughtsTokenCount": 40,
    "totalTokenCount": 1100,
    "trafficType": "ON_DEMAND",
}
CONVERSE = {"inputTokens": 600, "outputTokens": 100, "totalTokens": 1100}
CONVERSE |= {"cacheReadInputTokens": 320, "cacheWriteInputTokens": 80}
LANGFUSE = {"input": 600, "input_cached_tokens": 320, "input_text_tokens": 80, "output": 60}
LANGFUSE |= {"output_reasoning_tokens": 40, "total": 1100}
# Each is a prompt of 1,000 tokens, of which 320 were cached, and an output of 100.
REQUESTS = {
    "Anthropic": {"usage": ANTHROPIC},
    "Anthropic, deep": {"event": {"result": {"message": {"usage": ANTHROPIC}}}},
    "Anthropic, as text": {"message": json.dumps({"usage": ANTHROPIC})},
    "Converse": {"response": {"usage": CONVERSE, "metrics": {"latencyMs": 900}}},
    "Bedrock, streamed": {
        "modelId": "m",
        "input": {"inputTokenCount": 600},
        "output": {
            "outputTokenCount": 100,
            "outputBodyJson": [{"message": {"usage": ANTHROPIC}}, {"usage": {"output_tokens": 9}}],
        },
    },
    "OpenAI chat": {"usage": CHAT, "n": 1, "cost": 0.5, "user": "u", "max_tokens": 500},
    "OpenAI Responses": {
        "usage": {
            "input_tokens": 1000,
            "input_tokens_details": {"cached_tokens": 320},
            "output_tokens": 100,
            "output_tokens_details": {"reasoning_tokens": 40},
        }
    },
    "DeepSeek": {
        "usage": {"prompt_tokens": 1000, "completion_tokens": 100}
        | {"prompt_cache_hit_tokens": 320, "prompt_cache_miss_tokens": 680}
    },
    "Gemini": {"response": {"usageMetadata": GEMINI}},
    "Gemini, snake case": {
        "usage_metadata": {"prompt_token_count": 1000, "cached_content_token_count": 320}
        | {"candidates_token_count": 60, "thoughts_token_count": 40}
    },
    "LangChain": {
        "usage_metadata": {"input_tokens": 1000, "output_tokens": 100}
        | {"input_token_details": {"cache_read": 320, "cache_creation": 80}}
        | {"output_token_details": {"reasoning": 40}}
    },
    "LiteLLM, with Anthropic's names": {
        "call_type": "acompletion",
        "prompt_tokens": 1000,
        "completion_tokens": 100,
        "model_map_information": {"max_input_tokens": 9000, "max_output_tokens": 900},
        "metadata": json.dumps({"usage_object": CHAT | {"cache_read_input_tokens": 320}}),
    },
    "Langfuse": {"usage_details": LANGFUSE, "cost_details": {"input_cached_tokens": 7}},
    "Langfuse, as text": {"type": "GENERATION", "usageDetails": json.dumps(LANGFUSE)},
    "OpenRouter": {
        "data": {"tokens_prompt": 1000, "tokens_completion": 100}
        | {"tokens_cached": 320, "tokens_reasoning": 40}
    },
    "OpenRouter, in two tokenizers": {
        "data": {"tokens_prompt": 900, "tokens_completion": 90, "native_tokens_cached": 320}
        | {"native_tokens_prompt": 1000, "native_tokens_completion": 100}
    },
    "Helicone": {"prompt_tokens": 600, "completion_tokens": 100}
    | {"prompt_cache_read_tokens": 320, "prompt_cache_write_tokens": 80},
    "Gemini Interactions": {
        "usage": {"total_input_tokens": 1000, "total_cached_tokens": 320, "total_tokens": 1100}
        | {"total_output_tokens": 60, "total_thought_tokens": 40}
    },
    "OpenTelemetry": {
        "attributes": {
            "gen_ai.usage.input_tokens": 1000,
            "gen_ai.usage.cache_read.input_tokens": 320,
            "gen_ai.usage.cache_creation.input_tokens": 80,
            "gen_ai.usage.output_tokens": 100,
            "gen_ai.usage.reasoning.output_tokens": 40,
        }
    },
    "OpenInference": {
        "attributes": {
            "llm.token_count.prompt": 1000,
            "llm.token_count.prompt_details.cache_read": 320,
            "llm.token_count.completion": 100,
        }
    },
}


def lines(*records):
    return "".join(json.dumps(record) + "\n" for record in records)


def timed(*records):
    return [{"timestamp": TIMES[row % 2]} | record for row, record in enumerate(records)]


def lengths(trace):
    return list(zip(trace.prompt_tokens.tolist(), trace.output_tokens.tolist(), strict=True))


def flat(records, separator):
    frame = pd.json_normalize(records, sep=separator)
    return frame.to_csv(index=False)


WAYS = {
    "JSON lines": lambda records: lines(*records),
    "JSON": lambda records: json.dumps({"data": records}),
    "CSV": lambda records: flat(records, "."),
    "CSV with underscores": lambda records: flat(records, "_"),
    "Parquet": lambda records: pd.DataFrame(records).to_parquet(),
}


@pytest.mark.parametrize("vendor", REQUESTS)
def test_counts_follow_each_schema(read, vendor):
    for way in ["JSON lines", "JSON"] if vendor == "Bedrock, streamed" else WAYS:
        trace = read(WAYS[way](timed(REQUESTS[vendor], REQUESTS[vendor])))
        assert lengths(trace) == [(1000, 100)] * 2, way
        assert summarize(trace)["reusable_prefix_tokens"] == 320, way
        assert len(trace.warnings) == 1 and "hits are 32.0%" in trace.warnings[0], way


def test_one_log_may_mix_vendors(read):
    vendors = ["Anthropic", "OpenAI chat", "OpenAI Responses", "Gemini", "Converse", "Langfuse"]
    trace = read(lines(*timed(*(REQUESTS[vendor] for vendor in vendors))))
    assert lengths(trace) == [(1000, 100)] * 6


@pytest.mark.parametrize(
    ("file", "requests", "prompt", "output", "span_s"),
    [
        ("messages.jsonl", 300, 4_821_095, 70_859, 57.42),
        ("observations.jsonl", 19, 48_210, 3721, 49.159),
        ("activity.csv", 23, 141_819, 13_371, 56.6),
        ("invocations.jsonl", 24, 74_333, 5681, 65),
        ("transcript.jsonl", 15, 327_720, 5276, 108.3),
    ],
)
def test_exports_as_they_are(read, logs, file, requests, prompt, output, span_s):
    found = summarize(read(logs / file))
    assert (found["requests"], found["prompt_tokens"]) == (requests, prompt)
    assert (found["output_tokens"], found["span_s"]) == (output, pytest.approx(span_s, abs=0.05))
    assert not any("Not used" in warning for warning in found["warnings"])


def test_time_model_and_id_are_found_beside_a_nested_usage(read):
    def line(second, model, status=200):
        body = {"id": f"c{second}", "created": 1790000001 + second, "model": model, "usage": CHAT}
        return {"custom_id": "a", "response": {"status_code": status, "body": body}, "error": None}

    log = lines(line(0, "a"), line(2, "a"), line(2, "a"), line(3, "b"), line(4, "a", 500))
    assert "mixes models" in " ".join(read(log).warnings)
    trace = read(log, only_model="a")
    assert (trace.format, len(trace), trace.span_s) == ("openai-batch", 2, 2)
    assert "when the vendor ran the batch" in " ".join(trace.warnings)


@pytest.mark.parametrize(
    ("usage", "expected", "warning"),
    [
        (CHAT | {"total_tokens": 1140}, (1000, 140), "seems to leave out usage.completion_"),
        (GEMINI | {"totalTokenCount": 1060}, (1000, 60), "includes usage.thoughtsTokenCount"),
        (GEMINI | {"candidatesTokenCount": None, "totalTokenCount": 0}, (1000, 40), "cache hits"),
        (CHAT | {"prompt_tokens": 5, "total_tokens": 105}, (325, 100), "seems to leave out"),
        ({"input": 600, "output": 9, "cacheRead": 400}, (1000, 9), "seems to leave out"),
        (ANTHROPIC | {"non_cached_input_tokens": 200}, (600, 100), "input_tokens includes"),
        (ANTHROPIC | {"non_cached_input_tokens": 600}, (1000, 100), "cache hits"),
        (CHAT | {"total_tokens": 1600}, (1000, 100), "holds 500 tokens more"),
        (CHAT | {"prompt_tokens_details": {"image_tokens": 7}}, (1000, 100), "images, audio"),
        (GEMINI | {"promptTokensDetails": [{"modality": "VIDEO", "tokenCount": 9}]}, None, "video"),
        (CHAT | {"system_prompt_tokens": 70}, (1000, 100), "Not used: usage.system_prompt_tokens"),
        (CHAT | {"citation_tokens": 70}, (1000, 100), "Not used: usage.citation_tokens"),
    ],
)
def test_what_departs_from_the_schema_is_named(read, usage, expected, warning):
    trace = read(lines(*timed({"usage": usage})))
    assert lengths(trace) == [expected or (1000, 100)]
    assert warning in " ".join(trace.warnings)


def test_a_reply_cut_short_by_its_cap_was_served(read):
    capped = {"status": "incomplete", "incomplete_details": {"reason": "max_output_tokens"}}
    served = {"usage": CHAT, "type": "chat", "session_id": "s", "uuid": "u"}
    others = [{"status": "incomplete"}, {"endpoint": "/v1/embeddings"}, {"endpoint": "/embedded"}]
    trace = read(lines(*timed(*(served | extra for extra in (capped, *others)))))
    assert trace.skipped == {"cancelled or incomplete": 1, "not text generation": 1}


def test_money_limits_and_broken_rows_raise_no_doubt(read):
    noise = {"byok_usage_inference": 2, "usage_upstream": 0.02, "tokens_per_second": 50}
    noise |= {"api_token": "7", "max_output_tokens": 900, "remaining_tokens": 5}
    rows = [{"usage": ANTHROPIC | {"input_tokens": fresh}} | noise for fresh in (6, None)]
    skipped, assumed = read(lines(*timed(*rows))).warnings
    assert "no token counts" in skipped and "cache hits" in assumed


def test_a_share_over_its_count_proves_it_apart_for_that_model_alone(read):
    header = "ts_s,model,prompt_tokens,cached_tokens,output_tokens\n"
    trace = read(header + "0,a,5,900,1\n1,a,950,900,1\n2,b,950,900,1")
    assert trace.prompt_tokens.tolist() == [905, 1850, 950]


@pytest.mark.parametrize(
    "extra", [{"n": 4}, {"request": {"body": {"n": 2}}}, {"choices": [{}, {}]}]
)
def test_several_completions_are_named(read, extra):
    warnings = read(lines(*timed({"usage": CHAT} | extra))).warnings
    assert "1 requests ask for several completions" in warnings[0]


def test_mapped_columns_do_not_lose_the_cache_silently(read, logs):
    alone = read(logs / "messages.jsonl", columns="prompt_tokens=usage.input_tokens")
    assert (alone.prompt_tokens.sum(), alone.prefix_reuse) == (2133, "unknown")
    assert "leaves out the 4,818,962 tokens of usage.cache_" in alone.warnings[0]
    parts = "usage.input_tokens+usage.cache_read_input_tokens"
    assert (
        "usage.cache_creation"
        in read(logs / "messages.jsonl", columns=f"prompt={parts}").warnings[0]
    )
    whole = read(
        logs / "messages.jsonl", columns=f"prompt={parts}+usage.cache_creation_input_tokens"
    )
    assert (whole.prompt_tokens.sum(), whole.prefix_reuse) == (4_821_095, "logged hits")
    pauses, cache = whole.warnings
    assert "no usable think_s" in pauses and "The log's cache hits" in cache
    named = read("ts_s,a,b,c\n0,64,1,0\n1,99,1,64", columns="prompt=a,output=b,cached_tokens=c")
    assert summarize(named)["reusable_prefix_tokens"] == 64


def test_lines_of_one_request_count_once_across_files(read, logs, rows):
    assert len(read(logs / "transcript.jsonl", logs / "transcript.jsonl")) == 15
    chunks = [
        {"createTime": time, "responseId": "r", "usageMetadata": GEMINI | {"thoughtsTokenCount": n}}
        for time, n in zip(TIMES, (0, 40), strict=True)
    ]
    later = chunks[1] | {"responseId": "s"}
    assert rows(read(lines(*chunks, later))) == [(0, 1000, 100), (2, 1000, 100)]


def test_a_reused_id_is_not_a_repeat(read):
    native = "arrival_s,prompt_tokens,output_tokens,request_id\n0,5,5,a\n0,5,5,a\n1,5,5,a\n1,6,5,a"
    assert len(read(native)) == 3 and len(read(native, native)) == 6
    assert "2 requests repeat another's request_id" in read(native).warnings[-1]
    assert len(read("ts_s,isl,osl,request_id\n0,5,5,-\n0,5,5,-\n0,5,5,\n0,5,5,")) == 4


def minutes(header, row):
    return header + "\n" + "".join(f"2026-09-14 09:0{m}:00,{row(m)}\n" for m in range(5))


@pytest.mark.parametrize(
    "text",
    [
        minutes("bucket_start,input_tokens,output_tokens", lambda m: "50,5"),
        minutes("start_time,end_time,isl,osl", lambda m: f"2026-09-14 09:0{m + 1}:00,50,5"),
        minutes("timestamp,input_tokens,output_tokens", lambda m: "42350,6160"),
        minutes("time,total_input_tokens,total_output_tokens", lambda m: "50,5"),
        minutes("Time,sum(rate(vllm:prompt_tokens_total[1m]))", lambda m: "50"),
        minutes("usage_date_utc,usage_input_tokens_no_cache,usage_output_tokens", lambda m: "5,5"),
        "date,input_tokens,output_tokens\n" + "".join(f"2026-09-1{d},900,90\n" for d in range(3)),
        "date,key,isl,osl\n" + "".join(f"2026-09-1{n // 2},{n % 2},900,90\n" for n in range(6)),
        "Time,isl,osl\n" + "".join(f"{1790000011 + 15 * n},90000,9000\n" for n in range(4)),
        '# TYPE vllm:prompt_tokens_total counter\nvllm:prompt_tokens_total{engine="0"} 5\n',
        "ts,requests,isl,osl\n" + "".join(f"{1790000011 + n * n},9,50,50\n" for n in range(5)),
        lines({"MetricDataResults": [{"Label": "InputTokenCount", "Values": [5]}]}),
        lines({"resourceMetrics": []}),
        lines({"data": [{"starting_at": TIMES[0], "results": [{"uncached_input_tokens": 5}]}]}),
        lines({"starting_at": TIMES[0], "results": [{"uncached_input_tokens": 5}]}),
        lines({"results": [{"date": "2026-09-14", "metrics": CHAT | {"api_requests": 9}}]}),
        lines({"object": "batch", "created_at": 1790000001, "usage": ANTHROPIC}),
    ],
    ids=lambda text: text[:40],
)
def test_totals_are_refused(read, text):
    with pytest.raises(InputError, match=r"rows are totals.*a row for each request"):
        read(text)


def test_a_batch_job_among_requests_is_skipped(read):
    trace = read(
        "startTime,call_type,prompt_tokens,completion_tokens\n"
        f"{TIMES[0]},acompletion,50,10\n{TIMES[1]},aretrieve_batch,50000,10000"
    )
    assert (lengths(trace), trace.skipped) == ([(50, 10)], {"totals of several requests": 1})


@pytest.mark.parametrize(
    "mark", [{"run_type": "chain"}, {"type": "message_start"}, {"success": False}]
)
def test_rows_that_are_no_served_request_are_skipped(read, mark):
    trace = read(lines(*timed({"usage": CHAT}, {"usage": CHAT} | mark)))
    assert (len(trace), sum(trace.skipped.values())) == (1, 1)


def test_a_row_every_minute_is_doubted(read):
    text = "ts,isl,osl\n" + "".join(f"2026-09-14 09:{m}:00,500,50\n" for m in range(10, 30))
    assert "one row every 60 s" in read(text).warnings[0]
    assert read(text + "2026-09-14 09:30:01,500,50").warnings == ()


def test_blis_sessions_that_accumulate_are_refused(read, samples, tmp_path):
    (header := tmp_path / "run.yaml").write_text("session_context_growth: accumulate\n", "utf-16")
    with pytest.raises(InputError, match="only what each round adds"):
        read(samples / "blis_tracev2.csv", header)
    text = "arrival_time_us,input_tokens,output_tokens,prefix_group,vllm_priority\n0,5,5,,3"
    assert read(text).priority.tolist() == [3]
