"""Removing memories for good: all of a user's, or those whose lifetime has ended."""

from collections import defaultdict
from collections.abc import Iterable

from sqlalchemy import bindparam, func, select

from outlive.base.flow import Flow
from outlive.db import Query, Store, Tx
from outlive.memory import reading
from outlive.memory.tables import memories, postings, receipts, shelves, vectors, versions
from outlive.memory.writing import Writer

_OF_USER = Query(select(shelves.c.key).where(shelves.c.user_key == bindparam("user")))
_COUNT = Query(select(func.count(memories.c.payload)).where(memories.c.shelf == bindparam("on")))
_EXPIRED = Query(
    select(memories.c.key, shelves.c.tenant, shelves.c.space, shelves.c.user_id)
    .join_from(memories, shelves, memories.c.shelf == shelves.c.id)
    .where(memories.c.expires_at <= bindparam("now"))
    .order_by(memories.c.expires_at)
    .limit(bindparam("limit"))
)


def erase(tx: Tx, user_key: bytes, further: Iterable[bytes]) -> int:
    """Remove a user's memories in every space, with all that derives from them, and count them.

    `further` has the keys of shelves that are the user's without naming them.
    """
    count, own = 0, [key for (key,) in tx.tuples(_OF_USER, user=user_key)]
    in_order = sorted({*own, *further})  # as writers lock them
    locked = [tx.get(shelves, lock=True, key=key) for key in in_order]
    for shelf in (row.id for row in locked if row is not None):
        count += tx.scalar(_COUNT, on=shelf)
        for table in (vectors, postings, versions, memories):
            tx.delete(table, shelf=shelf)
        tx.delete(shelves, id=shelf)
    tx.delete(receipts, user_key=user_key)
    return count


def sweep(store: Store) -> Flow[int]:
    """Remove every tenant's expired memories, in transactions short enough for live traffic."""
    total = 0
    for shard in (yield from Store(store.database).shards()):
        # A write would have every worker visit the shard.
        if (yield from shard.read(lambda tx: tx.first(_EXPIRED, now=tx.now, limit=1))):
            while count := (yield from shard.write(lambda tx: purge_expired(tx, 100))):
                total += count
    return total


def purge_expired(tx: Tx, limit: int) -> int:
    """Remove up to `limit` expired memories, of any tenant, and count them. No read shows them."""
    keys = defaultdict(list)
    for row in tx.all(_EXPIRED, now=tx.now, limit=limit):
        keys[reading.shelf_of(row)].append(row.key)
    count = 0
    for shelf in sorted(keys, key=lambda shelf: shelf.key):
        with Writer(tx, shelf) as writer:
            writer.load(keys[shelf])
            for row in map(writer.row, keys[shelf]):
                if row is not None and row.payload is not None and not reading.is_live(tx, row):
                    writer.forget(row)
                    count += 1
    return count
