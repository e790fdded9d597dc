"""What is known about an effect that is in doubt, for the person who has to settle it."""

from collections import defaultdict
from collections.abc import Iterable
from datetime import datetime

from outlive.base import flow
from outlive.db import Row, Store, Tx
from outlive.db.damage import Damage
from outlive.db.records import Record, moment
from outlive.effects.api import trails, transition
from outlive.effects.model import Effect, EffectState, Transition
from outlive.effects.return_types import expected_of
from outlive.effects.states import RECONCILE
from outlive.effects.tables import effects as effect_rows
from outlive.ledger import Ledger

_COLUMNS = ("key", "tenant", "state", "attempt", "due_at", "began_at", "reconciler", "expected")


class Inquiry(Record):
    """About an effect's latest attempt."""

    has_reconcile: bool | None
    """None if that is not known, as for an effect that an earlier release sent."""
    said: tuple[Transition, ...]
    """What `reconcile` has answered, oldest first. An answer that it repeats is there once."""
    next_at: datetime | None
    """From when a worker that has the `reconcile` asks again."""
    sent_at: datetime
    quiet_at: datetime | None
    """Until when the request may still be on its way, by the effect's `settle_after`."""
    cause: str
    """Why it became unknown. Empty if it never did."""


def inquiries(ledger: Ledger, effects: Iterable[Effect]) -> dict[str, Inquiry]:
    """By id, with one read for each tenant."""
    keys: dict[str, list[bytes]] = defaultdict(list)
    for effect in effects:
        if ledger._store.sees_all_tenants or effect.tenant == ledger.tenant:
            keys[effect.tenant].append(bytes.fromhex(effect.id))
    found: dict[str, Inquiry] = {}
    for tenant, own in keys.items():
        found |= _of_tenant(Store(ledger._store.database, tenant), tenant, own)
    return found


def _of_tenant(store: Store, tenant: str, keys: list[bytes]) -> dict[str, Inquiry]:
    def read(tx: Tx) -> dict[str, Inquiry]:
        entries = trails(tx, keys)
        rows = (row for row in tx.among(effect_rows, keys, _COLUMNS) if row.tenant == tenant)
        return {row.key.hex(): _inquiry(store, row, entries[row.key]) for row in rows}

    return flow.run(store.read(read))


def _inquiry(store: Store, row: Row, entries: list[Row]) -> Inquiry:
    latest = [entry for entry in entries if entry.attempt == row.attempt]
    said = tuple(transition(Damage(store), entry) for entry in latest if entry.actor == RECONCILE)
    expected = expected_of(store, row)
    has_reconcile = True if said or row.reconciler else False if expected else None
    is_asked = has_reconcile and row.state == EffectState.UNKNOWN and row.due_at is not None
    return Inquiry(
        has_reconcile=has_reconcile,
        said=said,
        next_at=moment(row.due_at) if is_asked else None,
        sent_at=moment(row.began_at),
        quiet_at=moment(row.began_at + expected.settle_after) if expected else None,
        cause=next((entry.why for entry in latest if entry.state == EffectState.UNKNOWN), ""),
    )
