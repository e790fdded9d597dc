"""The method that all suites share.

- Contenders do the same work through the framework's public interface, from asyncio, with 1 KB of
  word-like text a message. They take turns in one process, and a figure is the median of its
  rounds. A row is against the stock backend that is fastest at that row.
- Every write is synced before it is acknowledged. The benchmark starts its own PostgreSQL with
  `fsync` and `synchronous_commit` on. No stock SQLite backend sets `synchronous`, so each has the
  build's default; the benchmark warns if that is not FULL. ADK's services and DBOS use the rollback
  journal, and the others WAL.
- Every read goes to the database.

The manual's figures are from ext4, each table from one run, with nothing else running unless its
suite says so. A disk that syncs more slowly favours whoever shares or saves syncs. Ratios vary most
where 32 write at once.
"""

import asyncio
import contextlib
import functools
import gc
import importlib
import itertools
import os
import random
import sqlite3
import statistics
import sys
import tempfile
import time
import warnings
from collections.abc import Awaitable, Callable, Iterator, Mapping
from typing import Any

from outlive import Ledger
from outlive_conformance import postgres

DATABASES = ("sqlite", "postgres")
OUTLIVE, BARE, IN_MEMORY = "Outlive", "bare driver", "in memory"

_numbers = itertools.count()


@functools.cache
def _corpus() -> str:
    pick = random.Random(0)
    words = ["".join(pick.choices("etaoinshrdlucmfwyp", k=pick.randint(2, 9))) for _ in range(3000)]
    return " ".join(pick.choices(words, k=400_000))


def text() -> str:
    """1 KB of words, new each time, and quick enough to make while the clock runs."""
    start = next(_numbers) * 1031 % (len(_corpus()) - 1024)
    return _corpus()[start : start + 1024]


def new_name() -> str:
    return f"n{next(_numbers)}"


class Clock:
    """A contender prepares, then does its `count` operations inside `with clock(count)`."""

    def __init__(self) -> None:
        self.seconds: list[float] = []

    @contextlib.contextmanager
    def __call__(self, count: int = 1) -> Iterator[None]:
        started = time.perf_counter()
        yield
        self.seconds.append((time.perf_counter() - started) / count)


Contender = Callable[[Clock], Awaitable[None]]


class Bench(contextlib.AsyncExitStack):
    """One suite on one kind of database. What it opens is closed when the suite ends."""

    def __init__(self, database: str, server: str, rounds: int, row: str) -> None:
        super().__init__()
        self.on_sqlite = database == "sqlite"
        self.rounds = rounds
        self._server, self._row = server, row.lower()

    def wants(self, *rows: str) -> bool:
        return any(self._row in row.lower() for row in rows)

    def empty(self) -> str:
        """A new database, on the same disk or server as the others: a path or a URL."""
        if self.on_sqlite:
            return f"{self.enter_context(tempfile.TemporaryDirectory())}/bench.db"
        return self.enter_context(postgres.scratch_database(self._server))

    def async_urls(self) -> dict[str, str]:
        """An empty database for each async driver that SQLAlchemy has for this kind."""
        if self.on_sqlite:
            return {"aiosqlite": f"sqlite+aiosqlite:///{self.empty()}"}
        drivers = ("asyncpg", "psycopg")
        return {driver: self.empty().replace(":", f"+{driver}:", 1) for driver in drivers}

    def ledger(self, database: str | None = None) -> Ledger:
        ledger = self.enter_context(Ledger(database or self.empty()))
        ledger.runs.list()  # creates the tables
        return ledger

    def connect(self, database: str) -> Any:
        """The driver's own connection, in autocommit mode."""
        if self.on_sqlite:
            connection: Any = sqlite3.connect(database, isolation_level=None)
        else:
            import psycopg

            connection = psycopg.connect(database, autocommit=True)
        return self.enter_context(contextlib.closing(connection))

    def meter(self, database: str) -> Callable[[], int]:
        """Gives the bytes by which tables and indexes have grown since this call."""
        connection = self.connect(database)
        query = (
            "SELECT page_count * page_size FROM pragma_page_count, pragma_page_size"
            if self.on_sqlite
            else "SELECT sum(pg_total_relation_size(relid))::bigint FROM pg_stat_user_tables"
        )
        before = connection.execute(query).fetchall()[0][0]
        return lambda: connection.execute(query).fetchall()[0][0] - before

    async def race(self, contenders: Mapping[str, Contender]) -> dict[str, float]:
        """Each one's median seconds. A first round warms up, and the order rotates."""
        gc.collect()
        gc.freeze()  # a full collection of the frameworks' modules would land on one contender
        clocks, names = {name: Clock() for name in contenders}, list(contenders)
        for round in range(self.rounds + 1):
            first = round % len(names)
            for name in names[first:] + names[:first]:
                await contenders[name](clocks[name] if round else Clock())
        return {name: statistics.median(clock.seconds) for name, clock in clocks.items()}

    async def compare(self, row: str, contenders: Mapping[str, Contender]) -> None:
        if self.wants(row):
            self.report(row, await self.race(contenders))

    def report(self, row: str, found: Mapping[str, float]) -> None:
        """Outlive against the best of the others."""
        best = min(found.keys() - {OUTLIVE, BARE, IN_MEMORY}, key=found.__getitem__)
        ratio = found[best] / found[OUTLIVE]
        line = f"{ratio:.2f}x"
        if BARE in found:
            line += f", {found[OUTLIVE] / found[BARE]:.1f} times the bare driver's time"
        self.say(row, line, found)

    @staticmethod
    def say(row: str, line: str, seconds: Mapping[str, float] | None = None) -> None:
        print(f"  {row}: {line}")
        if seconds:
            print("      " + "; ".join(f"{name} {s * 1e3:.3f} ms" for name, s in seconds.items()))
        sys.stdout.flush()


def each(work: Callable[..., Awaitable[None]], subjects: Mapping[str, Any]) -> dict[str, Contender]:
    """A contender for each subject, which does `work(subject, clock)`."""
    return {name: lambda clock, s=subject: work(s, clock) for name, subject in subjects.items()}


def check(holds: object, what: str) -> None:
    """A figure for work that was not done is worth nothing."""
    if not holds:
        raise RuntimeError(f"The benchmark expected {what}.")


def check_stock_sqlite_syncs() -> None:
    """No stock backend sets `synchronous`, so each has the default of this build of SQLite."""
    with (
        tempfile.TemporaryDirectory() as folder,
        contextlib.closing(sqlite3.connect(f"{folder}/probe.db")) as probe,
    ):
        for mode in ("DELETE", "WAL"):
            probe.executescript(f"PRAGMA journal_mode={mode}; CREATE TABLE in_{mode} (a)")
            if probe.execute("PRAGMA synchronous").fetchone()[0] < 2:
                print(f"This SQLite does not sync in {mode} mode, which favours stock backends.")


def run(suite: str, database: str, server: str, rounds: int, row: str) -> None:
    async def main() -> None:
        async with Bench(database, server, rounds, row) as bench:
            await module.measure(bench)

    warnings.simplefilter("ignore", UserWarning)  # ADK announces its experimental features
    module = importlib.import_module(suite)
    print(f"\n{suite} on {database} (load {os.getloadavg()[0]:.1f})", flush=True)
    asyncio.run(main())
