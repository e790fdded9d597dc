"""The OpenAI Agents SDK's sessions.

The stock ones are `SQLAlchemySession`, on aiosqlite, asyncpg and psycopg, `SQLiteSession` and
`AsyncSQLiteSession`. `SQLiteSession` appends faster than Outlive, which also takes a file lock
between processes and checks the schema's version.
"""

import asyncio
from collections.abc import Callable
from functools import partial
from typing import Any

from agents import Session, SQLiteSession
from agents.extensions.memory import AsyncSQLiteSession, SQLAlchemySession
from bare import Bare
from harness import BARE, OUTLIVE, Bench, Clock, check, each, new_name, text

from outlive_openai_agents import OutliveSession


def items(count: int) -> list[Any]:
    return [{"role": "user", "content": text()} for _ in range(count)]


async def add(session: Session, batch: list[Any]) -> None:
    for item in batch:
        await session.add_items([item])


async def append(at_once: int, count: int, sessions: list[Session], clock: Clock) -> None:
    work = [(session, items(count)) for session in sessions[1 : at_once + 1]]
    with clock(at_once * count):
        await asyncio.gather(*(add(*one) for one in work))


async def load(last: int | None, sessions: list[Session], clock: Clock) -> None:
    repeats = 200 if last else 40
    with clock(repeats):
        for _ in range(repeats):
            found = await sessions[0].get_items(last)
    check(len(found) == (last or 300), "every item")


async def measure(bench: Bench) -> None:
    makers: dict[str, Callable[[str], Any]] = {
        OUTLIVE: partial(OutliveSession, ledger=bench.ledger())
    }
    if bench.on_sqlite:
        for kind in (SQLiteSession, AsyncSQLiteSession):
            makers[kind.__name__] = partial(kind, db_path=bench.empty())
    for driver, url in bench.async_urls().items():
        first = SQLAlchemySession.from_url("", url=url, create_tables=True)
        bench.push_async_callback(first.engine.dispose)
        await first.get_items()
        makers[f"SQLAlchemySession on {driver}"] = partial(SQLAlchemySession, engine=first.engine)
    # Sessions are made beforehand, which spares the stock ones their cost of connecting.
    sessions = {name: [make(new_name()) for _ in range(33)] for name, make in makers.items()}
    for session in sessions.get("AsyncSQLiteSession", ()):
        bench.push_async_callback(session.close)
    for long, *_ in sessions.values():
        await add(long, items(300))
    bare = Bare(bench)
    for row, work, floor in [
        ("append an item", partial(append, 1, 100), bare.commits()),
        ("32 sessions appending at once", partial(append, 32, 6), bare.grouped(32)),
        ("load 300 items", partial(load, None), bare.load(300)),
        ("load the last 20", partial(load, 20), bare.load(20)),
    ]:
        await bench.compare(row, each(work, sessions) | {BARE: floor})
