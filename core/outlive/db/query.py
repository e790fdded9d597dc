"""Statements in SQLAlchemy Core, compiled once for each dialect to go straight to the driver."""

import functools
from collections import namedtuple
from collections.abc import Callable, Iterable, Mapping
from typing import Any, Literal, NamedTuple, TypeAlias

from sqlalchemy import ClauseElement, Double, Table, Text, bindparam, select
from sqlalchemy.engine import Dialect
from sqlalchemy.ext.compiler import compiles
from sqlalchemy.sql.functions import FunctionElement

from outlive.db import payloads
from outlive.db.schema import Payload, Secret

OnConflict: TypeAlias = Literal["fail", "ignore", "update"]

# Citus refuses a volatile function, such as clock_timestamp(), in some writes.
POSTGRES_CLOCK = "date_part('epoch', statement_timestamp())"
_SCHEMA = "outlive schema"
IN_SCHEMA = f'"{_SCHEMA}".'
"""Stands before each table's name on PostgreSQL. The pipeline puts the shard's schema there."""
_QUALIFIED: dict[str, Any] = {
    "schema_translate_map": {None: _SCHEMA},
    "render_schema_translate": True,
}
SQLITE_CLOCK = "outlive_clock"


class Clock(FunctionElement[float]):
    """The database's time, inside a statement. Unlike `tx.now`, it never costs a round trip."""

    type = Double()
    inherit_cache = True


@compiles(Clock)
def _clock(_: Clock, compiler: Any, **options: Any) -> str:
    return POSTGRES_CLOCK if compiler.dialect.name == "postgresql" else f"{SQLITE_CLOCK}()"


class Hex(FunctionElement[str]):
    """Bytes as `bytes.hex` writes them."""

    type = Text()
    inherit_cache = True


@compiles(Hex)
def _hex(element: Hex, compiler: Any, **options: Any) -> str:
    of = compiler.process(element.clauses, **options)
    return f"encode({of}, 'hex')" if compiler.dialect.name == "postgresql" else f"lower(hex({of}))"


class _Compiled(NamedTuple):
    sql: str
    defaults: dict[str, Any]


class _Payloads(NamedTuple):
    written: list[payloads.Written]
    selected: list[payloads.Selected]
    widened: "Query"
    """Also returns the primary keys that decrypting needs."""
    repeatable: bool


class _Writes(NamedTuple):
    written: list[payloads.Written]
    removal: payloads.Removal | None
    keys: "Query | None"
    """The removal's."""


@functools.lru_cache(maxsize=1024)
def row_type(names: tuple[str, ...]) -> Any:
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
        self.locking: Any = ...
        """Set by its first write on PostgreSQL. See `lock_order`."""
        self.carries: tuple[str, ...] = ()
        """Its parameters that are payloads. Like `positions`, this is known once it is compiled."""
        self.positions: tuple[int, ...] = ()
        self._writes: dict[str, _Writes] = {}

    def compiled(self, dialect: Dialect) -> _Compiled:
        found = self._compiled.get(dialect.name)
        if found is None:
            given = self._statement
            statement = given if isinstance(given, ClauseElement) else given(dialect.name)
            options = _QUALIFIED if dialect.name == "postgresql" else {}
            done: Any = statement.compile(dialect=dialect, **options)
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
            binds = done.bind_names.items()
            self.carries = tuple({name for bind, name in binds if type(bind.type) is Payload})
            self.positions = payloads.positions(statement)
            found = self._compiled[dialect.name] = _Compiled(expanded.statement, defaults)
        return found

    def built(self, dialect: Dialect) -> tuple[ClauseElement, dict[str, str]]:
        """Once it is compiled: the statement, and what its parameters are called in the SQL."""
        return self._built[dialect.name]

    def writes(self, dialect: Dialect) -> _Writes:
        found = self._writes.get(dialect.name)
        if found is None:
            self.compiled(dialect)
            statement, names = self._built[dialect.name]
            removal = payloads.removal(statement, names)
            keys = Query(removal.keys) if removal and removal.row is None else None
            written = payloads.written(statement, names) if self.carries else []
            found = self._writes[dialect.name] = _Writes(written, removal, keys)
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


def where_params(values: Mapping[str, Any]) -> dict[str, Any]:
    return {f"where_{name}": value for name, value in values.items()}


@functools.cache
def inserting(table: Table, names: tuple[str, ...], on_conflict: OnConflict) -> Query:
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
def updating(table: Table, where: tuple[str, ...], names: tuple[str, ...]) -> Query:
    return Query(table.update().where(*_matching(table, where)).values(_binds(table, names)))


@functools.cache
def deleting(table: Table, where: tuple[str, ...]) -> Query:
    return Query(table.delete().where(*_matching(table, where)))


@functools.cache
def selecting(table: Table, where: tuple[str, ...], lock: bool) -> Query:
    statement = select(table).where(*_matching(table, where))
    return Query(statement.with_for_update() if lock else statement)


@functools.cache
def selecting_keys(
    table: Table, count: int, columns: tuple[str, ...], by: str, where: tuple[str, ...]
) -> Query:
    keys: list[Any] = [bindparam(f"k{n}") for n in range(count)]
    rows = select(*(table.c[columns] if columns else table.c))
    return Query(rows.where(table.c[by].in_(keys), *_matching(table, where)))
