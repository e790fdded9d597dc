"""Asking an index which values it has, at one probe each, however many rows share them."""

import functools
import itertools
from collections.abc import Iterable, Iterator
from typing import Any

from sqlalchemy import Column, Select, Table, bindparam, func, select

from outlive.db.query import Query
from outlive.db.tx import Tx

_BATCH = 256
_NAMES = [f"v{n}" for n in range(_BATCH)]


def present(tx: Tx, column: Column[Any], values: Iterable[Any]) -> Iterator[Any]:
    """Those of `values` that some row has. An index must begin with `column`."""
    values = iter(values)
    while left := set(itertools.islice(values, _BATCH)):
        while left:
            size = next(n for n in (2, 8, 32, _BATCH) if n >= len(left))  # few to compile
            params = dict(zip(_NAMES[:size], itertools.cycle(left), strict=False))
            if (found := tx.scalar(_least_among(column, size), **params)) is None:
                break
            left.remove(found)
            yield found


def beside(tx: Tx, column: Column[Any], value: Any, second: Column[bytes]) -> Iterator[bytes]:
    """Each value of `second` in the rows that have `value`. An index must have the two columns."""
    last = b""
    while (last := tx.scalar(_next_beside(column, second), value=value, last=last)) is not None:
        yield last


def each_tenant(table: Table) -> Select[Any]:
    """Their names, in order. An index of the table must begin with its tenant."""
    inner = table.alias()
    least = select(func.min(inner.c.tenant).label("name"))
    found = least.cte(f"in_{table.name}", recursive=True)
    following = least.where(inner.c.tenant > found.c.name).correlate(found).scalar_subquery()
    found = found.union_all(select(following).select_from(found).where(found.c.name > ""))
    return select(found.c.name).where(found.c.name > "")


def tenants_in(tx: Tx, table: Table) -> list[str]:
    return [name for (name,) in tx.tuples(_tenants(table))]


@functools.cache
def _least_among(column: Column[Any], count: int) -> Query:
    values: list[Any] = [bindparam(name) for name in _NAMES[:count]]
    # Without the order, PostgreSQL may hope for an early match and go through the table.
    # It drops the order if there is one value, so there are at least two.
    found = select(column).where(column.in_(values), column.is_not(None))
    return Query(found.order_by(column).limit(1))


@functools.cache
def _next_beside(column: Column[Any], second: Column[bytes]) -> Query:
    found = select(second).where(column == bindparam("value"), second > bindparam("last"))
    return Query(found.order_by(second).limit(1))


@functools.cache
def _tenants(table: Table) -> Query:
    return Query(each_tenant(table))
