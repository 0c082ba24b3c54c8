"""Connections, locks, the schema's version, and database failures in plain words."""

from collections.abc import Iterator
from contextlib import contextmanager

from sqlalchemy import Connection, Engine, create_engine, inspect, make_url, text
from sqlalchemy.exc import ArgumentError, DBAPIError

from planner.assets import asset
from planner.errors import InputError
from planner.store.tables import REVISION
from planner.store.url import absent, database_url, shown, sqlite_file

WRITE_LOCK = 0x5E47ECA57  # PostgreSQL's advisory locks go by a number of the application's choice
BUSY_TIMEOUT_S = 60
CONNECT_TIMEOUT_S = 10
VERSION_TABLE = "alembic_version"


class Database:
    """Writers take turns, so a transaction may look before it inserts.

    SQLite keeps its rollback journal: the write-ahead log is unsafe on the network file systems
    that hold home folders on GPU clusters.
    """

    def __init__(self, url: str | None = None) -> None:
        self.url = database_url(url)
        self.name = shown(self.url)
        self.file = sqlite_file(self.url)
        self.engine = self._engine()

    def _engine(self) -> Engine:
        try:
            url = make_url(self.url)
            if "@" in (url.host or "") + (url.database or "") and not self.file:
                raise ArgumentError("part of the password was read as the host")
            if self.file:
                # Without an isolation level the driver leaves BEGIN to `_begin`.
                options = {"timeout": BUSY_TIMEOUT_S, "isolation_level": None}
                return create_engine(url.set(database=str(self.file)), connect_args=options)
            if url.get_backend_name() != "postgresql":
                raise ArgumentError("unsupported database")
            query = {"connect_timeout": str(CONNECT_TIMEOUT_S), **url.query}
            return create_engine(url.set(query=query), pool_pre_ping=True)
        except ImportError:
            raise InputError(
                f"The database {self.name} needs a driver. In servecast's clone, run "
                "`pip install '.[postgres]'`."
            ) from None
        except (ArgumentError, ValueError):
            raise InputError(
                "Cannot read the database URL. Give an SQLite file's path, sqlite:///PATH, or "
                "postgresql://USER:PASSWORD@HOST/NAME with any @ in the password written as %40."
            ) from None

    @contextmanager
    def reading(self) -> Iterator[Connection | None]:
        """A transaction, or None where nothing was ever written."""
        if absent(self.url):
            yield None
            return
        with self._begin(write=False) as connection:
            yield connection if self._is_current(connection) else None

    @contextmanager
    def writing(self) -> Iterator[Connection]:
        """A transaction that holds the write lock, in a database that is created if need be."""
        with self._begin(write=True) as connection:
            if not self._is_current(connection):
                migrate(connection)
            yield connection

    def upgrade(self) -> str | None:
        """Migrate in one transaction, and return the revision found before."""
        # SQLite alters a table by dropping it, which would cascade to the rows that refer to it.
        with self._begin(write=True, foreign_keys=False) as connection:
            before = self._revision(connection)
            migrate(connection)
            return before

    def _revision(self, connection: Connection) -> str | None:
        tables = inspect(connection).get_table_names()
        revision: str | None = None
        if VERSION_TABLE in tables:
            revision = connection.scalar(text(f"SELECT version_num FROM {VERSION_TABLE}"))
        ours = revision is not None and revision.isdigit() and len(revision) == len(REVISION)
        if not ours and set(tables) - {VERSION_TABLE}:
            raise InputError(
                f"The database {self.name} holds another program's tables. "
                "Give servecast an empty one with --db or SERVECAST_DB."
            )
        if revision and revision > REVISION:
            raise InputError(
                f"The database {self.name} was written by a newer servecast (schema {revision}; "
                f"this one knows {REVISION}). Upgrade servecast, or choose another with --db."
            )
        return revision

    def _is_current(self, connection: Connection) -> bool:
        revision = self._revision(connection)
        if revision not in (None, REVISION):
            raise InputError(
                f"The database {self.name} has an older schema ({revision}; this servecast "
                f"needs {REVISION}). Run `servecast db upgrade`, which keeps its data."
            )
        return revision is not None

    @contextmanager
    def _begin(self, write: bool, foreign_keys: bool = True) -> Iterator[Connection]:
        if self.file and write:
            try:
                self.file.parent.mkdir(parents=True, exist_ok=True)
            except OSError as error:
                raise self._failure(error) from None
        try:
            with self.engine.begin() as connection:
                if self.file:
                    connection.exec_driver_sql(f"PRAGMA foreign_keys = {int(foreign_keys)}")
                    connection.exec_driver_sql("BEGIN IMMEDIATE" if write else "BEGIN")
                elif write:
                    connection.exec_driver_sql(f"SELECT pg_advisory_xact_lock({WRITE_LOCK})")
                yield connection
        except DBAPIError as error:
            raise self._failure(error.orig or error) from None
        except self.engine.dialect.loaded_dbapi.Error as error:  # bulk loads use the driver
            raise self._failure(error) from None

    def _failure(self, error: BaseException) -> InputError:
        reason = str(error).strip().partition("\n")[0].rstrip(".")
        if password := self.engine.url.password:
            reason = reason.replace(password, "***")
        if not self.file:
            remedy = "Check that the server is running, and the URL in --db or SERVECAST_DB."
        elif "malformed" in reason or "not a database" in reason:
            remedy = "The file is corrupt or of another kind. Restore it, or move it away."
        elif "locked" in reason:
            remedy = "Another program is holding it. Close that, or try again."
        else:
            remedy = "Check the path, its permissions and free space, or choose another with --db."
        return InputError(f"Cannot use the database {self.name}: {reason}. {remedy}")


def migrate(connection: Connection) -> None:
    from alembic import command
    from alembic.config import Config

    config = Config(attributes={"connection": connection})
    config.set_main_option("script_location", str(asset("migrations")).replace("%", "%%"))
    command.upgrade(config, "head")
