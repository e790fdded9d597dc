import logging
import socket
import sys
import traceback
from pathlib import Path

import pytest
from sqlalchemy import create_engine, make_url
from sqlalchemy.ext.asyncio import create_async_engine

from outlive import Ledger
from outlive.db.location import SqliteFile, locate
from outlive.errors import ConfigurationError, DatabaseUnavailable

SECRET = "hunter2"


@pytest.fixture(autouse=True)
def home(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HOME", str(tmp_path))


def connect(ledger):
    with ledger:
        return ledger._store.database.backend.write(lambda tx: tx.dialect.name)


def shown(caught):
    return "".join(traceback.format_exception(caught.value))


@pytest.mark.parametrize(
    "typed",
    [
        "my data.db",
        "~/my data.db",
        " my data.db\n",
        '"my data.db"',
        Path("my data.db"),
        "sqlite:///my data.db",
        "sqlite:///my%20data.db",
        "sqlite:///~/my data.db",
        "sqlite+aiosqlite:///my data.db\n",
        "outlive+sqlite:///./my data.db",
        make_url("sqlite:///my data.db"),
        create_engine("sqlite:///my data.db"),
        create_async_engine("sqlite+aiosqlite:///my data.db"),
    ],
)
def test_a_sqlite_file_is_found_as_people_type_it(typed, tmp_path):
    assert connect(Ledger(typed)) == "sqlite"
    assert (tmp_path / "my data.db").is_file()


def test_the_default_is_the_environment_and_then_a_file_here(tmp_path, monkeypatch):
    assert locate(None) == SqliteFile(tmp_path / "outlive.db")
    monkeypatch.setenv("OUTLIVE_URL", "other.db\n")
    assert locate(None) == SqliteFile(tmp_path / "other.db")


def test_a_postgres_url_works_as_people_type_it(postgres_url):
    rest = postgres_url.partition("://")[2]
    drivers = ["", "+asyncpg", "+psycopg", "+psycopg2"]
    for scheme in ["postgres", "outlive+postgresql", *(f"postgresql{d}" for d in drivers)]:
        assert connect(Ledger(f" {scheme}://{rest}\n")) == "postgresql"
    with_ssl = make_url(f"postgresql+asyncpg://{rest}").update_query_dict({"ssl": "prefer"})
    assert connect(Ledger(with_ssl)) == "postgresql"
    assert connect(Ledger(create_async_engine(with_ssl))) == "postgresql"


@pytest.mark.parametrize(
    ("typed", "cause"),
    [
        ("", "empty"),
        (5, "does not name a database"),
        (".", "is a folder"),
        ("missing/a.db", "missing does not exist"),
        ("a" * 300, "too long"),
        ("sqlite://a.db", "three slashes"),
        ("sqlite:///a.db?mode=ro", "no options"),
        ("file:a.db?mode=memory", "malformed"),
        (make_url("sqlite:///file:a?mode=memory&uri=true"), "URIs"),
        (f"mysql://ann:{SECRET}@127.0.0.1/db", "not mysql"),
        (f"postgresql:/ann:{SECRET}@127.0.0.1/db", "malformed"),
        (f"jdbc:postgresql://127.0.0.1/db?password={SECRET}", "malformed"),
        (f"ann:{SECRET}@127.0.0.1/db", "malformed"),
        (f"host=127.0.0.1 password={SECRET}", "malformed"),
        (f"postgresql://ann:{SECRET}/db", "malformed"),
        (f"postgresql://ann:{SECRET}@127.0.0.1:port/db", "Check the port"),
        (f"postgresql://ann:x@{SECRET}@127.0.0.1/db", "%40"),
        (f"postgresql://ann:x@{SECRET}/y@127.0.0.1/db", "%40"),
        (f"postgresql://ann:x@{SECRET}?y@127.0.0.1/db", "%40"),
        (Path(f"postgresql://ann:{SECRET}@127.0.0.1/db"), "as a string"),
    ],
)
def test_a_bad_location_fails_at_once_with_the_cause_and_no_password(typed, cause, tmp_path):
    with pytest.raises(ConfigurationError, match=cause) as caught:
        Ledger(typed)
    assert SECRET not in shown(caught)
    assert not list(tmp_path.iterdir())


def test_a_missing_driver_names_the_extra(monkeypatch):
    monkeypatch.setitem(sys.modules, "psycopg", None)
    monkeypatch.delitem(sys.modules, "outlive.db.postgres", raising=False)
    with pytest.raises(ConfigurationError, match="`postgres` extra"):
        Ledger("postgresql://127.0.0.1/db")


@pytest.mark.parametrize(
    ("form", "cause"),
    [
        ("postgresql://ann:{secret}@{address}/db", "refused"),
        ("postgresql://:{secret}@{address}/db", "refused"),
        ("postgresql://ann:{secret}%40%2F@{address}/db", "refused"),
        ("postgresql://ann@{address}/db?password={secret}", "refused"),
        ("postgresql://ann:{secret}@{address}/db?colour=red", "colour"),
    ],
)
def test_a_failed_connection_gives_the_cause_and_no_password(form, cause, caplog):
    for logger in (None, "sqlalchemy", "psycopg"):
        caplog.set_level(logging.DEBUG, logger)
    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{deaf.getsockname()[1]}"
        # Waiting out this timeout would outlast the test's own.
        ledger = Ledger(form.format(secret=SECRET, address=address), timeout=3600)
        with pytest.raises(DatabaseUnavailable, match=cause) as caught:
            connect(ledger)
    assert address in str(caught.value)
    assert (
        SECRET not in f"{shown(caught)} {caplog.text} {ledger} {ledger._store.database.location!r}"
    )


def test_a_file_that_is_no_database_is_refused_and_left_alone(tmp_path):
    (tmp_path / "notes.txt").write_text("Buy milk.\n" * 100)
    with pytest.raises(ConfigurationError, match="not a database"):
        connect(Ledger("notes.txt"))
    assert (tmp_path / "notes.txt").read_text() == "Buy milk.\n" * 100
