"""`ledger.effects`: what was done to the world, and settling what is unknown."""

from collections.abc import Iterable
from typing import Any

from sqlalchemy import bindparam, select

from outlive.base.flow import Flow, operation
from outlive.base.names import check_name
from outlive.db import Query, Row, Store, Tx, leases
from outlive.db.damage import Damage, whole
from outlive.db.once import Once, WriteOnce, steer, write_plainly
from outlive.db.records import PAGE_SIZE, Page, moment, read_page
from outlive.db.row_isolation import Sieve, sifted
from outlive.decisions.deciding import Decider, Subject
from outlive.decisions.model import Action
from outlive.effects import return_types, states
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
    _write_once: WriteOnce = staticmethod(write_plainly)

    def __init__(self, store: Store) -> None:
        self._store = store

    @operation
    def get(self, id: str, *, allow_damaged: bool = False) -> Flow[Effect]:
        """One effect. A damaged one raises `UnreadableValue`, unless that is allowed."""
        store, tenant = self._store, self._store.tenant
        yield from doubt_orphans(store)
        effect = yield from store.read(lambda tx: _view(tx, store, find_effect(tx, tenant, id)))
        return whole(effect, f"Effect {id}", unless=allow_damaged)

    @operation
    def trail(self, effect: Effect | str) -> Flow[list[Transition]]:
        """Every transition of the effect: when, who and why."""
        store, tenant = self._store, self._store.tenant
        effect_id = effect.id if isinstance(effect, Effect) else effect
        rows = yield from store.read(
            lambda tx: tx.find(trail, effect=find_effect(tx, tenant, effect_id).key)
        )
        # An answer of `reconcile` that settles nothing is stored here too, but is no transition.
        moves = (r for r in rows if (r.actor, r.state) != (states.RECONCILE, EffectState.UNKNOWN))
        return [transition(Damage(store), row) for row in sorted(moves, key=lambda row: row.seq)]

    @operation
    def resolve(
        self, effect: Effect | str, verdict: Verdict, *, by: str, attempt: int | None = None
    ) -> Flow[Effect]:
        """Settle an unknown effect as `Applied` or `NotApplied`, and queue the runs that wait.

        A verdict is about one attempt: that of the record given, or `attempt=` beside an id. If the
        effect has moved on, this raises `StaleVerdict`. A result that cannot be what the effect's
        function returns raises `InvalidInput`, and nothing changes.

        An unknown effect is also settled by a late result, from a process that lost its lease or
        could not reach the database. Such a result replaces neither a later attempt's outcome nor
        an `Applied` verdict. After `NotApplied` it prevents the resend, if that has not begun. If
        it contradicts a verdict, the effect is `flagged`.
        """
        store, tenant = self._store, self._store.tenant
        if not isinstance(verdict, Applied | NotApplied):
            raise UsageError("The verdict must be Applied(result) or NotApplied().")
        decider = Decider(store, check_name(by, "by"))
        # A verdict names its attempt, since the effect may be sent again while a person looks.
        if isinstance(effect, Effect):
            effect_id, about = effect.id, effect.attempt if attempt is None else attempt
        elif attempt is None:
            raise UsageError("Pass the Effect that you looked at, or its attempt= beside the id.")
        else:
            effect_id, about = effect, attempt

        if isinstance(verdict, Applied):
            seen = yield from store.read(lambda tx: find_effect(tx, tenant, effect_id))
            if seen.attempt == about and seen.state in (EffectState.STARTED, EffectState.UNKNOWN):
                verdict = Applied(return_types.checked(store, seen, verdict.result))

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

        # A replay would give the same verdict on whichever attempt is unknown by then.
        once = Once("verdict", [tenant, effect_id, isinstance(verdict, Applied)], is_held=False)
        row = yield from steer(
            store, self._write_once, once, settle, lambda tx: find_effect(tx, tenant, effect_id)
        )
        return states.view(store, row)

    @operation
    def correct(self, effect: Effect | str, result: Any, *, by: str) -> Flow[Effect]:
        """Replace a result that came with a verdict, or supply one that could not be stored.

        The new result is checked as a verdict's is, and nothing is sent. The trail keeps both. You
        can correct an effect until it is undone. What to do about a run that had the wrong result
        depends on what it did with it:

        - It failed on it: retry it. A step around the effect runs again, without sending what it
          had sent.
        - It sent or asked something that rests on it: its replay stops as diverged. Take the wrong
          action back, then retry with `allow_divergence`.
        - It kept it in a LangGraph checkpoint: put the right value in with `update_state`, then
          retry with `allow_divergence`.
        - It passed it to a model, or into another step's or a child's result, or an earlier release
          recorded the step around it: that record stands. A new run gets the right result if the
          effect has an intent. Without one, a new run is a new action, and sends it.
        - It completed: it stays as it is.
        """
        store, tenant = self._store, self._store.tenant
        decider = Decider(store, check_name(by, "by"))
        effect_id = effect.id if isinstance(effect, Effect) else effect

        def look(tx: Tx, *, lock: bool = False) -> tuple[Row, Effect]:
            row = find_effect(tx, tenant, effect_id, lock=lock)
            if not (now := _view(tx, store, row)).correctable:
                raise UsageError(
                    f"The result of {row.name} cannot be corrected: {_why_it_stays(now)}. "
                    "Nothing was changed."
                )
            return row, now

        seen, _ = yield from store.read(look)
        result = return_types.checked(store, seen, result)
        packed = states.pack_given(store, seen.name, result, states.CORRECTED)

        def replace(tx: Tx) -> Row:
            row, was = look(tx, lock=True)
            decider.note(tx, Action.CORRECT, Subject.of_effect(row), result)
            detail = store.pack({"was": was.result, "now": result}, "The correction")
            columns: dict[str, Any] = {"result": packed, "error": None}
            return states.note(tx, row, states.CORRECTED, by=by, detail=detail, **columns)

        return states.view(store, (yield from store.write(replace)))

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

        def read(tx: Tx) -> Page[Effect]:
            rows = read_page(
                tx,
                query,
                order,
                lambda row: row,
                limit=limit,
                after=after,
                newest_first=newest_first,
            )
            judged = states.with_verdicts(tx, rows)
            views = (states.view(store, row, has_verdict=row.key in judged) for row in rows)
            return Page(views, rows.cursor)

        yield from doubt_orphans(store)
        return (yield from store.read(read))


def _view(tx: Tx, store: Store, row: Row) -> Effect:
    return states.view(store, row, has_verdict=bool(states.with_verdicts(tx, [row])))


def _why_it_stays(effect: Effect) -> str:
    if effect.state is not EffectState.COMPLETED:
        return f"the effect is {effect.state}, and has none"
    if effect.removed or effect.undone:
        return f"the effect was {'removed' if effect.removed else 'undone'}"
    return "it is what the call itself returned"


def trails(tx: Tx, keys: Iterable[bytes]) -> dict[bytes, list[Row]]:
    """The entries of each of these effects, in order."""
    found: dict[bytes, list[Row]] = {key: [] for key in keys}
    for row in sorted(tx.among(trail, found, by="effect"), key=lambda row: row.seq):
        found[row.effect].append(row)
    return found


def transition(damage: Damage, row: Row) -> Transition:
    return damage.record(
        Transition,
        state=row.state,
        attempt=row.attempt,
        at=moment(row.at),
        by=row.actor,
        why=row.why,
        detail=damage.unpack("detail", row.detail),
    )


def find_effect(tx: Tx, tenant: str, effect_id: str, *, lock: bool = False) -> Row:
    try:
        row = tx.get(effects, key=bytes.fromhex(effect_id), tenant=tenant, lock=lock)
    except (TypeError, ValueError):
        row = None
    if row is None:
        raise NotFound(f"Tenant {tenant!r} has no effect {effect_id!r}.")
    return row
