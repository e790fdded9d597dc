"""A transaction on PostgreSQL, and the statement with which every write starts."""

import functools
from collections.abc import Callable, Iterable, Mapping
from typing import Any, Self

from psycopg import errors, pq
from sqlalchemy import Connection, Table
from sqlalchemy.dialects.postgresql import psycopg as psycopg_dialect

from outlive.base.flow import call
from outlive.db.backend import Backend, check_build
from outlive.db.lock_order import Locking, LockOrder, locking
from outlive.db.pipeline import Pipeline
from outlive.db.query import IN_SCHEMA, POSTGRES_CLOCK, OnConflict, Query
from outlive.db.schema import BUILD
from outlive.db.tx import Row, Tx
from outlive.errors import DatabaseError, UsageError, WriteInDoubt


def _noting_commit(number: str, or_else: str) -> str:
    """Citus refuses a subquery in this statement."""
    return (
        f"INSERT INTO {IN_SCHEMA}outlive_commits AS noted "
        f"VALUES (%(writer)s, {number}, {POSTGRES_CLOCK}) "
        f"ON CONFLICT (writer) DO UPDATE SET at = excluded.at, number = CASE {or_else} END"
    )


# The row stays locked until a transaction in doubt has ended, so this waits for it. One that is
# still on its way to the server will find a higher number there, and fail at its start.
LAST_COMMIT = (
    _noting_commit(
        "%(number)s::bigint + 1",
        "WHEN noted.number = %(number)s::bigint THEN noted.number ELSE excluded.number",
    )
    + " RETURNING number"
)
_START = (
    _noting_commit("%(number)s::bigint", "WHEN noted.number < excluded.number THEN excluded.number")
    + " RETURNING at"
)
_META = f"SELECT oldest_build, encryption, handlers, large FROM {IN_SCHEMA}outlive_meta"
# It changes nothing, or fails. Then the server skips the statements that follow.
_UNLESS_PLAIN = (
    f"UPDATE {IN_SCHEMA}outlive_meta SET oldest_build = NULL "
    f"WHERE encryption IS NOT NULL OR handlers IS NOT NULL OR oldest_build > {BUILD} "
    "OR large IS DISTINCT FROM %(large)s::text"
)


def was_not_plain(error: Exception) -> bool:
    """Whether this is how `start_if_plain` fails."""
    return isinstance(error, errors.NotNullViolation) and error.diag.column_name == "oldest_build"


class PostgresTx(Tx):
    dialect = psycopg_dialect.dialect(paramstyle="pyformat")  # type: ignore[no-untyped-call]
    _cursor: Pipeline
    _failed: BaseException | None = None
    _order: LockOrder | None = None
    _has_caught_up = _is_start_unsent = False

    def place(self, backend: Backend, shard: int) -> Self:
        layout = backend.layout
        self._backend, self._layout = backend, layout
        self.shard, self.schema = shard, layout.schema_of(shard)
        self._cursor.use_schema(self.schema)
        return self

    def _started(self, now: float) -> None:
        self._now, self._is_start_unsent = self._now or now, False

    def _note(self, writer: str, number: int) -> None:
        def started() -> None:
            self._started(self._cursor.fetchall()[0][0])

        self._is_start_unsent = True
        self._cursor.queue(_START, {"writer": writer, "number": number}, started, False)

    def start(self, writer: str, number: int) -> None:
        """Note the write, and learn whether and how this process may write."""
        self._note(writer, number)
        [(oldest_build, keys_in_use, self.handlers, large)] = self._cursor.execute(_META).fetchall()
        self.large_record = self._backend.large_records[self.shard] = large
        check_build(oldest_build)
        self._cipher = self._keys.writer(keys_in_use)

    def start_if_plain(self, writer: str, number: int) -> None:
        """`start` without its round trip, if there is no key, no handler and no newer build."""
        self._note(writer, number)
        self.large_record = self._backend.large_records.get(self.shard)
        self._cursor.queue(_UNLESS_PLAIN, {"large": self.large_record})

    def keep_to(self, order: LockOrder) -> None:
        self._order = order
        order.begin(self._cursor)

    def _locking(self, query: Query) -> Locking | None:
        if query.locking is ...:
            sql = query.compiled(self.dialect).sql
            query.locking = locking(sql, *query.built(self.dialect))
        return query.locking  # type: ignore[no-any-return]

    def _bound(self, query: Query, params: dict[str, Any]) -> tuple[str, dict[str, Any]]:
        sql, params = super()._bound(query, params)
        if self._order and (what := self._locking(query)):
            sql = self._order.before(what, sql, params)
        return sql, params

    def many(self, query: Query, rows: Iterable[Mapping[str, Any]]) -> None:
        if self._order and (what := self._locking(query)):
            (sql, defaults), rows = query.compiled(self.dialect), list(rows)
            for row in rows:
                self._order.before(what, sql, {**defaults, **row})
        super().many(query, rows)

    def _named(self, query: Query, rows: list[tuple[Any, ...]]) -> list[Row]:
        named = super()._named(query, rows)
        if self._order and (what := self._locking(query)):
            self._order.found(what, named)
        return named

    def in_first_shard(self, query: Query) -> list[Row]:
        if not self.shard:
            return self.all(query)
        read = functools.partial(self._backend.read, lambda tx: tx.all(query), True)
        rows: list[Row] = self.outside(query, lambda: call(read))
        return rows

    def insert(self, table: Table, /, on_conflict: OnConflict = "fail", **values: Any) -> bool:
        # Nobody would find it there, and an effect that is not found is sent again.
        if (tenant := values.get("tenant")) and self._layout.shard_of(tenant) != self.shard:
            raise UsageError(
                f"A record of tenant {tenant!r} cannot be written with another tenant's, in a "
                "sharded ledger. Use ledger.scoped()."
            )
        return super().insert(table, on_conflict, **values)

    def await_results(self) -> None:
        while self._cursor.has_checks:
            self._cursor.flush()

    def check_before_commit(self) -> None:
        self.await_results()
        if self._failed is not None:  # even if the operation caught it
            raise self._failed
        status = self._cursor.status
        if status == pq.TransactionStatus.IDLE:
            raise WriteInDoubt("A statement ended the ledger's transaction, which may be stored.")
        if status != pq.TransactionStatus.INTRANS:
            raise DatabaseError("A statement failed and its error was ignored; nothing was stored.")

    def expect(self, check: Callable[[Row | None], object], query: Query, /, **params: Any) -> None:
        may_decrypt = self._keys.ring is not None and query.payloads(self.dialect).selected
        if may_decrypt or self._borrowed is not None or (self.large and self.large.reads_at_once):
            super().expect(check, query, **params)
            return

        def read() -> None:
            rows = self._named(query, self._cursor.fetchall())
            try:
                check(self._joined(query, rows, held_back=True)[0] if rows else None)
            except BaseException as error:
                self._failed = error
                raise

        self._cursor.queue(*self._bound(query, params), read)

    def settle(self) -> None:
        self._cursor.flush()

    def overhear(self, hear: Callable[[Row], object], query: Query, /, **params: Any) -> None:
        def read() -> None:
            for row in self._named(query, self._cursor.fetchall()):
                hear(row)

        self._cursor.queue(*self._bound(query, params), read, False)
        if self._borrowed is not None:
            self._cursor.flush()

    def _read_clock(self) -> float:
        if self._is_start_unsent or self._cursor.has_checks:
            self._cursor.flush()
        if self._now is not None:
            return self._now
        return self._ask_clock()

    def _ask_clock(self) -> float:
        return float(self._cursor.execute(f"SELECT {POSTGRES_CLOCK}").fetchall()[0][0])

    def catch_up(self) -> None:
        if not self._has_caught_up:
            self._now, self._has_caught_up = self._ask_clock(), True

    def lock(self, key: bytes, *, first: bool = False) -> None:
        number = int.from_bytes(key[:8], signed=True) ^ self.shard  # the locks are the server's
        if self._order is None:
            self._cursor.queue("SELECT pg_advisory_xact_lock(%(key)s::bigint)", {"key": number})
        else:
            self._order.named(number, first, self._fail)
        if self._borrowed is not None:
            self._cursor.flush()

    def _fail(self, error: Exception) -> None:
        self._failed = error
        raise error

    def sqlalchemy(self) -> Connection:
        self._cursor.flush()
        self._cursor.flush()  # what the first one's readers wrote
        return super().sqlalchemy()

    def _write_rows(self, sql: str, params: list[dict[str, Any]]) -> None:
        for row in params:
            self._cursor.queue(sql, row)
        if self._borrowed is not None:  # its statements must not overtake these
            self._cursor.flush()
