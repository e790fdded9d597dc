"""The stored handlers, with the notices that they have yet to handle."""

from sqlalchemy import ColumnElement, select

from outlive.db import Row, Store, Tx
from outlive.errors import NotFound
from outlive.ledger import Ledger
from outlive.notices.handlers import Handler
from outlive.operating.roles import Role, role_of
from outlive.operating.survey import in_each_shard
from outlive.runs.model import ENDED, RunStatus
from outlive.runs.tables import runs


def find_handler(ledger: Ledger, name: str) -> Handler:
    """One that was declared on a scoped ledger is found through that, as it is removed."""
    tenant = ledger._store.own_tenant
    namesakes = [one for one in ledger.handlers.list() if one.name == name]
    for handler in namesakes:
        if handler.tenant == tenant:
            return handler
    if not namesakes:
        raise NotFound(f"There is no handler {name!r}.")
    if tenant is None:
        raise NotFound(f"Handler {name!r} was declared for tenant {namesakes[0].tenant!r} alone.")
    raise NotFound(f"Handler {name!r} was declared for every tenant. Leave out --tenant.")


def orphaned_notices(ledger: Ledger, removed: Handler) -> list[Row]:
    """The `tenant` and `id` of its open runs, but for those that a namesake is there for."""
    covered = {one.tenant for one in ledger.handlers.list() if one.name == removed.name}
    if None in covered:
        return []
    where: list[ColumnElement[bool]] = [
        runs.c.status.in_([status for status in RunStatus if status not in ENDED]),
        runs.c.agent == removed.name,
    ]
    if removed.tenant is not None:
        where.append(runs.c.tenant == removed.tenant)

    def read(tx: Tx) -> list[Row]:
        rows = tx.all(select(*runs.c["tenant", "id", "agent", "heard"]).where(*where))
        return [row for row in rows if role_of(row) is Role.HANDLER and row.tenant not in covered]

    found = in_each_shard(Store(ledger._store.database, removed.tenant), read)
    return [row for rows in found for row in rows]
