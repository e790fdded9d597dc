"""Reading across tenants, in a transaction for each shard, knowing which workers are alive."""

from collections.abc import Callable
from typing import Any, Self, TypeVar

from sqlalchemy import ColumnElement, Table

from outlive.base import flow
from outlive.db import Row, Store, Tx, leases
from outlive.operating.scans import Scan, any_tenant
from outlive.runs.staff import all_workers
from outlive.runs.tables import serves_tenant

T = TypeVar("T")


def in_each_shard(store: Store, op: Callable[[Tx], T]) -> list[T]:
    """What `op` reads in each shard that holds a tenant which the store sees."""
    return [flow.run(shard.read(op)) for shard in flow.run(store.shards())]


def workers_alive(store: Store) -> list[Row]:
    def read(tx: Tx) -> list[Row]:
        return [row for row in all_workers(tx) if not leases.owner_gone(tx, store.database, row)]

    return flow.run(Store(store.database, pinned=0).read(read))


class Survey:
    """Of one shard. A tenant has only one, so what is found by tenant needs no merging."""

    def __init__(self, tx: Tx, store: Store, workers: list[Row]) -> None:
        self._tx, self._tenant, self._database = tx, store.own_tenant, store.database
        self._workers = workers

    @classmethod
    def of_each_shard(cls, store: Store, workers: list[Row], ask: Callable[[Self], T]) -> list[T]:
        return in_each_shard(store, lambda tx: ask(cls(tx, store, workers)))

    def _is_gone(self, row: Row) -> bool:
        return leases.owner_gone(self._tx, self._database, row)

    def _within(self, table: Table) -> list[ColumnElement[bool]]:
        return [] if self._tenant is None else [table.c.tenant == self._tenant]

    def _by_index(self, table: Table) -> list[ColumnElement[bool]]:
        """Like `_within`. Naming the tenants lets an index that starts with them be used."""
        return self._within(table) or [any_tenant(table, self._tx.dialect.name)]

    def _find(self, scan: Scan, **params: Any) -> list[Row]:
        return scan.rows(self._tx, self._tenant, **params)

    def _versions_served(self, work: Row) -> set[str]:
        own = (worker for worker in self._workers if worker.agent == work.agent)
        return {worker.version for worker in own if serves_tenant(worker, work.tenant)}
