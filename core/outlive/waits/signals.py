"""Named events, numbered in the order of their commits within a tenant."""

from collections.abc import Callable

from sqlalchemy import bindparam, func, select

from outlive.base.names import digest
from outlive.db import Query, Row, Tx
from outlive.waits.tables import signals

_LATEST = Query(select(func.max(signals.c.number)).where(signals.c.tenant == bindparam("tenant")))
_NEXT = Query(
    select(signals)
    .where(signals.c.event_key == bindparam("event_key"), signals.c.number > bindparam("after"))
    .order_by(signals.c.number)
    .limit(1)
)


def event_key(tenant: str, event: str) -> bytes:
    return digest("event", tenant, event)


def latest(tx: Tx, tenant: str) -> int:
    return int(tx.scalar(_LATEST, tenant=tenant) or 0)


def latest_soon(tx: Tx, tenant: str) -> Callable[[], int]:
    row = tx.guess_unchanged(_LATEST, tenant=tenant)
    return lambda: int(row()[0] or 0)


def take_turn(tx: Tx, tenant: str) -> None:
    """Senders and those who start to listen take turns, so that no signal slips between them."""
    tx.lock(digest("signals", tenant))


def first_after(tx: Tx, tenant: str, event: str, after: int) -> Row | None:
    return tx.first(_NEXT, event_key=event_key(tenant, event), after=after)


def add(tx: Tx, tenant: str, event: str, payload: bytes) -> Row:
    take_turn(tx, tenant)
    return tx.create(
        signals,
        tenant=tenant,
        number=latest(tx, tenant) + 1,
        event_key=event_key(tenant, event),
        event=event,
        payload=payload,
        created_at=tx.now,
    )
