"""The heartbeat that keeps this process's claims on runs and effects.

It has a thread and a connection of its own, so a blocked event loop or a busy pool costs no lease.
A leased table has the columns `key`, `attempt`, `owner` and `due_at`.
"""

import functools
import os
import threading
import time
import weakref
from collections.abc import Callable
from dataclasses import dataclass

from sqlalchemy import Table, select

from outlive.base.telemetry import log
from outlive.db import Row, Tx
from outlive.db.database import Database
from outlive.db.layout import Where
from outlive.errors import OutliveError

_BATCH = 500


@dataclass(eq=False)
class Lease:
    table: Table
    key: bytes
    attempt: int
    where: Where
    alive: Callable[[], bool] = lambda: True
    """Whether a task still works under the claim. If none does, it is left to expire."""
    on_lost: Callable[[], None] = lambda: None


class Heartbeat:
    def __init__(self, database: Database) -> None:
        self._database = weakref.ref(database)
        self._interval = min(database.lease / 4, 2)
        self._held: set[Lease] = set()
        self._lock = threading.Lock()
        self._beating = False

    def hold(self, lease: Lease) -> Lease:
        with self._lock:
            self._held.add(lease)
            if not self._beating:
                threading.Thread(target=self._beat, name="outlive-heartbeat", daemon=True).start()
                self._beating = True
        return lease

    def drop(self, lease: Lease) -> None:
        with self._lock:
            self._held.discard(lease)

    def holds_any(self, table: Table) -> bool:
        with self._lock:
            return any(lease.table is table and lease.alive() for lease in self._held)

    def _beat(self) -> None:
        while True:
            time.sleep(self._interval)
            with self._lock:
                held, database = list(self._held), self._database()
                if not held or database is None:
                    self._beating = False
                    return
            for alike in database.by_shard(
                [lease for lease in held if lease.alive()], lambda lease: lease.where
            ):
                try:
                    self._renew(database, alike)
                except Exception as error:
                    expected = isinstance(error, OutliveError)
                    log.warning("Leases were not renewed: %s", error, exc_info=not expected)

    def _renew(self, database: Database, held: list[Lease]) -> None:
        renew = functools.partial(_renew, held=held, span=database.lease)
        for lease in database.backend.write_urgently(renew, held[0].where):
            self.drop(lease)
            lease.on_lost()


def _renew(tx: Tx, held: list[Lease], span: float) -> list[Lease]:
    """Extend the leases that still stand, and return the others."""
    lost = []
    for table in {lease.table for lease in held}:
        leases = [lease for lease in held if lease.table is table]
        for start in range(0, len(leases), _BATCH):
            batch = leases[start : start + _BATCH]
            owned = select(table.c.key, table.c.attempt).where(
                table.c.key.in_([lease.key for lease in batch]), table.c.owner.is_not(None)
            )
            standing = set(tx.tuples(owned))
            lost += [lease for lease in batch if (lease.key, lease.attempt) not in standing]
            # One run in a long transaction must not cost the others their leases.
            free = set(tx.tuples(owned.with_for_update(skip_locked=True)))
            keys = [lease.key for lease in batch if (lease.key, lease.attempt) in free]
            tx.execute(table.update().where(table.c.key.in_(keys)).values(due_at=tx.now + span))
    return lost


_heartbeats: weakref.WeakKeyDictionary[Database, Heartbeat] = weakref.WeakKeyDictionary()
os.register_at_fork(after_in_child=_heartbeats.clear)


def heartbeat(database: Database) -> Heartbeat:
    return _heartbeats.get(database) or _heartbeats.setdefault(database, Heartbeat(database))


def owner_gone(tx: Tx, database: Database, row: Row) -> bool:
    """Whether the lease on an owned row has ended, or its owner has provably died."""
    return bool(row.due_at <= tx.now or database.backend.is_dead(row.owner))
