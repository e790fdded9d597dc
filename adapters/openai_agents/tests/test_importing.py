import asyncio
import math
import multiprocessing
import os
import signal
import tempfile
from contextlib import closing

import pytest
from agents import SQLiteSession
from agents.extensions.memory import AdvancedSQLiteSession, SQLAlchemySession

from outlive import Ledger
from outlive.base.flow import call, run
from outlive.history import transcripts
from outlive.operating.importing import SourceError, find_importer, import_threads
from outlive_openai_agents import OutliveSession
from outlive_openai_agents.importing import Importer

pytestmark = pytest.mark.slow


def say(*texts):
    return [{"role": "user", "content": text} for text in texts]


SESSIONS = {"a": say("1", "2"), "b": [*say("\0\ud800🙂"), {"nan": math.nan}], "c": say("3")}


def move_in(source, ledger, **options):
    return import_threads(find_importer("openai-agents"), source, ledger, options=options)


async def fill(path, sessions, **tables):
    for name, items in sessions.items():
        with closing(SQLiteSession(name, path, **tables)) as session:
            await session.add_items(items)


async def stored(ledger):
    return repr({name: await OutliveSession(name, ledger).get_items() for name in SESSIONS})


@pytest.fixture
def path(tmp_path):
    return tmp_path / "stock.db"


async def test_sessions_are_copied_once_and_the_source_file_is_left_as_it_is(path, ledger):
    await fill(path, SESSIONS)
    before = path.read_bytes()
    for copied in (3, 0):
        report = await move_in(path, ledger)
        assert (report.total, report.copied, report.problems) == (3, copied, {})
        assert await stored(ledger) == repr(SESSIONS)
    assert path.read_bytes() == before


@pytest.mark.parametrize("driver", ["sqlite+aiosqlite", "postgresql+asyncpg"])
async def test_a_sqlalchemy_session_with_its_own_table_names_is_copied(request, path, driver):
    tables = {"sessions_table": "chats", "messages_table": "lines"}
    source = f"{driver}:///{path}"
    if driver.startswith("postgresql"):
        source = request.getfixturevalue("postgres_url").replace("postgresql", driver, 1)
    engine = SQLAlchemySession.from_url("", url=source).engine
    stock = {n: SQLAlchemySession(n, engine=engine, create_tables=True, **tables) for n in SESSIONS}
    try:
        for name, session in stock.items():
            await session.add_items(SESSIONS[name])
        with Ledger(":memory:") as ledger:
            with pytest.raises(SourceError, match="no table 'agent_sessions'"):
                await move_in(source, ledger)
            assert (await move_in(source, ledger, **tables)).problems == {}
            assert await stored(ledger) == repr(SESSIONS)
        assert repr({n: await session.get_items() for n, session in stock.items()}) == repr(
            SESSIONS
        )
    finally:
        await engine.dispose()


def test_an_import_that_is_killed_is_finished_by_the_next(path, url, tmp_path):
    asyncio.run(fill(path, SESSIONS))

    def die_in_the_second_session():
        append = transcripts.append

        def fatal(tx, ref, payloads):
            append(tx, ref, payloads)
            if ref.name == "b":
                os.kill(os.getpid(), signal.SIGKILL)

        transcripts.append, tempfile.tempdir = fatal, str(tmp_path)
        asyncio.run(move_in(path, Ledger(url)))

    child = multiprocessing.get_context("fork").Process(target=die_in_the_second_session)
    child.start()
    child.join()
    assert child.exitcode == -signal.SIGKILL
    with Ledger(url) as ledger:
        report = asyncio.run(move_in(path, ledger))
        assert (report.copied, report.problems) == (2, {})
        assert asyncio.run(stored(ledger)) == repr(SESSIONS)


async def test_a_later_import_adds_what_is_new_and_overwrites_nothing(path, ledger):
    names = ["source-grew", "ledger-grew", "both-grew", "cleared"]
    await fill(path, dict.fromkeys(names, say("1")))
    await move_in(path, ledger)
    await fill(path, dict.fromkeys(["source-grew", "both-grew"], say("theirs")))
    for name in ("ledger-grew", "both-grew"):
        await OutliveSession(name, ledger).add_items(say("ours"))
    await OutliveSession("cleared", ledger).clear_session()

    report = await move_in(path, ledger)
    assert report.problems.keys() == {"both-grew", "cleared"}
    assert "item 2 differs" in report.problems["both-grew"]
    assert [await OutliveSession(name, ledger).get_items() for name in names] == [
        say("1", "theirs"),
        say("1", "ours"),
        say("1", "ours"),
        [],
    ]


async def test_the_comparison_notices_what_was_written_during_the_import(path):
    await fill(path, SESSIONS)

    def progress(phase, done, total):
        if (phase, done) == ("copy", total):
            run(call(lambda: fill(path, {"c": say("late")})))

    with Ledger(":memory:") as ledger:
        report = await import_threads(Importer, path, ledger, progress=progress)
    assert report.problems == {"c": "the ledger has 1 of its 2 items"}


async def test_a_session_with_branches_is_reported_and_not_flattened(path):
    for name in ("plain", "branched"):
        session = AdvancedSQLiteSession(session_id=name, db_path=path, create_tables=True)
        with closing(session):
            await session.add_items(say("1", "2"))
            if name == "branched":
                await session.create_branch_from_turn(2)
                await session.add_items(say("other"))
    with Ledger(":memory:") as ledger:
        report = await move_in(path, ledger)
        assert (report.copied, list(report.problems)) == (1, ["branched"])
        assert await OutliveSession("branched", ledger).get_items() == []
