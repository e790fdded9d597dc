"""Finding what needs a person. It reads no payload and writes nothing."""

from collections.abc import Iterable, Iterator

from sqlalchemy import ColumnElement, select

from outlive.db import Row
from outlive.db.records import moment
from outlive.effects.model import EffectState
from outlive.effects.tables import effects
from outlive.operating.roles import Role, name_of, role_of, versioned
from outlive.operating.survey import Survey
from outlive.operating.troubles import Concern, Trouble
from outlive.runs import undoing
from outlive.runs.model import RunReason, RunStatus
from outlive.runs.tables import IS_HELD, gates, run_key, runs
from outlive.schedules.tables import schedules
from outlive.waits.api import has_status
from outlive.waits.model import WaitKind, WaitStatus
from outlive.waits.tables import waits

_FAILURES_MATTER_FOR = 86400  # a failed run stays failed for ever; an alarm must end

_Found = tuple[Trouble, str, str | None, Role | None, int, float]
"""A kind, a tenant, a name, a role, how many and since when."""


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
        now = self._tx.now
        unknown = [effects.c.state == EffectState.UNKNOWN, *self._by_index(effects)]
        flagged = [effects.c.flagged, *self._within(effects)]
        for kind, where in ((Trouble.UNKNOWN, unknown), (Trouble.FLAGGED, flagged)):
            for row in self._groups(effects, ["name"], "began_at", *where):
                yield kind, row.tenant, row.name, None, row.total, row.since
        # Until someone asks about them, these are stored as started.
        for row in self._abandoned(effects, effects.c.name):
            yield Trouble.UNKNOWN, row.tenant, row.name, None, 1, row.updated_at

        asked = has_status(WaitStatus.OPEN, now), *self._by_index(waits)
        for row in self._groups(waits, ["kind", "tool"], "created_at", *asked):
            if row.kind in (WaitKind.APPROVAL, WaitKind.QUESTION):
                yield Trouble(row.kind), row.tenant, row.tool, None, row.total, row.since

        for row in self._abandoned(runs, *runs.c["agent", "version", "heard"]):
            yield Trouble.DEAD, row.tenant, versioned(row), role_of(row), 1, min(row.due_at, now)

        yield from self._unserved()
        yield from self._stalled()
        yield from self._failed()

    def _runs(self, since: str, *where: ColumnElement[bool], by: tuple[str, ...] = ()) -> list[Row]:
        alike = ["agent", "version", "heard", *by]
        return self._groups(runs, alike, since, *where, *self._by_index(runs))

    def _is_served(self, run: Row) -> bool:
        return run.version in self._versions_served(run)

    def _unserved(self) -> Iterator[_Found]:
        now, ties = self._tx.now, ("parent", "detached")
        unowned = runs.c.status.in_([RunStatus.QUEUED, RunStatus.WAITING])
        due = self._runs("due_at", unowned, runs.c.due_at <= now, by=ties)
        # Whoever has the code, a worker or a caller, keeps looking at a limit that holds runs back.
        for gate in self._tx.all(
            select(gates).where(gates.c.check_at < now - self._database.lease)
        ):
            held = self._runs("created_at", IS_HELD, runs.c.held == gate.bucket, by=ties)
            due += [row._replace(since=gate.check_at) for row in held]
        due = [row for row in due if not self._is_served(row)]
        hosts = self._hosts({row.parent for row in due if row.parent and not row.detached})
        for row in due:
            if row.detached or row.parent not in hosts:
                name = versioned(row)
                yield Trouble.UNSERVED, row.tenant, name, role_of(row), row.total, row.since
        overdue = schedules.c.due_at <= now, *self._within(schedules)
        for row in self._groups(schedules, ["agent"], "due_at", *overdue):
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
        trying = runs.c.status.in_([RunStatus.QUEUED, RunStatus.RUNNING]), runs.c.failures > 0
        # Since the notice was made: each try would start the time afresh.
        for row in self._runs("created_at", *trying, runs.c.heard.is_not(None)):
            if role_of(row) is Role.HANDLER:
                yield Trouble.RETRYING, row.tenant, row.agent, Role.HANDLER, row.total, row.since
        waiting = runs.c.status == RunStatus.WAITING, runs.c.agent == undoing.AGENT
        for row in self._runs("updated_at", *waiting, by=("reason",)):
            if row.reason in (RunReason.UNKNOWN, RunReason.APPROVAL, RunReason.QUESTION):
                yield Trouble(row.reason), row.tenant, name_of(row), Role.UNDO, row.total, row.since

    def _failed(self) -> Iterator[_Found]:
        failed = (
            runs.c.status == RunStatus.FAILED,
            runs.c.updated_at > self._tx.now - _FAILURES_MATTER_FOR,
            runs.c.request.is_not(None),
            runs.c.reason.is_not(None),  # without one it was stopped on purpose
        )
        for row in self._runs("updated_at", *failed, runs.c.agent != undoing.AGENT):
            yield Trouble.FAILED, row.tenant, row.agent, role_of(row), row.total, row.since
        undos = self._runs("updated_at", *failed, runs.c.agent == undoing.AGENT, by=("id",))
        later = {row: _next_undo(row) for row in undos}
        asked_again = {row.key for row in self._tx.among(runs, filter(None, later.values()))}
        for row in undos:
            if later[row] not in asked_again:
                yield Trouble.FAILED, row.tenant, name_of(row), Role.UNDO, 1, row.since


def _next_undo(undo: Row) -> bytes | None:
    """The key of the run that asking for the same undo again makes: see `undoing.ask`."""
    stem, dash, number = undo.id.rpartition("-")
    return run_key(undo.tenant, f"{stem}-{int(number) + 1}") if dash else None
