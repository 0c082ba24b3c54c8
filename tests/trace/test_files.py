"""The same requests, saved in the many ways that people and programs save them."""

import gzip
import io
import itertools
import json
from datetime import datetime, timedelta

import openpyxl
import pandas as pd
import pyarrow as pa
import pytest

from planner.errors import InputError
from planner.files import decode
from planner.trace import records, tabular
from planner.trace.read import read_trace

HEADER = "arrival_s,prompt_tokens,output_tokens\n"
CLEAN = HEADER + "0,512,7\n1.25,7000,1234\n1500.5,1234567,9\n"
EXPECTED = [(0, 512, 7), (1.25, 7000, 1234), (1500.5, 1234567, 9)]
RECORDS = [dict(zip(HEADER.strip().split(","), row, strict=True)) for row in EXPECTED]
LINES = "".join(json.dumps(record) + "\n" for record in RECORDS)


def workbook(*sheets):
    book, file = openpyxl.Workbook(), io.BytesIO()
    for rows in sheets:
        sheet = book.create_sheet()
        for row in rows:
            sheet.append(row)
    book.save(file)
    return file.getvalue()


SAVED = {
    "byte-order mark": CLEAN.encode("utf-8-sig"),
    "UTF-16": CLEAN.replace(",", "\t").encode("utf-16"),
    "UTF-16 unmarked": LINES.encode("utf-16-be"),
    "CRLF": CLEAN.replace("\n", "\r\n").rstrip(),
    "CR": CLEAN.replace("\n", "\r"),
    "German": "sep=;\narrival_s;prompt_tokens;output_tokens\n"
    "0;512;7\n1,25;7.000;1.234\n1.500,5;1.234.567;9",
    "French": HEADER.replace(",", ";") + "0;512;7\n1,25;7\xa0000;1\u202f234\n1 500,5;1 234 567;9",
    "thousands": HEADER + '0,512,7\n1.25,"7,000","1,234"\n"1,500.5","1,234,567",9',
    "floats": HEADER + "0.000,512.000,7.0\n1.250,7000.000,1234.0\n1.5005e3,1234567.000,9e0",
    "units": HEADER + "0 s,512 tokens,7\n1250 ms,7000 tokens,1234\n1500.5 s,1234567 tokens,9",
    "header words": CLEAN.replace(HEADER, " Arrival (s) , PROMPT TOKENS,Output-Tokens \n"),
    "titles": "Export of 3 requests\nTeam:,Search\n\n,,\n" + CLEAN,
    "blank rows": CLEAN.replace("7\n", "7\n\n,,\n   \n") + "\n\n",
    "fenced": f"```csv\n{CLEAN}```\n",
    "trailing separators": CLEAN.replace("7\n", "7,,\n"),
    "reordered": 'note,output_tokens,arrival_s,prompt_tokens\n"a\n{""b"": 1}",9,1500.5,1234567\n'
    '5" disk,7,0,512\n, 1234, "1.25", 7000',
    "gzip": gzip.compress(CLEAN[:45].encode()) + gzip.compress(CLEAN[45:].encode()),
    "zstd": pa.compress(LINES.encode(), "zstd", asbytes=True),
    "JSON lines": LINES,
    "JSON array": json.dumps(RECORDS),
    "JSON indented": json.dumps(RECORDS, indent=2),
    "JSON values": "".join(json.dumps(record, indent=1) for record in RECORDS),
    "JSON by hand": "// requests\n" + LINES.replace("}", ",},"),
    "JSON text": json.dumps([{k.upper(): f"{v:,}" for k, v in r.items()} for r in RECORDS]),
    "Parquet": pd.DataFrame(RECORDS).to_parquet(),
    "Parquet gzip": gzip.compress(pd.DataFrame(RECORDS).to_parquet()),
    "xlsx": workbook([["Notes"]], [["Report"], [], list(RECORDS[0]), *EXPECTED]),
    "frame": pd.DataFrame(RECORDS),
    "frame of text": pd.DataFrame(RECORDS).astype(str).set_index("arrival_s"),
}


@pytest.mark.parametrize("block", [40, 2**20])
@pytest.mark.parametrize("way", SAVED)
def test_same_result_however_it_was_saved(read, rows, monkeypatch, way, block):
    monkeypatch.setattr(tabular, "BLOCK", block)
    monkeypatch.setattr(records, "BLOCK", block)
    monkeypatch.setattr(records, "BATCH_ROWS", block // 40)
    trace = read(SAVED[way])
    assert (rows(trace), trace.skipped, trace.warnings) == (EXPECTED, {}, ())


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-32", "cp1252"])
def test_text_is_decoded_as_it_was_written(encoding):
    names = ["Café €", "é", "ÉÀ", "a\xa0b", "\x1b[31mRED\x1b[2J é", "↑,↓", "日本語", "██▌ 50%|"]
    for name, before in itertools.product(names, ["", "vllm serve m # ", "0,1,1\r\n" * 99]):
        data = f"{before}{name}\r\n".encode(encoding, "ignore")
        assert decode(data) == data.decode(encoding).replace("\r\n", "\n")


@pytest.mark.parametrize("encoding", ["utf-8", "cp1252"])
def test_a_late_first_accent_wherever_a_block_ends(read, monkeypatch, encoding):
    text = "arrival_s,prompt_tokens,output_tokens,tenant\n" + "0,1,1,a\n" * 9 + "1,1,1,é€\n"
    for block in range(len(text) - 6, len(text) + 4):
        monkeypatch.setattr(tabular, "BLOCK", block)
        assert read(text.encode(encoding)).tenant[-1] == "é€"


def test_typed_dates_durations_and_lists(read):
    dates = [datetime(2024, 3, 1) + timedelta(seconds=s) for s in (0, 1.5)]
    frame = pd.DataFrame({"timestamp": dates, "input_tokens": 32, "output_tokens": 1})
    zoned = frame.assign(timestamp=frame.timestamp.dt.tz_localize("Asia/Kolkata"))
    elapsed = frame.assign(timestamp=frame.timestamp - dates[0])
    for source in (
        frame,
        zoned.to_parquet(),
        elapsed,
        workbook([list(frame), *frame.values.tolist()]),
    ):
        assert read(source).arrival_ns.tolist() == [0, 1_500_000_000]
    hashed = frame.assign(hash_ids=[[1, 2], [1, 3]]).to_parquet()
    assert read(hashed).prefixes.ids.tolist() == [0, 1, 0, 2]


def test_second_sheet_is_not_silently_left_out(read):
    sheet = [list(RECORDS[0]), *EXPECTED]
    assert "2 sheets" in read(workbook(sheet, sheet)).warnings[0]


def test_standard_input_and_several_files(servecast, monkeypatch, tmp_path):
    monkeypatch.setattr("sys.stdin", io.TextIOWrapper(io.BytesIO(gzip.compress(CLEAN.encode()))))
    (tmp_path / "later").write_text('{"arrival_s": 2000, "prompt_tokens": 1, "output_tokens": 1}')
    found = servecast("trace", "inspect", tmp_path / "later", "-", "--json").json
    assert (found["requests"], found["span_s"], found["warnings"]) == (4, 2000, [])


def test_unclear_thousands_need_the_flag(read):
    text = "arrival_s;prompt_tokens;output_tokens\n0;7.000;5\n1;2.000;5"
    with pytest.raises(InputError, match=r"7\.000 on line 2.*--decimal"):
        read(text)
    assert read(text, decimal="comma").prompt_tokens.tolist() == [7000, 2000]
    assert read(text, decimal="point").prompt_tokens.tolist() == [7, 2]


def test_blis_prefix_lengths_follow_the_decimal_mark(read):
    text = "arrival_time_us;input_tokens;output_tokens;prefix_group;prefix_length\n"
    assert read(text + "0;1.200;5;a;1.000").prompt_tokens.tolist() == [2200]


@pytest.mark.parametrize("block", [40, 2**20])
def test_skipped_rows_are_counted_with_their_lines(read, monkeypatch, block):
    monkeypatch.setattr(tabular, "BLOCK", block)
    trace = read(
        'note,arrival_s,prompt_tokens,output_tokens\n"two\nlines",0,5,5\n\n'
        ",1,n/a,5\n,1,5.5,5\n,1,-5,5\n,soon,5,5\n,-1,5,5\n,1,5,0\n,1,0,5\n,1,5,5,5\n"
        "Total,9,50,50\n,2,5"
    )
    assert len(trace) == 1
    assert {warning for warning in trace.warnings if "Skipped" in warning} == {
        "Skipped 1 row: no token counts (line 5).",
        "Skipped 2 rows: unreadable token count (lines 6, 7).",
        "Skipped 1 row: unreadable time (line 8).",
        "Skipped 1 row: negative time (line 9).",
        "Skipped 1 row: no output tokens (line 10).",
        "Skipped 1 row: empty prompt (line 11).",
        "Skipped 2 rows: cut-off or malformed line (lines 12, 14).",
        "Skipped 1 row: totals row (line 13).",
    }


@pytest.mark.parametrize("text", [LINES, json.dumps(RECORDS), json.dumps(RECORDS, indent=1)])
def test_json_cut_anywhere_in_its_last_record_loses_only_that(read, rows, text):
    for end in range(text.rindex("{") + 1, text.rindex("}") + 1):
        trace = read(text[:end])
        assert (rows(trace), trace.skipped) == (EXPECTED[:2], {"cut-off or malformed line": 1})


def test_torn_and_foreign_lines_among_json(read, rows):
    trace = read(f'okens": 3}}\n[info] starting\n{{"arrival_s": [\n{LINES}')
    assert rows(trace) == EXPECTED
    assert trace.warnings == ("Skipped 3 rows: cut-off or malformed line (lines 1, 2, 3).",)


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("", "no requests"),
        ("[]", "no requests"),
        (HEADER, "no requests"),
        (HEADER + "0,0,0", "No request is usable"),
        (CLEAN + "x,y,z\n" * 20, "Most rows are unreadable"),
        (HEADER + '0,1,1\n0,1,"1\n0,1,1\n0,1,1\n', "quote opened on line 3"),
        (json.dumps(RECORDS).replace("7000", "oops"), "Line 1 is not valid JSON"),
        ("version https://git-lfs.github.com/spec/v1\noid sha256:0\nsize 9\n", "git lfs pull"),
        (SAVED["gzip"][:-9], "cut off"),
        (SAVED["Parquet"][:-9], "cut off"),
        (SAVED["xlsx"][:-99], "damaged workbook"),
    ],
    ids=lambda value: repr(value)[:30],
)
def test_refusals_name_the_cause(read, source, message):
    with pytest.raises(InputError, match=message):
        read(source)


@pytest.mark.parametrize("text", ["", HEADER + "0,0,0"])
def test_errors_use_the_name_given(text):
    with pytest.raises(InputError, match=r"^upload\.csv: "):
        read_trace(text.encode(), name="upload.csv")


def test_missing_file_and_folder(servecast, tmp_path):
    assert "No such file" in servecast("trace", "inspect", tmp_path / "a.csv", status=2).err
    assert "directory" in servecast("trace", "inspect", tmp_path, status=2).err
