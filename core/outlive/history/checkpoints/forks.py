"""A new thread with another's checkpoints up to some moment."""

from collections.abc import Callable

from sqlalchemy import select

from outlive.base.flow import Flow
from outlive.db import Store, Tx
from outlive.errors import NotFound
from outlive.history.checkpoints import removing, writing
from outlive.history.checkpoints.model import Address, Draft, space
from outlive.history.checkpoints.rows import Contents, StoredWrite
from outlive.history.checkpoints.tables import checkpoints, writes
from outlive.history.threads import ThreadRef

_c = checkpoints.c


def lineage(store: Store, thread: ThreadRef, last: Address) -> Flow[list[str]]:
    """The ids of a checkpoint's ancestors that can be read, oldest first, and its own."""
    query = select(_c.id, _c.parent, _c.metadata.is_not(None)).where(
        _c.thread == thread.key, _c.space == space(last.namespace)
    )
    rows = yield from store.read(lambda tx: tx.tuples(query), single=True)
    parents = {id.decode(): (parent, is_visible) for id, parent, is_visible in rows}
    found, id = [], last.id
    while id in parents:
        parent, is_visible = parents.pop(id)
        found += [id] if is_visible else []
        id = parent
    return found[::-1]


def fork(
    store: Store,
    tx: Tx,
    source: ThreadRef,
    target: ThreadRef,
    at: Address,
    instead: Draft,
    started_from: Callable[[bytes], str | None],
) -> None:
    """Give `target` what was stored before the checkpoint `at`, and `instead` in its place.

    Another namespace's checkpoint may be stored before the one that it was started from.
    `started_from` finds the id of that in its metadata.
    """
    if (cut := tx.get(checkpoints, thread=source.key, slot=at.slot)) is None:
        raise NotFound(f"Thread {source.name!r} was pruned meanwhile. Read it again.")
    writing.copy_in(tx, source, target)
    own = _c.thread == target.key
    tx.execute(checkpoints.delete().where(own, _c.seq >= cut.seq))
    inner = select(_c.slot, _c.metadata).where(own, _c.space != cut.space, _c.id > cut.id)
    for row in tx.all(inner.where(_c.metadata.is_not(None))):
        outer = Address(at.namespace, started_from(store.unseal(row.metadata)) or "")
        if tx.get(checkpoints, thread=target.key, slot=outer.slot) is None:
            tx.delete(checkpoints, thread=target.key, slot=row.slot)
    kept = select(_c.slot).where(own)
    tx.execute(writes.delete().where(writes.c.thread == target.key, writes.c.slot.not_in(kept)))
    writing.putting(store, target, instead, imported=())(tx)
    rows, written = tx.find(checkpoints, thread=target.key), tx.find(writes, thread=target.key)
    removing.sweep(
        store,
        tx,
        target.key,
        [(row, Contents.unpack(store, row.contents)) for row in rows],
        [StoredWrite.unpack(store, row.task, row.position, row.payload) for row in written],
    )
