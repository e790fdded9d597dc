"""A transaction, as the operations see it.

Statements are SQLAlchemy Core, compiled once for each dialect and sent straight to the driver.
"""

import functools
from collections import namedtuple
from collections.abc import Callable, Iterable, Mapping
from typing import Any, Literal, NamedTuple, TypeAlias, TypeVar

from sqlalchemy import ClauseElement, Connection, Engine, Table, bindparam, select
from sqlalchemy.engine import Dialect
from sqlalchemy.pool import PoolProxiedConnection

from outlive.db import payloads
from outlive.db.cipher import Cipher, Encryption
from outlive.db.schema import Secret
from outlive.errors import UsageError

T = TypeVar("T")

Row: TypeAlias = Any
"""A named tuple with a field for each selected column."""

OnConflict: TypeAlias = Literal["fail", "ignore", "update"]


class _Compiled(NamedTuple):
    sql: str
    defaults: dict[str, Any]


class _Payloads(NamedTuple):
    written: list[payloads.Written]
    selected: list[payloads.Selected]
    widened: "Query"
    """Also returns the primary keys that decrypting needs."""
    repeatable: bool


_NO_KEYS = Encryption()


@functools.lru_cache(maxsize=1024)
def _row_type(names: tuple[str, ...]) -> Any:
    return namedtuple("Row", names, rename=True)


class Query:
    """A statement that is compiled once. Build it at import, with `bindparam` for its values.

    A function in place of the statement is given the dialect's name, and is called on first use.
    """

    def __init__(self, statement: ClauseElement | Callable[[str], ClauseElement]) -> None:
        self._statement = statement
        self._compiled: dict[str, _Compiled] = {}
        self._built: dict[str, tuple[ClauseElement, dict[str, str]]] = {}
        self._payloads: dict[str, _Payloads] = {}
        self.row_type: Any = None
        self.stores_secrets = False

    def compiled(self, dialect: Dialect) -> _Compiled:
        found = self._compiled.get(dialect.name)
        if found is None:
            given = self._statement
            statement = given if isinstance(given, ClauseElement) else given(dialect.name)
            done: Any = statement.compile(dialect=dialect)
            defaults = {
                name: bind.effective_value
                for bind, name in done.bind_names.items()
                if not bind.required
            }
            blanks = {name: None for bind, name in done.bind_names.items() if bind.required}
            expanded = done.construct_expanded_state({**defaults, **blanks})
            defaults = {k: v for k, v in expanded.parameters.items() if k not in blanks}
            names = {bind.key: name for bind, name in done.bind_names.items()}
            self._built[dialect.name] = statement, names
            self.stores_secrets = any(isinstance(bind.type, Secret) for bind in done.bind_names)
            found = self._compiled[dialect.name] = _Compiled(expanded.statement, defaults)
        return found

    def payloads(self, dialect: Dialect) -> _Payloads:
        found = self._payloads.get(dialect.name)
        if found is None:
            self.compiled(dialect)
            statement, names = self._built[dialect.name]
            widened, selected = payloads.selected(statement)
            written, repeatable = payloads.written(statement, names), payloads.only_reads(statement)
            found = _Payloads(written, selected, Query(widened), repeatable)
            self._payloads[dialect.name] = found
        return found


def dialect_insert(dialect: str, table: Table) -> Any:
    """An INSERT that has `on_conflict_do_nothing` and `on_conflict_do_update`."""
    if dialect == "sqlite":
        from sqlalchemy.dialects import sqlite

        return sqlite.insert(table)
    from sqlalchemy.dialects import postgresql

    return postgresql.insert(table)


def _binds(table: Table, names: Iterable[str], prefix: str = "") -> dict[str, Any]:
    return {name: bindparam(prefix + name, type_=table.c[name].type) for name in names}


def _matching(table: Table, names: Iterable[str]) -> list[Any]:
    return [table.c[name] == bind for name, bind in _binds(table, names, "where_").items()]


def _where(values: Mapping[str, Any]) -> dict[str, Any]:
    return {f"where_{name}": value for name, value in values.items()}


@functools.cache
def _insert(table: Table, names: tuple[str, ...], on_conflict: OnConflict) -> Query:
    def build(dialect: str) -> Any:
        statement = dialect_insert(dialect, table).inline().values(_binds(table, names))
        if on_conflict == "ignore":
            return statement.on_conflict_do_nothing()
        if on_conflict == "update":
            key = table.primary_key.columns
            changes = {name: statement.excluded[name] for name in names if name not in key}
            return statement.on_conflict_do_update(index_elements=list(key), set_=changes)
        return statement

    return Query(build)


@functools.cache
def _update(table: Table, where: tuple[str, ...], names: tuple[str, ...]) -> Query:
    return Query(table.update().where(*_matching(table, where)).values(_binds(table, names)))


@functools.cache
def _delete(table: Table, where: tuple[str, ...]) -> Query:
    return Query(table.delete().where(*_matching(table, where)))


@functools.cache
def _select(table: Table, where: tuple[str, ...], lock: bool) -> Query:
    statement = select(table).where(*_matching(table, where))
    return Query(statement.with_for_update() if lock else statement)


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

    A write that reports nothing (`many`, `insert_many`, `change`, and `insert` or `create` unless
    they may be ignored) can be held back, in order, until the next statement or the commit. Its
    failure is then raised there.

    It encrypts and decrypts `Payload` columns, so they pass in and out as plain envelopes.
    """

    dialect: Dialect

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
        self._engine = engine
        self._link = link
        self._cursor = cursor
        self._now = now
        self._borrowed: Any = None
        self.once_committed: list[Callable[[], None]] = []
        """For logs and metrics, which must not report what was rolled back."""

    def run(self, op: Callable[["Tx"], T]) -> T:
        """Call `op`, and fail if it asked for a rollback, so that the backend performs one."""
        result = op(self)
        if self._borrowed is not None and self._borrowed.rolled_back:
            raise UsageError(
                "The ledger's connection was rolled back or closed, so nothing was stored. "
                "Leave it open, and raise an exception to undo a write."
            )
        return result

    @property
    def now(self) -> float:
        """The database's clock, as read once in this transaction."""
        if self._now is None:
            self._now = self._read_clock()
        return self._now

    @property
    def encrypts(self) -> bool:
        """Whether this is a write to an encrypted database, where SQL cannot move a payload."""
        return self._cipher is not None

    def _read_clock(self) -> float:
        raise NotImplementedError

    def lock(self, key: bytes) -> None:
        """Take turns, until the transaction ends, with other writers that lock this digest."""
        raise NotImplementedError

    def sqlalchemy(self) -> Connection:
        """This transaction as a SQLAlchemy connection.

        Its commit waits for the transaction's own. Rolling it back fails the whole write.
        """
        self._borrowed = self._borrowed or _Borrowed(self._link)
        return Connection(self._engine, self._borrowed)

    def execute(self, query: Query | ClauseElement, /, **params: Any) -> int:
        """Run a statement and return how many rows it changed."""
        query = _as_query(query)
        sql, defaults = query.compiled(self.dialect)
        if defaults:
            params = {**defaults, **params}
        if self._cipher is not None or query.stores_secrets:
            params = self._encrypted(query, params)
        self._cursor.execute(sql, params)
        return int(self._cursor.rowcount)

    def _encrypted(self, query: Query, params: dict[str, Any]) -> dict[str, Any]:
        written = query.payloads(self.dialect).written
        return payloads.encrypt(params, written, self._keys, self._cipher) if written else params

    def many(self, query: Query, rows: Iterable[Mapping[str, Any]]) -> None:
        sql, defaults = query.compiled(self.dialect)
        params = [{**defaults, **row} for row in rows]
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
        if self._keys.ring is not None:
            return self._decrypted(_as_query(query), params)
        self.execute(query, **params)
        return self._cursor.fetchall()  # type: ignore[no-any-return]

    def _decrypted(self, query: Query, params: dict[str, Any]) -> list[tuple[Any, ...]]:
        _, selected, widened, repeatable = query.payloads(self.dialect)
        # Keys may be there for tokens alone. So until a ciphertext turns up, read as without them.
        if not selected or (repeatable and not self._keys.expected):
            self.execute(query, **params)
            rows: list[tuple[Any, ...]] = self._cursor.fetchall()
            if not selected or not payloads.any_encrypted(rows, selected):
                return rows
            self._keys.expected = True
        self.execute(widened, **params)
        return payloads.decrypt(self._cursor.fetchall(), selected, self._keys, self.encrypts)

    def all(self, query: Query | ClauseElement, /, **params: Any) -> list[Row]:
        query = _as_query(query)
        rows = self.tuples(query, **params)
        if not rows:
            return rows
        if query.row_type is None:
            own = self._cursor.description[: len(rows[0])]
            query.row_type = _row_type(tuple(column[0] for column in own))
        return list(map(query.row_type._make, rows))

    def first(self, query: Query | ClauseElement, /, **params: Any) -> Row | None:
        rows = self.all(query, **params)
        return rows[0] if rows else None

    def scalar(self, query: Query | ClauseElement, /, **params: Any) -> Any:
        rows = self.tuples(query, **params)
        return rows[0][0] if rows else None

    def find(self, table: Table, /, *, lock: bool = False, **where: Any) -> list[Row]:
        """The rows whose columns equal `where`, in no order."""
        return self.all(_select(table, tuple(where), lock), **_where(where))

    def get(self, table: Table, /, *, lock: bool = False, **where: Any) -> Row:
        """The one row whose columns equal `where`, or None."""
        rows = self.find(table, lock=lock, **where)
        return rows[0] if rows else None

    def insert(self, table: Table, /, on_conflict: OnConflict = "fail", **values: Any) -> bool:
        """Insert a row; False if it was ignored."""
        query = _insert(table, tuple(values), on_conflict)
        if on_conflict == "ignore":
            return self.execute(query, **values) > 0
        self.many(query, [values])
        return True

    def insert_many(
        self, table: Table, rows: list[dict[str, Any]], on_conflict: OnConflict = "fail"
    ) -> None:
        if rows:
            self.many(_insert(table, tuple(rows[0]), on_conflict), rows)

    def update(self, table: Table, where: Mapping[str, Any], /, **values: Any) -> int:
        return self.execute(_update(table, tuple(where), tuple(values)), **_where(where), **values)

    def change(self, table: Table, row: Row, /, **values: Any) -> Row:
        """Update the row that `get` returned, and return it as it is now."""
        key = {name: getattr(row, name) for name in _primary_key(table)}
        self.many(_update(table, tuple(key), tuple(values)), [_where(key) | values])
        return row._replace(**values)

    def create(self, table: Table, /, on_conflict: OnConflict = "fail", **values: Any) -> Row:
        """Insert a row, NULL where not given, and return it as `get` would; None if ignored."""
        if not self.insert(table, on_conflict, **values):
            return None
        return _row_type(tuple(table.c.keys()))._make(map(values.get, table.c.keys()))

    def delete(self, table: Table, /, **where: Any) -> int:
        return self.execute(_delete(table, tuple(where)), **_where(where))


@functools.cache
def _primary_key(table: Table) -> tuple[str, ...]:
    return tuple(table.primary_key.columns.keys())


def _as_query(query: Query | ClauseElement) -> Query:
    return query if isinstance(query, Query) else Query(query)
