"""A transaction on PostgreSQL, and the statement with which every write starts."""

from collections.abc import Callable
from typing import Any

from psycopg import errors, pq
from sqlalchemy import Connection
from sqlalchemy.dialects.postgresql import psycopg as psycopg_dialect

from outlive.db.backend import check_build
from outlive.db.pipeline import Pipeline
from outlive.db.query import POSTGRES_CLOCK, Query
from outlive.db.schema import BUILD, commits
from outlive.db.tx import Row, Tx
from outlive.errors import DatabaseError, WriteInDoubt


def _noting_commit(number: str) -> str:
    return (
        f"INSERT INTO outlive_commits VALUES (%(writer)s, {number}, {POSTGRES_CLOCK}) "
        "ON CONFLICT (writer) DO UPDATE SET at = excluded.at"
    )


# The row stays locked until a transaction in doubt has ended, so this waits for it.
LAST_COMMIT = f"{_noting_commit('0')} RETURNING number"
_START = (
    f"{_noting_commit('%(number)s::bigint')}, number = excluded.number "
    "RETURNING at, (SELECT oldest_build FROM outlive_meta), (SELECT encryption FROM outlive_meta), "
    "(SELECT handlers FROM outlive_meta)"
)
# Otherwise the number is NULL, which fails, and the server skips the statements that follow.
_IF_PLAIN = (
    "(SELECT %(number)s::bigint FROM outlive_meta "
    f"WHERE encryption IS NULL AND handlers IS NULL AND oldest_build <= {BUILD})"
)
_START_IF_PLAIN = f"{_noting_commit(_IF_PLAIN)}, number = excluded.number RETURNING at"


def was_not_plain(error: Exception) -> bool:
    """Whether this is how `start_if_plain` fails."""
    return isinstance(error, errors.NotNullViolation) and error.diag.table_name == commits.name


class PostgresTx(Tx):
    dialect = psycopg_dialect.dialect(paramstyle="pyformat")  # type: ignore[no-untyped-call]
    _cursor: Pipeline
    _failed: BaseException | None = None

    def start(self, writer: str, number: int) -> None:
        """Note the write, and learn whether and how this process may write."""
        self._cursor.execute(_START, {"writer": writer, "number": number})
        [(self._now, oldest_build, keys_in_use, self.handlers)] = self._cursor.fetchall()
        check_build(oldest_build)
        self._cipher = self._keys.writer(keys_in_use)

    def start_if_plain(self, writer: str, number: int) -> None:
        """`start` without its round trip, if there is no key, no handler and no newer build."""

        def started() -> None:
            [(self._now,)] = self._cursor.fetchall()

        self._cursor.queue(_START_IF_PLAIN, {"writer": writer, "number": number}, started)

    def check_before_commit(self) -> None:
        """The start is among the statements waited for: a lost commit is read back from its row."""
        while self._cursor.has_readers:
            self._cursor.flush()
        if self._failed is not None:  # even if the operation caught it
            raise self._failed
        status = self._cursor.status
        if status == pq.TransactionStatus.IDLE:
            raise WriteInDoubt("A statement ended the ledger's transaction, which may be stored.")
        if status != pq.TransactionStatus.INTRANS:
            raise DatabaseError("A statement failed and its error was ignored; nothing was stored.")

    def expect(self, check: Callable[[Row | None], object], query: Query, /, **params: Any) -> None:
        may_decrypt = self._keys.ring is not None and query.payloads(self.dialect).selected
        if may_decrypt or self._borrowed is not None:
            super().expect(check, query, **params)
            return

        def read() -> None:
            rows = self._named(query, self._cursor.fetchall())
            try:
                check(rows[0] if rows else None)
            except BaseException as error:
                self._failed = error
                raise

        self._cursor.queue(*self._bound(query, params), read)

    def _settle(self) -> None:
        self._cursor.flush()

    def _read_clock(self) -> float:
        if self._cursor.has_readers:
            self._cursor.flush()
        if self._now is not None:
            return self._now
        return float(self._cursor.execute(f"SELECT {POSTGRES_CLOCK}").fetchall()[0][0])

    def lock(self, key: bytes) -> None:
        number = int.from_bytes(key[:8], signed=True)
        self._write_rows("SELECT pg_advisory_xact_lock(%(key)s::bigint)", [{"key": number}])

    def sqlalchemy(self) -> Connection:
        self._cursor.flush()
        self._cursor.flush()  # what the first one's readers wrote
        return super().sqlalchemy()

    def _write_rows(self, sql: str, params: list[dict[str, Any]]) -> None:
        self._cursor.executemany(sql, params)
        if self._borrowed is not None:  # its statements must not overtake these
            self._cursor.flush()
