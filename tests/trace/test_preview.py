import gzip
import json

import pandas as pd
import pytest

from planner.trace.preview import preview

ROWS = [{"when": f"2026-01-0{n} 10:00", "in, all": n, "said": "a secret"} for n in range(1, 6)]
FRAME = pd.DataFrame(ROWS)
EXPECTED = {
    "when": [row["when"] for row in ROWS[:3]],
    "in, all": ["1", "2", "3"],
    "said": ["(text)"] * 3,
}


@pytest.mark.parametrize(
    "content",
    [
        FRAME.to_csv(index=False).encode(),
        f"An export\n\n{FRAME.to_csv(index=False, sep=';')}".encode("utf-16"),
        gzip.compress("\n".join(map(json.dumps, ROWS)).encode()),
        FRAME.to_parquet(),
    ],
    ids=["csv", "titled", "jsonl", "parquet"],
)
def test_unknown_columns_are_shown_with_their_first_values_but_no_text(content):
    assert preview(content) == EXPECTED


def test_nested_fields_go_by_their_dotted_names():
    assert preview(b'{"t": 1.5, "cost": {"in": 7}}') == {"t": ["1.5"], "cost.in": ["7"]}
