"""Changing the database's record of its keys, at a moment when no write is under way."""

import time
from collections.abc import Callable
from typing import TypeVar

from sqlalchemy import select, text

from outlive.db.backend import Backend
from outlive.db.cipher import KeysInUse
from outlive.db.query import Query
from outlive.db.schema import commits, meta
from outlive.db.tx import Tx
from outlive.errors import DatabaseUnavailable

T = TypeVar("T")

_RECORD = Query(select(meta.c.encryption))


def keys_in_use(tx: Tx) -> KeysInUse | None:
    """None unless the database is encrypted."""
    record = tx.scalar(_RECORD)
    return None if record is None else KeysInUse.parse(record)


def turn_on(backend: Backend, timeout: float) -> None:
    """Mark the database as encrypted with the first key, unless it is encrypted already."""
    assert backend.encryption.ring is not None
    key = backend.encryption.ring.primary
    first = KeysInUse(1, {key.fingerprint: key.id})
    for shard in reversed(range(backend.layout.count)):  # the first then speaks for all
        change(backend, lambda now: now or first, timeout, shard)


def change(
    backend: Backend, to: Callable[[KeysInUse | None], KeysInUse], timeout: float, shard: int
) -> KeysInUse:
    """Once this returns, every write that went by the earlier record has ended."""

    def op(tx: Tx) -> KeysInUse:
        before = keys_in_use(tx)
        if before is not None:
            backend.encryption.writer(before.text())  # only who holds every key may change it
        after = to(before)
        if before is None or after.text() != before.text():
            outwait_writes(tx)
            tx.update(meta, {"id": 1}, encryption=after.text())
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
