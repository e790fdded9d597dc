"""`ledger.decisions`."""

from sqlalchemy import select

from outlive.base.flow import Flow, operation
from outlive.base.names import check_name
from outlive.db import Store
from outlive.db.records import PAGE_SIZE, Page, member, read_page
from outlive.decisions.model import Action, Decision
from outlive.decisions.queries import view
from outlive.decisions.tables import HEAD, decisions
from outlive.runs.tables import run_key


class Decisions:
    def __init__(self, store: Store) -> None:
        self._store = store

    @operation
    def list(
        self,
        *,
        by: str | None = None,
        action: str | None = None,
        run_id: str | None = None,
        limit: int = PAGE_SIZE,
        after: str | None = None,
        newest_first: bool = False,
    ) -> Flow[Page[Decision]]:
        """Who decided what, oldest first. A run's include those about its waits and effects."""
        store, tenant = self._store, self._store.tenant
        # A run's key holds its tenant. Naming that too would draw SQLite to the tenant's index.
        if run_id is None:
            query = select(decisions).where(decisions.c.tenant == tenant)
        else:
            query = select(decisions).where(decisions.c.run == run_key(tenant, run_id))
        if by is not None:
            head = check_name(by, "by")[:HEAD]
            query = query.where(decisions.c.actor_head == head)
            # PostgreSQL would multiply the two chances, expect few rows, and sort them all.
            if len(head) == HEAD:
                query = query.where(decisions.c.actor == by)
        if action is not None:
            query = query.where(decisions.c.action == member(Action, action, "action"))
        return store.read(
            lambda tx: read_page(
                tx,
                query,
                [decisions.c.at, decisions.c.id],
                lambda row: view(store, row),
                limit=limit,
                after=after,
                newest_first=newest_first,
            )
        )
