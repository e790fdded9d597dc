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
    """The audit log: who approved, settled, cancelled or changed something, and when.

    A decision is recorded in its tenant, in the transaction that carries it out. A call that is
    refused, or that repeats what is already so, records none. Outlive does not check the name in
    `by=`. What it does by itself, such as a `reconcile`'s verdict or an `undo_on`, is in the
    effect's trail and the run's timeline instead.

    | `action` | Without `by=` |
    |---|---|
    | `wait.approve`, `wait.reject`, `wait.answer` | It is required |
    | `effect.applied`, `effect.not_applied`, `effect.correct` | It is required |
    | `effect.acknowledge`, `effect.undo`, `run.undo` | It is required |
    | `run.allow_divergence`, `settings.update` | It is required |
    | `run.cancel`, `run.retry` | Under the host and process id |
    | `schedule.pause`, `.resume`, `.run_now`, `.delete` | Under the host and process id |
    | `event.send`, `memory.forget`, `source.revoke` | Not recorded |
    | `thread.fork`, `thread.delete`, `handler.remove` | Not recorded |
    | `user.erase`, `tenant.prune`, as they begin | Not recorded |
    | `keys.rotate`, once it is through | Not recorded |

    A rotation, or the removal of a handler of all tenants, is recorded in the tenant "default".

    A decision is removed with what it is about:

    - With its run, when that is pruned or erased or its thread is deleted.
    - With its effect, at the latest.
    - If it has no run, when `prune` finds it old enough.
    - If it is about a user's schedule, memory, thread or revocation, also when they are erased.

    An erasure's entry does not say who was erased, and a forgotten memory's has none of its text.
    Erasing a user leaves their name on what they decided about others, and an event's payload
    belongs to no user. Answers and verdicts from schema revision 0001 are listed without what was
    entered, which is still on the wait or the effect.
    """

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
