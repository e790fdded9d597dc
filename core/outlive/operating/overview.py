"""What a ledger holds and what is stuck, across tenants. It reads no payload and writes nothing."""

from collections.abc import Iterator
from datetime import datetime
from enum import StrEnum
from typing import Any

from sqlalchemy import ColumnElement, Table, case, func, select, union

from outlive.base import flow
from outlive.db import Row, Store, Tx, leases
from outlive.db.records import Record, moment
from outlive.effects.model import EffectState
from outlive.effects.tables import effects
from outlive.ledger import Ledger
from outlive.runs import undoing
from outlive.runs.model import RunStatus
from outlive.runs.tables import runs, serves_tenant, workers
from outlive.schedules.tables import schedules
from outlive.waits.api import has_status
from outlive.waits.model import WaitKind, WaitStatus
from outlive.waits.tables import waits

_FAILURES_MATTER_FOR = 86400  # a failed run stays failed for ever; an alarm must end


class Trouble(StrEnum):
    UNKNOWN = "unknown"
    FLAGGED = "flagged"
    APPROVAL = "approval"
    QUESTION = "question"
    DEAD = "dead"
    UNSERVED = "unserved"
    FAILED = "failed"


_MEANINGS = {
    Trouble.UNKNOWN: "effect{s} of {name} with an unknown outcome",
    Trouble.FLAGGED: "effect{s} of {name} whose verdict a late result contradicted",
    Trouble.APPROVAL: "call{s} of {name} to approve",
    Trouble.QUESTION: "question{s} to answer",
    Trouble.DEAD: "run{s} of {name} whose process died, not yet taken over",
    Trouble.UNSERVED: "due run{s} or schedule{s} of {name} that no live worker serves",
    Trouble.FAILED: "run{s} of {name} that failed in the last day",
}


class Concern(Record):
    """Records of one tenant that need a person for the same reason."""

    kind: Trouble
    tenant: str
    name: str | None
    """The effect, tool or agent."""
    count: int
    since: datetime

    def describe(self) -> str:
        plural = "s" * (self.count > 1)
        return f"{self.count} {_MEANINGS[self.kind].format(s=plural, name=self.name or 'a tool')}"


class Count(Record):
    count: int
    oldest: datetime
    """When the oldest of them was created."""


class LiveWorker(Record):
    name: str
    """Its host, its process id and a random part."""
    serves: tuple[str, ...]
    started_at: datetime


class Overview(Record):
    at: datetime
    runs: dict[str, Count]
    effects: dict[str, Count]
    waits: dict[str, Count]
    workers: tuple[LiveWorker, ...]
    concerns: tuple[Concern, ...]


def overview(ledger: Ledger) -> Overview:
    """Of every tenant, unless the ledger is scoped."""
    return flow.run(ledger._store.read(lambda tx: _Survey(tx, ledger._store).overview()))


def concerns(ledger: Ledger, *, every_tenant: bool = False) -> tuple[Concern, ...]:
    """The overview without its counts, which have to read every row."""
    store = Store(ledger._store.database) if every_tenant else ledger._store
    return flow.run(store.read(lambda tx: _Survey(tx, store).concerns()))


def live_workers(ledger: Ledger) -> list[LiveWorker]:
    return flow.run(ledger._store.read(lambda tx: list(_Survey(tx, ledger._store).live_workers())))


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


def _versioned(row: Row) -> str:
    return f"{row.agent} (version {row.version})"


class _Survey:
    def __init__(self, tx: Tx, store: Store) -> None:
        self._tx, self._tenant, self._database = tx, store.own_tenant, store.database
        self._workers = [row for row in tx.all(select(workers)) if not self._is_gone(row)]

    def _is_gone(self, row: Row) -> bool:
        return leases.owner_gone(self._tx, self._database, row)

    def _within(self, table: Table) -> list[ColumnElement[bool]]:
        return [] if self._tenant is None else [table.c.tenant == self._tenant]

    def _by_index(self, table: Table) -> list[ColumnElement[bool]]:
        """Like `_within`. Naming the tenants lets an index that starts with them be used."""
        if self._tenant is not None:
            return self._within(table)
        inner = table.alias()
        least = select(func.min(inner.c.tenant).label("name"))
        found = least.cte("tenants", recursive=True)
        following = least.where(inner.c.tenant > found.c.name).correlate(found).scalar_subquery()
        found = found.union_all(select(following).select_from(found).where(found.c.name > ""))
        return [table.c.tenant.in_(select(found.c.name))]

    def _abandoned(self, table: Table, *columns: ColumnElement[Any]) -> list[Row]:
        owned = select(table.c.tenant, table.c.owner, table.c.due_at, table.c.updated_at, *columns)
        owned = owned.where(table.c.owner.is_not(None), table.c.due_at.is_not(None))
        return [
            row for row in self._tx.all(owned.where(*self._within(table))) if self._is_gone(row)
        ]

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
        )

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
            serves = tuple(sorted(_versioned(row) for row in rows if row.agent != undoing.AGENT))
            yield LiveWorker(name=name, serves=serves, started_at=moment(rows[0].started_at))

    def concerns(self) -> tuple[Concern, ...]:
        totals: dict[tuple[Trouble, str, str | None], tuple[int, float]] = {}
        for kind, tenant, name, count, since in self._troubles():
            before, earliest = totals.get((kind, tenant, name), (0, since))
            totals[kind, tenant, name] = before + count, min(earliest, since)
        found = [
            Concern(kind=kind, tenant=tenant, name=name, count=count, since=moment(since))
            for (kind, tenant, name), (count, since) in totals.items()
        ]
        return tuple(sorted(found, key=lambda one: (list(Trouble).index(one.kind), one.since)))

    def _groups(
        self, table: Table, by: list[str], since: str, *where: ColumnElement[bool]
    ) -> list[Row]:
        columns = [table.c[name] for name in ("tenant", *by)]
        totals = func.count().label("total"), func.min(table.c[since]).label("since")
        return self._tx.all(select(*columns, *totals).where(*where).group_by(*columns))

    def _versions_served(self, work: Row) -> set[str]:
        own = (worker for worker in self._workers if worker.agent == work.agent)
        return {worker.version for worker in own if serves_tenant(worker, work.tenant)}

    def _troubles(self) -> Iterator[tuple[Trouble, str, str | None, int, float]]:
        now = self._tx.now
        unknown = [effects.c.state == EffectState.UNKNOWN, *self._by_index(effects)]
        flagged = [effects.c.flagged, *self._within(effects)]
        for kind, where in ((Trouble.UNKNOWN, unknown), (Trouble.FLAGGED, flagged)):
            for row in self._groups(effects, ["name"], "began_at", *where):
                yield kind, row.tenant, row.name, row.total, row.since
        # Until someone asks about them, these are stored as started.
        for row in self._abandoned(effects, effects.c.name):
            yield Trouble.UNKNOWN, row.tenant, row.name, 1, row.updated_at

        asked = has_status(WaitStatus.OPEN, now), *self._by_index(waits)
        for row in self._groups(waits, ["kind", "tool"], "created_at", *asked):
            if row.kind in (WaitKind.APPROVAL, WaitKind.QUESTION):
                yield Trouble(row.kind), row.tenant, row.tool, row.total, row.since

        for row in self._abandoned(runs, runs.c.agent, runs.c.version):
            yield Trouble.DEAD, row.tenant, _versioned(row), 1, min(row.due_at, now)

        unowned = runs.c.status.in_([RunStatus.QUEUED, RunStatus.WAITING])
        due = unowned, runs.c.due_at <= now, *self._by_index(runs)
        for row in self._groups(runs, ["agent", "version"], "due_at", *due):
            if row.version not in self._versions_served(row):
                yield Trouble.UNSERVED, row.tenant, _versioned(row), row.total, row.since
        overdue = schedules.c.due_at <= now, *self._within(schedules)
        for row in self._groups(schedules, ["agent"], "due_at", *overdue):
            if not self._versions_served(row):
                yield Trouble.UNSERVED, row.tenant, row.agent, row.total, row.since

        failed = runs.c.status == RunStatus.FAILED, runs.c.updated_at > now - _FAILURES_MATTER_FOR
        # Without a reason it was stopped on purpose.
        kept = runs.c.request.is_not(None), runs.c.reason.is_not(None), *self._by_index(runs)
        for row in self._groups(runs, ["agent"], "updated_at", *failed, *kept):
            yield Trouble.FAILED, row.tenant, row.agent, row.total, row.since


def _counts(states: type[StrEnum], tally: list[tuple[Any, ...]]) -> dict[str, Count]:
    counts = {}
    for state in states:
        if rows := [(count, oldest) for found, count, oldest in tally if found == state]:
            oldest = moment(min(float(oldest) for _, oldest in rows))
            counts[state.value] = Count(count=sum(count for count, _ in rows), oldest=oldest)
    return counts
