"""How many there are, for filters and badges. It reads no payload."""

import itertools
from collections import Counter
from collections.abc import Callable
from enum import StrEnum
from typing import Any, TypeAlias

from sqlalchemy import (
    Column,
    ColumnElement,
    Select,
    Table,
    and_,
    bindparam,
    exists,
    func,
    null,
    select,
    union,
    union_all,
)

from outlive.base import flow
from outlive.db import Query, Tx, leases
from outlive.db.index_probes import each_tenant
from outlive.db.records import INT32, Record, member, positive
from outlive.db.schema import spelled
from outlive.effects import listing as effect_listing
from outlive.effects.api import doubt_orphans
from outlive.effects.model import EffectState
from outlive.effects.tables import effects
from outlive.history.tables import threads
from outlive.ledger import Ledger
from outlive.memory.tables import shelves
from outlive.operating.scans import NOW, TENANT
from outlive.operating.survey import in_each_shard
from outlive.runs import listing as run_listing
from outlive.runs.model import RunStatus
from outlive.runs.tables import runs
from outlive.schedules.tables import schedules
from outlive.usage.tables import usage
from outlive.waits.api import has_status
from outlive.waits.model import WaitKind, WaitStatus
from outlive.waits.tables import waits

MOST_COUNTED = 150_000
MOST_READ_FOR_NAMES = 2_000
"""In each state. No index has a name, so each of these rows has to be fetched."""
MOST_NAMES = 30


class Facets(Record):
    """How many a list would hold with each value of one filter, and the others as they are."""

    states: dict[str, int]
    names: dict[str, int]
    """Of agents or effects, the commonest first."""
    partial: frozenset[str]
    """Of "states" and "names", those whose counting stopped early: there are at least so many."""


Listed: TypeAlias = Callable[[str, str | None], list[ColumnElement[bool]]]
"""The conditions of a list with this state, and with this name if one is given."""


def count_runs(
    ledger: Ledger,
    *,
    status: str | None = None,
    agent: str | None = None,
    thread: str | None = None,
    user: str | None = None,
    parent: str | None = None,
) -> Facets:
    of = {"thread": thread, "user": user, "parent": parent}
    return _facets(
        ledger,
        RunStatus,
        runs.c.agent,
        lambda state, name: run_listing.listed(ledger.tenant, state, agent=name, **of),
        None if status is None else member(RunStatus, status, "status"),
        agent,
    )


def count_effects(
    ledger: Ledger, *, state: str | None = None, name: str | None = None, run_id: str | None = None
) -> Facets:
    flow.run(doubt_orphans(ledger._store))
    return _facets(
        ledger,
        EffectState,
        effects.c.name,
        lambda one, named: effect_listing.listed(ledger.tenant, one, name=named, run_id=run_id),
        None if state is None else member(EffectState, state, "state"),
        name,
    )


def _facets(
    ledger: Ledger,
    every: type[StrEnum],
    column: Column[str],
    listed: Listed,
    state: str | None,
    name: str | None,
) -> Facets:
    """State by state, so that a common one cannot crowd out a rare one."""

    def count(one: str) -> ColumnElement[int]:
        some = select(null()).where(*listed(one, name)).limit(MOST_COUNTED)
        return select(func.count()).select_from(some.subquery()).scalar_subquery()

    def by_name(one: str) -> Select[*tuple[Any, ...]]:
        some = select(column).where(*listed(one, None)).limit(MOST_READ_FOR_NAMES).subquery()
        return select(*spelled([one]), *some.c, func.count()).group_by(*some.c)

    queries = select(*map(count, every)), union_all(*map(by_name, [state] if state else every))
    (counts,), rows = flow.run(ledger._store.read(lambda tx: [tx.tuples(q) for q in queries]))
    names, read = Counter[str](), Counter[str]()
    for its_state, its_name, number in rows:
        names[its_name] += number
        read[its_state] += number
    has_stopped = {
        "states": max(counts) >= MOST_COUNTED,
        "names": max(read.values(), default=0) >= MOST_READ_FOR_NAMES,
    }
    return Facets(
        states=dict(zip(map(str, every), counts, strict=True)),
        names=_commonest(names, MOST_NAMES),
        partial=frozenset(what for what, stopped in has_stopped.items() if stopped),
    )


def _commonest(counts: Counter[str], limit: int) -> dict[str, int]:
    return dict(sorted(counts.items(), key=lambda pair: (-pair[1], pair[0]))[:limit])


def _effects_in(state: EffectState) -> ColumnElement[bool]:
    return and_(effects.c.tenant == TENANT, effects.c.state == state)


IS_UNKNOWN, IS_STARTED = _effects_in(EffectState.UNKNOWN), _effects_in(EffectState.STARTED)
IS_AWAITING = _effects_in(EffectState.WAITING)
IS_OPEN = (waits.c.tenant == TENANT) & has_status(WaitStatus.OPEN, NOW)

_UNKNOWN = Query(select(func.count()).where(IS_UNKNOWN))
_IN_FLIGHT = Query(select(effects.c.owner, effects.c.due_at).where(IS_STARTED))
_FLAGGED = Query(select(func.count()).where(*effect_listing.listed(TENANT, flagged=True)))
_ASKED = Query(select(waits.c.kind, func.count()).where(IS_OPEN).group_by(waits.c.kind))
# In a run, an effect that waits has a wait too.
_has_wait = exists().where(
    waits.c.run == effects.c.run,
    waits.c.status == WaitStatus.OPEN,
    waits.c.event == effects.c.event,
)
_AWAITED = [
    Query(select(event, func.count()).where(where, event.is_not(None)).group_by(event))
    for event, where in ((waits.c.event, IS_OPEN), (effects.c.event, IS_AWAITING & ~_has_wait))
]


def count_inbox(ledger: Ledger) -> dict[str, int]:
    """What waits for a person: `unknown`, `flagged`, `approval` and `question`."""
    store, tenant = ledger._store, ledger.tenant

    def read(tx: Tx) -> dict[str, int]:
        in_flight = tx.all(_IN_FLIGHT, tenant=tenant)
        orphans = sum(leases.owner_gone(tx, store.database, row) for row in in_flight)
        asked = dict(tx.tuples(_ASKED, tenant=tenant, now=tx.now))
        return {
            "unknown": tx.scalar(_UNKNOWN, tenant=tenant) + orphans,
            "flagged": tx.scalar(_FLAGGED, tenant=tenant),
            "approval": asked.get(WaitKind.APPROVAL, 0),
            "question": asked.get(WaitKind.QUESTION, 0),
        }

    return flow.run(store.read(read))


def awaited_events(ledger: Ledger, *, limit: int = 50) -> dict[str, int]:
    """How many open waits and waiting effects listen for each event, the commonest first."""
    tenant, limit = ledger.tenant, positive(limit, "limit")

    def read(tx: Tx) -> Counter[str]:
        found = (dict(tx.tuples(query, tenant=tenant, now=tx.now)) for query in _AWAITED)
        return sum(map(Counter, found), Counter())

    return _commonest(flow.run(ledger._store.read(read)), limit)


def _first_tenants(table: Table) -> Select[Any]:
    return select(each_tenant(table).limit(bindparam("limit")).subquery())


_TENANTS = Query(union(*map(_first_tenants, (runs, effects, threads, usage, schedules, shelves))))


def tenants(ledger: Ledger, *, limit: int = 200) -> list[str]:
    """The first tenants that have something to show. A scoped ledger knows only its own."""
    store, limit = ledger._store, positive(limit, "limit", INT32)
    if store.own_tenant is not None:
        return [store.own_tenant]
    found = in_each_shard(store, lambda tx: tx.tuples(_TENANTS, limit=limit))
    return sorted(name for (name,) in itertools.chain(*found))[:limit]
