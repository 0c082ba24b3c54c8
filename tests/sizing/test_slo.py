"""Verdicts against figures that pandas works out from each request's own times."""

import numpy as np
import pandas as pd
import pytest

from planner.deployment.slo import Objective, parse_slo
from planner.engines import deploy
from planner.errors import InputError
from planner.metrics import backlog, buckets
from planner.metrics.verdict import check, judge
from planner.replay import ClosedLoop, replay
from planner.trace.shape import scale_rate
from tests.sizing.workloads import STEP, chat, costs, profile, steady, trace_of, written


def served(frame, step=STEP, keep_steps=False, **settings):
    deployment = deploy(settings)
    return replay(trace_of(frame), deployment, costs(step).of(deployment), keep_steps=keep_steps)


@pytest.fixture(scope="module")
def busy():
    random = np.random.default_rng(1)
    frame = chat(600, tenant=random.choice(["Acme Inc", "b"], 600), priority=np.arange(600) % 3)
    result = served(frame, keep_steps=True, replicas=2, async_scheduling=False)
    first, last = (result.requests[name] / 1e6 for name in ("first_token", "last_token"))
    frame = frame.assign(
        ttft=first - frame.arrival_s * 1000,
        e2e=last - frame.arrival_s * 1000,
        tpot=(last - first) / (frame.output_tokens - 1).replace(0, np.nan),
        window=(frame.arrival_s - frame.arrival_s[0]) // 2 * 2,
    )
    return result, frame


def one(result, text, window=None):
    return check(result, parse_slo([text], window))[0]


@pytest.mark.parametrize(
    "text",
    ["ttft.p99.9=500ms", "e2e.mean=2000ms@tenant=A b@c", "99.5%:ttft=1ms,e2e=3ms@priority"],
)
def test_an_objective_is_written_as_it_is_read(text):
    assert str(Objective.parse(text)) == text


@pytest.mark.parametrize(
    "text",
    [
        *("ttft", "ttft.p99=500", "ttft.p101=1s", "ttft.p99=0ms", "speed.p99=1s", "101%:ttft=1s"),
        *("99%:itl=1s", "99%:ttft=1s,ttft=2s", "99%:", "ttft.p99=1s@team=a", "ttft.p99=1s@"),
    ],
)
def test_a_malformed_objective_is_refused(text):
    with pytest.raises(InputError):
        Objective.parse(text)


@pytest.mark.parametrize("metric", ["ttft", "tpot", "e2e"])
@pytest.mark.parametrize("statistic", ["p50", "p99.5", "max", "mean"])
def test_percentiles_by_window_and_tenant(busy, metric, statistic):
    result, frame = busy
    share = {"p50": 0.5, "p99.5": 0.995, "max": 1}.get(statistic)

    def figure(values):
        return values.quantile(share) if share else values.mean()

    slo = f"{metric}.{statistic}=100ms"
    assert one(result, slo).value == pytest.approx(figure(frame[metric]))
    acme = frame[frame.tenant == "Acme Inc"]
    assert one(result, f"{slo}@tenant=Acme Inc").value == pytest.approx(figure(acme[metric]))
    each = figure(frame.groupby(["window", "priority"])[metric])
    worst = one(result, f"{slo}@priority", "2s")
    assert worst.value == pytest.approx(each.max())
    assert (worst.start_s, int(worst.member)) == each.idxmax()


@pytest.mark.parametrize("most_groups", [3, 2048])
def test_itl_by_window_and_tenant(busy, monkeypatch, most_groups):
    monkeypatch.setattr(buckets, "MAX_GROUPS", most_groups)
    result, frame = busy
    rows = pd.DataFrame(result.measured.step_rows).join(frame, on="request")
    step = rows.groupby(["replica", "step"])
    rows["end"] = rows.start / 1e6 + 5 + 0.05 * step.scheduled.transform("sum")
    rows["end"] += 0.0001 * step.computed.transform("sum")
    tokens = rows[rows.computed + rows.scheduled >= rows.prompt_tokens].sort_values("end")
    tokens = tokens.assign(gap=tokens.groupby("request").end.diff()).dropna(subset="gap")
    truth = tokens.groupby(["window", "tenant"]).gap.quantile(0.9)
    assert one(result, "itl.p90=20ms@tenant", "2s").value == pytest.approx(truth.max(), rel=0.005)


def test_attainment_counts_requests_that_meet_every_limit(busy):
    result, frame = busy
    share = ((frame.ttft <= 60) & ~(frame.tpot > 12)).mean()
    assert 0.1 < share < min((frame.ttft <= 60).mean(), (~(frame.tpot > 12)).mean())
    for target, met in ((share - 1e-6, True), (share + 1e-6, False)):
        found = one(result, f"{100 * target:.6f}%:ttft=60ms,tpot=12ms")
        assert (found.value, found.met) == (pytest.approx(share), met)


def test_an_attainments_worst_window_has_the_lowest_share(busy):
    result, frame = busy
    shares = (frame.ttft <= 60).groupby(frame.window).mean()
    found = one(result, "99%:ttft=60ms", "2s")
    assert (found.start_s, found.value) == (shares.idxmin(), pytest.approx(shares.min()))


def test_unserved_requests_are_misses():
    frame = steady(200, 0.1, prompt=[1] * 196 + [5000] * 4, output=3)
    result = served(frame, max_model_len=1000)
    for metric in ("ttft", "tpot", "itl", "e2e"):
        assert one(result, f"{metric}.p95=1s").met
        assert not one(result, f"{metric}.p99=1h").met
    assert one(result, "98%:e2e=1s").met and not one(result, "98.1%:e2e=1s").met


@pytest.mark.parametrize(("gap_ms", "growth"), [(10.2, 0), (9.5, 1000 / 9.5 - 100), (5, 100)])
def test_backlog_grows_by_arrivals_less_capacity(gap_ms, growth):
    result = served(
        steady(2000, gap_ms / 1000), "base_ms=10", max_num_seqs=1, async_scheduling=False
    )
    assert backlog.growth_per_s(result) == pytest.approx(growth, rel=0.01)
    rows, _ = judge(result, parse_slo(["ttft.p99=1h"]))
    assert [row["met"] for row in rows] == ([True, False] if growth else [True])


def test_a_batch_that_swells_without_a_queue_is_a_backlog():
    # 1,200 tokens a second arrive, and a replica makes at most 1,000.
    result = served(steady(600, 1 / 60, output=20), "base_ms=1,token_ms=1")
    assert one(result, "ttft.max=1s").met
    assert backlog.growth_per_s(result) > 0


@pytest.mark.parametrize("step", ["base_ms=5,token_ms=0.05", "base_ms=1,token_ms=0.1"])
@pytest.mark.parametrize("seqs", [4, 1024])
def test_a_fleet_at_ease_would_have_passed_its_laps(step, seqs, monkeypatch):
    deployment, cost = deploy({"max_num_seqs": seqs}), costs(step).of(deploy({}))
    frame = chat(1000, 10)
    rising = frame.assign(arrival_s=frame.arrival_s - frame.arrival_s**2 / 600)
    results = [
        replay(scale_rate(trace_of(rising), 1.2**power), deployment, cost) for power in range(10)
    ]
    quick = [backlog.growth_per_s(result) for result in results]
    monkeypatch.setattr(backlog, "EASE", np.inf)
    assert quick == [backlog.growth_per_s(result) for result in results]
    assert not quick[0] and quick[-1]


def test_traffic_that_rises_within_capacity_is_not_a_backlog():
    frame = steady(2000, 1, output=50).assign(arrival_s=np.sqrt(np.arange(2000)))
    assert backlog.growth_per_s(served(frame, "base_ms=10")) == 0


def test_a_closed_loop_is_judged_by_when_its_requests_were_sent():
    # The trace has them all at time zero. One client sends one every 10 ms, but for the slow one.
    frame, deployment = steady(500, 0, prompt=[1] * 350 + [1001] + [1] * 149), deploy({})
    cost = costs("base_ms=9,token_ms=1").of(deployment)
    result = replay(trace_of(frame), deployment, cost, loop=ClosedLoop(1))
    (row,), warnings = judge(result, parse_slo(["ttft.max=500ms"], "1s"))
    assert (row["start_s"], row["value_ms"]) == (3, pytest.approx(1010))
    assert not warnings  # it is no burst


def test_speculation_shortens_a_lone_request():
    trace, step = (
        trace_of(steady(1, 0, prompt=10, output=100)),
        profile("base_ms=5,token_ms=1").step,
    )
    deployment = deploy({"num_speculative_tokens": 3, "acceptance_length": 2.5})
    assert backlog.isolated_ms(trace, deployment, step) == pytest.approx([15 + 40 * (5 + 4)])


def test_a_short_trace_is_warned_of():
    result = served(steady(500, 0.1))
    assert not judge(result, parse_slo(["ttft.p90=1s"]))[1]
    (warning,) = judge(result, parse_slo(["ttft.p99=1s"]))[1]
    assert "500 of the 1,000 samples" in warning.text
    burst = served(steady(500, 0, output=9))
    assert "single burst" in judge(burst, parse_slo(["ttft.p90=1s"]))[1][0].text


def test_replay_gates_on_windows_and_shows_the_worst(servecast, tmp_path):
    frame = steady(3000, 0.1, prompt=[1] * 1500 + [1500] * 10 + [1] * 1490)
    command = ("replay", written(frame, tmp_path), "--step-cost", STEP, "--slo", "ttft.p99=50ms")
    (row,) = servecast(*command, "--json").json["slo"]
    assert row["met"] and not row["worst_window"]["met"]
    (row,) = servecast(*command, "--slo-window", "1m", "--json", status=3).json["slo"]
    assert (row["start_s"], row["value_ms"]) == (120, pytest.approx(80))
    shown = servecast(*command, "--slo", "99.9%:ttft=50ms", "--slo-window", "1m", status=3).out
    assert "2:00–3:00" in shown and "98.33%" in shown


@pytest.mark.parametrize(
    ("scope", "message"), [("tenant=c", "The trace has 'a'"), ("priority=1", "priority column")]
)
def test_an_objective_about_nobody_is_refused(scope, message):
    with pytest.raises(InputError, match=message):
        one(served(steady(5, 1, tenant="a")), f"ttft.p99=1s@{scope}")


def test_a_tiny_limit_is_read_back_as_it_is_written():
    objective = Objective.parse("ttft.p99=0.01us")
    assert Objective.parse(str(objective)).limit_ms == pytest.approx(objective.limit_ms)
