"""`IN (...)` for statements that are compiled once."""

from collections.abc import Iterable
from typing import Any

from sqlalchemy import ColumnElement, Select, bindparam

from outlive.db import Query, Row, Tx

_SIZES = (1, 12, 48)  # psycopg caches statements of up to 50 parameters


class Among:
    """Selects the rows in which `column` has one of the given values."""

    def __init__(self, statement: Select[*tuple[Any, ...]], column: ColumnElement[Any]) -> None:
        self._statement = statement
        self._column = column
        self._queries: dict[int, Query] = {}

    def __call__(self, tx: Tx, values: Iterable[Any], /, **params: Any) -> list[Row]:
        wanted, rows = list(dict.fromkeys(values)), []
        for start in range(0, len(wanted), _SIZES[-1]):
            some = wanted[start : start + _SIZES[-1]]
            size = next(size for size in _SIZES if size >= len(some))
            padded = {f"v{i}": some[i % len(some)] for i in range(size)}
            rows += tx.all(self._query(size), **padded, **params)
        return rows

    def _query(self, size: int) -> Query:
        if size not in self._queries:
            binds = [bindparam(f"v{i}", type_=self._column.type) for i in range(size)]
            self._queries[size] = Query(self._statement.where(self._column.in_(binds)))
        return self._queries[size]
