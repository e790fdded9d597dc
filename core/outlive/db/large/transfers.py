"""Getting, putting and removing objects: between transactions, and never on an event loop."""

import functools
import time
from collections.abc import Callable, Collection, Iterable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any, TypeVar

from sqlalchemy import ColumnElement, select

from outlive.base.flow import Flow, sleep
from outlive.base.names import new_id
from outlive.base.telemetry import log
from outlive.db import waking
from outlive.db.database import Database, Read, Write
from outlive.db.large import record
from outlive.db.large.cargo import Cargo
from outlive.db.large.objects import StoreUnavailable, WrongStore
from outlive.db.large.record import Record
from outlive.db.large.tables import Looseness, loose
from outlive.db.layout import Where
from outlive.db.tx import Tx
from outlive.errors import DatabaseError, DatabaseUnavailable

K = TypeVar("K")
T = TypeVar("T")

_AT_ONCE = 8
_BATCH = 256
_LANDS_WITHIN = 30 * 86400
"""For so long, an upload that was given up is removed again each time, in case it has landed."""


@dataclass
class _Apart:
    """On a thread of its own. Those of the loop may all be tools that wait for this very write."""

    fn: Callable[[], None]

    def run(self) -> None:
        self.fn()

    async def arun(self) -> None:
        thread = ThreadPoolExecutor(1, thread_name_prefix="outlive-objects")
        future = thread.submit(self.fn)
        thread.shutdown(wait=False)
        await waking.result(future, outlast_cancellation=False)


def each(fn: Callable[[K], T], items: Iterable[K], patience: float) -> Flow[dict[K, T]]:
    """Ask the store about several objects at once. One that is down is tried for `patience`."""
    done: dict[K, T] = {}
    wanted, deadline, pause = list(items), time.monotonic() + patience, 0.05

    def one(item: K) -> None:
        done[item] = fn(item)

    def rest() -> None:
        with ThreadPoolExecutor(_AT_ONCE, thread_name_prefix="outlive-objects") as threads:
            list(threads.map(one, [item for item in wanted if item not in done]))

    while len(done) < len(wanted):
        try:
            yield _Apart(rest)
        except DatabaseUnavailable:
            if time.monotonic() >= deadline:
                raise
            yield from sleep(pause)
            pause = min(pause * 2, 0.5)
    return done


def bring(database: Database, where: Where, cargo: Cargo, *, waits: bool) -> Flow[None]:
    """See to what the last try lacked. Unless it `waits`, the next is told what the store fails."""
    blobs, timeout = database.blobs, database.timeout
    if cargo.lacks_record:
        backend, cargo.lacks_record = database.backend, False
        shard = backend.layout.shard_of(where)
        yield from each(
            lambda n: record.establish(backend, blobs.given, timeout, n), [shard], timeout
        )
        return
    if cargo.to_cut:
        yield _Apart(cargo.prepare)
    if not (cargo.to_get or cargo.to_put):
        return
    assert cargo.record is not None
    store, prefix = blobs.of(cargo.record), cargo.record.prefix
    patience = timeout if waits else 0

    def get(name: str) -> None:
        try:
            cargo.objects[name] = store.get(prefix, name)
        except StoreUnavailable as error:
            if not waits:
                cargo.failures[name] = str(error)
            raise

    try:
        yield from each(get, cargo.to_get, patience)
    except StoreUnavailable:
        if waits:
            raise
        return
    if not (parcels := {new_id(): parcel for parcel in cargo.to_put}):
        return

    def announce(tx: Tx) -> None:
        coming = {"state": Looseness.COMING.value, "at": tx.now}
        tx.insert_many(
            loose, [{"name": n, "tenant": p.tenant, **coming} for n, p in parcels.items()]
        )

    yield Write(database, announce, where)
    try:
        yield from each(lambda n: store.put(prefix, n, parcels[n].stored), parcels, patience)
    except StoreUnavailable as error:
        if waits:
            raise
        log.warning("A large value stays in the database, until prune moves it. %s", error)
        cargo.cannot_upload = True
        return
    cargo.uploads += 1
    for name, parcel in parcels.items():
        parcel.object = name
        cargo.uploaded.append(name)


def tidy(database: Database, where: Where, cargo: Cargo, *, committed: bool) -> Flow[None]:
    """After a write, remove the objects that it has released, or uploaded for nothing."""
    if cargo.record is None or cargo.record.location is None:
        return
    unused = [name for name in cargo.uploaded if not committed or name not in cargo.claimed]
    names = unused + (cargo.released if committed else [])
    if names and (unused or not cargo.purges):
        try:
            yield from _remove(database, where, names, patience=0)
        except DatabaseError as error:
            log.warning("%d objects are left for prune to remove. %s", len(names), error)
    if cargo.purges:
        yield from sweep(database, where)


def sweep(database: Database, where: Where, give_up_after: float | None = None) -> Flow[int]:
    """Remove the objects that no part names or can come to name, and count them.

    Those are the tenant's, or the whole shard's. A writer whose upload is given up uploads again.
    """
    ours: list[ColumnElement[bool]] = [loose.c.tenant == where] if isinstance(where, str) else []
    is_coming = loose.c.state == Looseness.COMING.value
    found = select(loose.c.name).where(*ours).order_by(loose.c.name).limit(_BATCH)
    if give_up_after is None:
        found = found.where(~is_coming)
    else:
        now = yield Read(database, lambda tx: tx.now, True, where)
        found = found.where(~is_coming | (loose.c.at <= now - give_up_after))
    removed, last = 0, ""
    while True:
        page = found.where(loose.c.name > last)
        rows = yield Read(database, functools.partial(_names, page), True, where)
        if not rows:
            return removed
        try:
            removed += yield from _remove(database, where, rows, database.timeout, own=False)
        except DatabaseUnavailable as error:
            raise DatabaseUnavailable(
                f"Some records were removed, but not yet their objects. Call this again. {error}"
            ) from None
        last = rows[-1]


def _names(query: Any, tx: Tx) -> list[str]:
    return [name for (name,) in tx.tuples(query)]


def _remove(
    database: Database, where: Where, names: Collection[str], patience: float, *, own: bool = True
) -> Flow[int]:
    """`own` uploads have ended. A name that has no loose row is a part's, and is left alone."""

    def condemn(tx: Tx) -> tuple[Record, dict[str, bool], int]:
        now = record.read(tx)
        assert now is not None
        if not record.is_home(tx, now):
            raise WrongStore(
                "Some records were removed, but not their objects: this database is a copy, and "
                "its original may need them. If it has taken the original's place, say so, and "
                f"then call this again: outlive blobs {now.location}"
            )
        is_final, fresh = {}, 0
        for name in sorted(names):
            if (row := tx.get(loose, name=name, lock=True)) is not None:
                if row.state == Looseness.COMING:
                    tx.change(loose, row, state=Looseness.GIVEN_UP.value, at=tx.now)
                fresh += row.state != Looseness.GIVEN_UP
                is_old = row.state == Looseness.GIVEN_UP and row.at < tx.now - _LANDS_WITHIN
                is_final[name] = own or is_old or row.state == Looseness.RELEASED
        return now, is_final, fresh

    now, is_final, fresh = yield Write(database, condemn, where)
    store = database.blobs.of(now)
    yield from each(functools.partial(store.delete, now.prefix), is_final, patience)
    if final := [name for name in is_final if is_final[name]]:
        yield Write(database, lambda tx: [tx.delete(loose, name=name) for name in final], where)
    return int(fresh)
