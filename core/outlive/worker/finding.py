"""What a worker looks for in the database. Runs that wait, or wait their turn, cost it nothing."""

from collections.abc import Collection, Iterator, Mapping
from typing import TypeAlias

from sqlalchemy import bindparam, select, true

from outlive.db import Query, Row, Store, Tx
from outlive.effects import reconciling
from outlive.effects.model import EffectState
from outlive.effects.policy import EffectPolicy, Reconcilers
from outlive.effects.tables import calls, effects
from outlive.runs import claims
from outlive.runs.claims import Claim
from outlive.runs.tables import runs
from outlive.runs.terms import NO_TERMS

_due = (
    select(runs)
    .where(runs.c.agent_key == bindparam("agent_key"), runs.c.due_at <= bindparam("now"))
    .order_by(runs.c.due_at)
    .limit(bindparam("limit"))
)
_own = _due.where(runs.c.tenant == bindparam("tenant"))
_DUE = Query(_due), Query(_own)
_TAKE = Query(_due.with_for_update(skip_locked=True)), Query(_own.with_for_update(skip_locked=True))
_OWNERS = Query(select(runs.c.owner).where(runs.c.owner.is_not(None)).distinct())

Served: TypeAlias = Mapping[bytes, str | None]
"""By agent key, the one tenant that the agent's ledger sees, or None if it sees all."""


def _find(
    tx: Tx, queries: tuple[Query, Query], served: Served, now: float, limit: int
) -> Iterator[Row]:
    anyones, own = queries
    for key, tenant in served.items():
        if tenant is None:
            yield from tx.all(anyones, agent_key=key, now=now, limit=limit)
        else:
            yield from tx.all(own, agent_key=key, now=now, limit=limit, tenant=tenant)


def any_due(tx: Tx, store: Store, served: Served) -> bool:
    return any_pending(tx, served, 0) or bool(_dead_owners(tx, store))


def _dead_owners(tx: Tx, store: Store) -> list[str]:
    if tx.dialect.name != "sqlite":
        return []
    return [owner for (owner,) in tx.tuples(_OWNERS) if store.database.backend.is_dead(owner)]


def take(tx: Tx, store: Store, served: Served, room: int, idle: bool) -> list[Claim]:
    """Claim up to `room` due runs, longest due first.

    Nothing behind a run that must execute alone is taken, so that the worker empties for it.
    """
    for owner in _dead_owners(tx, store):
        tx.execute(
            runs.update().where(runs.c.owner == owner, runs.c.due_at > tx.now).values(due_at=tx.now)
        )
    due = list(_find(tx, _TAKE, served, tx.now, room))
    taken: list[Claim] = []
    for run in sorted(due, key=lambda row: row.due_at)[:room]:
        alone = claims.needs_isolation(run)
        if alone and (taken or not idle):
            break
        if (claim := claims.claim(tx, store, run, NO_TERMS)) is not None:
            taken.append(claim)
            if alone:
                break
    return taken


def any_pending(tx: Tx, served: Served, horizon: float) -> bool:
    """Whether a run is owned, due, or due within `horizon` seconds."""
    return any(_find(tx, _DUE, served, tx.now + horizon, 1))


def unknown_effects(
    tx: Tx,
    policies: Mapping[str, Reconcilers],
    served: Served,
    tenants: Collection[str | None],
    horizon: float = 0,
    *,
    besides: Collection[bytes] = (),
    take: bool = False,
) -> list[Row]:
    """The unknown effects that are due for `reconcile`. Taking them keeps other workers off.

    So these are only those whose `reconcile` is at hand, or which hold up a run that is `served`.
    """
    if not policies:
        return []
    own = [key for known in policies.values() for key in known if key is not None]
    undisputed = [name for name, known in policies.items() if None in known]
    parked = select(calls.c.key).where(
        calls.c.effect == effects.c.key,
        calls.c.blocked == true(),
        runs.c.key == calls.c.run,
        runs.c.agent_key.in_(list(served)),
    )
    unmarked = effects.c.reconciler.is_(None) & effects.c.name.in_(undisputed)
    query = (
        select(effects)
        .where(effects.c.due_at <= tx.now + horizon, effects.c.state == EffectState.UNKNOWN)
        .where(effects.c.name.in_(list(policies)))
        .where(effects.c.reconciler.in_(own) | unmarked | parked.exists())
        .order_by(effects.c.due_at)
        .limit(8)
    )
    if None not in tenants:
        query = query.where(effects.c.tenant.in_(tenants))
    if besides:
        query = query.where(effects.c.key.not_in(besides))
    if not take:
        return tx.all(query)
    return [
        tx.change(effects, row, due_at=reconciling.next_check(tx.now, row))
        for row in tx.all(query.with_for_update(skip_locked=True))
    ]


def serves(served: Served, run: Row) -> bool:
    return run.agent_key in served and served[run.agent_key] in (None, run.tenant)


def is_unasked(row: Row, policy: EffectPolicy | None) -> bool:
    """Whether `reconcile` has yet to be asked about an effect at a time when its answer counts."""
    quiet_from = policy and row.began_at + policy.span("settle_after")
    return bool(row.due_at in (row.updated_at, quiet_from))
