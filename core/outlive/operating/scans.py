"""Statements over one tenant's rows or over every tenant's, compiled once for each case."""

from typing import Any

from sqlalchemy import ColumnElement, Select, Table, any_, bindparam, func

from outlive.db import Query, Row, Tx
from outlive.db.index_probes import each_tenant

TENANT: Any = bindparam("tenant")
NOW: Any = bindparam("now")


def any_tenant(table: Table, dialect: str) -> ColumnElement[bool]:
    """Always true, but naming the tenants lets an index that starts with them be used."""
    if dialect == "sqlite":
        return table.c.tenant.in_(each_tenant(table))
    # With IN, PostgreSQL expects a hundred tenants, each as large as the average, and reads all.
    return table.c.tenant == any_(func.array(each_tenant(table).scalar_subquery()))


class Scan:
    """`statement` selects `tenant`. Give `by_tenant` if its only index starts with that."""

    def __init__(self, statement: Select[*tuple[Any, ...]], by_tenant: Table | None = None) -> None:
        def of_all(dialect: str) -> Select[*tuple[Any, ...]]:
            named = [] if by_tenant is None else [any_tenant(by_tenant, dialect)]
            return statement.where(*named)

        self._of_one = Query(statement.where(statement.selected_columns.tenant == TENANT))
        self._of_all = Query(of_all)

    def rows(self, tx: Tx, tenant: str | None, **params: Any) -> list[Row]:
        query = self._of_all if tenant is None else self._of_one
        return tx.all(query, tenant=tenant, now=tx.now, **params)
