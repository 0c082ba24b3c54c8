"""A database that cannot be used gets one clear message, which never shows a password."""

import socket
import sqlite3

import pytest
from sqlalchemy import make_url

from planner.store import database
from planner.store.store import open_store

SECRET = "hunter2"


@pytest.fixture
def closed_port():
    with socket.socket() as held:
        held.bind(("127.0.0.1", 0))
        yield held.getsockname()[1]


def test_upgrade_creates_then_finds_nothing_to_do(servecast, url):
    first, second = (servecast("db", "upgrade", "--db", url).out for _ in range(2))
    assert "Created" in first and "up to date" in second
    assert str(make_url(url).password) not in first + second


def test_the_flag_comes_before_the_variable_and_that_before_the_data_folder(
    servecast, tmp_path, monkeypatch
):
    monkeypatch.setattr("platformdirs.user_data_path", lambda name: tmp_path / "data" / name)
    assert "flag.db" in servecast("db", "upgrade", "--db", tmp_path / "flag.db").out
    assert str(tmp_path / "servecast.db") in servecast("db", "upgrade").out
    monkeypatch.delenv("SERVECAST_DB")
    servecast("db", "upgrade")
    assert (tmp_path / "data" / "servecast" / "servecast.db").exists()


@pytest.mark.parametrize("kept", [0, 4096], ids=["overwritten", "damaged"])
def test_a_corrupt_file(servecast, tmp_path, kept):
    servecast("db", "upgrade")
    path = tmp_path / "servecast.db"
    path.write_bytes(path.read_bytes()[:kept].ljust(path.stat().st_size, b"x"))
    message = servecast("calibrate", "list", status=2).err
    assert str(path) in message and "corrupt" in message


def test_odd_paths_name_the_file_that_they_spell_or_are_refused(servecast, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name in ("a%20b.db", "~no-such-user/a.db"):
        servecast("db", "upgrade", "--db", name)
        assert (tmp_path / name).exists()
    assert "question mark" in servecast("db", "upgrade", "--db", "a?b.db", status=2).err
    unreachable = "x" * 300
    servecast("calibrate", "list", "--db", unreachable)
    servecast("db", "upgrade", "--db", unreachable, status=2)
    servecast("calibrate", "import", unreachable, status=2)


def test_a_calibration_stops_before_its_set_up_if_it_cannot_save(servecast, tmp_path):
    (tmp_path / "file").touch()
    message = servecast("calibrate", "run", "--db", tmp_path / "file" / "a.db", status=2).err
    assert "Cannot use the database" in message and "Timing" not in message


def test_a_path_that_cannot_be_written(servecast, tmp_path):
    (tmp_path / "file").touch()
    for path in (tmp_path, tmp_path / "file" / "below.db"):
        assert "Check the path" in servecast("db", "upgrade", "--db", path, status=2).err


def test_a_reader_is_not_held_up_by_a_writer_but_a_second_writer_is(
    servecast, tmp_path, monkeypatch
):
    monkeypatch.setattr(database, "BUSY_TIMEOUT_S", 0.05)
    with open_store() as store:
        store.save_plan("q4", {})
        other = sqlite3.connect(tmp_path / "servecast.db")
        other.execute("DELETE FROM plans")
        assert len(store.list_plans()) == 1
    assert "Another program" in servecast("db", "upgrade", status=2).err
    other.close()


@pytest.mark.parametrize(
    ("template", "remedy"),
    [
        ("postgresql://me:{secret}@127.0.0.1:{port}/db", "server is running"),
        ("postgres://me@127.0.0.1:{port}/db?password={secret}", "server is running"),
        ("postgres://127.0.0.1:{port}/db?password=a%40{secret}", "server is running"),
        ("postgresql://me:a@{secret}@127.0.0.1:{port}/db", "%40"),
        ("postgresql://me:{secret}/db", "Cannot read the database URL"),
        ("postgresql:/me:{secret}@127.0.0.1:{port}/db", "Cannot read the database URL"),
        ("mysql://me:{secret}@127.0.0.1:{port}/db", "Cannot read the database URL"),
        ("postgresql+pg8000://me:{secret}@127.0.0.1:{port}/db", "'.[postgres]'"),
    ],
)
def test_an_unreachable_or_malformed_url(servecast, closed_port, template, remedy):
    url = template.format(secret=SECRET, port=closed_port)
    message = servecast("calibrate", "list", "--db", url, status=2).err
    assert remedy in message and SECRET not in message and message.count("\n") == 1


def test_a_wrong_password(servecast, postgres):
    url = make_url(postgres).set(password=SECRET).render_as_string(hide_password=False)
    message = servecast("db", "upgrade", "--db", url, status=2).err
    assert "authentication failed" in message and SECRET not in message
