"""Whatever an application's engine says beyond its URL is honoured, or refused by name."""

import ssl
import types

import psycopg
import pytest
from sqlalchemy import Column, Integer, MetaData, Table, create_engine, event, make_url, text
from sqlalchemy.ext.asyncio import create_async_engine

from outlive import ConfigurationError, DatabaseUnavailable, Ledger, current_effect
from outlive.base import flow
from outlive.db.location import locate

NOWHERE = "postgresql://ann@127.0.0.1/db"
credits = Table("credits", MetaData(), Column("cents", Integer))


def engine(url, driver="asyncpg", **connect_args):
    url = make_url(url).set(drivername=f"postgresql+{driver}")
    return create_async_engine(url, connect_args=connect_args)


def translating(url):
    url = make_url(url).set(drivername="postgresql+psycopg")
    return create_engine(url).execution_options(schema_translate_map={None: "app"})


IN_APP = [
    translating,
    lambda url: engine(url).execution_options(schema_translate_map={None: "app"}),
    lambda url: engine(url, server_settings={"search_path": '"$user", App, public'}),
    lambda url: engine(url, "psycopg", options="-c search_path=app"),
]


def sql(url, statement):
    with psycopg.connect(url) as connection:
        cursor = connection.execute(statement)
        return cursor.description and cursor.fetchall()


def ledgers(url):
    return {s for (s,) in sql(url, "SELECT schemaname FROM pg_tables WHERE tablename ~ '_meta$'")}


def refund(target, sent, **place):
    with Ledger(target, **place) as ledger:
        ledger.effect(lambda: sent.append(1), name="refund", intent="refund")()


@pytest.mark.parametrize(
    ("driver", "given", "carried"),
    [
        ("asyncpg", {"ssl": "verify-ca", "timeout": 2.5}, "sslmode=verify-ca&connect_timeout=3"),
        ("asyncpg", {"ssl": False, "statement_cache_size": 0}, "sslmode=disable"),
        ("asyncpg", {"direct_tls": True, "password": "p"}, "sslnegotiation=direct&password=p"),
        ("psycopg", {"sslcert": "/c.pem", "keepalives": True}, "sslcert=/c.pem&keepalives=1"),
    ],
)
def test_another_drivers_arguments_become_libpqs(driver, given, carried):
    found = locate(engine(NOWHERE, driver, **given))
    assert found.url.query == make_url(f"{NOWHERE}?{carried}").query
    assert str(found) == NOWHERE


def test_asyncpgs_ssl_true_checks_the_certificate_whatever_the_url_says():
    query = locate(engine(f"{NOWHERE}?ssl=prefer", ssl=True)).url.query
    assert (query["sslmode"], "sslrootcert" in query) == ("verify-full", True)


@pytest.mark.parametrize(
    ("make", "named"),
    [
        (lambda: engine(NOWHERE, ssl=ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)), "ssl .a SSLContext"),
        (lambda: engine(NOWHERE, password=lambda: "token"), "password .a function"),
        (lambda: engine(NOWHERE, servicefile="/etc/pg"), "servicefile"),
        (lambda: engine(NOWHERE, user="bob"), "has user"),
        (lambda: engine(NOWHERE, server_settings={"ROLE": "bob"}), "the setting role"),
        (lambda: engine(NOWHERE, "psycopg", options="--role=bob"), "the setting role"),
        (lambda: engine(NOWHERE, "psycopg", options="-e"), "options"),
        (lambda: "sqlite+libsql:///a.db", "libsql"),
        (lambda: "sqlite+aiolibsql://127.0.0.1/?authToken=hunter2", "aiolibsql"),
        (lambda: "libsql://127.0.0.1", "libsql"),
        (lambda: "sqlite+pysqlcipher://:hunter2@/a.db", "pysqlcipher"),
        (lambda: make_url("sqlite+pysqlcipher://:hunter2@/a.db"), "pysqlcipher"),
        (lambda: create_engine("sqlite:///a.db", module=sqlcipher()), "sqlcipher3"),
        (lambda: create_engine("sqlite:///file:a.db", connect_args={"uri": True}), "uri=True"),
        (
            lambda: create_engine("sqlite://").execution_options(schema_translate_map={None: "b"}),
            "schema_translate_map",
        ),
    ],
)
def test_what_cannot_be_honoured_is_refused_by_name(make, named):
    with pytest.raises(ConfigurationError, match=named) as caught:
        Ledger(make())
    assert "hunter2" not in str(caught.value)


def sqlcipher():
    import sqlite3

    return types.SimpleNamespace(**{**vars(sqlite3.dbapi2), "__name__": "sqlcipher3.dbapi2"})


def test_a_connect_listener_that_cannot_be_run_is_named(caplog):
    def choose_tenant(*_):
        raise AssertionError

    locate(theirs := engine(NOWHERE))
    assert caplog.text == ""
    event.listen(theirs.sync_engine, "connect", choose_tenant)
    locate(theirs)
    assert "choose_tenant" in caplog.text


def test_an_engine_with_arguments_is_still_the_ledger_that_its_url_names():
    by_engine, by_url = Ledger(engine(NOWHERE, ssl="require")), Ledger(NOWHERE)
    assert by_engine._store.database.is_same(by_url._store.database)


@pytest.mark.slow
@pytest.mark.parametrize("driver", ["asyncpg", "psycopg"])
def test_an_engine_that_checks_certificates_never_connects_without(postgres_url, driver):
    given = {"ssl" if driver == "asyncpg" else "sslmode": "verify-full"}
    with pytest.raises(DatabaseUnavailable, match=r"SSL|certificate"):
        refund(engine(postgres_url, driver, **given), [])


@pytest.mark.slow
def test_an_engines_server_settings_reach_the_server(postgres_url):
    settings = {"application_name": "shop", "shop.motto": r"a \ b -c work_mem=1"}
    query = text("SELECT current_setting('application_name'), current_setting('shop.motto')")
    with Ledger(engine(postgres_url, server_settings=settings)) as ledger:
        assert flow.run(ledger._store.read(lambda tx: tx.tuples(query))) == [(*settings.values(),)]


@pytest.mark.slow
@pytest.mark.parametrize("make", IN_APP)
def test_a_new_ledger_and_its_effects_tables_are_in_the_engines_schema(postgres_url, make):
    sql(postgres_url, "CREATE SCHEMA app; CREATE TABLE app.credits (cents int)")
    with Ledger(make(postgres_url)) as ledger, Ledger(postgres_url, schema="app") as by_name:
        assert ledger._store.database.is_same(by_name._store.database)

        @ledger.effect(intent="credit", transactional=True)
        def credit():
            current_effect().connection.execute(credits.insert().values(cents=5))

        credit()
        assert len(by_name.effects.list()) == 1
    assert ledgers(postgres_url) == {"app"}
    assert sql(postgres_url, "SELECT * FROM app.credits") == [(5,)]


@pytest.mark.slow
def test_a_ledger_from_before_the_engines_schema_was_honoured_is_kept(postgres_url, caplog):
    sent = []
    refund(postgres_url, sent)
    for make in IN_APP:
        refund(make(postgres_url), sent)
    assert (sent, ledgers(postgres_url)) == ([1], {"public"})
    assert "schema='public'" in caplog.text
    with Ledger(translating(postgres_url)) as ledger:
        assert ledger._store.database.is_same(Ledger(postgres_url)._store.database)

    with Ledger(postgres_url, schema="app") as empty:
        empty.runs.list()
    with pytest.raises(ConfigurationError, match="both that and 'public' hold a ledger"):
        refund(translating(postgres_url), sent)
    refund(translating(postgres_url), sent, schema="public")
    assert sent == [1]
