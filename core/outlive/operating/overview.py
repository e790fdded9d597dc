"""What a ledger holds and what is stuck, across tenants. It reads no payload and writes nothing."""

from collections.abc import Iterator
from datetime import datetime
from enum import StrEnum
from typing import Any

from sqlalchemy import ColumnElement, Table, case, func, select, union

from outlive.base import flow
from outlive.db import Store, Tx, leases
from outlive.db.records import Record, moment
from outlive.db.schema import meta
from outlive.effects.model import EffectState
from outlive.effects.tables import effects
from outlive.ledger import Ledger
from outlive.notices import handlers
from outlive.operating.alarms import Alarms
from outlive.operating.roles import versioned
from outlive.operating.troubles import Concern
from outlive.runs import undoing
from outlive.runs.creating import NO_PLACE
from outlive.runs.model import RunReason, RunStatus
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


def overview(ledger: Ledger) -> Overview:
    """Of every tenant, unless the ledger is scoped."""
    return flow.run(ledger._store.read(lambda tx: _Survey(tx, ledger._store).overview()))


def concerns(ledger: Ledger, *, every_tenant: bool = False) -> tuple[Concern, ...]:
    """The overview without its counts, which have to read every row."""
    store = Store(ledger._store.database) if every_tenant else ledger._store
    return flow.run(store.read(lambda tx: _Survey(tx, store).concerns()))


def live_workers(ledger: Ledger) -> list[LiveWorker]:
    return flow.run(ledger._store.read(lambda tx: list(_Survey(tx, ledger._store).live_workers())))


def known_handlers(ledger: Ledger) -> tuple[KnownHandler, ...]:
    return flow.run(ledger._store.read(lambda tx: _Survey(tx, ledger._store).handlers()))


def tenants(ledger: Ledger) -> list[str]:
    """Every tenant that has a record of any kind."""
    from outlive.db.declared import metadata

    names = union(*(select(t.c.tenant) for t in metadata.tables.values() if "tenant" in t.c))
    return sorted(name for (name,) in flow.run(ledger._store.read(lambda tx: tx.tuples(names))))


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
    def overview(self) -> Overview:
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
        return Overview(
            at=moment(tx.now),
            runs=_counts(RunStatus, self._tally(runs, runs.c.status)),
            effects=_counts(EffectState, of_effects),
            waits=_counts(WaitStatus, self._tally(waits, wait_status)),
            workers=tuple(self.live_workers()),
            concerns=self.concerns(),
            held_back=self._held_back(),
            handlers=self.handlers(),
        )

    def _held_back(self) -> dict[str, Count]:
        is_delayed = (runs.c.position == NO_PLACE) & (runs.c.due_at > self._tx.now)
        why = case((IS_HELD, RunReason.LIMITED.value), else_=RunReason.DELAYED.value)
        queued = runs.c.status == RunStatus.QUEUED, *self._by_index(runs)
        return _counts(RunReason, self._tally(runs, why, *queued, IS_HELD | is_delayed))

    def handlers(self) -> tuple[KnownHandler, ...]:
        found = []
        for one in handlers.parse(self._tx.get(meta, id=1).handlers):
            if self._tenant is None or one.tenant in (None, self._tenant):
                tenant = one.tenant or self._tenant
                served = any(
                    (worker.agent, worker.version) == (one.name, one.version)
                    and (tenant is None or serves_tenant(worker, tenant))
                    for worker in self._workers
                )
                found.append(KnownHandler(**dict(one), served=served))
        return tuple(sorted(found, key=lambda one: (one.name, one.tenant or "")))

    def _tally(
        self, table: Table, state: ColumnElement[Any], *where: ColumnElement[bool]
    ) -> list[tuple[Any, ...]]:
        rows = select(state.label("state"), table.c.created_at)
        listed = rows.where(*where, *self._within(table)).subquery()
        tally = select(listed.c.state, func.count(), func.min(listed.c.created_at))
        return self._tx.tuples(tally.group_by(listed.c.state))

    def live_workers(self) -> Iterator[LiveWorker]:
        for name in sorted({row.worker for row in self._workers}):
            rows = [row for row in self._workers if row.worker == name]
            serves = tuple(sorted(versioned(row) for row in rows if row.agent != undoing.AGENT))
            yield LiveWorker(name=name, serves=serves, started_at=moment(rows[0].started_at))


def _counts(states: type[StrEnum], tally: list[tuple[Any, ...]]) -> dict[str, Count]:
    counts = {}
    for state in states:
        if rows := [(count, oldest) for found, count, oldest in tally if found == state]:
            oldest = moment(min(float(oldest) for _, oldest in rows))
            counts[state.value] = Count(count=sum(count for count, _ in rows), oldest=oldest)
    return counts
