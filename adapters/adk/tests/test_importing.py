import asyncio
import contextlib
import multiprocessing
import os
import signal

import pytest
import sqlalchemy as sa
from google.adk.events import Event
from google.adk.sessions.database_session_service import DatabaseSessionService
from google.adk.sessions.schemas import v0
from google.adk.sessions.sqlite_session_service import SqliteSessionService

from outlive import Ledger
from outlive.history.sessions import adopting
from outlive.operating.importing import SourceError, import_threads
from outlive_adk import OutliveSessionService
from outlive_adk.importing import Importer
from outlive_conformance import postgres

pytestmark = pytest.mark.slow

ANN = {"app_name": "shop", "user_id": "ann"}
S1, S2 = ({**ANN, "session_id": name} for name in ("s1", "s2"))


def engine(url):
    return sa.create_engine(
        url.replace("postgresql:", "postgresql+psycopg:"), poolclass=sa.NullPool
    )


def contents(url):
    with engine(url).connect() as connection:
        found = sa.inspect(connection)
        return {
            table: (
                [index["name"] for index in found.get_indexes(table)],
                sorted(map(repr, connection.execute(sa.text(f"SELECT * FROM {table}")))),
            )
            for table in found.get_table_names()
        }


async def say(service, where, text, **state):
    session = await service.get_session(**where)
    await service.append_event(session, Event(author="user", message=text, state=state))


async def fill(stock):
    await stock.create_session(**S1, state={"first": 1})
    await stock.create_session(**S2)
    # Replaying s1 and then s2 would leave the older of these shared values.
    await say(stock, S2, "one", **{"user:tier": "silver", "app:rate": 1})
    await say(stock, S1, "two", n=2, **{"user:tier": "gold", "app:rate": 2})
    await say(stock, S1, "three 😀")


async def seen(service, where):
    return (await service.get_session(**where)).model_dump()


@pytest.fixture
async def stock(tmp_path):
    service = SqliteSessionService(str(tmp_path / "stock.db"))
    await fill(service)
    return service


@pytest.fixture
def source(stock, tmp_path):
    return str(tmp_path / "stock.db")


@pytest.mark.parametrize("kind", ["sqlite service", "sqlite", "postgres", "postgres, old schema"])
async def test_each_stock_store_is_copied_whole_and_left_as_it_was(kind, request, tmp_path):
    async with contextlib.AsyncExitStack() as stack:
        url = f"sqlite:///{tmp_path / 'stock.db'}"
        if kind.startswith("postgres"):
            server = request.getfixturevalue("postgres_server")
            url = stack.enter_context(postgres.scratch_database(server))
        if kind.endswith("old schema"):
            v0.Base.metadata.create_all(engine(url))
        if kind == "sqlite service":
            stock = SqliteSessionService(str(tmp_path / "stock.db"))
        else:
            driver = "+aiosqlite:" if kind == "sqlite" else "+asyncpg:"
            stock = await stack.enter_async_context(
                DatabaseSessionService(url.replace(":", driver, 1))
            )
        await fill(stock)
        padded = {**ANN, "session_id": " padded "}
        padded_id = (await stock.create_session(**padded)).id
        gone = {"app_name": "closed", "user_id": "bob", "session_id": "s"}
        await stock.create_session(**gone, state={"app:a": [1], "user:u": 2})
        await stock.delete_session(**gone)
        # As an older ADK left it: today's adds its indexes when it opens a database.
        with engine(url).begin() as connection:
            for index in sa.inspect(connection).get_indexes("events"):
                connection.execute(sa.text(f"DROP INDEX {index['name']}"))
        before = contents(url)

        ledger = stack.enter_context(Ledger(tmp_path / "outlive.db"))
        report = await import_threads(Importer, url, ledger)
        assert (report.total, report.copied, report.problems) == (7, 7, {})
        again = await import_threads(Importer, url, ledger)
        assert (again.copied, again.problems) == (0, {})
        assert contents(url) == before

        ours = OutliveSessionService(ledger)
        for where in S1, S2, padded:
            assert await seen(ours, where) == await seen(stock, where)
        assert (await ours.get_session(**padded)).id == padded_id
        assert (await ours.create_session(**gone)).state == {"app:a": [1], "user:u": 2}


async def test_a_second_import_catches_up_and_undoes_nothing(stock, source, ledger):
    ours = OutliveSessionService(ledger)
    await import_threads(Importer, source, ledger)
    await say(stock, S1, "later in the source", n=3, **{"app:rate": 3})
    await say(ours, S2, "later in the ledger", **{"user:tier": "platinum"})
    report = await import_threads(Importer, source, ledger)
    assert (report.copied, report.problems) == (2, {})
    s1 = await ours.get_session(**S1)
    assert s1.state == {"first": 1, "n": 3, "app:rate": 3, "user:tier": "platinum"}
    assert s1.events == (await stock.get_session(**S1)).events
    assert len((await ours.get_session(**S2)).events) == 2


async def test_what_changed_on_both_sides_is_reported_and_left(stock, source, ledger):
    ours = OutliveSessionService(ledger)
    await import_threads(Importer, source, ledger)
    await say(stock, S1, "theirs", **{"user:tier": "theirs"})
    await say(ours, S1, "ours", **{"user:tier": "ours"})
    before = await seen(ours, S1)
    report = await import_threads(Importer, source, ledger)
    assert set(report.problems) == {
        "session 's1' of user 'ann' in app 'shop'",
        "state of user 'ann' in app 'shop'",
    }
    assert await seen(ours, S1) == before


async def test_the_comparison_finds_what_was_not_copied(stock, source, sqlite_url):
    class Idle(Importer):
        async def copy(self, unit):
            return False

    with Ledger(sqlite_url) as ledger:
        assert len((await import_threads(Idle, source, ledger)).problems) == 4
        await import_threads(Importer, source, ledger)
        await say(stock, S1, "new", **{"app:rate": 9})
        await say(stock, S2, "theirs")
        await say(OutliveSessionService(ledger), S2, "ours")
        app, s1, s2 = (await import_threads(Idle, source, ledger)).problems.values()
    assert (app, s1) == ("The state differs in 'rate'.", "The ledger has 2 of its 3 events.")
    assert "is not the same" in s2


def test_an_import_killed_inside_a_session_is_finished_by_the_next(stock, source, url):
    def child():
        adopt_items = adopting.adopt_items

        def dying(tx, ref, *rest):
            copied = adopt_items(tx, ref, *rest)
            if ref.name == "s2":
                os.kill(os.getpid(), signal.SIGKILL)
            return copied

        adopting.adopt_items = dying
        asyncio.run(import_threads(Importer, source, Ledger(url)))

    async def finish(ledger):
        ours = OutliveSessionService(ledger)
        assert await ours.get_session(**S2) is None
        report = await import_threads(Importer, source, ledger)
        assert (report.copied, report.problems) == (1, {})
        for where in S1, S2:
            assert await seen(ours, where) == await seen(stock, where)

    process = multiprocessing.get_context("fork").Process(target=child)
    process.start()
    process.join()
    assert process.exitcode == -signal.SIGKILL
    with Ledger(url) as ledger:
        asyncio.run(finish(ledger))


async def test_a_database_that_is_not_adks_is_refused_and_gets_no_tables(postgres_url, sqlite_url):
    with Ledger(sqlite_url) as ledger, pytest.raises(SourceError, match="not an ADK session"):
        await import_threads(Importer, postgres_url, ledger)
    assert contents(postgres_url) == {}
