import logging
import socket
import sqlite3
import sys
import traceback
from pathlib import Path

import pytest
from sqlalchemy import NullPool, StaticPool, create_engine, event, make_url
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


def to_real():
    return sqlite3.connect("real.db")


def listening(engine, listener=lambda *_: to_real()):
    event.listen(getattr(engine, "sync_engine", engine), "do_connect", listener)
    return engine


@pytest.mark.parametrize(
    "make",
    [
        lambda: create_engine("sqlite://", creator=to_real),
        lambda: create_engine("sqlite:///real.db", creator=to_real),
        lambda: create_engine("sqlite://", pool=NullPool(to_real)),
        lambda: create_engine("sqlite://", pool=create_engine("sqlite:///real.db").pool),
        lambda: listening(create_engine("sqlite://")),
        lambda: listening(create_engine("sqlite:///real.db"), lambda *_: None),
        lambda: create_engine("sqlite://", creator=to_real).execution_options(logging_token="a"),
    ],
)
def test_a_sqlite_engine_that_makes_its_own_connections_is_followed_to_its_file(make, tmp_path):
    assert locate(make()) == SqliteFile(tmp_path / "real.db")


def test_finding_an_engines_file_leaves_its_open_transaction_alone():
    theirs = to_real()
    theirs.row_factory = lambda *_: {}
    theirs.execute("BEGIN")
    assert locate(create_engine("sqlite://", creator=lambda: theirs, poolclass=StaticPool)).path
    assert theirs.in_transaction
    theirs.close()


@pytest.mark.parametrize(
    "make",
    [
        lambda: create_engine("sqlite://"),
        lambda: create_engine("sqlite://", poolclass=StaticPool, connect_args={"timeout": 1}),
        lambda: create_engine("sqlite://", creator=lambda: sqlite3.connect(":memory:")),
        lambda: create_async_engine("sqlite+aiosqlite://", poolclass=StaticPool),
    ],
)
def test_an_engine_in_memory_gives_a_ledger_in_memory(make):
    assert locate(make()) == SqliteFile(None)


ASYNCPG = "postgresql+asyncpg://ann@127.0.0.1/db"


@pytest.mark.parametrize(
    ("make", "cause"),
    [
        (lambda: create_engine("sqlite:///named.db", creator=to_real), "but it connects to"),
        (lambda: create_engine("sqlite://", creator=lambda: 1 / 0), "cannot be found"),
        (lambda: create_engine("sqlite://", creator=object), "sqlite3 module"),
        (lambda: create_async_engine("sqlite+aiosqlite://", async_creator=to_real), "its own"),
        (lambda: listening(create_async_engine("sqlite+aiosqlite:///named.db")), "its own"),
        (lambda: create_async_engine(ASYNCPG, async_creator=to_real), "its own"),
        (lambda: listening(create_async_engine(ASYNCPG.replace("asyncpg", "psycopg"))), "its own"),
        (lambda: create_async_engine(ASYNCPG, connect_args={"database": "other"}), "has database"),
    ],
)
def test_an_engine_that_may_lead_elsewhere_than_its_url_is_refused(make, cause):
    with pytest.raises(ConfigurationError, match=cause):
        locate(make())


def test_connect_args_that_name_no_other_database_are_accepted():
    engine = create_async_engine(ASYNCPG, connect_args={"timeout": 5, "database": "db"})
    assert locate(engine).url.database == "db"
