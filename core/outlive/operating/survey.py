"""Reading across tenants, in a transaction for each shard, knowing which workers are alive."""

from collections.abc import Callable
from typing import Any, Self, TypeVar

from sqlalchemy import ColumnElement, Table, bindparam, select

from outlive.base import flow
from outlive.db import Query, Row, Store, Tx, leases
from outlive.db.schema import meta
from outlive.notices import handlers
from outlive.operating.roles import name_of
from outlive.operating.scans import Scan, any_tenant
from outlive.runs.able_workers import all_workers
from outlive.runs.model import RunStatus
from outlive.runs.tables import agent_key, runs, serves_tenant
from outlive.schedules.tables import schedules

T = TypeVar("T")

# No index has a tenant's agents, and one would cost every run.
_latest = (
    select(runs.c.agent, runs.c.version)
    .where(runs.c.tenant == bindparam("tenant"), runs.c.status == bindparam("status"))
    .order_by(runs.c.created_at.desc())
    .limit(1000)
)
_LATEST_AGENTS = Query(select(_latest.subquery()).distinct())


def in_each_shard(store: Store, op: Callable[[Tx], T]) -> list[T]:
    """What `op` reads in each shard that holds a tenant which the store sees."""
    return [flow.run(shard.read(op)) for shard in flow.run(store.shards())]


def workers_alive(store: Store) -> list[Row]:
    """The entries of those that could serve a tenant which the store sees."""
    tenant = store.own_tenant

    def read(tx: Tx) -> list[Row]:
        rows = (row for row in all_workers(tx) if tenant is None or serves_tenant(row, tenant))
        return [row for row in rows if not leases.owner_gone(tx, store.database, row)]

    return flow.run(Store(store.database, pinned=0).read(read))


def workers_shown(store: Store, alive: list[Row]) -> list[Row]:
    """A worker for every tenant has others' agents too. A tenant is shown those that it uses."""
    if (tenant := store.own_tenant) is None:
        return alive
    shared = {row.key for row in alive if row.agent_key == agent_key(row.agent, row.version)}
    used = flow.run(store.read(lambda tx: _agents_in_use(tx, tenant))) if shared else set()
    return [row for row in alive if row.key not in shared or name_of(row) in used]


def _agents_in_use(tx: Tx, tenant: str) -> set[str]:
    """By its schedules, its handlers, and its latest runs in each status."""
    found = {
        one.name
        for one in handlers.parse(tx.get(meta, id=1).handlers)
        if one.tenant in (None, tenant)
    }
    scheduled = select(schedules.c.agent).where(schedules.c.tenant == tenant).distinct()
    found.update(agent for (agent,) in tx.tuples(scheduled))
    for status in RunStatus:
        found.update(map(name_of, tx.all(_LATEST_AGENTS, tenant=tenant, status=status)))
    return found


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
