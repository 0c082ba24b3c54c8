import os
import uuid

import pytest
from sqlalchemy import create_engine, make_url

from planner.store.store import open_store
from planner.store.url import database_url


@pytest.fixture
def postgres():
    """The URL of an empty schema on the server in SERVECAST_TEST_POSTGRES."""
    server = os.environ.get("SERVECAST_TEST_POSTGRES")
    if not server:
        problem = "no PostgreSQL; export SERVECAST_TEST_POSTGRES=$(.ci/postgres)"
        (pytest.fail if os.environ.get("SERVECAST_REQUIRE_ALL_TESTS") else pytest.skip)(problem)
    schema = f"test_{uuid.uuid4().hex}"
    engine = create_engine(database_url(server), isolation_level="AUTOCOMMIT")
    with engine.connect() as connection:
        connection.exec_driver_sql(f"CREATE SCHEMA {schema}")
        url = make_url(server).update_query_dict({"options": f"-csearch_path={schema}"})
        yield url.render_as_string(hide_password=False)
        connection.exec_driver_sql(f"DROP SCHEMA {schema} CASCADE")
    engine.dispose()


@pytest.fixture(params=["sqlite", "postgres"])
def url(request, tmp_path):
    if request.param == "postgres":
        return request.getfixturevalue("postgres")
    return f"sqlite:///{tmp_path / 'new folder' / 'store.db'}"


@pytest.fixture
def store(url):
    with open_store(url) as opened:
        yield opened
