"""What a ledger holds and what is stuck, across tenants. It reads no payload and writes nothing."""

import itertools
from collections.abc import Iterator
from datetime import datetime
from enum import StrEnum
from typing import Any, NamedTuple

from sqlalchemy import ColumnElement, Table, case, func, select, union

from outlive.base import flow
from outlive.db import Query, Row, Store, Tx, leases
from outlive.db.records import Record, moment
from outlive.db.schema import meta
from outlive.effects.model import EffectState
from outlive.effects.tables import effects
from outlive.ledger import Ledger
from outlive.notices import handlers
from outlive.operating.alarms import Alarms, in_order
from outlive.operating.roles import versioned
from outlive.operating.survey import in_each_shard, workers_alive, workers_shown
from outlive.operating.troubles import Concern
from outlive.runs import undo_requests
from outlive.runs.model import RunReason, RunStatus
from outlive.runs.new_rows import NO_PLACE
from outlive.runs.tables import IS_HELD, runs, serves_tenant
from outlive.waits.api import has_status
from outlive.waits.model import WaitStatus
from outlive.waits.tables import waits


class Count(Record):
    count: int
    oldest: datetime
    """When the oldest of them was created."""


class LiveWorker(Record):
    name: str
    """Its host, its process id and a random part."""
    serves: tuple[str, ...]
    started_at: datetime


class KnownHandler(handlers.Handler):
    served: bool
    """Whether a live worker has its code."""


class Overview(Record):
    at: datetime
    runs: dict[str, Count]
    effects: dict[str, Count]
    waits: dict[str, Count]
    workers: tuple[LiveWorker, ...]
    concerns: tuple[Concern, ...]
    held_back: dict[str, Count]
    """Of the queued runs, those that are `limited` and those that are `delayed`."""
    handlers: tuple[KnownHandler, ...]
    shards: int


_Tally = list[tuple[Any, ...]]
"""Rows of a state, how many have it, and when the oldest was created. A state may repeat."""


class _Part(NamedTuple):
    """One shard's share of an overview."""

    at: float
    runs: _Tally
    effects: _Tally
    waits: _Tally
    held_back: _Tally
    concerns: list[Concern]
    handlers: tuple[handlers.Handler, ...]


def overview(ledger: Ledger) -> Overview:
    """Of every tenant, unless the ledger is scoped."""
    store = ledger._store
    workers = workers_alive(store)
    parts = _Survey.of_each_shard(store, workers, _Survey.part)
    return Overview(
        at=moment(max(part.at for part in parts)),
        runs=_counts(RunStatus, [part.runs for part in parts]),
        effects=_counts(EffectState, [part.effects for part in parts]),
        waits=_counts(WaitStatus, [part.waits for part in parts]),
        workers=tuple(_by_name(workers_shown(store, workers))),
        concerns=in_order(one for part in parts for one in part.concerns),
        held_back=_counts(RunReason, [part.held_back for part in parts]),
        handlers=_known(store, workers, [part.handlers for part in parts]),
        shards=flow.run(store.layout()).count,
    )


def concerns(ledger: Ledger, *, every_tenant: bool = False) -> tuple[Concern, ...]:
    """The overview without its counts, which have to read every row."""
    store = Store(ledger._store.database) if every_tenant else ledger._store
    found = Alarms.of_each_shard(store, workers_alive(store), Alarms.concerns)
    return in_order(itertools.chain(*found))


def live_workers(ledger: Ledger) -> list[LiveWorker]:
    return list(_by_name(workers_shown(ledger._store, workers_alive(ledger._store))))


def known_handlers(ledger: Ledger) -> tuple[KnownHandler, ...]:
    store = ledger._store
    return _known(store, workers_alive(store), in_each_shard(store, _stored_handlers))


def tenants(ledger: Ledger) -> list[str]:
    """Every tenant that has a record of any kind; of a scoped ledger, its own."""
    from outlive.db.declared import metadata

    if (own := ledger._store.own_tenant) is not None:
        return [own]
    named = (select(t.c.tenant) for t in metadata.tables.values() if "tenant" in t.c)
    query = Query(union(*named))
    found = in_each_shard(Store(ledger._store.database), lambda tx: tx.tuples(query))
    return sorted(name for (name,) in itertools.chain(*found))


def dead_runs(ledger: Ledger) -> set[str]:
    """The ids of the tenant's runs that are stored as running, but whose process is gone."""
    store, tenant = ledger._store, ledger.tenant
    running = select(runs.c.id, runs.c.owner, runs.c.due_at).where(
        runs.c.tenant == tenant, runs.c.status == RunStatus.RUNNING
    )

    def read(tx: Tx) -> set[str]:
        return {row.id for row in tx.all(running) if leases.owner_gone(tx, store.database, row)}

    return flow.run(store.read(read))


class _Survey(Alarms):
    def part(self) -> _Part:
        tx = self._tx
        expired = has_status(WaitStatus.EXPIRED, tx.now)
        wait_status = case((expired, WaitStatus.EXPIRED.value), else_=waits.c.status)
        settled = effects.c.state != EffectState.STARTED
        in_flight = select(effects.c.owner, effects.c.due_at, effects.c.created_at).where(
            ~settled, effects.c.due_at.is_not(None), *self._within(effects)
        )
        of_effects = self._tally(effects, effects.c.state, settled) + [
            (EffectState.UNKNOWN if self._is_gone(row) else EffectState.STARTED, 1, row.created_at)
            for row in tx.all(in_flight)
        ]
        return _Part(
            at=tx.now,
            runs=self._tally(runs, runs.c.status),
            effects=of_effects,
            waits=self._tally(waits, wait_status),
            held_back=self._held_back(),
            concerns=self.concerns(),
            handlers=_stored_handlers(tx),
        )

    def _held_back(self) -> _Tally:
        is_delayed = (runs.c.position == NO_PLACE) & (runs.c.due_at > self._tx.now)
        why = case((IS_HELD, RunReason.LIMITED.value), else_=RunReason.DELAYED.value)
        queued = runs.c.status == RunStatus.QUEUED, *self._by_index(runs)
        return self._tally(runs, why, *queued, IS_HELD | is_delayed)

    def _tally(
        self, table: Table, state: ColumnElement[Any], *where: ColumnElement[bool]
    ) -> _Tally:
        rows = select(state.label("state"), table.c.created_at)
        listed = rows.where(*where, *self._within(table)).subquery()
        tally = select(listed.c.state, func.count(), func.min(listed.c.created_at))
        return self._tx.tuples(tally.group_by(listed.c.state))


def _stored_handlers(tx: Tx) -> tuple[handlers.Handler, ...]:
    return handlers.parse(tx.get(meta, id=1).handlers)


def _known(
    store: Store, workers: list[Row], stored: list[tuple[handlers.Handler, ...]]
) -> tuple[KnownHandler, ...]:
    """Each shard has them all, unless a process died while it told the shards of one."""
    found, own = [], store.own_tenant
    for one in dict.fromkeys(itertools.chain(*stored)):
        if own is None or one.tenant in (None, own):
            tenant = one.tenant or own
            served = any(
                (worker.agent, worker.version) == (one.name, one.version)
                and (tenant is None or serves_tenant(worker, tenant))
                for worker in workers
            )
            found.append(KnownHandler(**dict(one), served=served))
    return tuple(sorted(found, key=lambda one: (one.name, one.tenant or "")))


def _by_name(workers: list[Row]) -> Iterator[LiveWorker]:
    for name in sorted({row.worker for row in workers}):
        rows = [row for row in workers if row.worker == name]
        serves = tuple(sorted(versioned(row) for row in rows if row.agent != undo_requests.AGENT))
        yield LiveWorker(name=name, serves=serves, started_at=moment(rows[0].started_at))


def _counts(states: type[StrEnum], tallies: list[_Tally]) -> dict[str, Count]:
    counts, tally = {}, list(itertools.chain(*tallies))
    for state in states:
        if rows := [(count, oldest) for found, count, oldest in tally if found == state]:
            oldest = moment(min(float(oldest) for _, oldest in rows))
            counts[state.value] = Count(count=sum(count for count, _ in rows), oldest=oldest)
    return counts
