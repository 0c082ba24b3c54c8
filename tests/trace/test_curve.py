"""Generated traffic follows a load curve."""

import io

import numpy as np
import pandas as pd
import pytest

CURVE = "start_s,rate_rps\n0,2\n600,0\n1200,10\n1800,4\n"


@pytest.fixture
def generate(servecast, tmp_path):
    def run(text, flags="", status=0):
        (path := tmp_path / "curve.csv").write_text(text)
        outcome = servecast(
            "trace", "generate", "--load-curve", path, *flags.split(), status=status
        )
        return " ".join(outcome.err.split()) if status else pd.read_csv(io.StringIO(outcome.out))

    return run


def rates(frame, width=600, rows=4):
    return np.bincount((frame["arrival_s"] // width).astype(int), minlength=rows) / width


def test_each_rows_rate_holds_until_the_next(generate):
    assert rates(generate(CURVE)) == pytest.approx([2, 0, 10, 4], rel=0.08)


def test_a_part_of_it_can_be_rescaled(generate):
    frame = generate(CURVE, "--curve-start 25m --duration 10m --rate 14")
    assert rates(frame, 300, 2) == pytest.approx([20, 8], rel=0.05)


def test_a_spreadsheets_curve_reads_the_same(generate):
    rows = ["01.03.2026 09:30;4,0;a", "01.03.2026 09:00;2,0;a", "01.03.2026 09:10;0;a"]
    rows += ["01.03.2026 09:20;10,0;a", "01.03.2026 09:20;99;b"]
    text = "Load\n\nTime;RPS;Service\n" + "\n".join(rows)
    assert generate(text, "--service a").equals(generate(CURVE))


def test_sessions_start_as_it_says(generate):
    frame = generate(CURVE, "--session-rate 2 --turns 2 --think 1s --preset chat")
    starts = frame.groupby("session_id").min(numeric_only=True)
    assert rates(starts) == pytest.approx([1, 0, 5, 2], rel=0.1)


def test_a_production_curve(servecast, reference_data):
    path = reference_data / "load-curves" / "servegen_10min.csv"
    flags = ("--service", "deepseek-r1", "--rate", 0.25, "--preset", "code")
    out = servecast("trace", "generate", "--load-curve", path, *flags).out
    curve = pd.read_csv(path).query("service == 'deepseek-r1'")["rate_rps"].to_numpy()
    hourly = curve.reshape(24, 6).mean(axis=1) * 0.25 / curve.mean()
    assert rates(pd.read_csv(io.StringIO(out)), 3600) == pytest.approx(hourly, rel=0.2)


@pytest.mark.parametrize(
    ("text", "flags", "cause"),
    [
        ("a,b\n1,2\n", "", "needs the columns start_s and rate_rps"),
        ("start_s,rate_rps\n0,1\n", "", "two rows"),
        (CURVE + "2400,-1\n", "", "line 6 has no rate"),
        (CURVE + "2400,\n", "", "line 6 has no rate"),
        (CURVE + "soon,1\n", "", "line 6 has no time"),
        (CURVE + "600,1\n", "", "line 6 repeats a time"),
        ("service,time,rate\na,0,1\nb,0,1\n", "", "--service: 'a', 'b'"),
        (CURVE, "--service a", "Unknown --service"),
        (CURVE, "--duration 1h", "lasts 2,400 s"),
        (CURVE, "--curve-start 10m --duration 5m", "zero all that time"),
        (CURVE, "--arrivals daily", "only one"),
        (CURVE, "--active-sessions 5", "sets a rate"),
        (CURVE, "--rate 1e6", "That makes"),
    ],
)
def test_what_cannot_be_followed_is_refused(generate, text, flags, cause):
    assert cause in generate(text, flags, status=2)
