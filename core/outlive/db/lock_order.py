"""The one order in which writes wait for locks on PostgreSQL, so that none waits in a circle.

1. The lock on a new run's id: `tx.lock(..., first=True)`.
2. Rows of the `_TABLES`, table by table, and by `key` within one.
3. Other named locks, by their number.
4. Rows of other tables, which belong to something above.

An operation cannot always keep to that: a verdict learns from its effect which runs to wake. So
it asks for locks as it comes to them. One that it asks for out of order is only tried. If another
write has it, this one rolls back, and its next try begins by waiting, in order, for all that it
has asked for.
"""

import re
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

from psycopg import errors

from outlive.db.pipeline import Pipeline
from outlive.db.query import IN_SCHEMA

_TABLES = {1: "outlive_turns", 2: "outlive_runs", 3: "outlive_effects", 4: "outlive_threads"}
_FIRST, _NAMED, _OTHER = 0, 5, 6
_RANKS = {name: rank for rank, name in _TABLES.items()}
_ANY_KEY = b"\xff" * 64
_FREE_TRIES = 8
_LOCKS = re.compile(r"\b(UPDATE|DELETE)\b")

_Lock = tuple[int, Any]
"""A rank, and a row's key or a named lock's number."""


class Locking(NamedTuple):
    """What a statement locks."""

    rank: int
    key: str | None = None
    """The parameter with the row's key. Without one, only its result tells which rows it took."""
    selects: bool = False
    skips: bool = False
    """It passes over rows that are locked, and so never waits."""
    is_single: bool = False
    is_new: bool = False
    """It inserts a row that nobody else can have."""


def locking(sql: str, statement: Any, names: dict[str, str]) -> Locking | None:
    """`names` are those that its parameters have in `sql`."""
    inserts, selects = getattr(statement, "is_insert", False), statement.is_select
    if not (inserts or _LOCKS.search(sql)):
        return None
    table = statement.get_final_froms()[0] if selects else getattr(statement, "table", None)
    if (rank := _RANKS.get(getattr(table, "name", ""))) is None:
        return Locking(_OTHER) if _LOCKS.search(sql) else None
    if inserts:
        key = "key" if "%(key)s" in sql else None
        return Locking(rank, key, is_new="ON CONFLICT" not in sql)
    where = statement.whereclause
    given = {
        term.left: names[term.right.key]
        for term in getattr(where, "clauses", [where])
        if getattr(getattr(term, "operator", None), "__name__", "") == "eq"
        and getattr(term.right, "key", None) in names
    }
    key = next((name for column, name in given.items() if column.key == "key"), None)
    is_single = any(getattr(column, "unique", False) for column in given)
    return Locking(rank, key, selects, "SKIP LOCKED" in sql, is_single)


class LockOrder:
    """The locks of one write, through all its tries."""

    def __init__(self) -> None:
        self._asked: set[_Lock] = set()
        self._searches: list[tuple[int, str, dict[str, Any]]] = []
        self._was_out_of_order = False
        self._times_yielded = 0

    def has_yielded(self, error: errors.LockNotAvailable) -> bool:
        """Whether it gave way without waiting. That is no failure, however short its timeout."""
        has_waited = error.diag.source_function == "ProcessInterrupts"  # for `lock_timeout`
        self._times_yielded += 1
        return not has_waited and self._times_yielded <= _FREE_TRIES

    def begin(self, cursor: Pipeline) -> None:
        self._cursor = cursor
        self._held: set[_Lock] = set()
        self._last: _Lock = (-1, 0)
        if not self._was_out_of_order:
            return
        while self._searches:
            rank, sql, params = self._searches[-1]
            found = cursor.execute(f"SELECT key FROM ({sql}) AS found", params).fetchall()
            self._asked.update((rank, key) for (key,) in found)
            self._searches.pop()
        for lock in sorted(self._asked):
            self._take(lock)
            self._queue(lock)

    def before(self, what: Locking, sql: str, params: dict[str, Any]) -> str:
        """Note a statement that is about to be sent, and return it as it must be sent."""
        if what.key is None:
            return self._before_search(what, sql, params)
        lock = what.rank, params[what.key]
        if lock[1] is None:
            return sql
        if what.is_new:
            self._held.add(lock)
        elif what.skips:
            self._last = max(self._last, lock)
        elif what.selects:
            # Also if it was asked for before: the row may not have been there then.
            return sql if self._take(lock) else f"{sql} NOWAIT"
        elif lock not in self._held and not self._take(lock):
            self._queue(lock, " NOWAIT")  # which a write itself cannot say
        return sql

    def _before_search(self, what: Locking, sql: str, params: dict[str, Any]) -> str:
        if not what.selects or what.rank == _OTHER:
            self._last = max(self._last, (what.rank, _ANY_KEY))
            return sql
        if what.skips:
            return sql
        self._searches.append((what.rank, sql.removesuffix(" FOR UPDATE"), params))
        if what.is_single and self._last[0] < what.rank:
            return sql
        self._was_out_of_order = True
        return f"{sql} NOWAIT"

    def found(self, what: Locking, rows: Iterable[Any]) -> None:
        if what.selects and what.rank != _OTHER and (what.key is None or what.skips):
            for row in rows:
                lock = what.rank, getattr(row, "key", _ANY_KEY)
                self._held.add(lock)
                self._last = max(self._last, lock)

    def named(self, number: int, first: bool, fail: Callable[[Exception], None]) -> None:
        lock = _FIRST if first else _NAMED, number
        if lock in self._held:
            return
        if self._take(lock):
            self._queue(lock)
            return

        def check() -> None:
            if not self._cursor.fetchall()[0][0]:
                fail(errors.LockNotAvailable("Another write holds a lock that this one needs."))

        sql = "SELECT pg_try_advisory_xact_lock(%(key)s::bigint)"
        self._cursor.queue(sql, {"key": number}, check)

    def _take(self, lock: _Lock) -> bool:
        """Whether it may be waited for."""
        self._asked.add(lock)
        self._held.add(lock)
        if lock < self._last:
            self._was_out_of_order = True
            return False
        self._last = lock
        return True

    def _queue(self, lock: _Lock, how: str = "") -> None:
        rank, key = lock
        if rank in _TABLES:
            sql = f"SELECT 1 FROM {IN_SCHEMA}{_TABLES[rank]} WHERE key = %(key)s FOR UPDATE{how}"
        else:
            sql = "SELECT pg_advisory_xact_lock(%(key)s::bigint)"
        self._cursor.queue(sql, {"key": key})
