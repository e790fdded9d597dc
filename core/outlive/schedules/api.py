"""Declaring schedules, and `ledger.schedules`."""

import time
from datetime import datetime, timedelta
from typing import Any, NamedTuple, TypedDict

from sqlalchemy import select

from outlive.base import telemetry
from outlive.base.flow import Flow, operation
from outlive.base.names import check_name, check_optional_name, digest, new_id, user_key
from outlive.db import Row, Store, Tx
from outlive.db.damage import Damage, whole
from outlive.db.once import Once, OnceOp, Token, WriteOnce, is_repeat
from outlive.db.records import PAGE_SIZE, Page, moment, read_page
from outlive.db.tx import row_of
from outlive.decisions.deciding import Decider, Subject
from outlive.decisions.model import Action
from outlive.errors import NotFound, UsageError
from outlive.runs.acceptance import OnWaiting, accept
from outlive.runs.model import Run
from outlive.runs.new_rows import Request
from outlive.runs.tables import run_key, runs, turns
from outlive.runs.views import find, view
from outlive.schedules.model import Schedule
from outlive.schedules.tables import schedules
from outlive.schedules.timing import Rule


class Timing(TypedDict, total=False):
    """The keyword arguments of `schedule`. Give one of `cron`, `every` and `at`.

    `thread`, `user`, `tenant` and `data` pass to each run.
    """

    cron: str | None
    """Five fields, or six with seconds first. A daily time that clocks skip or repeat runs once."""
    timezone: str | None
    """The zone of `cron`, such as "Europe/Berlin". By default UTC."""
    every: timedelta | float | None
    """An interval, of a microsecond at least."""
    at: datetime | None
    """One time, with a zone, within the years 1 to 9999."""
    thread: str | None
    """By default each run has a thread of its own."""
    user: str | None
    tenant: str | None
    data: Any


class Code(NamedTuple):
    agent: str
    version: str
    framework: str


def _key(tenant: str, name: str) -> bytes:
    return digest("schedule", tenant, check_name(name, "The schedule's name", limit=512))


def rule_of(row: Row) -> Rule:
    return Rule(row.cron, row.timezone, row.every, row.at)


def declare(
    store: Store, write_once: WriteOnce, name: str, code: Code, input: Any, when: Timing
) -> Flow[Schedule]:
    tenant, key = store.tenant, _key(store.tenant, name)
    rule = Rule.of(when.get("cron"), when.get("timezone"), when.get("every"), when.get("at"))
    user = check_optional_name(when.get("user"), "user")
    columns = {
        **rule._asdict(),
        **code._asdict(),
        "thread": check_optional_name(when.get("thread"), "thread"),
        "user_id": user,
        "user_key": user_key(tenant, user),
        "input": store.pack(input, "input"),
        "data": store.pack(when.get("data"), "data"),
        "traceparent": telemetry.traceparent(),
    }

    def put(tx: Tx, token: Token | None) -> Row:
        tx.lock(key)
        row = tx.get(schedules, key=key, lock=True)
        if is_repeat(token):
            return row or row_of(schedules, {"key": key, "tenant": tenant, "name": name, **columns})
        columns["declared_by"] = token.run if token and rule.at is not None else None
        if row is None:
            due_at = rule.first(tx.now)
            return tx.create(schedules, key=key, tenant=tenant, name=name, due_at=due_at, **columns)
        # Applications declare their schedules at every start, which must not lose an occurrence.
        if rule_of(row) == rule:
            return tx.change(schedules, row, **columns)
        if row.paused is not None:
            return tx.change(schedules, row, paused=True, **columns)
        return tx.change(schedules, row, due_at=rule.first(tx.now), **columns)

    # A replay would work out another `at`, and have it come due again.
    content = [input, code.agent, {what: value for what, value in when.items() if what != "at"}]
    once = Once(
        "schedule", [tenant, name], content, (tenant, code.agent), binds=rule.at is not None
    )
    once = once._replace(taken_back_by=_deleting(key), leads_to=_only_run)
    return _steer(store, write_once, once, put)


def _deleting(key: bytes) -> Once:
    return Once("schedule deleted", key)


def _only_run(schedule: Schedule) -> bytes | None:
    if schedule.at is None:
        return None
    return run_key(schedule.tenant, occurrence_id(schedule.name, schedule.at))


def occurrence_id(name: str, due: datetime) -> str:
    return f"{name}@{due.isoformat()}"


def _steer(store: Store, write_once: WriteOnce, once: Once, op: OnceOp[Row]) -> Flow[Schedule]:
    """A run's note leaves out the input and the data, which may be another user's or tenant's."""
    done: list[Schedule] = []

    def write(tx: Tx, token: Token | None) -> Schedule:
        done[:] = [_view(store, op(tx, token))]
        return done[0].model_copy(update={"input": None, "data": None})

    noted = yield from write_once(store, once, write)
    if done:
        return done[0]
    key = _key(noted.tenant, noted.name)
    row = yield from store.reread(lambda tx: tx.get(schedules, key=key))
    now = noted if row is None else _view(store, row)
    return noted.model_copy(update={"input": now.input, "data": now.data})


def occur(tx: Tx, store: Store, row: Row, run_id: str, code: Code) -> Row:
    declarer = row.declared_by and tx.get(runs, key=row.declared_by)
    new_path = declarer and declarer.new_path
    request = Request(
        tenant=row.tenant,
        id=run_id,
        agent=code.agent,
        version=code.version,
        framework=code.framework,
        thread=row.thread or run_id,
        user=row.user_id,
        digest=digest("occurrence", run_id),
        input=row.input,
        data=row.data,
        inherited={"new_path": new_path} if new_path else {},
        traceparent=row.traceparent,
    )
    return accept(tx, store, request, OnWaiting.QUEUE)


def _code_of(tx: Tx, row: Row) -> Code:
    if row.version is not None:
        return Code(row.agent, row.version, row.framework)
    # An earlier release stored it.
    last = row.last_run_id and tx.get(runs, key=run_key(row.tenant, row.last_run_id))
    if last and (turn := tx.get(turns, key=last.turn)):
        return Code(row.agent, last.version, turn.framework)
    raise UsageError(
        f"Schedule {row.name!r} does not say which version of {row.agent} it is for. Declare it "
        "again, or start a worker for that agent, and then ask again."
    )


def _find(tx: Tx, tenant: str, name: str, *, lock: bool = False) -> Row:
    if (row := tx.get(schedules, key=_key(tenant, name), lock=lock)) is None:
        raise NotFound(f"Tenant {tenant!r} has no schedule {name!r}.")
    return row


def _lock(tx: Tx, decider: Decider, tenant: str, name: str) -> Row:
    try:
        return _find(tx, tenant, name, lock=True)
    except NotFound:
        decider.check(tx, "schedule", name, repeats=[Action.DELETE_SCHEDULE])
        raise


def _subject(row: Row) -> Subject:
    return Subject(row.name, row.agent, user_key=row.user_key)


def _view(store: Store, row: Row) -> Schedule:
    damage = Damage(store)
    rule = rule_of(row)._replace(timezone=None)
    damage.read("cron" if row.every is None else "every", lambda: rule.first(time.time()))
    if not damage.fields:
        damage.read("timezone", lambda: rule_of(row).first(time.time()))
    return damage.record(
        Schedule,
        name=row.name,
        tenant=row.tenant,
        agent=row.agent,
        cron=row.cron,
        timezone=row.timezone,
        every=damage.read("every", lambda: row.every and timedelta(seconds=row.every)),
        at=moment(row.at),
        input=damage.unpack("input", row.input),
        data=damage.unpack("data", row.data),
        thread=row.thread,
        user=row.user_id,
        next_at=moment(row.due_at),
        last_run_id=row.last_run_id,
        paused=row.paused is not None,
    )


class Schedules:
    """Reads and steers a tenant's schedules. Declare one with `Durable.schedule`."""

    def __init__(self, store: Store, write_once: WriteOnce) -> None:
        self._store, self._write_once = store, write_once

    @operation
    def get(self, name: str, *, allow_damaged: bool = False) -> Flow[Schedule]:
        """One schedule. A damaged one raises `UnreadableValue`, unless that is allowed."""
        store, tenant = self._store, self._store.tenant
        row = yield from store.read(lambda tx: _find(tx, tenant, name), single=True)
        found = _view(store, row)
        only_zone = found.damaged == ("timezone",)  # which another machine may know
        return whole(found, f"Schedule {name!r}", unless=allow_damaged or only_zone)

    @operation
    def pause(self, name: str, *, by: str | None = None) -> Flow[Schedule]:
        """Make no runs until `resume`. Declaring the schedule again leaves it paused."""
        store, tenant, decider = self._store, self._store.tenant, Decider(self._store, by)

        def pause(tx: Tx, token: Token | None) -> Row:
            if is_repeat(token):
                return _find(tx, tenant, name)
            if (row := _lock(tx, decider, tenant, name)).paused is not None:
                decider.check(tx, "schedule", name, repeats=[Action.PAUSE])
                return row
            decider.note(tx, Action.PAUSE, _subject(row))
            return tx.change(schedules, row, paused=row.due_at is not None, due_at=None)

        return _steer(store, self._write_once, Once("schedule paused", [tenant, name]), pause)

    @operation
    def resume(self, name: str, *, by: str | None = None) -> Flow[Schedule]:
        """Go on with the next occurrence. Those that were missed are skipped, but not an `at=`."""
        store, tenant, decider = self._store, self._store.tenant, Decider(self._store, by)

        def resume(tx: Tx, token: Token | None) -> Row:
            if is_repeat(token):
                return _find(tx, tenant, name)
            if (row := _lock(tx, decider, tenant, name)).paused is None:
                decider.check(tx, "schedule", name, repeats=[Action.RESUME])
                return row
            decider.note(tx, Action.RESUME, _subject(row))
            due_at = rule_of(row).first(tx.now) if row.paused else None
            return tx.change(schedules, row, paused=None, due_at=due_at)

        once = Once("schedule resumed", [tenant, name], binds=True)
        return _steer(store, self._write_once, once, resume)

    @operation
    def run_now(self, name: str, *, by: str | None = None) -> Flow[Run]:
        """Queue one more run, also while it is paused. Its next time stays as it is."""
        store, tenant, decider = self._store, self._store.tenant, Decider(self._store, by)
        asked_by = telemetry.traceparent()

        queued: list[Run] = []

        def run_now(tx: Tx, token: Token | None) -> str:
            at = token.key.hex()[:32] if token else f"{moment(tx.now).isoformat()}-{new_id()[:6]}"
            run_id = f"{name}@{at}"
            if is_repeat(token):
                return run_id
            row = _lock(tx, decider, tenant, name)
            asked = row._replace(traceparent=asked_by, declared_by=token and token.run)
            run = occur(tx, store, asked, run_id, _code_of(tx, row))
            decider.note(tx, Action.RUN_NOW, Subject.of_run(run)._replace(id=name))
            tx.change(schedules, row, last_run_id=run_id)
            queued.append(view(tx, store, run))
            return run_id

        once = Once(
            "scheduled run", [tenant, name], binds=True, leads_to=lambda id: run_key(tenant, id)
        )
        id = yield from self._write_once(store, once, run_now)
        if queued:
            return queued[-1]
        return (yield from store.reread(lambda tx: view(tx, store, find(tx, tenant, id))))

    @operation
    def delete(self, name: str, *, by: str | None = None) -> Flow[bool]:
        """End a schedule; False if there was none. Runs that it made go on."""
        key, decider = _key(self._store.tenant, name), Decider(self._store, by)

        def delete(tx: Tx, token: Token | None) -> bool:
            if token is not None and token.earlier is not None:
                return bool(token.earlier)
            if (row := tx.get(schedules, key=key, lock=True)) is None:
                decider.check(tx, "schedule", name, repeats=[Action.DELETE_SCHEDULE])
                return False
            decider.note(tx, Action.DELETE_SCHEDULE, _subject(row))
            return tx.delete(schedules, key=key) > 0

        return self._write_once(self._store, _deleting(key), delete)

    @operation
    def list(self, *, limit: int = PAGE_SIZE, after: str | None = None) -> Flow[Page[Schedule]]:
        """A page of schedules, by name."""
        store = self._store
        query = select(schedules).where(schedules.c.tenant == store.tenant)
        return store.read(
            lambda tx: read_page(
                tx,
                query,
                [schedules.c.name],
                lambda row: _view(store, row),
                limit=limit,
                after=after,
            )
        )
