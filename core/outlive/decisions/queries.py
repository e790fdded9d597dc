"""The decisions about one thing."""

from collections.abc import Collection, Iterator

from sqlalchemy import select

from outlive.base.names import digest
from outlive.db import Row, Store, Tx
from outlive.db.damage import Damage
from outlive.db.records import moment
from outlive.decisions.model import Action, Decision
from outlive.decisions.tables import decisions
from outlive.runs.model import RunStatus
from outlive.runs.tables import run_key, runs


def key_of(tenant: str, kind: str, subject: str) -> bytes:
    """A run or an effect is known by its own key, which a tombstone keeps."""
    if kind == "run":
        return run_key(tenant, subject)
    return bytes.fromhex(subject) if kind == "effect" else digest("decision", tenant, kind, subject)


def latest(
    tx: Tx, tenant: str, kind: str, subject: str, among: Collection[Action] = ()
) -> Row | None:
    key = key_of(tenant, kind, subject)
    query = select(decisions).where(decisions.c.about == key)
    if among:
        query = query.where(decisions.c.action.in_(among))
    found = tx.all(query.order_by(decisions.c.at.desc()).limit(1))
    if kind == "run" and (run := tx.get(runs, key=key)) is not None:
        found += [row for row in _inherited(tx, run) if not among or row.action in among]
    return max(found, key=lambda row: row.at, default=None)


def steering(tx: Tx, run: Row) -> list[Row]:
    """Those that started, cancelled, retried or undid a run, in no order."""
    rows = tx.find(decisions, run=run.key)
    own = [row for row in rows if row.about == run.key or row.action == Action.RUN_NOW]
    return [*own, *_inherited(tx, run)]


def _inherited(tx: Tx, run: Row) -> Iterator[Row]:
    """Those about an ancestor that have reached it. One transaction has one time."""
    cancelled_at = run.updated_at if run.status == RunStatus.CANCELLED else None
    below = run if cancelled_at or run.undo else None
    while below is not None and below.parent is not None and not below.detached:
        for row in tx.find(decisions, about=below.parent):
            is_cancel = row.action == Action.CANCEL and row.at == cancelled_at
            is_undo = row.action == Action.UNDO and row.at >= run.created_at
            if row.tenant == run.tenant and (is_cancel or is_undo):
                yield row
        below = tx.get(runs, key=below.parent)


def view(store: Store, row: Row) -> Decision:
    damage = Damage(store)
    return damage.record(
        Decision,
        id=row.id,
        tenant=row.tenant,
        at=moment(row.at),
        by=row.actor,
        action=row.action,
        subject=row.subject,
        name=row.name,
        run_id=row.run_id,
        detail=damage.unpack("detail", row.detail),
    )
