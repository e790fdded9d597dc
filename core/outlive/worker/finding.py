"""What a worker looks for in the database. Runs that wait, or wait their turn, cost it nothing."""

from collections.abc import Collection

from sqlalchemy import bindparam, select

from outlive.db import Query, Row, Store, Tx
from outlive.effects import reconciling
from outlive.effects.model import EffectState
from outlive.effects.policy import EffectPolicy
from outlive.effects.tables import effects
from outlive.runs import claims
from outlive.runs.claims import Claim
from outlive.runs.tables import runs

_due = (
    select(runs)
    .where(runs.c.agent_key == bindparam("agent_key"), runs.c.due_at <= bindparam("now"))
    .order_by(runs.c.due_at)
    .limit(bindparam("limit"))
)
_DUE = Query(_due)
_TAKE = Query(_due.with_for_update(skip_locked=True))
_OWNERS = Query(select(runs.c.owner).where(runs.c.owner.is_not(None)).distinct())


def any_due(tx: Tx, store: Store, served: Collection[bytes]) -> bool:
    due = (tx.first(_DUE, agent_key=key, now=tx.now, limit=1) for key in served)
    return any(due) or bool(_dead_owners(tx, store))


def _dead_owners(tx: Tx, store: Store) -> list[str]:
    if tx.dialect.name != "sqlite":
        return []
    return [owner for (owner,) in tx.tuples(_OWNERS) if store.database.backend.is_dead(owner)]


def take(tx: Tx, store: Store, served: Collection[bytes], room: int, idle: bool) -> list[Claim]:
    """Claim up to `room` due runs, longest due first.

    Nothing behind a run that must execute alone is taken, so that the worker empties for it.
    """
    for owner in _dead_owners(tx, store):
        tx.execute(
            runs.update().where(runs.c.owner == owner, runs.c.due_at > tx.now).values(due_at=tx.now)
        )
    due = [row for key in served for row in tx.all(_TAKE, agent_key=key, now=tx.now, limit=room)]
    taken: list[Claim] = []
    for run in sorted(due, key=lambda row: row.due_at)[:room]:
        alone = claims.needs_isolation(run)
        if alone and (taken or not idle):
            break
        if (claim := claims.claim(tx, store, run)) is not None:
            taken.append(claim)
            if alone:
                break
    return taken


def any_pending(tx: Tx, served: Collection[bytes], horizon: float) -> bool:
    """Whether a run is owned, due, or due within `horizon` seconds."""
    return any(tx.first(_DUE, agent_key=key, now=tx.now + horizon, limit=1) for key in served)


def unknown_effects(tx: Tx, names: Collection[str], horizon: float, *, take: bool) -> list[Row]:
    """The unknown effects that are due for `reconcile`. Taking them keeps other workers off."""
    query = (
        select(effects)
        .where(effects.c.due_at <= tx.now + horizon, effects.c.state == EffectState.UNKNOWN)
        .where(effects.c.name.in_(names))
        .order_by(effects.c.due_at)
        .limit(8)
    )
    if not take:
        return tx.all(query)
    return [
        tx.change(effects, row, due_at=reconciling.next_check(tx.now, row))
        for row in tx.all(query.with_for_update(skip_locked=True))
    ]


def is_unasked(row: Row, policy: EffectPolicy) -> bool:
    """Whether `reconcile` has yet to be asked about an effect at a time when its answer counts."""
    return bool(row.due_at <= max(row.updated_at, row.began_at + policy.span("settle_after")))
