"""Declaring schedules, and `ledger.schedules`."""

from datetime import datetime, timedelta
from typing import Any, TypedDict

from sqlalchemy import select

from outlive.base.flow import Flow, operation
from outlive.base.names import check_name, check_optional_name, digest, user_key
from outlive.db import Row, Store, Tx
from outlive.db.records import PAGE_SIZE, Page, moment, read_page
from outlive.errors import NotFound
from outlive.schedules.model import Schedule
from outlive.schedules.tables import schedules
from outlive.schedules.timing import Rule


class Timing(TypedDict, total=False):
    cron: str | None
    timezone: str | None
    """Of `cron`; by default UTC."""
    every: timedelta | float | None
    at: datetime | None
    thread: str | None
    """By default each run has a thread of its own."""
    user: str | None
    tenant: str | None
    data: Any


def _key(tenant: str, name: str) -> bytes:
    return digest("schedule", tenant, check_name(name, "The schedule's name", limit=512))


def rule_of(row: Row) -> Rule:
    return Rule(row.cron, row.timezone, row.every, row.at)


def declare(store: Store, name: str, agent: str, input: Any, when: Timing) -> Flow[Schedule]:
    tenant, key = store.tenant, _key(store.tenant, name)
    rule = Rule.of(when.get("cron"), when.get("timezone"), when.get("every"), when.get("at"))
    user = check_optional_name(when.get("user"), "user")
    columns = {
        **rule._asdict(),
        "agent": agent,
        "thread": check_optional_name(when.get("thread"), "thread"),
        "user_id": user,
        "user_key": user_key(tenant, user),
        "input": store.pack(input, "input"),
        "data": store.pack(when.get("data"), "data"),
    }

    def put(tx: Tx) -> Row:
        tx.lock(key)
        row = tx.get(schedules, key=key, lock=True)
        if row is None:
            due_at = rule.first(tx.now)
            return tx.create(schedules, key=key, tenant=tenant, name=name, due_at=due_at, **columns)
        # Applications declare their schedules at every start, which must not lose an occurrence.
        due_at = row.due_at if rule_of(row) == rule else rule.first(tx.now)
        return tx.change(schedules, row, due_at=due_at, **columns)

    return _view(store, (yield from store.write(put)))


def _view(store: Store, row: Row) -> Schedule:
    return Schedule(
        name=row.name,
        tenant=row.tenant,
        agent=row.agent,
        cron=row.cron,
        timezone=row.timezone,
        every=row.every and timedelta(seconds=row.every),
        at=moment(row.at),
        input=store.unpack(row.input, strict=False),
        data=store.unpack(row.data, strict=False),
        thread=row.thread,
        user=row.user_id,
        next_at=moment(row.due_at),
        last_run_id=row.last_run_id,
    )


class Schedules:
    def __init__(self, store: Store) -> None:
        self._store = store

    @operation
    def get(self, name: str) -> Flow[Schedule]:
        tenant, key = self._store.tenant, _key(self._store.tenant, name)
        row = yield from self._store.read(lambda tx: tx.get(schedules, key=key), single=True)
        if row is None:
            raise NotFound(f"Tenant {tenant!r} has no schedule {name!r}.")
        return _view(self._store, row)

    @operation
    def delete(self, name: str) -> Flow[bool]:
        """End a schedule; False if there was none. Runs that it made go on."""
        key = _key(self._store.tenant, name)
        return self._store.write(lambda tx: tx.delete(schedules, key=key) > 0)

    @operation
    def list(self, *, limit: int = PAGE_SIZE, after: str | None = None) -> Flow[Page[Schedule]]:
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
