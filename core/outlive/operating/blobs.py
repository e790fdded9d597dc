"""Backing up, restoring and moving the objects of a ledger with `blobs=`.

**SQLite.** `outlive backup` copies the objects into the file, which then needs no store. If you
restore it and give `blobs=`, the next `prune` moves the parts out under a new prefix. Delete the
old prefix yourself once the old ledger is gone, since no erasure reaches it any more.

**PostgreSQL.** Copy the ledger's prefix both before and after `pg_dump`, into one place and without
deleting, or use a bucket that keeps versions. Without versions, a value that is both written and
removed meanwhile can still be missed. To restore, put back the objects and the database, and run
`outlive doctor`.

**A copy** of a database names the same objects as its original. It knows that it is a copy, by its
server and name or by its file, and removes none of them: a deletion that would have to raises an
error. So does a ledger that `outlive migrate --from` has made of a copy. Once it has taken the
original's place, or has its own copy of the objects, run `outlive blobs LOCATION`. A physical clone
of a server or a disk cannot tell, so give that its own copy of the objects before you use it beside
the original.
"""

from collections.abc import Iterator

from sqlalchemy import func, select

from outlive.base import flow
from outlive.base.names import new_id
from outlive.db import Row, Store, Tx
from outlive.db.large import cargo, objects, record, upkeep
from outlive.db.large.objects import Objects
from outlive.db.large.record import Record
from outlive.db.large.tables import Looseness, holds, loose, parts
from outlive.errors import DatabaseUnavailable, UsageError
from outlive.ledger import Ledger
from outlive.operating.findings import Findings, Level

_NAMED = 5
_LEFT = select(func.count()).where(loose.c.state == Looseness.RELEASED.value)
_PARTLESS = select(func.count(holds.c.part.distinct())).where(
    holds.c.part.not_in(select(parts.c.key))
)


def _parts(shard: Store) -> Iterator[Row]:
    last = b""
    while page := flow.run(upkeep.page(shard, last)):
        yield from page
        last = page[-1].key


def _shards(ledger: Ledger) -> list[Store]:
    return flow.run(Store(ledger._store.database).shards())


def large_values(ledger: Ledger) -> Findings:
    """It reads every part, in the database or in the store."""
    database, shards = ledger._store.database, _shards(ledger)
    if (now := flow.run(shards[0].read(record.read))) is None:
        yield Level.OK, "There are no large values."
        return
    if now.location is not None:
        database.blobs.of(now).get(now.prefix, "none")  # raises if it cannot be reached
    count = size = left = partless = 0
    faults, is_copy = [], False
    for shard in shards:
        for part in _parts(shard):
            count, size = count + 1, size + part.size
            if fault := _fault(shard, now, part.key):
                faults.append(fault)
        more, lacking, is_home = flow.run(shard.read(_counts))
        left, partless, is_copy = left + more, partless + lacking, is_copy or not is_home
    if partless:
        yield Level.FAILED, f"{partless} parts of large values are missing from the database."
    yield from ((Level.FAILED, fault) for fault in faults[:_NAMED])
    if len(faults) > _NAMED:
        yield Level.FAILED, f"{len(faults) - _NAMED} more are missing or damaged."
    if is_copy:
        taken = f"If it has taken the original's place, say so: outlive blobs {now.location}"
        yield Level.WARNING, f"This database is a copy, so it removes no object. {taken}"
    if left:
        yield Level.WARNING, f"{left} objects of removed records are left. Run `outlive prune`."
    if not faults and not partless:
        store = f" Objects go to {now.location}/{now.prefix}." if now.location else ""
        yield Level.OK, f"{count} parts of large values are whole, in {size:,} bytes.{store}"


def _counts(tx: Tx) -> tuple[int, int, bool]:
    now = record.read(tx)
    return tx.scalar(_LEFT), tx.scalar(_PARTLESS), now is None or record.is_home(tx, now)


def _fault(shard: Store, now: Record, key: bytes) -> str | None:
    database, before = shard.database, None
    # Read again after a fault, since it may have been released or rewritten meanwhile.
    while (part := flow.run(shard.read(lambda tx: tx.get(parts, key=key)))) is not None:
        if part != before:
            stored, before = part.content, part
            if part.object is not None:
                stored = database.blobs.of(now).get(now.prefix, part.object)
            if stored and cargo.checked(part, stored, database.encryption) is not None:
                return None
            continue
        what = f"Object {now.location}/{now.prefix}/{part.object}"
        what = f"Part {key.hex()}" if part.object is None else what
        return f"{what}, of tenant {part.tenant}, is {'missing' if stored is None else 'damaged'}."
    return None


def adopt(ledger: Ledger, location: str) -> str:
    """Record that the objects are at `location`, and that they are this database's to remove."""
    database, shards = ledger._store.database, _shards(ledger)
    new = objects.locate(location, database.timeout)
    now = flow.run(shards[0].read(record.read)) or Record(new_id())
    if now.location is not None and now.location != new.location:
        names = [part.object for shard in shards for part in _parts(shard) if part.object]
        _check_moved(database.blobs.of(now), new, now.prefix, names)
    new.prepare(now.prefix)
    own = Record(now.prefix, new.location, new.endpoint)
    for number in range(len(shards)):
        record.change(database.backend, lambda _: own, database.timeout, number)
    return f"{new.location}/{now.prefix}"


def _check_moved(old: Objects, new: Objects, prefix: str, names: list[str]) -> None:
    """One that was lost before does not stand in the way."""

    def has(store: Objects, name: str) -> bool:
        return store.get(prefix, name) is not None

    def had(name: str) -> bool:
        try:
            return has(old, name)
        except DatabaseUnavailable:
            return False

    lacking = [name for name in names if not has(new, name)]
    if lacking and (lacking == names or any(map(had, lacking))):
        raise UsageError(
            f"{new.location} lacks {len(lacking)} of the ledger's {len(names)} objects. "
            f"Nothing was changed. Copy {old.location}/{prefix} into it first."
        )
