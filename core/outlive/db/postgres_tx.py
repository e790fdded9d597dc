"""A transaction on PostgreSQL, and the statement with which every write starts."""

import functools
from collections.abc import Callable, Collection, Hashable, Iterable, Mapping
from typing import Any, Self

from psycopg import errors, pq
from sqlalchemy import Connection, Table
from sqlalchemy.dialects.postgresql import psycopg as psycopg_dialect

from outlive.base.flow import call
from outlive.db.backend import Backend, check_build
from outlive.db.guessing import CLOCK_CHECK, Guesses, Misjudged, checking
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


def _compared(
    row: Row, query: Query, ignoring: Collection[str]
) -> list[tuple[str, bool | None, Any]]:
    """Each column, how `checking` is to test it, and with what."""
    return [
        (name, None, None)
        if value is None
        else (name, *((False, None) if at in query.positions else (True, value)))
        for at, (name, value) in enumerate(zip(row._fields, row, strict=True))
        if name not in ignoring
    ]


class PostgresTx(Tx):
    dialect = psycopg_dialect.dialect(paramstyle="pyformat")  # type: ignore[no-untyped-call]
    _cursor: Pipeline
    _failed: BaseException | None = None
    _order: LockOrder | None = None
    _guesses: Guesses | None = None
    _has_caught_up = _is_start_unsent = False

    def place(self, backend: Backend, shard: int) -> Self:
        layout = backend.layout
        self._backend, self._layout = backend, layout
        self.shard, self.schema = shard, layout.schema_of(shard)
        self._cursor.use_schema(self.schema)
        return self

    def _note(self, writer: str, number: int, guesses: Guesses) -> None:
        def started() -> None:
            [(now,)], self._is_start_unsent = self._cursor.fetchall(), False
            guesses.experience.clock.note(self._cursor.sent_at, now)
            self._now = self._now or now

        guesses.begin()
        self._is_start_unsent = True
        self._cursor.queue(_START, {"writer": writer, "number": number}, started, False)

    def start(self, writer: str, number: int, guesses: Guesses) -> None:
        """Note the write, and learn whether and how this process may write."""
        self._note(writer, number, guesses)
        [(oldest_build, keys_in_use, self.handlers, large)] = self._cursor.execute(_META).fetchall()
        self.large_record = self._backend.large_records[self.shard] = large
        check_build(oldest_build)
        self._cipher = self._keys.writer(keys_in_use)
        self._guesses = guesses

    def start_if_plain(self, writer: str, number: int, guesses: Guesses) -> None:
        """`start` without its round trip, if there is no key, no handler and no newer build."""
        self._note(writer, number, guesses)
        self._guesses = guesses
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
                self._order.before(what, sql, defaults | dict(row))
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
        if self._guesses and self._guesses.is_insert_of_one(table, values):
            on_conflict, self._guesses.made_after = "fail", self._cursor.sent_at
        return super().insert(table, on_conflict, **values)

    def await_results(self) -> None:
        while self._cursor.has_checks:
            self._cursor.flush()

    def check_before_commit(self) -> None:
        """If nothing was sent yet, the whole transaction goes with its commit."""
        self._require_inserts()
        self.await_results()
        if self._failed is not None:  # even if the operation caught it
            raise self._failed
        if self._is_start_unsent and self._cursor.status == pq.TransactionStatus.IDLE:
            if not self._cursor.has_news:
                return
            self._cursor.flush()  # on a connection that is already lost, it need not be in doubt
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

    def overhear(
        self, hear: Callable[[Row | None], object], query: Query, /, **params: Any
    ) -> None:
        def read() -> None:
            rows = self._named(query, self._cursor.fetchall())
            hear(rows[0] if rows else None)

        self._cursor.queue(*self._bound(query, params), read, False)
        if self._borrowed is not None:
            self._cursor.flush()

    def may_guess(self, about: Hashable) -> bool:
        return self._borrowed is None and self._guesses is not None and self._guesses.allow(about)

    def guess_now(self) -> None:
        if self._now is None and self._guesses and self.may_guess(CLOCK_CHECK):
            self._now = self._guesses.experience.clock.guess()
            if self._now is not None:
                self._check(CLOCK_CHECK, CLOCK_CHECK, {"now": self._now})

    def _check(self, about: Hashable, sql: str, params: dict[str, Any]) -> None:
        assert self._guesses is not None
        self._guesses.made_after = self._cursor.sent_at
        self._cursor.queue(sql, {**params, "guess": self._guesses.number(about)})

    def guess_first(
        self, guess: Row | None, query: Query, ignoring: Collection[str] = (), /, **params: Any
    ) -> Callable[[], Row]:
        about = query, guess is None
        if not self.may_guess(about):
            return self._instead_of(about, guess, ignoring, query, params)
        sql, params = self._bound(query, params)
        columns = None
        if guess is not None:
            compared = _compared(guess, query, ignoring)
            columns = tuple((name, how) for name, how, _ in compared)
            params.update((f"is_{name}", value) for name, how, value in compared if how)
        self._check(about, checking(sql, columns), params)
        return lambda: guess

    def _instead_of(
        self,
        about: Hashable,
        guess: Row | None,
        ignoring: Collection[str],
        query: Query,
        params: dict[str, Any],
    ) -> Callable[[], Row]:
        """Where guesses would go on being wrong, none is made again."""
        read = self.first_soon(query, **params)

        def result() -> Row:
            ours, theirs = (row and _compared(row, query, ignoring) for row in (guess, read()))
            if self._guesses and ours != theirs:
                self._guesses.experience.distrust(about)
            return read()

        return result

    def guess_unchanged(self, query: Query, /, **params: Any) -> Callable[[], Row]:
        if self._guesses is None:
            return self.first_soon(query, **params)
        experience, key = self._guesses.experience, (query, *params.values())
        last = experience.results.get(key, ...)
        if last is not ... and self.may_guess((query, last is None)):
            return self.guess_first(last, query, **params)
        read = self.first_soon(query, **params)

        def result() -> Row:
            row = read()
            if last is not ... and last != row:
                experience.distrust((query, last is None))
            # A payload is not compared, and may be a secret.
            experience.remember(key, ... if row and query.positions else row)
            return row

        return result

    def guess_free(self, table: Table, /, *, lock: bool = False, **unique: Any) -> Row:
        if self._guesses and self.may_guess(table):
            self._guesses.take_as_free(table, unique)
            return None
        if (row := self.get(table, lock=lock, **unique)) and self._guesses:
            self._guesses.experience.distrust(table)
        return row

    def guess_any(self, query: Query, /, **params: Any) -> bool:
        if not (self._guesses and self.may_guess(query)):
            return False
        sql, params = self._bound(query, params)
        self._cursor.queue(checking(sql, ()), {**params, "guess": self._guesses.number(query)})
        return True

    def _require_inserts(self) -> None:
        if self._guesses and self._guesses.to_insert:
            raise Misjudged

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
        self._insert_drafts()
        self._require_inserts()
        self._cursor.flush()
        self._cursor.flush()  # what the first one's readers wrote
        if self._guesses:  # they were right, whatever the borrower's statements come to
            self._guesses.begin()
        return super().sqlalchemy()

    def _write_rows(self, sql: str, params: list[dict[str, Any]]) -> None:
        self._cursor.executemany(sql, params)
        if self._borrowed is not None:  # its statements must not overtake these
            self._cursor.flush()
