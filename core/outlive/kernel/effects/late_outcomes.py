"""Outcomes that the database could not take in time. This process keeps them until it can."""

import os
import threading
import time
from collections.abc import Callable

from outlive.base import flow, telemetry
from outlive.base.flow import Flow
from outlive.base.telemetry import log
from outlive.db import Row, Store, Tx
from outlive.db.database import Database
from outlive.errors import DatabaseError, SchemaMismatch

_LONGEST_PAUSE = 1.0

_Kept = dict[tuple[bytes, int], tuple[Store, Callable[[Tx], object]]]
_kept: dict[Database, _Kept] = {}
"""By effect and attempt. A database has a thread for as long as it is listed here."""
_lock = threading.Lock()


def keep(database: Database, started: Row, record: Callable[[Tx], object]) -> None:
    """`record` has to allow for all that may have become of the effect, its own commit too."""
    with _lock:
        if database not in _kept:
            threading.Thread(
                target=_persist, args=(database,), name="outlive-belated", daemon=True
            ).start()
        store = Store(database, started.tenant)
        _kept.setdefault(database, {})[started.key, started.attempt] = store, record


def deliver(database: Database, effect: bytes, attempt: int) -> Flow[bool]:
    """Store what is kept of this attempt. False if nothing is."""
    kept = _kept.get(database, {})
    if (found := kept.get((effect, attempt))) is None:
        return False
    store, record = found
    yield from store.write_at_once(record)
    if kept.pop((effect, attempt), None):
        log.info("The outcome of effect %s is stored, now that the database is back", effect.hex())
    return True


def _persist(database: Database) -> None:
    pause = 0.05
    while True:
        time.sleep(pause)
        pause = min(pause * 2, _LONGEST_PAUSE)
        with _lock:
            if not (kept := _kept[database]):
                del _kept[database]
                return
        for effect, attempt in list(kept):
            try:
                flow.run(deliver(database, effect, attempt))
            except Exception as error:
                if isinstance(error, SchemaMismatch) or not isinstance(error, DatabaseError):
                    telemetry.failure(f"Storing the outcome of effect {effect.hex()}", error)
                    kept.pop((effect, attempt), None)


def _leave_to_parent() -> None:
    global _lock
    _lock = threading.Lock()
    _kept.clear()


os.register_at_fork(after_in_child=_leave_to_parent)
