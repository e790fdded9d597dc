"""The order in which runs get their chance: by priority, then tenants in turn, then by time.

Each step is a probe of an index, so its cost does not grow with the runs that are queued.
"""

import itertools
from typing import Any

from sqlalchemy import Column, ColumnElement, bindparam, select

from outlive.db import Query, Row, Tx
from outlive.runs.tables import IS_HELD, IS_READY, runs


class Queue:
    def __init__(self, order: Column[Any], *where: ColumnElement[bool]) -> None:
        rank, tenant = runs.c.rank, runs.c.tenant
        level = *where, rank == bindparam("rank")
        self._head = Query(select(rank, tenant).where(*where).order_by(rank, tenant).limit(1))
        self._following = Query(
            select(tenant).where(*level, tenant > bindparam("tenant")).order_by(tenant).limit(1)
        )
        self._first = Query(
            select(runs)
            .where(*level, tenant == bindparam("tenant"))
            .order_by(order)
            .limit(bindparam("limit"))
            .with_for_update(skip_locked=True)
        )

    def is_empty(self, tx: Tx, **params: Any) -> bool:
        return tx.first(self._head, **params) is None

    def lock_next(self, tx: Tx, count: int, last: str, **params: Any) -> list[Row]:
        """Up to `count` runs of the highest priority, if tenant `last` had the latest turn."""
        if count < 1 or (head := tx.first(self._head, **params)) is None:
            return []
        params["rank"] = head.rank
        tenants: list[str] = []
        while len(tenants) < count:
            previous, last = last, tx.scalar(self._following, tenant=last, **params) or head.tenant
            if last in tenants:
                break
            tenants.append(last)
            if last == previous:
                break
        share = -(-count // len(tenants))
        lanes = [tx.all(self._first, tenant=one, limit=share, **params) for one in tenants]
        return interleaved(lanes)[:count]


def interleaved(lanes: list[list[Row]]) -> list[Row]:
    return [row for rows in itertools.zip_longest(*lanes) for row in rows if row is not None]


_of_agent = IS_READY, runs.c.agent_key == bindparam("agent_key")
READY = Queue(runs.c.due_at, *_of_agent)
READY_OF_TENANT = Queue(runs.c.due_at, *_of_agent, runs.c.tenant == bindparam("only"))
HELD = Queue(runs.c.created_at, IS_HELD, runs.c.held == bindparam("bucket"))
