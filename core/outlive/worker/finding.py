"""What a worker looks for in the database. Runs that wait, or wait their turn, cost it nothing."""

from collections.abc import Collection, Mapping
from typing import Any, NamedTuple

from sqlalchemy import bindparam, func, select, true

from outlive.db import Query, Row, Store, Tx
from outlive.db.row_isolation import Sieve
from outlive.effects import reconciling
from outlive.effects.declared import Reconcilers
from outlive.effects.model import EffectState
from outlive.effects.policy import EffectPolicy
from outlive.effects.tables import calls, effects
from outlive.runs import claims, gates, queue, status
from outlive.runs.claims import Claim
from outlive.runs.model import RunStatus
from outlive.runs.outlook import Outlook, is_due, outlook
from outlive.runs.tables import IS_HELD, IS_READY, IS_TIMED, runs
from outlive.worker.duties import Duties, Duty

_of_agent, _of_tenant = (
    runs.c.agent_key == bindparam("agent_key"),
    runs.c.tenant == bindparam("only"),
)
_come_due = select(runs.c.key).where(_of_agent, IS_TIMED, runs.c.due_at <= bindparam("now"))
_PROMOTE = Query(
    runs.update()
    .where(runs.c.key.in_(_come_due.limit(1000).with_for_update(skip_locked=True)))
    .values(ready=true(), rank=func.coalesce(runs.c.rank, 0))
)


def _anything(*scope: Any) -> Query:
    ready = select(runs.c.key).where(_of_agent, IS_READY, *scope)
    ready = ready.order_by(runs.c.rank, runs.c.tenant)  # so that no planner reads the table
    timed = _come_due.where(*scope).order_by(runs.c.ready, runs.c.due_at)
    return Query(select(*(one.limit(1).scalar_subquery() for one in (ready, timed))))


_ANYTHING, _ANYTHING_OF_TENANT = _anything(), _anything(_of_tenant)
_OWNERS = Query(select(runs.c.owner).where(runs.c.owner.is_not(None)).distinct())
_PARENTS = Query(
    select(runs)
    .where(_of_agent, runs.c.awaits.is_not(None), runs.c.key > bindparam("after"))
    .order_by(runs.c.key)
    .limit(100)
)


def _scope(key: bytes, duty: Duty) -> dict[str, Any]:
    return {"agent_key": key} | ({} if duty.tenant is None else {"only": duty.tenant})


def with_work(tx: Tx, duties: Duties, horizon: float = 0) -> list[bytes]:
    """The agent keys that have a run that is due, or owned or due within `horizon` seconds."""
    found = []
    for key, duty in duties.items():
        query = _ANYTHING if duty.tenant is None else _ANYTHING_OF_TENANT
        if any(tx.tuples(query, now=tx.now + horizon, **_scope(key, duty))[0]):
            found.append(key)
    return found


def dead_owners(tx: Tx, store: Store) -> list[str]:
    if tx.dialect.name != "sqlite":
        return []
    return [owner for (owner,) in tx.tuples(_OWNERS) if store.database.backend.is_dead(owner)]


class Taking(NamedTuple):
    claims: list[Claim]
    has_moved: bool = False
    """Whether any run has left the queue."""
    must_empty: bool = False
    """The next run must execute alone. Nothing behind it is taken, so the worker empties for it."""


def take(
    tx: Tx,
    store: Store,
    duties: Duties,
    turns: Mapping[bytes, str],
    room: int,
    idle: bool,
    sieve: Sieve,
) -> Taking:
    """Claim up to `room` due runs.

    `turns` has the tenant that each agent served last. Agents take turns in the order of `duties`.
    """
    for owner in dead_owners(tx, store):
        tx.execute(
            runs.update().where(runs.c.owner == owner, runs.c.due_at > tx.now).values(due_at=tx.now)
        )
    for name in sorted({one.program.name for one in duties.values() if one.program.terms.rules}):
        gates.take_turn(tx, name)  # in one order for all workers
    lanes = []
    for key, duty in duties.items():
        tx.execute(_PROMOTE, agent_key=key, now=tx.now)
        ready = queue.READY if duty.tenant is None else queue.READY_OF_TENANT
        lanes.append(ready.lock_next(tx, room, turns.get(key, ""), **_scope(key, duty)))
    candidates = queue.interleaved(lanes)
    highest = min((run.rank for run in candidates), default=0)
    taken: list[Claim] = []
    has_moved = False
    for run in sieve.each(tx, runs, [run for run in candidates if run.rank == highest][:room]):
        terms = duties[run.agent_key].program.terms
        if has_moved and (terms.rules or run.status != RunStatus.QUEUED):
            run = tx.get(runs, key=run.key)  # an earlier claim may have changed it
        if (alone := claims.needs_isolation(run)) and (taken or not idle):
            return Taking(taken, has_moved, must_empty=True)
        has_moved = True
        if run.ready is None:
            continue
        if run.due_at is None or not is_due(tx, store.database, run):
            tx.change(runs, run, ready=None)  # its lease was renewed, or an older build took it
        elif (claim := claims.claim(tx, store, run, terms)) is not None:
            taken.append(claim)
            if alone:
                break
    return Taking(taken, has_moved)


def any_held(tx: Tx, duties: Duties, horizon: float) -> bool:
    """Whether a limit holds a run back that is to ask again within `horizon` seconds."""
    # However far off its room is, it asks again within the longest hold, which a lease may exceed.
    horizon = min(horizon, gates.LONGEST_HOLD / 2)
    for gate in tx.all(
        gates.due({duty.program.name for duty in duties.values()}, tx.now + horizon)
    ):
        kinds = select(runs.c.agent_key, runs.c.tenant).where(IS_HELD, runs.c.held == gate.bucket)
        if any(serves(duties, run) for run in tx.all(kinds.distinct())):
            return True
    return False


def stranded(tx: Tx, store: Store, key: bytes, after: bytes) -> tuple[list[bytes], bytes]:
    """Of the next few parked parents, those that should go on, and where to look next time.

    An older build tells no parent of a child's end, and a child's last worker may have gone.
    """
    parents = tx.all(_PARENTS, agent_key=key, after=after)
    waiting = (run for run in parents if run.status == RunStatus.WAITING)
    due = [run.key for run in waiting if outlook(tx, store.database, run) is Outlook.DUE]
    return due, parents[-1].key if len(parents) == 100 else b""


def wake(tx: Tx, keys: Collection[bytes], sieve: Sieve) -> None:
    locked = (tx.get(runs, key=key, lock=True) for key in keys)
    for run in sieve.each(tx, runs, filter(None, locked)):
        status.wake(tx, run)


def unknown_effects(
    tx: Tx,
    policies: Mapping[str, Reconcilers],
    served: Duties,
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


def serves(duties: Duties, run: Row) -> bool:
    return run.agent_key in duties and duties[run.agent_key].tenant in (None, run.tenant)


def is_unasked(row: Row, policy: EffectPolicy | None) -> bool:
    """Whether `reconcile` has yet to be asked about an effect at a time when its answer counts."""
    quiet_from = policy and row.began_at + policy.span("settle_after")
    return bool(row.due_at in (row.updated_at, quiet_from))
