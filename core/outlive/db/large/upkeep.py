"""Going through a shard's parts: for `prune`, for a rotation, and to check them."""

import functools
from collections import Counter
from typing import Any

from sqlalchemy import ColumnElement, func, select, tuple_

from outlive.base.flow import Flow
from outlive.db import envelope
from outlive.db.large import record, transfers
from outlive.db.large.hold_sync import Place
from outlive.db.large.parts import Handling
from outlive.db.large.tables import holds, parts
from outlive.db.store import Store
from outlive.db.tx import Row, Tx

_PAGE = 100
_UPLOAD_TAKES = 3600
"""Only to spare a slow writer a second upload. It is safe to give one up at any time."""
_ABOUT = select(parts.c.key, parts.c.size, parts.c.object)


def page(store: Store, after: bytes, *where: ColumnElement[bool]) -> Flow[list[Row]]:
    """Of parts, without their content."""
    query = _ABOUT.where(parts.c.key > after, *where).order_by(parts.c.key).limit(_PAGE)
    return store.read(functools.partial(_all, query), single=True)


def _all(query: Any, tx: Tx) -> list[Row]:
    return tx.all(query)


def _handling(tx: Tx) -> Handling:
    assert isinstance(tx.large, Handling)
    return tx.large


def _renew(store: Store, *where: ColumnElement[bool]) -> Flow[Counter[bool]]:
    outcomes: Counter[bool] = Counter()

    def renew(key: bytes) -> Flow[bool | None]:
        return store.write(lambda tx: _handling(tx).now.renew(key), fenced=False)

    last = b""
    while rows := (yield from page(store, last, *where)):
        for last in (row.key for row in rows):
            if (done := (yield from renew(last))) is not None:
                outcomes[done] += 1
    return outcomes


def reencrypt(store: Store, header: bytes) -> Flow[Counter[bool]]:
    """Count the shard's parts that were under another key, by whether they could be rewritten."""
    outcomes = yield from _renew(store, parts.c.header != header)
    yield from transfers.sweep(store.database, store.where, 0)
    return outcomes


def key_usage(store: Store) -> Flow[Counter[str | None]]:
    counted = select(parts.c.header, func.count()).group_by(parts.c.header)
    counts: Counter[str | None] = Counter()
    for header, count in (yield from store.read(lambda tx: tx.tuples(counted), single=True)):
        counts[envelope.key_id(header) if header else None] += count
    return counts


def collect(store: Store, age: float) -> Flow[int]:
    """Remove what no row of the tenant names, and count the objects among it that kills left.

    Parts that are in the database go to the store, if there is one.
    """
    yield from _check_holds(store)  # its write records a store that has only just been given
    now = yield from store.read(record.read, single=True)
    if now is None or now.location is None:
        return 0
    removed = yield from transfers.sweep(store.database, store.where, min(age, _UPLOAD_TAKES))
    yield from _renew(store, parts.c.tenant == store.tenant, parts.c.object.is_(None))
    return removed


def _check_holds(store: Store) -> Flow[None]:
    """An earlier release deletes and overwrites rows without releasing their parts."""
    from outlive.db.declared import metadata

    order = holds.c["key", "part"]
    ours = select(holds).join(parts, parts.c.key == holds.c.part)
    first = rest = ours.where(parts.c.tenant == store.tenant).order_by(*order).limit(_PAGE)

    def check(rows: list[Row], tx: Tx) -> None:
        places = (Place.parse(row.place, metadata.tables) for row in rows)
        _handling(tx).now.changed.update(filter(None, places))

    while rows := (yield from store.read(functools.partial(_all, rest), single=True)):
        yield from store.write(functools.partial(check, rows), fenced=False)
        rest = first.where(tuple_(*order) > tuple_(rows[-1].key, rows[-1].part))
