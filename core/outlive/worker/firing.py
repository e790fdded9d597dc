"""Turning due occurrences into runs, once each, however many workers look."""

from collections.abc import Mapping
from typing import Any
from zoneinfo import ZoneInfoNotFoundError

from sqlalchemy import Select, select

from outlive.base.names import digest
from outlive.base.telemetry import log
from outlive.db import Row, Store, Tx
from outlive.db.records import moment
from outlive.history.threads import ThreadOwnedByAnother
from outlive.kernel.durable import Durable
from outlive.runs import turns
from outlive.runs.model import RunConflict
from outlive.runs.tables import turn_key
from outlive.runs.tables import turns as turn_rows
from outlive.schedules.api import rule_of
from outlive.schedules.tables import schedules


def due(agents: Mapping[str, Durable], now: float) -> Select[*tuple[Any, ...]]:
    mine = [schedules.c.agent.in_(agents), schedules.c.due_at <= now]
    for name, agent in agents.items():
        if (tenant := agent.ledger._store.own_tenant) is not None:
            mine.append((schedules.c.agent != name) | (schedules.c.tenant == tenant))
    return select(schedules).where(*mine).order_by(schedules.c.due_at).limit(50)


def fire(tx: Tx, store: Store, agents: Mapping[str, Durable]) -> None:
    for row in tx.all(due(agents, tx.now).with_for_update(skip_locked=True)):
        try:
            following = rule_of(row).after(row.due_at, tx.now)
        except ZoneInfoNotFoundError as error:
            log.error("Schedule %r is put off for a minute: %s. Install tzdata.", row.name, error)
            tx.change(schedules, row, due_at=tx.now + 60)
            continue
        run_id = f"{row.name}@{moment(row.due_at).isoformat()}"
        request = _request(row, run_id, agents[row.agent])
        try:
            turns.accept(tx, store, request, turns.OnWaiting.QUEUE)
        except (ThreadOwnedByAnother, RunConflict) as error:
            log.error("Schedule %r missed an occurrence: %s", row.name, error)
            run_id = row.last_run_id
            # No rollback undoes the row that `accept` made, which would give this user the thread.
            tx.delete(turn_rows, key=turn_key(row.tenant, request.thread), last_position=0)
        tx.change(schedules, row, due_at=following, last_run_id=run_id)


def _request(row: Row, run_id: str, agent: Durable) -> turns.Request:
    return turns.Request(
        tenant=row.tenant,
        id=run_id,
        agent=agent.name,
        version=agent.version,
        framework=agent.framework,
        thread=row.thread or run_id,
        user=row.user_id,
        digest=digest("occurrence", run_id),
        input=row.input,
        data=row.data,
    )
