"""Steps from an engine's CSV file: their work, and how they are padded."""

import pytest

from calibration.harness.shapes import BatchShape, Requests
from calibration.steps.importers import Labels, import_csv
from calibration.steps.profile import fit_run
from planner.store.store import open_store

HEADER = "prefill_requests,prefill_tokens,decode_requests,decode_context_tokens,step_ms"


@pytest.fixture
def store(tmp_path):
    with open_store(str(tmp_path / "steps.db")) as opened:
        yield opened


def imported(store, tmp_path, lines, **labels):
    path = tmp_path / "steps.csv"
    path.write_text("\n".join(lines) + "\n")
    ((run, _),) = import_csv(store, path, Labels("b300", "toy", 1, "vLLM 0.20.1", **labels))
    return run


def test_the_fit_pads_only_as_far_as_the_engine_did(store, tmp_path):
    def ms(tokens):  # with 16 sequences, vLLM has graphs of up to 32 tokens
        return 1 + (-(-tokens // 8) * 8 if tokens <= 32 else tokens)

    lines = [HEADER] + [f"1,{n},0,0,{ms(n)}" for n in (5 + i * 37 % 95 for i in range(475))]
    told, untold = (
        fit_run(store, imported(store, tmp_path, lines, max_num_seqs=seqs)).profile
        for seqs in (16, None)
    )
    assert told.held_out_error["all"] < 0.002 < 0.01 < untold.held_out_error["all"]


def test_sums_give_the_work_of_the_requests_behind_them(store, tmp_path):
    rows = {
        "1,100,2,60,9,40,0": [(2, 1, 30), (1, 100, 40)],
        "2,40,0,0,9,0,100": [(1, 10, 0), (1, 30, 0)],
        "3,30,0,0,9,21,0": [(3, 10, 7)],
    }
    header = f"{HEADER},prefill_context_tokens,prefill_length_variance"
    steps = store.steps(imported(store, tmp_path, [header, *rows]))
    work = [BatchShape(tuple(Requests(*r) for r in batch)).work() for batch in rows.values()]
    assert steps.pairs.tolist() == [w.pairs for w in work]
    assert steps.kv_tokens.tolist() == [w.kv_tokens for w in work]
