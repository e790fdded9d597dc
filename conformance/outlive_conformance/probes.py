"""Crash points around commits, put into a child's database drivers. Outlive knows nothing of it."""

import functools
import importlib
import re
import sqlite3
import sys
from collections.abc import Callable
from typing import Any, TypeAlias

from outlive.db.query import IN_SCHEMA

Report: TypeAlias = Callable[[str, list[str]], object]

_WRITE = re.compile(
    r'\b(INSERT|REPLACE|UPDATE|DELETE)(?: OR \w+)?(?: INTO| FROM)?\s+"?(?!SET\b|SKIP\b|OF\b)(\w+)'
)
_COMMIT = re.compile(r"(^|;)\s*COMMIT\s*;?\s*$")
# Renewals come by the clock. Counting them would give the same point a new number in every run.
_RENEWAL = re.compile(r"UPDATE outlive_\w+ SET due_at=([^,]*? WHERE \S+ IN |.* AND \S+due_at < )")
_NOT_RECORDS = ("outlive_commits", "outlive_shards")


@functools.lru_cache(maxsize=1024)
def _writes_of(statement: str) -> list[str]:
    statement = statement.replace(IN_SCHEMA, "")
    if _RENEWAL.match(statement) or "SET oldest_build = NULL" in statement:  # a check, no write
        return []
    found = _WRITE.findall(statement)
    return [f"{verb.lower()} {table}" for verb, table in found if table not in _NOT_RECORDS]


def install(report: Report) -> None:
    """Call `report("before" or "after", writes)` around each commit that wrote something."""

    def watch(connection: Any, statement: Any, run: Callable[[], Any]) -> Any:
        text = statement if isinstance(statement, str) else ""
        writes = vars(connection).setdefault("probed_writes", [])
        if text.startswith("BEGIN"):
            writes.clear()
        writes += _writes_of(text)
        if not writes or not _COMMIT.search(text):
            return run()
        committing, writes[:] = list(writes), []
        report("before", committing)
        result = run()
        report("after", committing)
        return result

    def probed(method: Callable[..., Any]) -> Any:
        def execute(cursor: Any, statement: Any, *args: Any, **kwargs: Any) -> Any:
            run = functools.partial(method, cursor, statement, *args, **kwargs)
            return watch(cursor.connection, statement, run)

        return execute

    class Cursor(sqlite3.Cursor):
        execute = probed(sqlite3.Cursor.execute)
        executemany = probed(sqlite3.Cursor.executemany)

    class Connection(sqlite3.Connection):
        def cursor(self, factory: Any = Cursor) -> Any:
            return super().cursor(factory)

        def execute(self, *args: Any) -> Any:
            return self.cursor().execute(*args)

        def executemany(self, *args: Any) -> Any:
            return self.cursor().executemany(*args)

        def commit(self) -> None:
            watch(self, "COMMIT", super().commit)

    for module in (sqlite3, sqlite3.dbapi2):
        vars(module)["connect"] = functools.partial(module.connect, factory=Connection)
    if psycopg := sys.modules.get("psycopg"):
        psycopg.Cursor.execute = probed(psycopg.Cursor.execute)
        psycopg.Cursor.executemany = probed(psycopg.Cursor.executemany)
        commit = psycopg.Connection.commit
        psycopg.Connection.commit = lambda self: watch(self, "COMMIT", lambda: commit(self))

        # Outlive's own statements pass psycopg's cursors by. All are queued, and a commit is sent.
        pipeline = importlib.import_module("outlive.db.pipeline").Pipeline
        queue, send = pipeline.queue, pipeline.execute

        def queued(self: Any, sql: str, *args: Any) -> None:
            if not _COMMIT.search(sql):
                watch(self._connection, sql, lambda: None)
            queue(self, sql, *args)

        def sent(self: Any, sql: str, *args: Any) -> Any:
            run = functools.partial(send, self, sql, *args)
            if not _COMMIT.search(sql):
                return run()
            # What would go with the commit may be refused, and then there is no such point.
            self.flush()
            return watch(self._connection, sql, run)

        pipeline.queue, pipeline.execute = queued, sent
