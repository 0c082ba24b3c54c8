"""Metrics and usage buckets become requests that would have produced them."""

import gzip
import json

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from benchmarks import exporter
from benchmarks.exporter import START, Served, of_pod, reply, sglang, vllm
from planner.errors import InputError
from planner.trace.options import Shape
from planner.trace.shape import reshape
from planner.trace.summary import summarize
from planner.trace.synthesis import resample

SCRAPES = np.arange(0.0, 615, 15)


def traffic(count=3000, seed=0, latency=0.0):
    """Ten minutes with a peak in the middle, when prompts are longer and hit the cache more."""
    random = np.random.default_rng(seed)
    arrival = np.sort(random.beta(2, 2, count)) * (600 - latency)
    peak = abs(arrival - 300) < 75
    prompt = np.ceil(random.lognormal(6 + peak, 0.8))
    output = np.ceil(random.lognormal(4.5, 0.7, count)) + 1
    return Served(arrival, arrival, arrival + latency, prompt, output, prompt * peak // 2)


SERVED = traffic()


def pods(served=SERVED, engine=vllm, count=2, scrapes=SCRAPES):
    each = (engine(served.take(slice(pod, None, count)), scrapes) for pod in range(count))
    return [series for pod, found in enumerate(each) for series in of_pod(found, f"p{pod}")]


SERIES = pods()


def saved(series=SERIES, scrapes=SCRAPES):
    return json.dumps(reply(series, scrapes))


def named(*parts, series=SERIES):
    return [each for each in series if any(part in each[0]["__name__"] for part in parts)]


def by_interval(seconds, amounts=None):
    return np.bincount((seconds // 15).astype(int), amounts, 41).tolist()


def totals(trace):
    return len(trace), trace.prompt_tokens.sum(), trace.output_tokens.sum()


def true_totals(served=SERVED):
    return len(served.end), served.prompt.sum(), served.output.sum()


def said(trace):
    return " ".join(trace.warnings)


@pytest.mark.parametrize("engine", [vllm, sglang])
def test_each_interval_keeps_its_count_lengths_and_hits(read, hits, engine):
    trace = read(saved(pods(engine=engine)))
    seconds = trace.arrival_ns / 1e9
    assert by_interval(seconds) == by_interval(SERVED.arrival)
    assert totals(trace) == true_totals()
    edges = exporter.SGLANG_TOKENS if engine is sglang else (50, 100, 200, 500, 1000, 2000, 5000)
    for drawn, real in ((trace.prompt_tokens, SERVED.prompt), (trace.output_tokens, SERVED.output)):
        assert by_interval(seconds, drawn) == by_interval(SERVED.arrival, real)
        for edge in edges:
            assert by_interval(seconds, drawn <= edge) == by_interval(SERVED.arrival, real <= edge)
        quantiles = [np.percentile(each, (50, 90, 99)) for each in (drawn, real)]
        np.testing.assert_allclose(*quantiles, rtol=0.15)
    cached = by_interval(seconds, hits(trace))
    np.testing.assert_allclose(cached, by_interval(SERVED.arrival, SERVED.cached), rtol=0.15)
    summary = summarize(trace)
    assert (summary["synthesized"], summary["synthetic"], summary["interval_s"]) == (
        True,
        False,
        15,
    )


@settings(max_examples=25)
@given(
    st.lists(st.tuples(st.floats(0.01, 59), *[st.integers(1, 9000)] * 2), min_size=1), st.booleans()
)
def test_any_requests_keep_their_totals(read, rows, only_counters):
    arrival, prompt, output = np.array(rows, float).T
    served = Served(arrival, arrival, arrival + 20, prompt, output, prompt * 0)
    series = list(vllm(served, SCRAPES[:8], max_model_len=4096))
    trace = read(saved(named("_total", series=series) if only_counters else series, SCRAPES[:8]))
    assert totals(trace) == true_totals(served)
    assert min(trace.prompt_tokens.min(), trace.output_tokens.min()) >= 1


def test_lengths_that_do_not_vary_are_found_and_none_passes_the_models_limit(read):
    same = Served(**vars(SERVED) | {"prompt": np.full(3000, 1024.0)})
    assert np.abs(read(saved(pods(same))).prompt_tokens - 1024).max() < 30
    long = Served(**vars(SERVED) | {"prompt": np.minimum(SERVED.prompt * 60, 127_000)})
    for engine in (vllm, sglang):
        assert 120_000 < read(saved(pods(long, engine))).prompt_tokens.max() < 130_000


def test_requests_are_timed_by_first_tokens_and_not_by_their_ends(read):
    slow = traffic(latency=100)
    trace = read(saved(pods(slow)))
    assert by_interval(trace.arrival_ns / 1e9) == by_interval(slow.arrival)


def one_by_name(series):
    names = dict.fromkeys(labels["__name__"] for labels, _ in series)
    return {name: reply([s for s in series if s[0]["__name__"] == name], SCRAPES) for name in names}


def pages():
    parts = (slice(0, 20), slice(15, None))
    return [reply([(labels, v[part]) for labels, v in SERIES], SCRAPES[part]) for part in parts]


def grafana():
    times = ((START + SCRAPES) * 1000).tolist()
    frames = [
        {
            "schema": {"fields": [{"name": "Time"}, {"name": "Value", "labels": labels}]},
            "data": {"values": [times, values.tolist()]},
        }
        for labels, values in SERIES
    ]
    return {"response": {"results": {"A": {"status": 200, "frames": frames}}}}


def exported():
    times = ((START + SCRAPES) * 1000).tolist()
    return [{"metric": labels, "values": v.tolist(), "timestamps": times} for labels, v in SERIES]


def lines(records):
    return "\n".join(map(json.dumps, records))


WAYS = {
    "a list": lambda: [json.dumps(list(one_by_name(SERIES).values()), indent=1)],
    "a mapping": lambda: [json.dumps(one_by_name(SERIES))],
    "files": lambda: list(map(json.dumps, one_by_name(SERIES).values())),
    "overlapping pages": lambda: [lines(pages()[::-1])],
    "twice": lambda: [saved(), saved()],
    "the result alone": lambda: [json.dumps(reply(SERIES, SCRAPES)["data"]["result"])],
    "Grafana": lambda: [json.dumps(grafana())],
    "VictoriaMetrics": lambda: [lines(exported())],
    "PowerShell": lambda: [saved().encode("utf-16")],
    "gzip": lambda: [gzip.compress(saved().encode())],
    "underscores": lambda: [saved().replace("vllm:", "ray_vllm_")],
    "old names": lambda: [saved().replace(":prefix_cache", ":gpu_prefix_cache")],
    "two jobs": lambda: [saved(), saved().replace('"llm"', '"pods"')],
}


@pytest.mark.parametrize("way", WAYS)
def test_however_it_was_saved(read, rows, way):
    trace, plain = read(*WAYS[way]()), read(saved())
    assert rows(trace) == rows(plain)
    np.testing.assert_array_equal(trace.prefixes.ids, plain.prefixes.ids)


def test_queries_that_were_made_seconds_apart(read):
    names = ("request_prompt", "request_generation", "request_success")
    later = [SCRAPES + 4 * number - 8 for number in range(3)]
    files = [
        saved(named(n, series=pods(scrapes=at)), at) for n, at in zip(names, later, strict=True)
    ]
    assert totals(read(*files)) == pytest.approx(true_totals(), rel=0.005)


def test_a_query_from_a_later_time_does_not_bring_an_old_servers_past(read):
    aborted = {"finished_reason": "abort"}
    week = [*restarted(at=40), (named("success")[0][0] | aborted, SCRAPES * 0 + 900)]
    later = [(labels, values[2:]) for labels, values in named("success", series=week)]
    trace = read(saved(named("tokens_total", series=week)), saved(later, SCRAPES[2:]), saved([]))
    assert len(trace) == (SERVED.end > 30).sum() and "1 replies are empty" in said(trace)


def restarted(at=20):
    """The second pod counts on top of a week's traffic, and restarts just after a scrape."""
    week = [(labels, values + 700 * values[-1]) for labels, values in SERIES]
    return [
        (labels, np.append(values[: at + 1], values[at + 1 :] - values[at]))
        if labels["instance"] == "p1:8000"
        else (labels, values)
        for labels, values in week
    ]


def test_a_reset_loses_nothing_and_invents_nothing(read):
    trace = read(saved(restarted()))
    assert totals(trace) == true_totals() and "reset 1 times" in said(trace)
    # Early in the range, some of a pod's series regain their value within one scrape.
    steady = Served(
        **vars(SERVED) | dict.fromkeys(("arrival", "first_token", "end"), np.linspace(1, 599, 3000))
    )
    early = [(k, np.append(v[:2], v[2:] - v[1])) for k, v in pods(steady, count=1)]
    assert any(v[2] >= v[1] > 0 for _, v in early) and totals(read(saved(early))) == true_totals()


def test_pods_that_come_and_go_and_differ(read):
    old, new = SERVED.take(SERVED.end <= 300), SERVED.take(SERVED.end > 300)
    series = [
        *(
            (k, np.where(SCRAPES <= 300, v + 10**6, np.nan))
            for k, v in of_pod(vllm(old, SCRAPES), "a")
        ),
        *((k, np.where(SCRAPES > 300, v, np.nan)) for k, v in of_pod(sglang(new, SCRAPES), "b")),
    ]
    trace = read(saved(series))
    assert totals(trace) == true_totals()
    assert by_interval(trace.arrival_ns / 1e9) == by_interval(SERVED.arrival)


def test_a_pod_that_is_scraped_late_does_not_bring_its_past(read):
    late = [
        (k, np.where(SCRAPES >= 300, v, np.nan) if k["instance"] == "p1:8000" else v)
        for k, v in restarted(at=40)
    ]
    trace = read(saved(late))
    assert len(trace) == 3000 - (SERVED.end[1::2] <= 300).sum() and "appear late" in said(trace)


def test_a_gap_is_spread_and_named_and_a_long_one_refused(read):
    def without(start, end):
        kept = (start >= SCRAPES) | (end <= SCRAPES)
        return saved([(labels, np.where(kept, values, np.nan)) for labels, values in SERIES])

    trace = read(without(240, 330))
    assert totals(trace) == true_totals() and "No server has samples for 1.5 of" in said(trace)
    assert np.ptp(by_interval(trace.arrival_ns / 1e9)[16:22]) <= 1
    with pytest.raises(InputError, match=r"samples for 5.0 of 10"):
        read(without(150, 450))


@pytest.mark.parametrize("step", [5, 14])
def test_a_step_that_is_shorter_than_a_scrape_makes_no_bursts(read, step):
    instants = np.arange(0.0, 630, step)
    trace = read(saved(pods(scrapes=instants // 30 * 30), instants))
    assert len(trace) == 3000 and summarize(trace)["interval_s"] == pytest.approx(30, rel=0.05)
    assert np.bincount(trace.arrival_ns // (step * 10**9)).max() < 1.25 * 7.5 * step


def test_a_prefill_pool_does_not_double_the_traffic(read):
    prefills = Served(**vars(SERVED) | {"output": np.ones(3000)})
    trace = read(saved(SERIES + of_pod(vllm(prefills, SCRAPES), "prefill")))
    assert totals(trace) == true_totals() and "prefill pool" in said(trace)


@pytest.mark.parametrize(("count", "model"), [(3, {}), (2000, {"model": "guard"})])
def test_probes_and_classifiers_are_no_prefill_pool(read, count, model):
    short = Served(**vars(traffic(count, 1)) | {"output": np.ones(count)})
    trace = read(saved(SERIES + of_pod(vllm(short, SCRAPES), "short", **model)))
    assert len(trace) == 3000 + count and "prefill pool" not in said(trace)
    assert "ttft" in trace.metered.intervals.latency_ms


def labelled(series=SERIES, **more):
    return [(labels | more, values) for labels, values in series]


def between(series, first, last):
    kept = (first <= SCRAPES) & (last >= SCRAPES)
    return [(labels, np.where(kept, values, np.nan)) for labels, values in series]


@pytest.mark.parametrize(
    "series",
    [
        SERIES + labelled(job="kubernetes-pods", node="n1"),
        labelled(replica="a") + labelled(replica="b"),
        between(SERIES, 0, 150) + between(labelled(team="chat"), 165, 600),
    ],
)
def test_a_server_under_other_labels_counts_once(read, series):
    trace = read(saved(series))
    assert by_interval(trace.arrival_ns / 1e9) == by_interval(SERVED.arrival)


@pytest.mark.parametrize(
    "series",
    [SERIES + labelled(tenant="a"), labelled(cluster="a") + labelled(cluster="b", job="other")],
)
def test_a_label_that_divides_an_address_is_added_up(read, series):
    assert len(read(saved(series))) == 6000


def in_pod(served=SERVED, scrapes=SCRAPES, metrics=vllm, **labels):
    """A label of None is left out."""
    labels = {"namespace": "chat", "pod": "llm-0", "instance": "10.0.0.1:8000"} | labels
    series = labelled(of_pod(metrics(served, scrapes), ""), **labels)
    return [({k: v for k, v in each.items() if v}, values) for each, values in series]


OTHER = {"instance": "llm.chat.svc:8000"}
HALVES = [SERVED.take(slice(half, None, 2)) for half in range(2)]


@pytest.mark.parametrize("engine", [vllm, sglang])
@pytest.mark.parametrize("scrapes", [SCRAPES, SCRAPES - 7, (SCRAPES - 20) // 60 * 60 + 20])
@pytest.mark.parametrize(
    "labels",
    [
        OTHER,
        OTHER | {"job": "pods", "node": "n1", "pod": None, "kubernetes_pod_name": "llm-0"},
        {"instance": None, "job": "pods"},
        {"instance": "10.0.0.1:15020"},
    ],
)
def test_a_pod_under_two_addresses_counts_once(read, engine, scrapes, labels):
    trace = read(saved(in_pod(metrics=engine) + in_pod(SERVED, scrapes, engine, **labels)))
    assert by_interval(trace.arrival_ns / 1e9) == by_interval(SERVED.arrival)
    assert totals(trace) == true_totals() and "llm-0 was scraped at several" in said(trace)


def test_a_pod_under_two_addresses_counts_once_across_a_restart(read):
    old, new = SERVED.take(SERVED.end <= 240), SERVED.take(SERVED.end > 240)
    service = between(in_pod(old, **OTHER), 0, 240)
    service += between(in_pod(new, SCRAPES - 7, **OTHER), 255, 600)
    ips = between(in_pod(old), 0, 240) + between(in_pod(new, instance="10.0.0.2:8000"), 255, 600)
    assert totals(read(saved(ips + service))) == true_totals()
    alone = read(saved(ips))  # a new IP is no duplicate
    assert totals(alone) == true_totals() and "several addresses" not in said(alone)


@pytest.mark.parametrize("scrapes", [SCRAPES, SCRAPES + 7])
@pytest.mark.parametrize(
    ("one", "other"),
    [
        ({}, {"instance": "10.0.0.1:8001"}),
        ({"instance": "llm-0", "container": "a"}, {"instance": "llm-0", "container": "b"}),
        ({"instance": None, "endpoint": "a"}, {"instance": None, "endpoint": "b"}),
    ],
)
def test_two_engines_in_one_pod_are_added_up(read, scrapes, one, other):
    first, second = in_pod(HALVES[0], **one), in_pod(HALVES[1], scrapes, **other)
    older = [(labels, values + 700 * values[-1]) for labels, values in second]
    for series in (second, older):
        trace = read(saved(first + series))
        assert len(trace) == pytest.approx(3000, abs=3) and "are added up" in said(trace)


@pytest.mark.parametrize("scrapes", [SCRAPES, SCRAPES + 14])
@pytest.mark.parametrize("alike", [False, True])
def test_two_engines_that_keep_pace_are_added_up(read, scrapes, alike):
    times = np.linspace(1, 590, 3000)
    prompt = np.full(3000, 400) if alike else np.repeat(SERVED.prompt[:1500], 2)
    output = prompt // 2 + 2
    served = Served(times, times, times, prompt, output, 0 * prompt)
    first, second = (served.take(slice(half, None, 2)) for half in range(2))
    series = in_pod(first) + in_pod(second, scrapes, instance="10.0.0.1:8001")
    trace = read(saved(series if alike else named("_sum", "_count", series=series)))
    assert len(trace) == pytest.approx(3000, rel=0.02) and "are added up" in said(trace)


@pytest.mark.parametrize("label", ["namespace", "pod", "engine", "model_name"])
def test_equal_counters_alone_prove_nothing(read, label):
    assert len(read(saved(in_pod(**{label: "a"}) + in_pod(**OTHER, **{label: "b"})))) == 6000


def test_jobs_that_name_no_pod_are_added_up_with_a_warning(read):
    trace = read(saved(in_pod() + in_pod(**OTHER, job="static", pod=None)))
    assert len(trace) == 6000 and "no pod label says" in said(trace)
    assert "no pod label says" not in said(read(saved(SERIES + labelled(job="pods"))))


def test_hits_that_were_queried_for_a_part_are_not_diluted(read):
    even = pods(Served(**vars(SERVED) | {"cached": SERVED.prompt // 2}))
    counters = named("cache", series=even)
    rest = [each for each in even if "cache" not in each[0]["__name__"]]
    trace = read(saved(rest + between(counters, 0, 300)))
    assert trace.metered.intervals.hit_rate == pytest.approx(0.5, abs=0.01)
    assert f"hits were counted for {(SERVED.end < 300).mean():.0%}" in said(trace)


def test_latencies_that_cover_a_part_are_named(read):
    ttft = named("first_token")
    rest = [each for each in SERIES if "first_token" not in each[0]["__name__"]]
    assert "Only some servers" in said(read(saved(rest + ttft[: len(ttft) // 2])))
    with pytest.raises(InputError, match="covers only"):
        read(saved(rest + between(ttft, 0, 480)))


def test_a_server_that_comes_back_was_not_serving_meanwhile(read):
    early, late = (SERVED.take(when) for when in (SERVED.end < 120, SERVED.end > 570))
    back = between(of_pod(vllm(early, SCRAPES), "vm"), 0, 120)
    back += between(of_pod(vllm(late, SCRAPES), "vm"), 585, 600)
    servers = read(saved(SERIES + back)).metered.intervals.servers
    assert servers[[2, 20, 39]].tolist() == [3, 2, 3]


def test_models_are_told_apart(read):
    text = saved(SERIES + of_pod(vllm(traffic(500, 1), SCRAPES), "other", model="Code"))
    assert len(read(text)) == 3500 and "mix models" in said(read(text))
    assert len(read(text, only_model="code")) == 500


def summed(series):
    sums = {}
    for labels, values in series:
        key = labels["__name__"], labels.get("le")
        sums[key] = sums.get(key, 0) + values
    replies = {}
    for (name, le), values in sums.items():
        replies.setdefault(f"sum by (le) ({name})", []).append(({"le": le} if le else {}, values))
    return json.dumps({query: reply(each, SCRAPES) for query, each in replies.items()})


def test_plain_sums_are_read_while_nothing_restarts(read):
    assert totals(read(summed(SERIES))) == true_totals()


def rates(name=True):
    each = named("_total")
    return [
        (
            {k: v for k, v in labels.items() if name or k != "__name__"},
            np.diff(values, prepend=0) / 15,
        )
        for labels, values in each
    ]


REFUSED = {
    "no metric name": lambda: saved(rates(name=False)),
    "result of rate": lambda: json.dumps(
        {"rate(vllm:prompt_tokens_total[1m])": reply(rates(name=False), SCRAPES)}
    ),
    "too often for restarts": lambda: saved(rates()),
    "A sum over servers falls": lambda: summed(restarted()),
    "not to near zero": lambda: saved(
        [
            (a[0], a[1] + b[1])
            for a, b in zip(restarted(), restarted()[len(SERIES) // 2 :], strict=False)
        ]
    ),
    "no count of requests": lambda: saved(named("tokens_total")),
    "no count of output tokens": lambda: saved(named("prompt", "success")),
    "disagree": lambda: saved([s for s in SERIES if s[0].get("finished_reason") != "stop"]),
    "covers only": lambda: lines(
        [
            reply(named("success", "prompt"), SCRAPES),
            reply([(k, v[:20]) for k, v in named("generation")], SCRAPES[:20]),
        ]
    ),
    "reply is empty": lambda: saved([]),
    "only up": lambda: saved([({"__name__": "up"}, SCRAPES)]),
    "no request in the range": lambda: saved([(k, v * 0 + 5) for k, v in SERIES]),
    "instant query": lambda: json.dumps([{"metric": SERIES[0][0], "value": [START, "5"]}]),
    "cut off": lambda: lines(pages())[:-900],
    "cut off or": lambda: saved()[:-900],
    "with an error: 'late'": lambda: lines(
        [pages()[0], {"status": "error", "errorType": "timeout", "error": "late"}]
    ),
    "partial reply": lambda: json.dumps(reply(SERIES, SCRAPES) | {"warnings": ["store down"]}),
    "hides the daily peak": lambda: saved(scrapes=SCRAPES * 5760),
    "not pairs": lambda: saved().replace('"0"]', '"many"]'),
    "that are synthesized": lambda: saved([(k, v * 10**5) for k, v in SERIES]),
}


@pytest.mark.parametrize("reason", REFUSED)
def test_what_cannot_be_read_rightly_is_refused_with_its_reason(read, reason):
    with pytest.raises(InputError, match=reason):
        read(REFUSED[reason]())


def test_options_and_logs_that_do_not_go_with_metrics(read, logs):
    with pytest.raises(InputError, match="--rate does not apply"):
        read(saved(), rate=5)
    for other in (saved(), logs / "completions_usage.csv"):
        with pytest.raises(InputError, match="only one kind"):
            read(other, "arrival_s,prompt_tokens,output_tokens\n0,5,5")


def test_another_sample_has_the_same_metrics_and_shape(read):
    shape = Shape(output_scale=2, rate_scale=3)
    trace = reshape(read(saved()), shape)
    again, bursty = resample(trace, seed=7), resample(trace, burstiness=3)
    np.testing.assert_array_equal(resample(trace).arrival_ns, trace.arrival_ns)
    np.testing.assert_array_equal(bursty.prompt_tokens, trace.prompt_tokens)
    assert (again.prompt_tokens != trace.prompt_tokens).mean() > 0.9
    for other, variation in ((again, 1), (bursty, 3)):
        assert totals(other) == totals(trace)
        assert by_interval(other.arrival_ns * 3e-9) == by_interval(SERVED.arrival)
        gaps = np.diff(other.arrival_ns[1000:2000])
        assert gaps.std() / gaps.mean() == pytest.approx(variation, rel=0.15)


@pytest.mark.parametrize("file", ["completions_usage.csv", "completions_usage.json"])
def test_openai_usage_buckets(read, logs, file):
    trace, export = (
        read(logs / file),
        pd.read_csv(logs / "completions_usage.csv").select_dtypes("number").fillna(0),
    )
    assert totals(trace) == (1080, 1_332_259, 236_521) and trace.synthesized
    minute = trace.arrival_ns // (60 * 10**9)
    assert np.bincount(minute).tolist() == export.num_model_requests.tolist()
    assert np.bincount(minute, trace.prompt_tokens).tolist() == export.input_tokens.tolist()
    assert summarize(trace)["reusable_prefix_tokens"] == pytest.approx(1_332_259 / 4, rel=0.01)
    assert "lengths are assumed" in said(trace) and not trace.skipped
    assert totals(read(logs / file, logs / file)) == totals(trace)


def minutes(header, row):
    return header + "\n" + "".join(f"2026-09-14 09:0{m}:00,{row}\n" for m in (0, 1, 2, 4, 5))


@pytest.mark.parametrize(
    ("text", "options"),
    [
        (minutes("date,requests,prompt_tokens,completion_tokens", "9,500,50"), {}),
        (minutes("Timestamp,Invocations,InputTokenCount,OutputTokenCount", "9,500,50"), {}),
        (minutes("ts,AzureOpenAIRequests,ProcessedPromptTokens,GeneratedTokens", "9,500,50"), {}),
        (minutes("minute,count,total_input_tokens,total_output_tokens", "9,500,50"), {}),
        (
            minutes("ts,count,input_tokens,cache_read_input_tokens,output_tokens", "9,100,400,50"),
            {},
        ),
        (minutes("a,b,c,d", "9,500,50"), {"columns": "arrival=a,requests=b,prompt=c,output=d"}),
    ],
)
def test_other_usage_exports(read, text, options):
    trace = read(text, **options)
    assert totals(trace) == (45, 2500, 250)
    assert np.bincount(trace.arrival_ns // (60 * 10**9)).tolist() == [9, 9, 9, 0, 9, 9]


@pytest.mark.parametrize("sigma", [0.5, 1.0])
def test_the_spread_of_lengths_is_found_from_their_sums(read, sigma):
    real = np.ceil(np.random.default_rng(0).lognormal(6, sigma, (200, 50)))
    rows = "".join(f"{START + 60 * n},50,{row.sum():.0f},500\n" for n, row in enumerate(real))
    trace = read("start_time,requests,input_tokens,output_tokens\n" + rows)
    quantiles = [np.percentile(each, (50, 99)) for each in (trace.prompt_tokens, real)]
    np.testing.assert_allclose(*quantiles, rtol=0.15)


def test_usage_that_would_mislead(read, logs):
    days = "".join(f"2026-09-1{day},90,9000,900\n" for day in range(4))
    with pytest.raises(InputError, match="24 hours, which hides the daily peak"):
        read("date,requests,input_tokens,output_tokens\n" + days)
    with pytest.raises(InputError, match=r"0.5 output tokens each"):
        read(minutes("ts,requests,input_tokens,output_tokens", "100,500,50"))
    page = (logs / "completions_usage.json").read_text().replace("false", "true", 1)
    assert "it has more" in said(read(page))
