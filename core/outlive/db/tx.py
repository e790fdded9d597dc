"""A transaction, as the operations see it."""

import functools
import itertools
from collections.abc import Callable, Collection, Hashable, Iterable, Mapping
from types import MappingProxyType
from typing import Any, Protocol, TypeAlias, TypeVar

from sqlalchemy import ClauseElement, Connection, Engine, Table, select
from sqlalchemy.engine import Dialect
from sqlalchemy.pool import PoolProxiedConnection

from outlive.base.flow import Flow
from outlive.db import envelope, payloads
from outlive.db.cipher import Cipher, Coverage, Encryption
from outlive.db.query import (
    OnConflict,
    Query,
    deleting,
    inserting,
    row_type,
    selecting,
    selecting_keys,
    updating,
    where_params,
)
from outlive.db.schema import meta
from outlive.errors import UsageError

T = TypeVar("T")

Row: TypeAlias = Any
"""A named tuple with a field for each selected column."""

_FRAME = envelope.FRAME[0]
_NO_KEYS = Encryption()
_COVERAGE = Query(select(meta.c.coverage))


class Detour(BaseException):
    """Ends a try of an operation. See `Tx.outside`."""

    def __init__(self, key: Hashable, fetch: Callable[[], Flow[Any]]) -> None:
        self.key, self.fetch = key, fetch


class Large(Protocol):
    """What stores an operation's large values. See `large.parts`."""

    @property
    def reads_at_once(self) -> bool: ...

    def check(self) -> None:
        """End this try now, if it is going to be rolled back."""

    def join(self, frame: bytes, held_back: bool) -> bytes: ...

    def cut(self, sealed: bytes, table: Table, row: tuple[Any, ...] | None) -> bytes: ...

    def note(self, table: Table, rows: Iterable[tuple[Any, ...]]) -> None:
        """These rows, by their primary keys, may no longer name the parts that they did."""

    def purge(self) -> None: ...


class _Borrowed:
    """A connection whose borrower cannot end its transaction, which other writes may share."""

    def __init__(self, link: PoolProxiedConnection) -> None:
        self._link = link
        self.rolled_back = False

    def __getattr__(self, name: str) -> Any:
        return getattr(self._link, name)

    def rollback(self) -> None:
        self.rolled_back = True

    def commit(self, **_: object) -> None:
        """The transaction's owner commits, and closes."""

    close = _close_special = commit


class Tx:
    """What an operation gets. It may be run again after a rollback, so it changes nothing else.

    On SQLite writers take turns. On PostgreSQL they overlap, at READ COMMITTED: lock the row that
    a decision rests on (`get(..., lock=True)`).

    A statement can be held back, in order, until a result is needed or the commit is due, and its
    failure is then raised there. That goes for `expect`, for the `_soon` reads, and for writes that
    report nothing: `many`, `insert_many`, `update`, `change`, and `insert` or `create` unless they
    may be ignored.

    The `guess_` reads give what the plain ones would, or else the operation is run again. On
    PostgreSQL they save the round trip (see `guessing`).

    It encrypts and decrypts `Payload` columns, and swaps large ones for their frames, so they pass
    in and out as plain envelopes.
    """

    dialect: Dialect
    shard = 0
    schema: str | None = None
    """None for the one that the search path gives."""
    brought: Mapping[Hashable, Any] = MappingProxyType({})
    """What `outside` has fetched for this operation."""
    large: Large | None = None
    """None where frames pass as they are stored."""
    large_record: str | None = None
    """In a write, that column of `outlive_meta`."""

    def __init__(
        self,
        engine: Engine,
        link: PoolProxiedConnection,
        cursor: Any,
        now: float | None = None,
        keys: Encryption = _NO_KEYS,
        cipher: Cipher | None = None,
    ) -> None:
        self._keys = keys
        self._cipher = cipher
        # As known before its snapshot, which may be older than the end of a `reencrypt()`.
        self._covered = keys.covered
        self._refuses_plain: bool | None = None
        self._engine = engine
        self._link = link
        self._cursor = cursor
        self._now = now
        self._borrowed: Any = None
        self._drafts: dict[Table, dict[str, Any]] = {}
        self.handlers: str | None = None
        """In a write, that column of `outlive_meta`."""
        self.once_committed: list[Callable[[], None]] = []
        """For logs and metrics, which must not report what was rolled back."""

    def run(self, op: Callable[["Tx"], T]) -> T:
        """Call `op`, and fail if it asked for a rollback, so that the backend performs one."""
        result = op(self)
        self.insert_drafts()
        if self._borrowed is not None and self._borrowed.rolled_back:
            raise UsageError(
                "The ledger's connection was rolled back or closed, so nothing was stored. "
                "Leave it open, and raise an exception to undo a write."
            )
        return result

    def outside(self, key: Hashable, fetch: Callable[[], Flow[T]]) -> T:
        """What `fetch` gives, which must not run within a transaction: it reads another shard, say.

        The first time, the operation is rolled back, and run again once that is at hand.
        """
        if key not in self.brought:
            raise Detour(key, fetch)
        return self.brought[key]  # type: ignore[no-any-return]

    def in_first_shard(self, query: Query) -> list[Row]:
        """The rows of a table that a ledger keeps only there."""
        return self.all(query)

    @property
    def now(self) -> float:
        """The database's clock, as read once in this transaction."""
        if self._now is None:
            self._now = self._read_clock()
        return self._now

    def catch_up(self) -> None:
        """Move `now` past the waits for locks so far. Only the first call does anything."""

    @property
    def encrypts(self) -> bool:
        """Whether this is a write to an encrypted database."""
        return self._cipher is not None

    @property
    def cipher(self) -> Cipher | None:
        return self._cipher

    @property
    def is_lent(self) -> bool:
        """Whether a user's function has had this transaction, and would run again with it."""
        return self._borrowed is not None

    def can_move(self, payload: bytes | None = None) -> bool:
        """Whether SQL may put `payload` in a row without naming that, or else copy stored ones."""
        is_small = self.large_record is None if payload is None else len(payload) <= envelope.LARGE
        return is_small and self._cipher is None

    def leave_frames(self) -> None:
        """Fetch no large value: this operation looks into none, and moves or removes none."""
        self.large = None

    def purge(self) -> None:
        """Let this write return only when the objects of the tenant's deleted rows are gone."""
        if self.large is not None and self.large_record is not None:
            self.large.purge()

    def _read_clock(self) -> float:
        raise NotImplementedError

    def lock(self, key: bytes, *, first: bool = False) -> None:
        """Take turns, until the transaction ends, with other writers that lock this digest.

        A digest that is always locked before any row is `first`.
        """
        raise NotImplementedError

    def sqlalchemy(self) -> Connection:
        """This transaction as a SQLAlchemy connection.

        Its commit waits for the transaction's own. Rolling it back fails the whole write.
        """
        self.insert_drafts()
        if self.large is not None:
            self.large.check()
        self._borrowed = self._borrowed or _Borrowed(self._link)
        return Connection(self._engine, self._borrowed)

    def execute(self, query: Query | ClauseElement, /, **params: Any) -> int:
        """Run a statement and return how many rows it changed."""
        query = _as_query(query)
        if self.large_record is not None and (count := self._remove(query, params)) is not None:
            return count
        self._cursor.execute(*self._bound(query, params))
        return int(self._cursor.rowcount)

    def _remove(self, query: Query, params: dict[str, Any]) -> int | None:
        """Note the rows of a statement that does not name them. Counts them, if it was run too."""
        _, removal, keys = query.writes(self.dialect)
        if self.large is None or removal is None or keys is None:
            return None
        self._cursor.execute(*self._bound(keys, params))
        self.large.note(removal.table, rows := self._cursor.fetchall())
        return len(rows) if removal.runs_it else None

    def _cut(self, query: Query, params: dict[str, Any]) -> dict[str, Any]:
        """`params`, with frames for its large payloads."""
        if self.large is None:
            return params
        if self.large_record is not None:
            removal = query.writes(self.dialect).removal
            if removal is not None and removal.row is not None:
                self.large.note(removal.table, [tuple(params[name] for name in removal.row)])
        for name in query.carries:
            value = params[name]
            if value and (len(value) > envelope.LARGE or value[:1] == envelope.LOST):
                for column, _, parameter, row in query.writes(self.dialect).written:
                    if parameter == name:
                        key = None if row is None else tuple(params[part] for part in row)
                        params = {**params, name: self.large.cut(value, column.table, key)}
        return params

    def _joined(self, query: Query, rows: list[Row], *, held_back: bool = False) -> list[Row]:
        """`rows`, with values for their frames."""
        for at in query.positions:
            for number, row in enumerate(rows):
                if (stored := row[at]) and stored[0] == _FRAME and self.large is not None:
                    whole = *row[:at], self.large.join(stored, held_back), *row[at + 1 :]
                    rows[number] = getattr(row, "_make", tuple)(whole)
        return rows

    def _bound(self, query: Query, params: dict[str, Any]) -> tuple[str, dict[str, Any]]:
        sql, defaults = query.compiled(self.dialect)
        if self._drafts:
            self.insert_drafts(sql)
        if defaults:
            params = {**defaults, **params}
        if query.carries or self.large_record is not None:
            params = self._cut(query, params)
        if self._cipher is not None or query.stores_secrets:
            params = self._encrypted(query, params)
        return sql, params

    def _encrypted(self, query: Query, params: dict[str, Any]) -> dict[str, Any]:
        written = query.payloads(self.dialect).written
        return payloads.encrypt(params, written, self._keys, self._cipher) if written else params

    def many(self, query: Query, rows: Iterable[Mapping[str, Any]]) -> None:
        sql, defaults = query.compiled(self.dialect)
        if self._drafts:
            self.insert_drafts(sql)
        params = [{**defaults, **row} for row in rows]
        if self.large_record is not None and query.writes(self.dialect).keys is not None:
            for row in params:
                self.execute(query, **row)
            return
        if query.carries or self.large_record is not None:
            params = [self._cut(query, row) for row in params]
        if self._cipher is not None or query.stores_secrets:
            params = [self._encrypted(query, row) for row in params]
        self._write_rows(sql, params)

    def _write_rows(self, sql: str, params: list[dict[str, Any]]) -> None:
        if len(params) == 1:
            self._cursor.execute(sql, params[0])
        elif params:
            self._cursor.executemany(sql, params)

    def tuples(self, query: Query | ClauseElement, /, **params: Any) -> list[tuple[Any, ...]]:
        """The rows as bare tuples, for long results."""
        query = _as_query(query)
        return self._joined(query, self.framed(query, **params))

    def framed(self, query: Query, /, **params: Any) -> list[tuple[Any, ...]]:
        """Like `tuples`, but a large value is left as its frame."""
        if self._keys.ring is not None:
            return self._decrypted(query, params)
        self.execute(query, **params)
        return self._cursor.fetchall()  # type: ignore[no-any-return]

    def _decrypted(self, query: Query, params: dict[str, Any]) -> list[tuple[Any, ...]]:
        _, selected, widened, repeatable = query.payloads(self.dialect)
        if selected and self._refuses_plain is None:
            self._learn_coverage()
        # Keys may be there for tokens alone. So until a ciphertext turns up, read as without them.
        if not selected or (repeatable and not self._keys.expected):
            self.execute(query, **params)
            rows: list[tuple[Any, ...]] = self._cursor.fetchall()
            if not selected or not (self._refuses_plain or payloads.any_encrypted(rows, selected)):
                return rows
            self._keys.expected = True
        self.execute(widened, **params)
        rows, refuses_plain = self._cursor.fetchall(), bool(self._refuses_plain)
        return payloads.decrypt(rows, selected, self._keys, self.encrypts, refuses_plain)

    def _learn_coverage(self) -> None:
        """It is asked ahead of the first payload, in the same round trip, until it is known."""

        def note(row: Row) -> None:
            if row is not None and row.coverage == Coverage.ALL:
                self._refuses_plain = True
                self._keys.note_covered(self.shard)

        self._refuses_plain = self._keys.strict or self.shard in self._covered
        if not self._refuses_plain:
            self.expect(note, _COVERAGE)

    def all(self, query: Query | ClauseElement, /, **params: Any) -> list[Row]:
        query = _as_query(query)
        return self._joined(query, self._named(query, self.framed(query, **params)))

    def _named(self, query: Query, rows: list[tuple[Any, ...]]) -> list[Row]:
        if not rows:
            return rows
        if query.row_type is None:
            own = self._cursor.description[: len(rows[0])]
            query.row_type = row_type(tuple(column[0] for column in own))
        return list(map(query.row_type._make, rows))

    def first(self, query: Query | ClauseElement, /, **params: Any) -> Row | None:
        rows = self.all(query, **params)
        return rows[0] if rows else None

    def expect(self, check: Callable[[Row | None], object], query: Query, /, **params: Any) -> None:
        """Give `check` the first row, before any later result is read and before the commit.

        If it raises, the transaction fails. It may write, but its writes can come after later ones.
        """
        check(self.first(query, **params))

    def await_results(self) -> None:
        """Run the checks that were held back."""

    def settle(self) -> None:
        """Send what was held back."""

    def overhear(self, hear: Callable[[Row], object], query: Query, /, **params: Any) -> None:
        """Give `hear` each row, perhaps after the commit, or never if its reply is lost.

        It is not for rows with payloads.
        """
        for row in self.all(query, **params):
            hear(row)

    def may_guess(self, about: Hashable) -> bool:
        return False

    def guess_now(self) -> None:
        """Let `now` be up to 10 ms early, if that saves asking."""

    def guess_first(
        self, guess: Row | None, query: Query, ignoring: Collection[str] = (), /, **params: Any
    ) -> Callable[[], Row]:
        """`first_soon`. The columns that it is `ignoring`, and payloads, may be as in `guess`."""
        return self.first_soon(query, **params)

    def guess_row(
        self, table: Table, guess: Row | None, ignoring: Collection[str] = (), /, **where: Any
    ) -> Callable[[], Row]:
        """Likewise `get_soon`, with a lock if there is to be a row."""
        query = selecting(table, tuple(where), guess is not None)
        return self.guess_first(guess, query, ignoring, **where_params(where))

    def guess_unchanged(self, query: Query, /, **params: Any) -> Callable[[], Row]:
        """`first_soon`, for what this process has often read and seldom seen change."""
        return self.first_soon(query, **params)

    def guess_free(self, table: Table, /, *, lock: bool = False, **unique: Any) -> Row:
        """`get`, for a row that the operation will insert if there is none."""
        return self.get(table, lock=lock, **unique)

    def guess_any(self, query: Query, /, **params: Any) -> bool:
        """Whether the server will see to it that this gives a row. If not, it was not run."""
        return False

    def first_soon(self, query: Query, /, **params: Any) -> Callable[[], Row]:
        """`first`, at this point in the transaction, with no round trip of its own."""
        found: list[Row] = []
        self.expect(found.append, query, **params)

        def result() -> Row:
            if not found:
                self.settle()
            return found[0]

        return result

    def get_soon(self, table: Table, /, *, lock: bool = False, **where: Any) -> Callable[[], Row]:
        return self.first_soon(selecting(table, tuple(where), lock), **where_params(where))

    def scalar(self, query: Query | ClauseElement, /, **params: Any) -> Any:
        rows = self.tuples(query, **params)
        return rows[0][0] if rows else None

    def find(self, table: Table, /, *, lock: bool = False, **where: Any) -> list[Row]:
        """The rows whose columns equal `where`, in no order."""
        return self.all(selecting(table, tuple(where), lock), **where_params(where))

    def among(
        self,
        table: Table,
        keys: Iterable[bytes],
        columns: tuple[str, ...] = (),
        *,
        by: str = "key",
        **where: Any,
    ) -> list[Row]:
        """The rows with these values of `by`, in no order. By default with all their columns."""
        rows, left = [], iter(keys)
        while batch := list(itertools.islice(left, 256)):
            size = 1 << (len(batch) - 1).bit_length()  # so that few statements are ever compiled
            params = {f"k{n}": batch[n % len(batch)] for n in range(size)}
            query = selecting_keys(table, size, columns, by, tuple(where))
            rows += self.all(query, **params, **where_params(where))
        return rows

    def get(self, table: Table, /, *, lock: bool = False, **where: Any) -> Row:
        """The one row whose columns equal `where`, or None."""
        rows = self.find(table, lock=lock, **where)
        return rows[0] if rows else None

    def insert(self, table: Table, /, on_conflict: OnConflict = "fail", **values: Any) -> bool:
        """Insert a row; False if it was ignored."""
        query = inserting(table, tuple(values), on_conflict)
        if on_conflict == "ignore":
            return self.execute(query, **values) > 0
        self.many(query, [values])
        return True

    def insert_many(
        self, table: Table, rows: list[dict[str, Any]], on_conflict: OnConflict = "fail"
    ) -> None:
        if rows:
            self.many(inserting(table, tuple(rows[0]), on_conflict), rows)

    def update(self, table: Table, where: Mapping[str, Any], /, **values: Any) -> None:
        self.many(updating(table, tuple(where), tuple(values)), [where_params(where) | values])

    def change(self, table: Table, row: Row, /, **values: Any) -> Row:
        """Update the row that `get` returned, and return it as it is now."""
        if self.is_draft(table, row):
            self._drafts[table].update(values)
        else:
            self.update(table, {name: getattr(row, name) for name in _primary_key(table)}, **values)
        return row._replace(**values)

    def draft(self, table: Table, /, **values: Any) -> Row:
        """`create`, put off until a statement names the table, so that a `change` costs nothing.

        It is not for rows with payloads.
        """
        self.insert_drafts(table.name)
        self._drafts[table] = values
        return row_of(table, values)

    def is_draft(self, table: Table, row: Row) -> bool:
        drafted = self._drafts.get(table)
        return bool(
            drafted and all(drafted[name] == getattr(row, name) for name in _primary_key(table))
        )

    def insert_drafts(self, named_in: str | None = None) -> None:
        for table in list(self._drafts):
            if named_in is None or table.name in named_in:
                self.insert(table, **self._drafts.pop(table))

    def create(self, table: Table, /, on_conflict: OnConflict = "fail", **values: Any) -> Row:
        """Insert a row, NULL where not given, and return it as `get` would; None if ignored."""
        if not self.insert(table, on_conflict, **values):
            return None
        return row_of(table, values)

    def delete(self, table: Table, /, **where: Any) -> int:
        return self.execute(deleting(table, tuple(where)), **where_params(where))


def row_of(table: Table, values: Mapping[str, Any]) -> Row:
    """As `get` would return it, NULL where not given."""
    kind = _row_type_of(table)
    return kind._make(map(values.get, kind._fields))


@functools.cache
def _row_type_of(table: Table) -> Any:
    return row_type(tuple(table.c.keys()))


@functools.cache
def _primary_key(table: Table) -> tuple[str, ...]:
    return tuple(table.primary_key.columns.keys())


def _as_query(query: Query | ClauseElement) -> Query:
    return query if isinstance(query, Query) else Query(query)
