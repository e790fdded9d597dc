"""Changing the database's record of its keys, at a moment when no write is under way."""

import time
from collections.abc import Callable
from typing import NamedTuple, TypeVar

from sqlalchemy import select, text

from outlive.db import payloads
from outlive.db.backend import Backend
from outlive.db.cipher import Coverage, KeysInUse
from outlive.db.keys import Key
from outlive.db.query import Query
from outlive.db.schema import commits, meta
from outlive.db.tx import Tx
from outlive.errors import DatabaseUnavailable

T = TypeVar("T")

_RECORD = Query(select(meta.c.encryption))
_COVERAGE = Query(select(meta.c.coverage))
_BOTH = Query(select(meta.c.encryption, meta.c.coverage))


class IndexKeys(NamedTuple):
    writing: Key | None
    """None also where an older build turned encryption on. Its processes search for plain terms,
    and may be running until `reencrypt()` is called."""
    reading: list[Key]


def index_keys(tx: Tx) -> Callable[[], IndexKeys]:
    """The keys of memory's index, read as `Tx.first_soon` reads. It may raise `WrongKey`."""
    found, encryption = tx.first_soon(_BOTH), tx._keys

    def keys() -> IndexKeys:
        record, reach = found()
        if record is None:
            return IndexKeys(None, [])
        in_use = encryption.keys_of(KeysInUse.parse(record))
        is_keyed = reach is not None or encryption.strict or tx.shard in encryption.covered
        return IndexKeys(in_use[0] if is_keyed else None, in_use)

    return keys


def keys_in_use(tx: Tx) -> KeysInUse | None:
    """None unless the database is encrypted."""
    record = tx.scalar(_RECORD)
    return None if record is None else KeysInUse.parse(record)


def coverage(tx: Tx) -> Coverage | None:
    stored = tx.scalar(_COVERAGE)
    return next((one for one in Coverage if one == stored), None)


def _holds_payloads(tx: Tx) -> bool:
    from outlive.db.declared import metadata

    columns = (column for table in metadata.sorted_tables for column in payloads.columns(table))
    return any(tx.scalar(select(1).where(column.is_not(None)).limit(1)) for column in columns)


def turn_on(backend: Backend, timeout: float) -> None:
    """Mark the database as encrypted with the first key, unless it is encrypted already."""
    assert backend.encryption.ring is not None
    key = backend.encryption.ring.primary
    first = KeysInUse(1, {key.fingerprint: key.id})
    for shard in reversed(range(backend.layout.count)):  # the first then speaks for all
        change(backend, lambda now: now or first, timeout, shard)


def change(
    backend: Backend,
    to: Callable[[KeysInUse | None], KeysInUse],
    timeout: float,
    shard: int,
    at_least: Coverage | None = None,
) -> KeysInUse:
    """Once this returns, every write that went by the earlier record has ended."""

    def op(tx: Tx) -> KeysInUse:
        before = keys_in_use(tx)
        if before is not None:
            backend.encryption.writer(before.text())  # only who holds every key may change it
        after = to(before)
        had = coverage(tx)
        reach = had if had == Coverage.ALL else at_least or had
        if before is None or after.text() != before.text() or reach != had:
            outwait_writes(tx)
            if before is None and reach != Coverage.ALL:
                reach = Coverage.WRITES if _holds_payloads(tx) else Coverage.ALL
            tx.update(meta, {"id": 1}, encryption=after.text(), coverage=reach and reach.value)
        return after

    return alone(backend, op, timeout, shard)


def outwait_writes(tx: Tx) -> None:
    if tx.dialect.name == "postgresql":
        # Every write starts in this table. New ones queue behind the lock, so it gives way to them
        # after a second, before any lease is at risk.
        tx.execute(text("SET LOCAL lock_timeout = 1000"))
        tx.execute(text(f"LOCK TABLE {commits.name} IN SHARE MODE"))


def alone(backend: Backend, op: Callable[[Tx], T], timeout: float, shard: int) -> T:
    """Run an `op` that calls `outwait_writes`, as often as that gives way."""
    deadline = time.monotonic() + timeout
    while True:
        try:
            return backend.migrate(op, shard)
        except DatabaseUnavailable:
            if time.monotonic() > deadline:
                raise
            time.sleep(0.25)
