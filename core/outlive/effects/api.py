"""`ledger.effects`: what was done to the world, and settling what is unknown."""

from sqlalchemy import bindparam, select

from outlive.base.flow import Flow, operation
from outlive.base.names import check_name
from outlive.db import Query, Row, Store, Tx, leases
from outlive.db.damage import Damage, whole
from outlive.db.records import PAGE_SIZE, Page, moment, read_page
from outlive.db.sifting import Sieve, sifted
from outlive.decisions.deciding import Decider, Subject
from outlive.decisions.model import Action
from outlive.effects import states
from outlive.effects.listing import listed
from outlive.effects.model import Applied, Effect, EffectState, NotApplied, Transition, Verdict
from outlive.effects.tables import effects, trail
from outlive.errors import NotFound, UsageError

_owned = select(effects.c.key, effects.c.owner, effects.c.due_at)
_STARTED = Query(_owned.where(effects.c.due_at.is_not(None), effects.c.owner.is_not(None)))
_STARTED_IN_TENANT = Query(
    _owned.where(effects.c.tenant == bindparam("tenant"), effects.c.state == EffectState.STARTED)
)


def doubt_orphans(store: Store) -> Flow[None]:
    """Mark as unknown the effects whose owner is gone: the tenant's, or a pinned shard's."""
    started, tenant = _STARTED_IN_TENANT if store.pinned is None else _STARTED, store.tenant

    def find(tx: Tx) -> list[bytes]:
        rows = tx.all(started, tenant=tenant)
        return [row.key for row in rows if leases.owner_gone(tx, store.database, row)]

    def mark(tx: Tx, sieve: Sieve) -> None:
        tx.leave_frames()
        locked = (tx.get(effects, key=key, lock=True) for key in sorted(orphans))
        for row in sieve.each(tx, effects, filter(None, locked)):
            states.doubt_if_orphaned(tx, store, row)

    if orphans := (yield from store.read(find)):
        yield from sifted(store, mark)


class Effects:
    def __init__(self, store: Store) -> None:
        self._store = store

    @operation
    def get(self, id: str, *, allow_damaged: bool = False) -> Flow[Effect]:
        store, tenant = self._store, self._store.tenant
        yield from doubt_orphans(store)
        row = yield from store.read(lambda tx: find_effect(tx, tenant, id))
        return whole(states.view(store, row), f"Effect {id}", unless=allow_damaged)

    @operation
    def trail(self, effect: Effect | str) -> Flow[list[Transition]]:
        """Every transition of the effect: when, who and why."""
        store, tenant = self._store, self._store.tenant
        effect_id = effect.id if isinstance(effect, Effect) else effect
        rows = yield from store.read(
            lambda tx: tx.find(trail, effect=find_effect(tx, tenant, effect_id).key)
        )
        return [_transition(Damage(store), row) for row in sorted(rows, key=lambda row: row.seq)]

    @operation
    def resolve(
        self, effect: Effect | str, verdict: Verdict, *, by: str, attempt: int | None = None
    ) -> Flow[Effect]:
        """Settle an unknown effect, and queue the runs that wait for it.

        A verdict is about one attempt: that of the record given, or `attempt=` beside an id.
        """
        store, tenant = self._store, self._store.tenant
        if not isinstance(verdict, Applied | NotApplied):
            raise UsageError("The verdict must be Applied(result) or NotApplied().")
        decider = Decider(store, check_name(by, "by"))
        if isinstance(effect, Effect):
            effect_id, about = effect.id, effect.attempt if attempt is None else attempt
        elif attempt is None:
            raise UsageError("Pass the Effect that you looked at, or its attempt= beside the id.")
        else:
            effect_id, about = effect, attempt

        def settle(tx: Tx) -> Row:
            row = states.settle(
                tx, store, find_effect(tx, tenant, effect_id).key, about, verdict, by
            )
            if isinstance(verdict, NotApplied):
                decider.note(tx, Action.NOT_APPLIED, Subject.of_effect(row))
            else:
                result = None if row.call is None else verdict.result
                decider.note(tx, Action.APPLIED, Subject.of_effect(row), result)
            return row

        return states.view(store, (yield from store.write(settle)))

    @operation
    def list(
        self,
        *,
        state: str | None = None,
        name: str | None = None,
        run_id: str | None = None,
        flagged: bool | None = None,
        limit: int = PAGE_SIZE,
        after: str | None = None,
        newest_first: bool = False,
    ) -> Flow[Page[Effect]]:
        """Effects, oldest first. `run_id` gives those that the run met, whoever sent them."""
        store, tenant = self._store, self._store.tenant
        query = select(effects).where(*listed(tenant, state, name, run_id, flagged))
        order = [effects.c.created_at, effects.c.service_key]
        yield from doubt_orphans(store)
        return (
            yield from store.read(
                lambda tx: read_page(
                    tx,
                    query,
                    order,
                    lambda row: states.view(store, row),
                    limit=limit,
                    after=after,
                    newest_first=newest_first,
                )
            )
        )


def _transition(damage: Damage, row: Row) -> Transition:
    return damage.record(
        Transition,
        state=row.state,
        attempt=row.attempt,
        at=moment(row.at),
        by=row.actor,
        why=row.why,
        detail=damage.unpack("detail", row.detail),
    )


def find_effect(tx: Tx, tenant: str, effect_id: str) -> Row:
    try:
        row = tx.get(effects, key=bytes.fromhex(effect_id), tenant=tenant)
    except (TypeError, ValueError):
        row = None
    if row is None:
        raise NotFound(f"Tenant {tenant!r} has no effect {effect_id!r}.")
    return row
