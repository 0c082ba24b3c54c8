"""Every test here runs on SQLite and on PostgreSQL."""

import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from datetime import UTC, datetime, timedelta
from threading import Barrier

import pandas as pd
import pytest
from alembic.autogenerate import compare_metadata
from alembic.migration import MigrationContext
from alembic.script import ScriptDirectory

from planner.assets import asset
from planner.cost.profile import Profile, Target
from planner.cost.step import StepCost
from planner.errors import InputError
from planner.store import database
from planner.store.lookup import stored_profiles
from planner.store.store import open_store
from planner.store.tables import REVISION, Base, Run

KERNELS = pd.DataFrame(
    {
        "op": ["gemm", "all_reduce"],
        "dtype": ["fp8", "tab\tand \\N"],
        "m": [513, None],
        "window": [0, 128],
        "elements": [None, 2**33],
        "latency_ms": [0.1 + 0.2, 1e-9],
    }
)
NEXT_MIGRATION = """
import sqlalchemy as sa
from alembic import op

revision, down_revision = "9000", "{head}"

def upgrade():
    with op.batch_alter_table("runs", recreate="auto") as runs:
        runs.add_column(sa.Column("host", sa.Text))
        runs.alter_column("engine", nullable=True)
    {afterwards}
"""


def run(digest="a", kind="steps"):
    return Run(
        digest=digest, kind=kind, origin="test", gpu="h100", engine="vLLM", details={"a": [1]}
    )


def step(**changes):
    counts = {"prefill_requests": 0, "prefill_tokens": 0, "decode_requests": 1, "kv_tokens": 2**33}
    return {**counts, "pairs": 0.5, "status": "ok", "step_ms": 1 / 3, **changes}


def profile(name, gpu="h100", base=1.0):
    cost = StepCost((0, 1), (base, base))
    return Profile(name, "measured", gpu, "vLLM", 0.1, target=Target("m", 2), step=cost)


def fill(store):
    steps = run()
    store.add_steps(steps, [step(position=0)])
    store.add_kernels(run("b", "kernels"), KERNELS)
    store.save_profile(profile("p"), steps)
    store.save_plan("q4", {"gpus": 8})


def contents(store):
    profiles = [(saved.body, saved.run_id) for saved in store.list_profiles()]
    return store.sample_counts(), profiles, store.load_plan("q4").body, store.run(1).details


def test_an_empty_database_reads_as_empty(store, url):
    assert store.runs() == store.list_plans() == stored_profiles(url, "h100") == []
    assert store.sample_counts() == {}
    assert not (store.database.file and store.database.file.parent.exists())


def test_kernels_come_back_exactly_and_are_added_once(store):
    assert [store.add_kernels(run(kind="kernels"), KERNELS) for _ in range(2)] == [2, 0]
    pd.testing.assert_frame_equal(store.kernels(store.run(1)), KERNELS)


def test_a_failed_import_leaves_nothing_and_can_be_repeated(store):
    store.save_plan("q4", {})
    with pytest.raises(InputError, match="latency_ms"):
        store.add_kernels(run(), KERNELS.assign(latency_ms=[1, None]))
    assert store.runs() == []
    assert store.add_kernels(run(), KERNELS) == 2


def test_only_new_steps_are_added(store):
    assert store.add_steps(run(), [step(position=0), step(position=1)]) == 2
    assert store.add_steps(run(), [step(position=n) for n in range(3)]) == 1
    store.append_step(run(), step(status="out of memory", step_ms=None))
    steps = store.steps(store.run(1))
    assert list(steps.position) == [0, 1, 2, 3] and steps.kv_tokens[0] == 2**33
    assert steps.step_ms[0] == 1 / 3 and pd.isna(steps.step_ms[3])
    assert steps.attention_ms.dtype == float


def test_the_latest_run_is_the_one_last_imported_even_if_known(store):
    for digest in "aba":
        store.add_steps(run(digest))
    assert [found.digest for found in store.latest_runs()] == ["a"]


def test_profiles_come_newest_first_and_by_gpu(store, url):
    for saved in (profile("a"), profile("b"), profile("c", "cpu"), profile("a", base=2.0)):
        store.save_profile(saved)
    assert stored_profiles(url, "h100") == [profile("a", base=2.0), profile("b")]
    store.delete_profile("a")
    with pytest.raises(InputError, match="Unknown profile 'a'"):
        store.load_profile("a")


def test_plans_are_saved_replaced_and_deleted(store):
    name = "Q4 ☃'; --"
    for gpus in (8, 9):
        store.save_plan(name, {"minimum": {"gpus": gpus}})
    (plan,) = store.list_plans()
    assert (plan.name, store.load_plan(name).body) == (name, {"minimum": {"gpus": 9}})
    assert abs(datetime.now(UTC) - plan.created_at) < timedelta(minutes=20)
    store.delete_plan(name)
    with pytest.raises(InputError, match="holds no plans"):
        store.load_plan(name)


def test_deleting_a_run_takes_its_samples_and_leaves_its_profile(store):
    fill(store)
    store.delete_run(1)
    assert store.sample_counts() == {2: 2}
    assert store.list_profiles()[0].run_id is None


def test_writers_and_a_reader_share_a_database_from_its_creation(url):
    together = Barrier(5)

    def write(_):
        with open_store(url) as store:
            together.wait()
            added = store.add_kernels(run("shared", "kernels"), KERNELS)
            for _ in range(5):
                store.append_step(run(), step())
                store.save_profile(profile("p"))
            return added

    def read():
        together.wait()
        return [len(stored_profiles(url, "h100")) for _ in range(20)]

    with ThreadPoolExecutor(5) as pool:
        seen, added = pool.submit(read), list(pool.map(write, range(4)))
    assert sorted(added) == [0, 0, 0, 2]
    assert seen.result() == sorted(seen.result())  # never caught between delete and insert
    with open_store(url) as store:
        assert sorted(store.sample_counts().values()) == [2, 20]


def test_the_migrations_build_the_models(store):
    store.database.upgrade()
    assert ScriptDirectory(str(asset("migrations"))).get_heads() == [REVISION]
    with store.database.reading() as connection:
        assert compare_metadata(MigrationContext.configure(connection), Base.metadata) == []


@pytest.fixture
def next_release(monkeypatch, tmp_path):
    """Add a migration that makes SQLite rebuild the table to which all samples refer."""

    def install(afterwards=""):
        folder = shutil.copytree(asset("migrations"), tmp_path / "migrations")
        script = NEXT_MIGRATION.format(head=REVISION, afterwards=afterwards)
        (folder / "versions" / "9000_next.py").write_text(script)
        monkeypatch.setattr(database, "asset", lambda _: folder)
        monkeypatch.setattr(database, "REVISION", "9000")

    return install


def test_an_upgrade_keeps_data_and_older_code_then_stays_out(store, next_release, monkeypatch):
    fill(store)
    before = contents(store)
    next_release()
    with pytest.raises(InputError, match="servecast db upgrade"):
        store.runs()
    assert store.database.upgrade() == REVISION
    assert contents(store) == before
    monkeypatch.setattr(database, "REVISION", REVISION)
    for attempt in (store.runs, store.database.upgrade, lambda: store.save_plan("q", {})):
        with pytest.raises(InputError, match="newer servecast"):
            attempt()


def test_a_failed_upgrade_changes_nothing(store, next_release, monkeypatch):
    fill(store)
    before = contents(store)
    next_release(afterwards="op.drop_table('plans'); op.drop_table('absent')")
    with pytest.raises(InputError, match="absent"):
        store.database.upgrade()
    monkeypatch.setattr(database, "REVISION", REVISION)
    assert contents(store) == before


def test_another_programs_database_is_left_alone(store):
    with store.database._begin(write=True) as connection:
        connection.exec_driver_sql("CREATE TABLE orders (id INTEGER)")
    with pytest.raises(InputError, match="another program's tables"):
        store.save_plan("q4", {})


def test_a_lookup_loads_only_what_it_needs(store, url):
    def loaded():
        code = (
            "import sys; from planner.store.lookup import stored_profiles as find; "
            "print(len(find(sys.argv[1], 'h100')), *{'alembic', 'sqlalchemy'} & {*sys.modules})"
        )
        return subprocess.check_output([sys.executable, "-c", code, url], text=True).split()

    if store.database.file:
        assert loaded() == ["0"]
    store.save_profile(profile("p"))
    assert loaded() == ["1", "sqlalchemy"]
