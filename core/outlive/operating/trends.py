"""One tenant's runs and usage over time, and what has waited longest. It reads no payload."""

import itertools
import math
from collections.abc import Iterator
from datetime import datetime, timedelta
from decimal import Decimal
from typing import Any

from sqlalchemy import ColumnElement, Select, Table, bindparam, func, select

from outlive.base import flow
from outlive.db import Query, Row, Store, Tx, leases
from outlive.db.records import Record, moment, positive, seconds
from outlive.effects.tables import effects
from outlive.errors import UsageError
from outlive.ledger import Ledger
from outlive.operating.scans import NOW, TENANT
from outlive.operating.tallies import IS_AWAITING, IS_OPEN, IS_STARTED, IS_UNKNOWN
from outlive.runs.listing import listed
from outlive.runs.model import ENDED, RunStatus
from outlive.runs.tables import runs
from outlive.usage.tables import usage
from outlive.waits.model import WaitKind
from outlive.waits.tables import waits

QUEUE_AGES = (10, 60, 600, 3600, 86400)
_MOST_BUCKETS = 400


class Bucket(Record):
    """The runs that were created in one step, by the status that they have now, and its usage."""

    start: datetime
    completed: int
    failed: int
    cancelled: int
    open: int
    tokens: int
    model_calls: int
    amount: Decimal


class Oldest(Record):
    kind: str
    """`queued`, `unknown`, `approval`, `question` or `event`."""
    name: str | None
    """The agent, effect, tool or event."""
    id: str
    """Of the run, the effect or the wait."""
    run_id: str | None
    since: datetime


class Trends(Record):
    at: datetime
    step: timedelta
    buckets: tuple[Bucket, ...]
    """Oldest first. The last holds `at`."""
    queue: tuple[int, ...]
    """The queued runs that have been due for less than each of `QUEUE_AGES`, and the rest."""
    oldest_queued: Oldest | None
    oldest_waiting: tuple[Oldest, ...]
    """The oldest of each kind, oldest first."""


def _in_step(table: Table) -> ColumnElement[bool]:
    return (table.c.created_at >= bindparam("start")) & (table.c.created_at < bindparam("end"))


def _runs_in_step(status: RunStatus) -> ColumnElement[int]:
    counted = select(func.count()).where(*listed(TENANT, status), _in_step(runs))
    return counted.scalar_subquery().label(status.value)


_BUCKET = Query(
    select(
        *map(_runs_in_step, RunStatus),
        func.sum(usage.c.input_tokens + usage.c.output_tokens).label("tokens"),
        func.sum(usage.c.model_calls).label("model_calls"),
        func.sum(usage.c.micros).label("micros"),
    ).where(usage.c.tenant == TENANT, _in_step(usage))
)

_IS_DUE = runs.c.tenant == TENANT, runs.c.status == RunStatus.QUEUED, runs.c.due_at <= NOW
_DUE_FOR = Query(
    select(*(func.count().filter(runs.c.due_at <= NOW - age) for age in (0, *QUEUE_AGES))).where(
        *_IS_DUE
    )
)


def _by_age(name: Any, id: Any, run_id: Any, since: Any) -> Select[Any]:
    named = name.label("name"), id.label("id"), run_id.label("run_id"), since.label("since")
    return select(*named).order_by(since)


_FIRST_DUE = Query(_by_age(*runs.c["agent", "id", "id", "due_at"]).where(*_IS_DUE).limit(1))
_EFFECTS = _by_age(*effects.c["name", "key", "run_id", "began_at"])
_FIRST_UNKNOWN = Query(_EFFECTS.where(IS_UNKNOWN).limit(1))
_IN_FLIGHT = Query(_EFFECTS.add_columns(*effects.c["owner", "due_at"]).where(IS_STARTED))
_FIRST_AWAITING = Query(
    _by_age(*effects.c["event", "key", "run_id", "updated_at"]).where(IS_AWAITING).limit(1)
)
_FIRST_OPEN = Query(
    _by_age(func.coalesce(waits.c.event, waits.c.tool), *waits.c["id", "run_id", "created_at"])
    .where(IS_OPEN, waits.c.kind == bindparam("kind"))
    .limit(1)
)


def trends(ledger: Ledger, *, span: timedelta, buckets: int) -> Trends:
    """The last `span` in so many steps, which begin at multiples of their length in UTC."""
    store, tenant = ledger._store, ledger.tenant
    step = seconds(span, "span") / positive(buckets, "buckets", _MOST_BUCKETS)
    if step < 1:
        raise UsageError("span must be at least a second for each of the buckets.")

    def read(tx: Tx) -> Trends:
        last = math.floor(tx.now / step)
        edges = [number * step for number in range(last + 1 - buckets, last + 2)]
        due_for = *tx.tuples(_DUE_FOR, tenant=tenant, now=tx.now)[0], 0
        first_due = tx.first(_FIRST_DUE, tenant=tenant, now=tx.now)
        return Trends(
            at=moment(tx.now),
            step=timedelta(seconds=step),
            buckets=tuple(_bucket(tx, tenant, *pair) for pair in itertools.pairwise(edges)),
            queue=tuple(more - fewer for more, fewer in itertools.pairwise(due_for)),
            oldest_queued=first_due and _oldest("queued", first_due),
            oldest_waiting=tuple(sorted(_waiting(tx, store, tenant), key=lambda one: one.since)),
        )

    return flow.run(store.read(read))


def _bucket(tx: Tx, tenant: str, start: float, end: float) -> Bucket:
    row: Row = tx.first(_BUCKET, tenant=tenant, start=start, end=end)
    return Bucket(
        start=moment(start),
        completed=row.completed,
        failed=row.failed,
        cancelled=row.cancelled,
        open=sum(getattr(row, status) for status in RunStatus if status not in ENDED),
        tokens=row.tokens or 0,
        model_calls=row.model_calls or 0,
        amount=Decimal(row.micros or 0).scaleb(-6),
    )


def _waiting(tx: Tx, store: Store, tenant: str) -> Iterator[Oldest]:
    in_flight = tx.all(_IN_FLIGHT, tenant=tenant)
    orphans = [row for row in in_flight if leases.owner_gone(tx, store.database, row)]
    found = {"unknown": tx.all(_FIRST_UNKNOWN, tenant=tenant) + orphans}
    for kind in (WaitKind.APPROVAL, WaitKind.QUESTION, WaitKind.EVENT):
        found[kind.value] = tx.all(_FIRST_OPEN, tenant=tenant, now=tx.now, kind=kind.value)
    found[WaitKind.EVENT] += tx.all(_FIRST_AWAITING, tenant=tenant)
    for name, rows in found.items():
        if rows:
            yield _oldest(name, min(rows, key=lambda row: row.since))


def _oldest(kind: str, row: Row) -> Oldest:
    id = row.id if isinstance(row.id, str) else row.id.hex()
    return Oldest(kind=kind, name=row.name, id=id, run_id=row.run_id, since=moment(row.since))
