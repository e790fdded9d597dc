"""Finding shelves, and reading memories other than by rank."""

import heapq
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from sqlalchemy import ColumnElement, and_, bindparam, exists, select, tuple_

from outlive.base.names import printable, user_key
from outlive.db import Query, Row, Store, Tx
from outlive.memory.among import Among
from outlive.memory.drafts import found_in
from outlive.memory.model import Found, Memory, Shelf
from outlive.memory.tables import SPACE_START, memories, shelves, versions

_CHUNK = 200

BY_KEY = Among(select(memories), memories.c.key)
BY_SLOT = Among(select(memories).where(memories.c.shelf == bindparam("on")), memories.c.slot)
_AFTER = Query(
    select(memories)
    .where(memories.c.shelf == bindparam("on"), memories.c.slot > bindparam("after"))
    .order_by(memories.c.slot)
    .limit(bindparam("limit"))
)


def live_at(now: Any) -> ColumnElement[bool]:
    unexpired = memories.c.expires_at.is_(None) | (memories.c.expires_at > now)
    return and_(memories.c.payload.is_not(None), unexpired)


def is_live(tx: Tx, row: Row) -> bool:
    return row.payload is not None and (row.expires_at is None or row.expires_at > tx.now)


_in_use = (
    select(shelves)
    .where(exists().where(memories.c.shelf == shelves.c.id, live_at(bindparam("now"))))
    .order_by(shelves.c.id)
)
_OF_USER = Query(_in_use.where(shelves.c.user_key == bindparam("user")))
_BY_KEY = Query(_in_use.where(shelves.c.key == bindparam("key")))
_BY_SPACE = Query(
    _in_use.where(
        shelves.c.tenant == bindparam("tenant"),
        shelves.c.space_start >= bindparam("low"),
        shelves.c.space_start <= bindparam("high"),
    )
)


def shelf_of(row: Row) -> Shelf:
    return Shelf(row.tenant, row.space, row.user_id)


def shelves_in_use(tx: Tx, tenant: str, user: str | None, space_start: str) -> list[Row]:
    """The shelves that hold a memory, oldest first: one user's, or if that is None, everyone's."""
    if user is not None:
        rows = tx.all(_OF_USER, user=user_key(tenant, user), now=tx.now)
    else:
        low = printable(space_start)[:SPACE_START]
        high = low.ljust(SPACE_START, "\U0010ffff")
        rows = tx.all(_BY_SPACE, tenant=tenant, low=low, high=high, now=tx.now)
    return [row for row in rows if row.space.startswith(space_start)]


def is_in_use(tx: Tx, shelf: Shelf) -> bool:
    return tx.first(_BY_KEY, key=shelf.key, now=tx.now) is not None


def live_in(tx: Tx, places: Iterable[tuple[int, int]]) -> dict[tuple[int, int], Row]:
    """The memories at these shelves and slots."""
    slots = defaultdict(list)
    for shelf, slot in places:
        slots[shelf].append(slot)
    rows = (row for shelf in slots for row in BY_SLOT(tx, slots[shelf], on=shelf))
    return {(row.shelf, row.slot): row for row in rows if is_live(tx, row)}


def rows_after(tx: Tx, shelf: int, slot: int, limit: int) -> list[Row]:
    return tx.all(_AFTER, on=shelf, after=slot, limit=limit)


def latest_first(tx: Tx, on: Sequence[int], expected: int) -> Iterator[Row]:
    """The memories of these shelves, the last changed first, fetched as they are needed."""
    order = memories.c["updated_at", "shelf", "slot"]

    def place(row: Row) -> tuple[float, int, int]:
        return row.updated_at, row.shelf, row.slot

    def of(some: Sequence[int]) -> Iterator[Row]:
        query = select(memories).where(memories.c.shelf.in_(some), live_at(tx.now))
        rest = query = query.order_by(*(column.desc() for column in order))
        limit = max(1, min(expected, _CHUNK))
        while True:
            yield from (rows := tx.all(rest.limit(limit)))
            if len(rows) < limit:
                return
            # No index has this order, so the pages grow, and few of them are sorted for.
            rest, limit = query.where(tuple_(*order) < place(rows[-1])), limit * 8

    groups = (of(on[start : start + _CHUNK]) for start in range(0, len(on), _CHUNK))
    return heapq.merge(*groups, key=place, reverse=True)


def get(tx: Tx, store: Store, shelf: Shelf, key: bytes) -> Found | None:
    row = tx.get(memories, key=key)
    if row is None or not is_live(tx, row):
        return None
    return found_in(store, shelf, row, strict=True)


def locate(tx: Tx, key: bytes) -> Shelf | None:
    """The shelf that the memory with this key is on."""
    row = tx.get(memories, key=key)
    return None if row is None else shelf_of(tx.get(shelves, id=row.shelf))


def history(tx: Tx, store: Store, shelf: Shelf, key: bytes) -> list[Memory]:
    row = tx.get(memories, key=key)
    if row is None or not is_live(tx, row):
        return []
    earlier = sorted(tx.find(versions, shelf=row.shelf, slot=row.slot), key=lambda v: v.version)
    rows = [*(row._replace(**version._asdict()) for version in earlier), row]
    return [found_in(store, shelf, one).memory for one in rows]
