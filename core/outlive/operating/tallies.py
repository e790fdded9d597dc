"""How many there are, for filters and badges. It reads no payload."""

import functools
import itertools
from collections import Counter
from collections.abc import Callable, Iterable
from enum import StrEnum
from typing import Any

from sqlalchemy import (
    Column,
    ColumnElement,
    Select,
    Table,
    and_,
    bindparam,
    exists,
    func,
    select,
    union,
    union_all,
)

from outlive.base import flow
from outlive.base.names import check_optional_name
from outlive.db import Query, Tx, leases
from outlive.db.probing import each_tenant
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
MOST_NAMES = 30


class Facets(Record):
    """How many a list would hold with each value of one filter, and the others as they are."""

    states: dict[str, int]
    names: dict[str, int]
    """Of agents or effects, the commonest first."""
    partial: bool
    """Counting stopped early, so there are at least so many."""


def _tally(state: Column[str], name: Column[str], where: list[ColumnElement[bool]]) -> Query:
    some = select(state, name).where(*where).limit(MOST_COUNTED).subquery()
    return Query(select(*some.c, func.count()).group_by(*some.c))


@functools.cache
def _tally_each(
    states: type[StrEnum],
    name: Column[str],
    listed: Callable[..., list[ColumnElement[bool]]],
    most: int,
) -> Query:
    """For a whole tenant. It is faster, and a common state cannot crowd out a rare one."""

    def of(state: str) -> Select[*tuple[Any, ...]]:
        some = select(name).where(*listed(TENANT, state)).limit(most).subquery()
        return select(*spelled([state]), *some.c, func.count()).group_by(*some.c)

    return Query(union_all(*map(of, states)))


def count_runs(
    ledger: Ledger,
    *,
    status: str | None = None,
    agent: str | None = None,
    thread: str | None = None,
    user: str | None = None,
    parent: str | None = None,
) -> Facets:
    store, tenant = ledger._store, ledger.tenant
    state = None if status is None else member(RunStatus, status, "status")
    if thread is None and user is None and parent is None:
        tally = _tally_each(RunStatus, runs.c.agent, run_listing.listed, MOST_COUNTED)
    else:
        where = run_listing.listed(tenant, thread=thread, user=user, parent=parent)
        tally = _tally(runs.c.status, runs.c.agent, where)
    rows = flow.run(store.read(lambda tx: tx.tuples(tally, tenant=tenant)))
    return _facets(rows, RunStatus, state, check_optional_name(agent, "agent"))


def count_effects(
    ledger: Ledger, *, state: str | None = None, name: str | None = None, run_id: str | None = None
) -> Facets:
    store, tenant = ledger._store, ledger.tenant
    state = None if state is None else member(EffectState, state, "state")
    if run_id is None:
        tally = _tally_each(EffectState, effects.c.name, effect_listing.listed, MOST_COUNTED)
    else:
        where = effect_listing.listed(tenant, run_id=run_id)
        tally = _tally(effects.c.state, effects.c.name, where)
    flow.run(doubt_orphans(store))
    rows = flow.run(store.read(lambda tx: tx.tuples(tally, tenant=tenant)))
    return _facets(rows, EffectState, state, check_optional_name(name, "name"))


def _facets(
    rows: list[tuple[Any, ...]], every: Iterable[str], state: str | None, name: str | None
) -> Facets:
    states, names = Counter[str](), Counter[str]()
    for its_state, its_name, count in rows:
        if name in (None, its_name):
            states[its_state] += count
        if state in (None, its_state):
            names[its_name] += count
    return Facets(
        states={str(one): states[one] for one in every},
        names=_commonest(names, MOST_NAMES),
        partial=sum(count for *_, count in rows) >= MOST_COUNTED,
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
