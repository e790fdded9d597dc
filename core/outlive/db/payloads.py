"""Where a statement carries payloads, and which row each of them belongs to.

This is worked out from the statement itself, so the code that reads and writes records handles
plain envelopes only. A statement that does not show a payload's row is refused.
"""

from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

from sqlalchemy import (
    BinaryExpression,
    BindParameter,
    BooleanClauseList,
    ClauseElement,
    Column,
    CompoundSelect,
    Insert,
    Label,
    Null,
    Select,
    Table,
    Update,
    UpdateBase,
    cast,
    null,
    select,
)
from sqlalchemy.sql import operators, visitors

from outlive.db import envelope
from outlive.db.cipher import Cipher, Encryption, place
from outlive.db.keys import WrongKey
from outlive.db.schema import Payload, Secret
from outlive.errors import UsageError


class Written(NamedTuple):
    column: Column[bytes]
    name: bytes
    parameter: str | None
    """None if the value is made in SQL."""
    row: list[str] | None
    """The parameters that hold the primary key. None if the statement has none for it."""


class Selected(NamedTuple):
    name: bytes
    position: int
    row: slice
    """Where its primary key is, after the statement's own columns."""
    secret: bool


def _name(column: Column[bytes]) -> bytes:
    return f"{column.table.name}.{column.name}".encode()


def columns(table: Table) -> list[Column[bytes]]:
    return [column for column in table.c if isinstance(column.type, Payload)]


def written(statement: Any, parameters: Mapping[str, str]) -> list[Written]:
    """The payloads that `statement` stores. `parameters` has each bind's name by its key."""
    found: list[Written] = []
    for part in visitors.iterate(statement):
        if isinstance(part, Insert | Update) and isinstance(part.table, Table):
            found += _written(part, part.table, parameters)
    return found


class Removal(NamedTuple):
    """The rows whose payloads a statement may delete or replace."""

    table: Table
    row: list[str] | None
    """The parameters that hold the primary key, if it is one row. Else `keys` returns them."""
    keys: Any = None
    runs_it: bool = False
    """`keys` takes the statement's place. Otherwise it comes before it."""


def removal(statement: Any, parameters: Mapping[str, str]) -> Removal | None:
    table = getattr(statement, "table", None)
    if not isinstance(statement, UpdateBase) or not isinstance(table, Table) or not columns(table):
        return None
    if isinstance(statement, Insert):
        upsert = getattr(statement._post_values_clause, "update_values_to_set", None)
        rows = [one.row for one in _written(statement, table, parameters) if upsert]
        return Removal(table, rows[0]) if rows and rows[0] else None
    names = {column.key for column in columns(table)}
    if isinstance(statement, Update) and names.isdisjoint(_by_name(statement._values)):
        return None
    change: Any = statement
    key, known = list(table.primary_key), dict(_equalities(change.whereclause))
    binds = [known.get(column.key) for column in key]
    row = [parameters[bind.key] for bind in binds if isinstance(bind, BindParameter)]
    if len(row) == len(key):
        return Removal(table, row)
    if len(change.exported_columns):
        return Removal(table, None, select(*key).where(change.whereclause).with_for_update())
    return Removal(table, None, change.returning(*key), runs_it=True)


def positions(statement: Any) -> tuple[int, ...]:
    """Where its rows may have payloads."""
    parts = statement.selects if isinstance(statement, CompoundSelect) else [statement]
    own = (enumerate(getattr(part, "exported_columns", ())) for part in parts)
    return tuple({at for part in own for at, one in part if isinstance(one.type, Payload)})


def only_reads(statement: Any) -> bool:
    return not any(isinstance(part, UpdateBase) for part in visitors.iterate(statement))


def _by_name(values: Any) -> dict[str, Any]:
    return {getattr(column, "key", column): value for column, value in dict(values or {}).items()}


def _written(statement: Any, table: Table, parameters: Mapping[str, str]) -> Iterator[Written]:
    def parameter(value: Any) -> str | None:
        return parameters.get(value.key) if isinstance(value, BindParameter) else None

    # SQLAlchemy has no public view of what a statement sets. If this one moves, the tests fail.
    values = _by_name(statement._values)
    if not values:
        values = dict.fromkeys(statement._select_names or table.c.keys())
    key = table.primary_key.columns.keys()
    upsert = getattr(statement._post_values_clause, "update_values_to_set", None)
    changes = _by_name(upsert) if isinstance(statement, Insert) else values
    known = values if isinstance(statement, Insert) else dict(_equalities(statement.whereclause))
    names = [name for column in key if (name := parameter(known.get(column)))]
    same_row = len(names) == len(key)
    if upsert:
        target = statement._post_values_clause.inferred_target_elements or ()
        same_row &= {getattr(column, "key", column) for column in target} == set(key)

    for column in columns(table):
        if not changes.keys().isdisjoint(key):  # it would be left bound to the row's old key
            yield Written(column, _name(column), None, None)
        given = [values[column.key]] if column.key in values else []
        if upsert and column.key in changes:
            change = changes[column.key]
            # SQLAlchemy 2.0 leaves a plain value unbound here, so it counts as no parameter.
            if not (
                isinstance(change, ClauseElement) and change.compare(statement.excluded[column.key])
            ):
                given.append(change)
        for name in {parameter(value) for value in given if not isinstance(value, Null)}:
            yield Written(column, _name(column), name, names if same_row else None)


def _equalities(condition: Any) -> Iterator[tuple[str, Any]]:
    if isinstance(condition, BooleanClauseList) and condition.operator is operators.and_:
        for clause in condition.clauses:
            yield from _equalities(clause)
    elif isinstance(condition, BinaryExpression) and condition.operator is operators.eq:
        yield str(condition.left.key), condition.right


def encrypt(
    params: Mapping[str, Any], payloads: list[Written], keys: Encryption, cipher: Cipher | None
) -> dict[str, Any]:
    """`params` as they are sent. Without a `cipher`, only secrets are encrypted."""
    sent = dict(params)
    for column, name, parameter, row in payloads:
        if cipher is None and not isinstance(column.type, Secret):
            continue
        if parameter is not None and params[parameter] is None:
            continue
        if parameter is None or row is None:
            raise UsageError(
                f"{column} cannot be encrypted by this statement. Give the value and its row's "
                "whole primary key as parameters."
            )
        where = place(name, [params[part] for part in row])
        sent[parameter] = (cipher or keys.first).encrypt(params[parameter], where)
    return sent


def selected(statement: Any) -> tuple[Any, list[Selected]]:
    """The payloads that `statement` returns, and a statement that adds their primary keys."""
    parts = statement.selects if isinstance(statement, CompoundSelect) else [statement]
    found: list[Selected] = []
    added: list[tuple[Any, Any]] = []
    for part in parts:
        own = list(getattr(part, "exported_columns", ()))
        for position, expression in enumerate(own):
            if isinstance(expression.type, Payload):
                column, key = _source(part, expression)
                start = len(own) + len(added)
                row, secret = slice(start, start + len(key)), isinstance(column.type, Secret)
                found.append(Selected(_name(column), position, row, secret))
                added += [(part, value) for value in key]

    def widen(part: Any) -> Any:
        extra = [
            (value if its is part else cast(null(), value.type)).label(f"outlive_row_{number}")
            for number, (its, value) in enumerate(added)
        ]
        return part.add_columns(*extra) if isinstance(part, Select) else part.returning(*extra)

    if not found:
        return statement, []
    if not isinstance(statement, CompoundSelect):
        return widen(statement), found
    wider = statement.execution_options()  # a copy
    wider.selects = [widen(part) for part in parts]
    return wider, found


def _source(statement: Any, expression: Any) -> tuple[Column[bytes], list[Any]]:
    """The table's column that `expression` stands for, and its row's key in the same source."""
    expression = expression.element if isinstance(expression, Label) else expression
    source = getattr(expression, "table", None)
    column, *others = expression.base_columns
    plain = isinstance(statement, Select | UpdateBase) and isinstance(column, Column)
    if plain and source is not None and not others:
        key = [source.corresponding_column(part) for part in column.table.primary_key]
        if all(part is not None for part in key):
            return column, key
    raise UsageError(
        f"{expression} cannot be decrypted by this statement. Select the column as it is, from "
        "its table or from a subquery that has the table's whole primary key."
    )


def any_encrypted(rows: list[tuple[Any, ...]], payloads: list[Selected]) -> bool:
    mark = envelope.ENCRYPTED[0]
    positions = {payload.position for payload in payloads}
    return any(mark in [row[at][0] for row in rows if row[at]] for at in positions)


def decrypt(
    rows: list[tuple[Any, ...]],
    payloads: list[Selected],
    keys: Encryption,
    has_all_keys: bool,
    refuses_plain: bool,
) -> list[tuple[Any, ...]]:
    """The rows of a widened statement, as the statement itself gives them in a plain database.

    To one who has all the database's keys, a payload that names another is a damaged one. Only a
    secret can be older than that record.
    """
    width = payloads[0].row.start
    plain = []
    for row in rows:
        values = list(row[:width])
        for name, position, key, secret in payloads:
            stored = row[position]
            # In a union, the key is NULL in the rows of the other parts.
            if stored is None or row[key.start] is None:
                continue
            if stored[:1] == envelope.ENCRYPTED:
                try:
                    values[position] = keys.decrypt(stored, place(name, row[key]))
                except WrongKey:
                    if secret or not has_all_keys:
                        raise
                    values[position] = envelope.REFUSED + stored
            elif refuses_plain:
                values[position] = envelope.REFUSED + stored
        plain.append(tuple(values))
    return plain
