"""ADK's session services.

The stock ones are `DatabaseSessionService`, on aiosqlite, asyncpg and psycopg, and
`SqliteSessionService`. Every fourth event changes state.
"""

import asyncio
from functools import partial

from bare import Bare
from google.adk.events import Event
from google.adk.sessions import BaseSessionService, Session
from google.adk.sessions.base_session_service import GetSessionConfig
from google.adk.sessions.database_session_service import DatabaseSessionService
from google.adk.sessions.sqlite_session_service import SqliteSessionService
from harness import BARE, OUTLIVE, Bench, Clock, check, each, text

from outlive_adk import OutliveSessionService

WHOSE = {"app_name": "app", "user_id": "ann"}


def events(count: int) -> list[Event]:
    return [
        Event(author="user", invocation_id="i", message=text(), state={} if n % 4 else {"n": n})
        for n in range(count)
    ]


async def add(service: BaseSessionService, session: Session, batch: list[Event]) -> None:
    for event in batch:
        await service.append_event(session, event)


async def append(sessions: int, count: int, service: BaseSessionService, clock: Clock) -> None:
    work = [(await service.create_session(**WHOSE), events(count)) for _ in range(sessions)]
    with clock(sessions * count):
        await asyncio.gather(*(add(service, *one) for one in work))


async def load(last: int | None, service: BaseSessionService, clock: Clock) -> None:
    config = last and GetSessionConfig(num_recent_events=last)
    repeats = 50 if last else 10
    with clock(repeats):
        for _ in range(repeats):
            session = await service.get_session(**WHOSE, session_id="long", config=config)
    check(len(session.events) == (last or 300), "every event")


async def measure(bench: Bench) -> None:
    services: dict[str, BaseSessionService] = {OUTLIVE: OutliveSessionService(bench.ledger())}
    if bench.on_sqlite:
        services["SqliteSessionService"] = SqliteSessionService(bench.empty())
    for driver, url in bench.async_urls().items():
        service = await bench.enter_async_context(DatabaseSessionService(url))
        services[f"DatabaseSessionService on {driver}"] = service
    for service in services.values():
        await add(service, await service.create_session(**WHOSE, session_id="long"), events(300))
    bare = Bare(bench)
    for row, work, floor in [
        ("append an event", partial(append, 1, 60), bare.commits()),
        ("32 sessions appending at once", partial(append, 32, 4), bare.grouped(32)),
        ("load 300 events", partial(load, None), bare.load(300)),
        ("load the last 20", partial(load, 20), bare.load(20)),
    ]:
        await bench.compare(row, each(work, services) | {BARE: floor})
