"""What is asked of the database. Each method is one transaction."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import TYPE_CHECKING, Any, TypeVar

from sqlalchemy import Connection, Executable, Select, delete, func, insert, select, update
from sqlalchemy.orm import Session

from planner.catalog.gpus import GPUS, gpu_key
from planner.cost.bundled import ENGINES, bundled_profile, profile_name
from planner.cost.profile import Profile
from planner.errors import InputError, unknown
from planner.store.database import Database
from planner.store.tables import Base, KernelSample, Run, SavedPlan, SavedProfile, StepSample, now

if TYPE_CHECKING:
    from pandas import DataFrame

Row = TypeVar("Row", bound=Base)


@contextmanager
def open_store(url: str | None = None) -> Iterator["Store"]:
    """Reading an absent database finds it empty. The first write creates it."""
    database = Database(url)
    try:
        yield Store(database)
    finally:
        database.engine.dispose()


class Store:
    def __init__(self, database: Database) -> None:
        self.database = database

    def add_kernels(self, run: Run, samples: "DataFrame") -> int:
        """Store a run with columns of `KernelSample`, unless its digest is known. Count rows added.

        Sets `run.id`.
        """
        with self.database.writing() as connection:
            if not _register(connection, run):
                return 0
            _bulk_insert(connection, KernelSample, samples.assign(run_id=run.id))
            return len(samples)

    def add_steps(self, run: Run, samples: Sequence[Mapping[str, Any]] = ()) -> int:
        """Store a run and those of its steps whose `position` is new. Count rows added.

        Sets `run.id`.
        """
        with self.database.writing() as connection:
            _register(connection, run)
            known = set(connection.scalars(select(StepSample.position).filter_by(run_id=run.id)))
            blank = dict.fromkeys(StepSample.__table__.columns.keys())
            new = {
                sample["position"]: {**blank, **sample, "run_id": run.id}
                for sample in samples
                if sample["position"] not in known
            }
            if new:
                connection.execute(insert(StepSample), list(new.values()))
            return len(new)

    def append_step(self, run: Run, sample: Mapping[str, Any]) -> None:
        """Add a step after the last one of a stored run."""
        with self.database.writing() as connection:
            _register(connection, run)
            following = func.coalesce(func.max(StepSample.position) + 1, 0)
            position = connection.scalar(select(following).where(StepSample.run_id == run.id))
            connection.execute(
                insert(StepSample).values(run_id=run.id, position=position, **sample)
            )

    def mark_latest(self, runs: Sequence[Run]) -> None:
        """Give runs that arrived together one time, so that `latest_runs` returns them all."""
        with self.database.writing() as connection:
            chosen = Run.id.in_([run.id for run in runs])
            connection.execute(update(Run).where(chosen).values(updated_at=now()))

    def runs(self, **columns: object) -> list[Run]:
        """Runs with the given column values, oldest first."""
        return self._all(Run, select(Run).filter_by(**columns).order_by(Run.id))

    def run(self, run_id: int) -> Run:
        for run in self.runs():
            if run.id == run_id:
                return run
        raise InputError(f"There is no run {run_id}. `servecast calibrate list` shows them.")

    def latest_runs(self, **columns: object) -> list[Run]:
        """What was imported or measured last, among the runs with the given column values."""
        runs = self.runs(**columns)
        latest = max((run.updated_at for run in runs), default=None)
        return [run for run in runs if run.updated_at == latest]

    def sample_counts(self) -> dict[int, int]:
        """The number of samples, by run id."""
        counts: dict[int, int] = {}
        for table in (StepSample, KernelSample):
            counts.update(self._rows(select(table.run_id, func.count()).group_by(table.run_id)))
        return counts

    def steps(self, run: Run) -> "DataFrame":
        """The columns of `StepSample`, in the order of measurement."""
        columns = [column for column in StepSample.__table__.columns if column.name != "run_id"]
        query = select(*columns).where(StepSample.run_id == run.id).order_by(StepSample.position)
        return self._frame(query)

    def kernels(self, run: Run) -> "DataFrame":
        """The columns of `KernelSample` that the run fills, in the order of import."""
        columns = [c for c in KernelSample.__table__.columns if c.name not in ("id", "run_id")]
        of_run = KernelSample.run_id == run.id
        (counts,) = self._rows(select(*map(func.count, columns)).where(of_run))
        filled = [column for column, count in zip(columns, counts, strict=True) if count]
        return self._frame(select(*filled or columns).where(of_run).order_by(KernelSample.id))

    def delete_run(self, run_id: int) -> None:
        """Delete a run and its samples. Profiles fitted to it stay."""
        self._delete(self.run(run_id))

    def save_profile(self, profile: Profile, run: Run | None = None) -> None:
        """Make it the newest profile, in place of any of the same name."""
        target = profile.target
        self._replace(
            SavedProfile,
            name=profile.name,
            gpu=profile.gpu,
            model=target.model if target else None,
            tp=target.tp if target else None,
            run_id=run.id if run else None,
            body=profile.to_json(),
        )

    def save_fit(self, profile: Profile, run: Run | None = None) -> Profile:
        """Returns it as stored: a withheld fit gets another name, if a default has its own."""
        while profile.withheld and any(
            not saved.profile().withheld for saved in self.list_profiles(name=profile.name)
        ):
            profile = replace(profile, name=f"{profile.name}-refit")
        self.save_profile(profile, run)
        return profile

    def list_profiles(self, **columns: object) -> list[SavedProfile]:
        """Newest first."""
        query = select(SavedProfile).filter_by(**columns).order_by(SavedProfile.id.desc())
        return self._all(SavedProfile, query)

    def profiles(self, gpu: str) -> list[Profile]:
        """Newest first. Those stored before their GPU was built in hold another of its names."""
        return [saved.profile() for saved in self.list_profiles() if gpu_key(saved.gpu) == gpu]

    def load_profile(self, name: str) -> Profile:
        """A stored one, or else a bundled one, which goes by its GPU's name, as in h100-sglang."""
        bundled = {profile_name(gpu, e): (GPUS[gpu], e) for gpu in GPUS for e in ENGINES}
        if name in bundled and not self.list_profiles(name=name):
            return bundled_profile(*bundled[name])
        return self._named(SavedProfile, "profile", name).profile()

    def delete_profile(self, name: str) -> None:
        self._delete(self._named(SavedProfile, "profile", name))

    def save_plan(self, name: str, body: dict[str, Any]) -> None:
        """Save it in place of any plan of the same name."""
        self._replace(SavedPlan, name=name, body=body)

    def list_plans(self) -> list[SavedPlan]:
        """Newest first."""
        return self._all(SavedPlan, select(SavedPlan).order_by(SavedPlan.id.desc()))

    def load_plan(self, name: str) -> SavedPlan:
        return self._named(SavedPlan, "plan", name)

    def delete_plan(self, name: str) -> None:
        self._delete(self.load_plan(name))

    def _rows(self, query: Executable) -> Sequence[Any]:
        with self.database.reading() as connection:
            return connection.execute(query).all() if connection else []

    def _all(self, table: type[Row], query: Executable) -> list[Row]:
        with self.database.reading() as connection, Session(connection) as session:
            return list(session.scalars(query)) if connection else []

    def _frame(self, query: "Select[*tuple[Any, ...]]") -> "DataFrame":
        import pandas as pd

        columns = query.selected_columns
        frame = pd.DataFrame(map(tuple, self._rows(query)), columns=columns.keys())
        # A numeric column that is NULL throughout would otherwise hold None, and not NaN.
        numeric = [column.name for column in columns if column.type.python_type is not str]
        return frame.astype({name: float for name in numeric if frame[name].dtype == object})

    def _named(self, table: type[Row], kind: str, name: str) -> Row:
        if found := self._all(table, select(table).filter_by(name=name)):
            return found[0]
        if names := [row[0] for row in self._rows(select(table.__table__.c.name))]:
            raise unknown(kind, name, names)
        raise InputError(f"There is no {kind} {name!r}: {self.database.name} holds no {kind}s.")

    def _replace(self, table: type[Base], name: str, **values: object) -> None:
        with self.database.writing() as connection:
            connection.execute(delete(table).filter_by(name=name))
            connection.execute(insert(table).values(name=name, **values))

    def _delete(self, row: Run | SavedProfile | SavedPlan) -> None:
        with self.database.writing() as connection:
            connection.execute(delete(type(row)).filter_by(id=row.id))


def _register(connection: Connection, run: Run) -> bool:
    """Set `run.id` from the run with its digest, inserting it if there is none. True if new."""
    known = connection.scalar(select(Run.id).filter_by(digest=run.digest))
    if known is not None:
        run.id = known
        connection.execute(update(Run).filter_by(id=known).values(updated_at=now()))
        return False
    given = {name: getattr(run, name) for name in Run.__table__.columns.keys() if name != "id"}  # noqa: SIM118
    values = {name: value for name, value in given.items() if value is not None}
    run.id = connection.execute(insert(Run).values(values).returning(Run.id)).scalar_one()
    return True


def _bulk_insert(connection: Connection, table: type[Base], frame: "DataFrame") -> None:
    """Hand plain tuples to the driver, which is several times faster than bound dictionaries."""
    columns = [table.__table__.c[name] for name in frame]
    frame = frame.astype({c.name: "Int64" for c in columns if c.type.python_type is int})
    rows = list(zip(*(frame[name].to_numpy(object, na_value=None) for name in frame), strict=True))
    names = ", ".join(f'"{column.name}"' for column in columns)
    place = f"{table.__tablename__} ({names})"
    cursor: Any = connection.connection.cursor()
    if connection.dialect.driver == "psycopg":
        with cursor.copy(f"COPY {place} FROM STDIN") as copy:
            for row in rows:
                copy.write_row(row)
    else:
        mark = "?" if connection.dialect.paramstyle == "qmark" else "%s"
        cursor.executemany(f"INSERT INTO {place} VALUES ({', '.join([mark] * len(columns))})", rows)
