"""Finding what needs a person. It reads no payload and writes nothing."""

from collections.abc import Iterable, Iterator
from typing import Any

from sqlalchemy import ColumnElement, Select, Table, bindparam, case, func, select

from outlive.db import Query, Row
from outlive.db.records import moment
from outlive.effects.model import EffectState
from outlive.effects.tables import effects
from outlive.operating.roles import Role, name_of, role_of, versioned
from outlive.operating.scans import NOW, Scan
from outlive.operating.survey import Survey
from outlive.operating.troubles import Concern, Trouble
from outlive.runs import undo_requests
from outlive.runs.model import RunReason, RunStatus
from outlive.runs.tables import IS_HELD, IS_KEPT_AND_ENDED, MAY_STALL, gates, run_key, runs
from outlive.schedules.tables import schedules
from outlive.waits.api import has_status
from outlive.waits.model import WaitKind, WaitStatus
from outlive.waits.tables import waits

_FAILURES_MATTER_FOR = 86400  # a failed run stays failed for ever; an alarm must end

_Found = tuple[Trouble, str, str | None, Role | None, int, float]
"""A kind, a tenant, a name, a role, how many and since when."""


def _groups(since: ColumnElement[Any], *by: ColumnElement[Any]) -> Select[*tuple[Any, ...]]:
    return select(*by, func.count().label("total"), func.min(since).label("since")).group_by(*by)


def _runs(since: ColumnElement[Any], *by: ColumnElement[Any]) -> Select[*tuple[Any, ...]]:
    return _groups(since, *runs.c["tenant", "agent", "version", "heard"], *by)


def _unindexed_tenant(table: Table) -> ColumnElement[str]:
    """Given the column as it is, SQLite would go through all of the tenant's rows."""
    return (table.c.tenant + "").label("tenant")


_UNKNOWN = Scan(
    _groups(*effects.c["began_at", "tenant", "name"]).where(effects.c.state == EffectState.UNKNOWN),
    effects,
)
_FLAGGED = Scan(
    _groups(effects.c.began_at, _unindexed_tenant(effects), effects.c.name).where(
        effects.c.key.in_(select(effects.c.key).where(effects.c.flagged))
    )
)
_IN_FLIGHT = Scan(
    select(*effects.c["tenant", "name", "owner", "due_at", "updated_at"]).where(
        effects.c.state == EffectState.STARTED, effects.c.due_at.is_not(None)
    )
)
_ASKED = Scan(
    _groups(*waits.c["created_at", "tenant", "kind", "tool"]).where(
        has_status(WaitStatus.OPEN, NOW), waits.c.kind.in_([WaitKind.APPROVAL, WaitKind.QUESTION])
    )
)
_RUNNING = Scan(
    select(*runs.c["tenant", "agent", "version", "heard", "owner", "due_at"]).where(
        runs.c.status == RunStatus.RUNNING, runs.c.owner.is_not(None), runs.c.due_at.is_not(None)
    )
)
_DUE = Scan(
    _runs(*runs.c["due_at", "parent", "detached"]).where(
        runs.c.status.in_([RunStatus.QUEUED, RunStatus.WAITING]),
        runs.c.due_at <= NOW,
        runs.c.agent_key > b"",  # draws SQLite to the index of those that have a `due_at`
    )
)
_NEGLECTED_GATES = Query(select(gates).where(gates.c.check_at < bindparam("before")))
_HELD = Scan(
    _runs(*runs.c["created_at", "parent", "detached"]).where(
        runs.c.status == RunStatus.QUEUED, IS_HELD, runs.c.held == bindparam("bucket")
    )
)
_OVERDUE = Scan(_groups(*schedules.c["due_at", "tenant", "agent"]).where(schedules.c.due_at <= NOW))

_is_waiting, _is_undo = runs.c.status == RunStatus.WAITING, runs.c.agent == undo_requests.AGENT
_STALLED = Scan(
    _groups(
        # A handler counts from when its notice was made: each try would start the time afresh.
        case((_is_waiting, runs.c.updated_at), else_=runs.c.created_at),
        _unindexed_tenant(runs),
        *runs.c["agent", "version", "heard", "status", "reason"],
    ).where(
        MAY_STALL,
        runs.c.status.in_([RunStatus.QUEUED, RunStatus.RUNNING, RunStatus.WAITING]),
        _is_waiting == _is_undo,
    )
)
_FAILED = Scan(
    _runs(runs.c.updated_at, case((_is_undo, runs.c.id)).label("undo_id")).where(
        IS_KEPT_AND_ENDED,
        runs.c.status == RunStatus.FAILED,
        runs.c.updated_at > NOW - _FAILURES_MATTER_FOR,
        runs.c.reason.is_not(None),  # without one it was stopped on purpose
    ),
    runs,
)


def in_order(concerns: Iterable[Concern]) -> tuple[Concern, ...]:
    """By kind, and then the oldest first."""
    kinds = list(Trouble)
    return tuple(sorted(concerns, key=lambda one: (kinds.index(one.kind), one.since, one.tenant)))


class Alarms(Survey):
    def concerns(self) -> list[Concern]:
        totals: dict[tuple[Trouble, str, str | None, Role | None], tuple[int, float]] = {}
        for kind, tenant, name, role, count, since in self._troubles():
            before, earliest = totals.get((kind, tenant, name, role), (0, since))
            totals[kind, tenant, name, role] = before + count, min(earliest, since)
        return [
            Concern(kind=kind, tenant=tenant, name=name, role=role, count=count, since=moment(at))
            for (kind, tenant, name, role), (count, at) in totals.items()
        ]

    def _troubles(self) -> Iterator[_Found]:
        for kind, scan in ((Trouble.UNKNOWN, _UNKNOWN), (Trouble.FLAGGED, _FLAGGED)):
            for row in self._find(scan):
                yield kind, row.tenant, row.name, None, row.total, row.since
        # Until someone asks about them, these are stored as started.
        for row in filter(self._is_gone, self._find(_IN_FLIGHT)):
            yield Trouble.UNKNOWN, row.tenant, row.name, None, 1, row.updated_at
        for row in self._find(_ASKED):
            yield Trouble(row.kind), row.tenant, row.tool, None, row.total, row.since
        for row in filter(self._is_gone, self._find(_RUNNING)):
            since = min(row.due_at, self._tx.now)
            yield Trouble.DEAD, row.tenant, versioned(row), role_of(row), 1, since
        yield from self._unserved()
        yield from self._stalled()
        yield from self._failed()

    def _is_served(self, run: Row) -> bool:
        return run.version in self._versions_served(run)

    def _unserved(self) -> Iterator[_Found]:
        due = self._find(_DUE)
        # Whoever has the code, a worker or a caller, keeps looking at a limit that holds runs back.
        for gate in self._tx.all(_NEGLECTED_GATES, before=self._tx.now - self._database.lease):
            held = self._find(_HELD, bucket=gate.bucket)
            due += [row._replace(since=gate.check_at) for row in held]
        due = [row for row in due if not self._is_served(row)]
        hosts = self._hosts({row.parent for row in due if row.parent and not row.detached})
        for row in due:
            if row.detached or row.parent not in hosts:
                name = versioned(row)
                yield Trouble.UNSERVED, row.tenant, name, role_of(row), row.total, row.since
        for row in self._find(_OVERDUE):
            if not self._versions_served(row):
                yield Trouble.UNSERVED, row.tenant, row.agent, None, row.total, row.since

    def _hosts(self, parents: set[bytes]) -> set[bytes]:
        """Those of these runs that are about to execute their children, if no worker does."""
        rows = self._tx.among(runs, parents)
        ready = [row for row in rows if row.status == RunStatus.QUEUED or row.awaits]
        unserved = [row for row in ready if not self._is_served(row)]
        above = {row.parent for row in unserved if row.parent and not row.detached}
        hosts_above = self._hosts(above) if above else set()
        found = {row.key for row in ready} - {
            row.key for row in unserved if row.detached or row.parent not in hosts_above
        }
        return found | {row.key for row in rows if row.status == RunStatus.RUNNING}

    def _stalled(self) -> Iterator[_Found]:
        """Nobody awaits a handler or an undo, so nobody else would notice."""
        for row in self._find(_STALLED):
            if row.status != RunStatus.WAITING:
                if (role := role_of(row)) is Role.HANDLER:
                    yield Trouble.RETRYING, row.tenant, row.agent, role, row.total, row.since
            elif row.reason in (RunReason.UNKNOWN, RunReason.APPROVAL, RunReason.QUESTION):
                yield Trouble(row.reason), row.tenant, name_of(row), Role.UNDO, row.total, row.since

    def _failed(self) -> Iterator[_Found]:
        undos = []
        for row in self._find(_FAILED):
            if row.undo_id is None:
                yield Trouble.FAILED, row.tenant, row.agent, role_of(row), row.total, row.since
            else:
                undos.append(row)
        later = {row: _next_undo(row) for row in undos}
        asked_again = {row.key for row in self._tx.among(runs, filter(None, later.values()))}
        for row in undos:
            if later[row] not in asked_again:
                yield Trouble.FAILED, row.tenant, name_of(row), Role.UNDO, 1, row.since


def _next_undo(undo: Row) -> bytes | None:
    """The key of the run that asking for the same undo again makes: see `undo_requests.ask`."""
    stem, dash, number = undo.undo_id.rpartition("-")
    return run_key(undo.tenant, f"{stem}-{int(number) + 1}") if dash else None
