"""Turning due occurrences into runs, once each, however many workers look."""

from collections.abc import Mapping
from typing import Any

from sqlalchemy import Select, false, or_, select

from outlive.base.flow import Flow
from outlive.base.telemetry import log
from outlive.db import Store, Tx
from outlive.db.records import moment
from outlive.db.row_isolation import PUT_OFF, Sieve
from outlive.errors import UnreadableValue
from outlive.history.threads import ThreadOwnedByAnother
from outlive.kernel.durable import Durable
from outlive.runs import turns
from outlive.runs.model import RunConflict
from outlive.runs.tables import turn_key
from outlive.runs.tables import turns as turn_rows
from outlive.schedules.api import occur, occurrence_id, rule_of
from outlive.schedules.tables import schedules


def due(agents: Mapping[str, Durable], now: float) -> Select[*tuple[Any, ...]]:
    mine = [schedules.c.agent.in_(agents), schedules.c.due_at <= now]
    for name, agent in agents.items():
        if (tenant := agent.ledger._store.own_tenant) is not None:
            mine.append((schedules.c.agent != name) | (schedules.c.tenant == tenant))
    return select(schedules).where(*mine).order_by(schedules.c.due_at).limit(50)


def fire(tx: Tx, store: Store, agents: Mapping[str, Durable], sieve: Sieve) -> None:
    rows = tx.all(due(agents, tx.now).with_for_update(skip_locked=True))
    for row in sieve.each(tx, schedules, rows):
        try:
            following = rule_of(row).after(row.due_at, tx.now)
        except UnreadableValue as error:
            log.error("Schedule %r is put off for a minute: %s", row.name, error)
            tx.change(schedules, row, due_at=tx.now + PUT_OFF)
            continue
        run_id = occurrence_id(row.name, moment(row.due_at))
        turn = turn_key(row.tenant, row.thread or run_id)
        is_new = tx.get(turn_rows, key=turn) is None
        try:
            occur(tx, store, row, run_id, agents[row.agent]._code)
        except (ThreadOwnedByAnother, RunConflict) as error:
            log.error("Schedule %r missed an occurrence: %s", row.name, error)
            # No rollback undoes the row that `accept` made, which would give this user the thread.
            if is_new and not turns.has_runs(tx, turn):
                tx.delete(turn_rows, key=turn, last_position=0)
            run_id = row.last_run_id
        tx.change(schedules, row, due_at=following, last_run_id=run_id)


def adopt(store: Store, agents: Mapping[str, Durable]) -> Flow[None]:
    """So that `run_now` makes its run for the version that a worker would."""
    stale = {}
    for name, agent in agents.items():
        where = (schedules.c.agent == name) & schedules.c.version.is_distinct_from(agent.version)
        tenant = agent.ledger._store.own_tenant
        stale[agent] = where if tenant is None else where & (schedules.c.tenant == tenant)

    def write(tx: Tx) -> None:
        for agent, where in stale.items():
            tx.execute(schedules.update().where(where).values(agent._code._asdict()))

    # A write would stir every shard, and wait for one whose node is down.
    any_stale = select(schedules.c.key).where(or_(false(), *stale.values())).limit(1)
    if (yield from store.read(lambda tx: tx.first(any_stale), single=True)):
        yield from store.write(write)
