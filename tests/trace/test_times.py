"""Dates, zones, epochs and units all lead to the same arrivals, or to a question."""

from datetime import UTC, datetime, timedelta
from decimal import Decimal
from zoneinfo import ZoneInfo

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from planner.errors import InputError

OFFSETS = [0, 1, 3661, 90_000]
INSTANTS = [datetime(2024, 1, 31, 11, 59, 59, tzinfo=UTC) + timedelta(seconds=s) for s in OFFSETS]


def log(*times, name="timestamp"):
    return f"{name}\tinput_tokens\toutput_tokens\n" + "".join(f"{t}\t1\t1\n" for t in times)


def seconds(trace):
    return (trace.arrival_ns / 1e9).tolist()


@pytest.mark.parametrize(
    "spelling",
    [
        "%Y-%m-%dT%H:%M:%S%z",
        "%Y-%m-%d %H:%M:%S,%f",
        "%Y/%m/%d %H:%M:%S UTC",
        "%d/%m/%Y %H:%M:%S",
        "%m/%d/%y %I:%M:%S %p",
        "%d.%m.%Y %H:%M:%S",
        "%d %b %Y %H:%M:%S",
        "%b %d, %Y @ %H:%M:%S.%f",
        "%a, %d %b %Y %H:%M:%S GMT",
        "[%d/%b/%Y:%H:%M:%S %z]",
        "%Y%m%dT%H%M%SZ",
    ],
)
def test_date_spellings(read, spelling):
    assert seconds(read(log(*(instant.strftime(spelling) for instant in INSTANTS)))) == OFFSETS


def test_zones_and_epochs_may_be_mixed(read):
    same = ["2024-07-01T12:00:00Z", "2024-07-01 17:30:00+05:30", "2024-07-01 08:00 EDT"]
    same += ["Mon Jul 01 2024 14:00:00 GMT+0200 (CEST)", "2024-07-01 12:00:00 +0000 UTC"]
    trace = read(log(*same, 1719835200))
    assert seconds(trace) == [0] * 6


def test_dates_keep_nanoseconds(read):
    for day in ("2024-01-31", "31/01/2024"):
        trace = read(log(f"{day} 00:00:00.000000001", f"{day} 00:01:00.6805901"))
        assert trace.arrival_ns.tolist() == [0, 60_680_590_099]


@pytest.mark.parametrize("name", ["timestamp", "arrival_s"])
@pytest.mark.parametrize("per_second", [1, 10**3, 10**6, 10**9])
def test_epoch_unit_follows_from_its_size(read, per_second, name):
    times = (int(instant.timestamp()) * per_second for instant in INSTANTS)
    assert seconds(read(log(*times, name=name))) == OFFSETS


def test_a_named_unit_is_not_taken_for_an_epoch(read):
    assert seconds(read(log(1_700_000_000, 1_702_000_000, name="time_us"))) == [0, 2]


@settings(max_examples=30)
@given(st.lists(st.integers(0, 10**18 - 1), min_size=1, max_size=5), st.sampled_from("fe"))
def test_native_seconds_convert_exactly(read, times, notation):
    cells = (format(Decimal(ns).scaleb(-9), notation) for ns in times)
    text = "arrival_s,prompt_tokens,output_tokens\n" + "".join(f"{cell},1,1\n" for cell in cells)
    assert read(text).arrival_ns.tolist() == sorted(times)


@given(st.integers(2**49, 2**51))
def test_no_nanosecond_is_lost_where_floats_give_way(read, ns):
    assert read(log(0, Decimal(ns).scaleb(-9), name="arrival_s")).arrival_ns.tolist() == [0, ns]


def test_a_decimal_comma_is_found_after_many_whole_numbers(read, monkeypatch):
    monkeypatch.setattr("planner.trace.numbers.FIRST_VOTERS", 2)
    assert seconds(read(log(0, 1, 2, "2,5", name="arrival_s"))) == [0, 1, 2, 2.5]


def test_seconds_or_milliseconds_is_asked(read):
    with pytest.raises(InputError, match=r"seconds or milliseconds.*--time-unit"):
        read(log(100, 600))
    assert seconds(read(log(100, 600), time_unit="ms")) == [0, 0.5]


def test_fractions_cast_doubt_on_mooncake_milliseconds(read):
    line = '{"timestamp": 0.25, "input_length": 9, "output_length": 1, "hash_ids": [1]}'
    assert "--time-unit s" in read(line).warnings[0]


def test_short_year_first_is_not_read_as_years_apart(read):
    text = log("24-01-30 10:00", "24-01-31 10:00")
    with pytest.raises(InputError, match="--date-order"):
        read(text)
    assert seconds(read(text, date_order="ymd")) == [0, 86_400]


def test_day_or_month_is_asked_only_where_it_matters(read):
    first, second = "01/02/2024 10:00", "02/02/2024 10:00"
    for files in ([log(first, second)], [log(first), log(second)]):
        with pytest.raises(InputError, match=r"01/02/2024.*--date-order"):
            read(*files)
        assert seconds(read(*files, date_order="dmy")) == [0, 86_400]
        assert seconds(read(*files, date_order="mdy")) == [0, 31 * 86_400]
    assert seconds(read(log(first, "01/02/2024 10:01"))) == [0, 60]


@pytest.mark.parametrize("order", [1, -1])
@pytest.mark.parametrize("night", [(2024, 3, 31), (2024, 10, 27)])
def test_daylight_saving(read, night, order):
    start, offsets = datetime(*night, tzinfo=UTC), range(-1800, 9000, 600)
    local = [(start + timedelta(seconds=s)).astimezone(ZoneInfo("Europe/Berlin")) for s in offsets]
    truth = [offset + 1800 for offset in offsets]
    assert seconds(read(log(*local[::order]))) == truth
    bare = log(*(time.replace(tzinfo=None) for time in local[::order]))
    assert "--time-zone" in read(bare).warnings[0]
    assert seconds(read(bare, time_zone="Europe/Berlin")) == truth


@pytest.mark.parametrize(
    ("files", "message"),
    [
        ([log(1790000000000000, 1790000001000000, 400000)], "mixes clocks: line 2 .* line 4"),
        ([log(0, 1, 1790000000, name="arrival_s")], "mixes clocks: line 4 .* line 2"),
        ([log(1790000000, 1790000001, 1790000002000)], "line 4 .* mixes clocks"),
        ([log("2024-01-31 10:00:00Z", "2024-01-31 10:00:01")], "line 3 has none.*--time-zone"),
        ([log(1790000000), log(5, name="arrival_s")], "mix clocks"),
        ([log("1970-01-01 00:00:00", "2024-01-31 10:00:00")], "mixes clocks: line 3 .* line 2"),
        ([log("15:46.7", "15:50.9")], "unreadable time"),
    ],
)
def test_clocks_that_cannot_be_joined(read, files, message):
    with pytest.raises(InputError, match=message):
        read(*files)


def test_placeholder_and_impossible_dates_are_skipped(read):
    trace = read(log("2024-01-31T10:00:00Z", "0001-01-01T00:00:00Z", "2024-02-30T10:00:00Z"))
    assert (len(trace), trace.skipped) == (1, {"unreadable time": 2})


def test_lengths_alone_take_a_rate(read):
    text = "input_tokens,output_tokens\n" + "5,5\n" * 4000
    trace = read(text, rate=8)
    gaps = trace.arrival_ns[1:] - trace.arrival_ns[:-1]
    assert len(trace) / trace.span_s == pytest.approx(8)
    assert gaps.std() / gaps.mean() == pytest.approx(1, abs=0.05)
    assert seconds(trace) == seconds(read(text, rate=8)) != seconds(read(text, rate=8, seed=1))
