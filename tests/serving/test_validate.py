"""`validate`, on runs whose figures can be worked out by hand."""

import pytest

HEADER = "run_id,arrival,rate_rps,concurrency,duration_s,prompt_tokens,output_tokens"
FIGURES = "ttft_mean_ms,tpot_mean_ms,throughput_rps"
TEN_MS = ("--step-cost", "base_ms=10")


@pytest.fixture
def table(tmp_path):
    def write(*rows, header=f"{HEADER},{FIGURES}"):
        path = tmp_path / "runs.csv"
        path.write_text("\n".join([header, *rows]))
        return path

    return write


def predicted(servecast, path, *flags):
    return [run["predicted"] for run in servecast("validate", path, *flags, "--json").json["runs"]]


def test_each_kind_of_load_is_driven_as_its_client_would(servecast, table):
    path = table(
        "closed,closed,,4,10,50,20,1,1,1",
        "even,even,1,,10,50,150,1,1,1",
        "poisson,poisson,50,,400,50,1,1,,1",
    )
    flags = ("--max-num-seqs", 1, "--no-async-scheduling")
    closed, even, poisson = predicted(servecast, path, *TEN_MS, *flags)
    # One at a time, 200 ms each: a request waits for the three other clients'.
    assert closed["throughput_rps"] == 5
    assert closed["ttft_mean_ms"] == pytest.approx((10 + 210 + 410 + 47 * 610) / 50)
    # 1.5 s each: six finish by the cut-off, and only they count.
    assert even["throughput_rps"] == 0.6
    assert even["ttft_mean_ms"] == pytest.approx(10 + 500 * 2.5)
    # An M/D/1 queue at half load waits half a service time.
    assert poisson["ttft_mean_ms"] == pytest.approx(15, rel=0.04)


def test_repeated_prompts_hit_the_cache(servecast, table):
    header = f"{HEADER},distinct_prompts,prefix_caching,ttft_mean_ms"
    path = table(
        "on,even,1,,100,1601,1,5,True,1", "off,even,1,,100,1601,1,5,False,1", header=header
    )
    on, off = predicted(servecast, path, "--step-cost", "token_ms=0.1")
    assert off["ttft_mean_ms"] == pytest.approx(160.1)
    assert on["ttft_mean_ms"] == pytest.approx(0.05 * 160.1 + 0.95 * 0.1)


def test_errors_bias_and_worst_runs(servecast, table, tmp_path):
    header = f"{HEADER},tpot_mean_ms,scored"
    rows = ("a,even,1,,9,5,5,8,", "b,even,1,,9,5,5,20,true", "c,even,1,,9,5,5,1,false")
    plot = tmp_path / "plot.svg"
    arguments = ("validate", table(*rows, header=header), *TEN_MS, "--plot", plot)
    result = servecast(*arguments, "--json").json
    assert result["errors"]["unsaturated"]["tpot_mean_ms"] == pytest.approx(
        {"runs": 2, "error": 0.375, "median": 0.375, "bias": -0.125}
    )
    assert result["errors"]["unscored"]["tpot_mean_ms"]["error"] == pytest.approx(9)
    assert [run["run_id"] for run in result["worst"]] == ["b", "a"]
    assert "Mean TPOT" in plot.read_text()
    assert "37.5%" in servecast(*arguments).out


@pytest.mark.parametrize(("ttft_ms", "inferred"), [(15, True), (25, False)])
def test_scheduling_is_inferred_only_where_unrecorded(ttft_ms, inferred, servecast, table):
    # A request that meets a busy engine waits half a step, and one more under async scheduling.
    rows = [f"r{rate},even,{rate}.3,,60,5,100,{ttft_ms},10," for rate in range(3, 9)]
    result = servecast("validate", table(*rows), *TEN_MS, "--json").json
    assert result["errors"]["unsaturated"]["ttft_mean_ms"]["error"] < 0.03
    assert any("without it" in warning for warning in result["warnings"]) == inferred
    told = servecast("validate", table(*rows), *TEN_MS, "--async-scheduling", "--json").json
    assert told["runs"][0]["predicted"]["ttft_mean_ms"] == pytest.approx(25, rel=0.03)


@pytest.mark.parametrize("version", ["0.12.0", "0.33.0"])
def test_a_version_that_sorts_is_guessed_only_where_it_fits(version, servecast, table):
    llama = ("--model", "llama-3.1-8b", "--gpu", "h100", "--json")

    def runs(measured):
        loads = enumerate(measured, 10)
        return table(*(f"r{n},even,{10 * n},,2,5,80,{ttft},{tpot}," for n, (ttft, tpot) in loads))

    served = predicted(servecast, runs([(1, 1)] * 5), *llama[:4], "--engine-version", version)
    path = runs([(run["ttft_mean_ms"], run["tpot_mean_ms"]) for run in served])
    result = servecast("validate", path, *llama).json
    assert result["errors"]["unsaturated"]["tpot_mean_ms"]["error"] < 0.001
    (warning,) = result["warnings"]
    assert ("flatters" if version == "0.12.0" else "replayed as vLLM 0.33.0") in warning


def test_a_log_is_compared_on_the_requests_that_it_timed(servecast, table):
    header = "arrival_s,prompt_tokens,output_tokens,ttft_ms,e2e_ms"
    path = table("0,5,11,20,220", "9,5,11,20,220", "19,5,900,,", header=header)
    (run,) = servecast("validate", path, *TEN_MS, "--json").json["runs"]
    assert (run["measured"]["tpot_mean_ms"], run["measured"]["e2e_mean_ms"]) == (20, 220)
    assert (run["predicted"]["tpot_mean_ms"], run["predicted"]["e2e_mean_ms"]) == (10, 110)


def test_a_table_saved_by_a_european_spreadsheet_reads_the_same(servecast, table):
    path = table("a,even,2.5,,10,1024,20,12.5,10.25,2.5")
    clean = servecast("validate", path, *TEN_MS, "--json").json
    text = path.read_text().replace(",", ";").replace(".", ",").replace("arrival", " Arrival ")
    path.write_text(f"Benchmark\r\n\r\n{text}\r\n", encoding="utf-16")
    assert servecast("validate", path, *TEN_MS, "--json").json == clean


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ("a,sometimes,1,,9,5,5,1,1,1", "line 2: Unknown arrival"),
        ("a,even,,,9,5,5,1,1,1", "need rate_rps"),
        ("a,closed,,,9,5,5,1,1,1", "need concurrency"),
        ("a,even,1,,9,many,5,1,1,1", "prompt_tokens is 'many'"),
        ("a,even,1,,9,5,5,-1,1,1", "ttft_mean_ms is '-1'"),
        ("a,even,1,,9,5,5,,,", "needs a figure"),
        ("a,even,100000,,100000,5,5,1,1,1", "Check its duration"),
        ("", "no runs"),
    ],
)
def test_a_bad_table_is_refused(row, message, servecast, table):
    assert message in servecast("validate", table(row), *TEN_MS, status=2).err


def test_a_log_without_latencies_is_refused(servecast, table):
    path = table("0,5,5", header="arrival_s,prompt_tokens,output_tokens")
    assert "no measured latencies" in servecast("validate", path, *TEN_MS, status=2).err
