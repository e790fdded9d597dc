"""Removing checkpoints without changing the state of any that stay.

A channel that stores only its writes is rebuilt from a checkpoint's ancestors. An ancestor that is
needed for this leaves the history, but its row stays, holding nothing except those channels.
"""

from collections import defaultdict
from collections.abc import Callable, Collection, Sequence

from sqlalchemy import bindparam, select

from outlive.base.flow import Flow
from outlive.db import Query, Row, Store, Tx
from outlive.history import tables as history
from outlive.history import threads
from outlive.history.checkpoints import logs
from outlive.history.checkpoints.model import Address
from outlive.history.checkpoints.pieces import Content
from outlive.history.checkpoints.rows import Contents, StoredWrite
from outlive.history.checkpoints.tables import checkpoints, pieces, tombstones, writes
from outlive.history.checkpoints.writing import run_key
from outlive.history.threads import ThreadRef

Replayed = Callable[[str], bool]
"""Whether a channel that has a version but no value may be one that is rebuilt from writes."""

_c = checkpoints.c
_SLOTS = Query(select(_c.slot).where(_c.thread == bindparam("thread")))
_THREADS_OF_RUN = Query(select(_c.thread).where(_c.run_key == bindparam("run")).distinct())
_DIGESTS = Query(select(pieces.c.digest).where(pieces.c.thread == bindparam("thread")))
_DROP_PIECE = Query(
    pieces.delete().where(pieces.c.thread == bindparam("thread"), pieces.c.digest == bindparam("d"))
)


def delete(store: Store, doomed: Sequence[ThreadRef]) -> Flow[None]:
    def op(tx: Tx) -> None:
        for key in sorted({thread.key for thread in doomed}):
            tx.get(history.threads, key=key, lock=True)
            bury(tx, key)
            threads.delete(tx, key)

    return store.write(op)


def bury(tx: Tx, thread: bytes) -> None:
    """Before a locked thread is deleted: see that no run that has read it can continue it."""
    if slots := b"".join(slot for (slot,) in tx.tuples(_SLOTS, thread=thread)):
        tx.insert(tombstones, "update", thread=thread, slots=slots)


def keep_latest(store: Store, pruned: Sequence[ThreadRef], replayed: Replayed) -> Flow[None]:
    def latest(rows: list[Row]) -> Collection[Row]:
        return {row.space: row for row in rows}.values()

    def op(tx: Tx) -> None:
        for key in sorted({thread.key for thread in pruned}):
            _thin(store, tx, key, latest, replayed)

    return store.write(op)


def delete_runs(store: Store, runs: Sequence[str], replayed: Replayed) -> Flow[None]:
    keys = {run_key(store.tenant, run) for run in runs}

    def others(rows: list[Row]) -> Collection[Row]:
        return [row for row in rows if row.run_key not in keys]

    def op(tx: Tx) -> None:
        found = {thread for key in keys for (thread,) in tx.tuples(_THREADS_OF_RUN, run=key)}
        for thread in sorted(found):
            _thin(store, tx, thread, others, replayed)

    return store.write(op)


def _thin(
    store: Store,
    tx: Tx,
    thread: bytes,
    choose: Callable[[list[Row]], Collection[Row]],
    replayed: Replayed,
) -> None:
    """Keep the checkpoints that `choose` picks from the thread's, which it gets oldest first."""
    thread_row = tx.get(history.threads, key=thread, lock=True)
    if thread_row is None:
        return
    rows = sorted(tx.find(checkpoints, thread=thread), key=lambda row: row.seq)
    kept = {row.slot for row in choose([row for row in rows if row.metadata is not None])}
    contents = {row.slot: Contents.unpack(store, row.contents) for row in rows}
    parents = {row.slot: Address(row.namespace, row.parent).slot for row in rows if row.parent}
    written: defaultdict[bytes, list[StoredWrite]] = defaultdict(list)
    for row in tx.find(writes, thread=thread):
        written[row.slot].append(StoredWrite.unpack(store, row.task, row.position, row.payload))

    needed: defaultdict[bytes, set[str]] = defaultdict(set)
    for slot in kept:
        for channel in filter(replayed, contents[slot].versions.keys() - contents[slot].filled()):
            _mark(channel, slot, parents, contents, written, needed)

    for row in rows:
        if row.slot in kept:
            continue
        old, channels = contents.pop(row.slot), needed[row.slot]
        for write in written[row.slot]:
            if write.channel not in channels:
                tx.delete(
                    writes, thread=thread, slot=row.slot, task=write.task, position=write.position
                )
        written[row.slot] = [write for write in written[row.slot] if write.channel in channels]
        if not channels:
            tx.delete(checkpoints, thread=thread, slot=row.slot)
            continue
        rest = contents[row.slot] = Contents(
            names={c: name for c, name in old.names.items() if c in channels},
            pointers={c: pointer for c, pointer in old.pointers.items() if c in channels},
        )
        if rest != old:
            tx.change(checkpoints, row, metadata=None, run_key=None, contents=rest.pack(store))

    live = [(row, contents[row.slot]) for row in rows if row.slot in contents]
    sweep(store, tx, thread, live, [write for some in written.values() for write in some])
    threads.advance(tx, thread_row)


def sweep(
    store: Store,
    tx: Tx,
    thread: bytes,
    live: Sequence[tuple[Row, Contents]],
    written: Sequence[StoredWrite],
) -> None:
    """Drop the content that none of these checkpoints and writes holds."""
    names = [name for _, its in live for name in its.names.values()]
    names += [write.name for write in written]
    pointers = [(row.namespace, p) for row, its in live for p in its.pointers.values()]
    names += logs.trim(store, tx, thread, pointers)
    used = Content(store, tx, thread, names, leaves=False).digests
    stored = tx.tuples(_DIGESTS, thread=thread)
    tx.many(_DROP_PIECE, [{"thread": thread, "d": d} for (d,) in stored if d not in used])


def _mark(
    channel: str,
    start: bytes,
    parents: dict[bytes, bytes],
    contents: dict[bytes, Contents],
    written: defaultdict[bytes, list[StoredWrite]],
    needed: defaultdict[bytes, set[str]],
) -> None:
    """Note the ancestors of `start` as far back as the last that adds anything to `channel`."""
    passed: list[bytes] = []
    seen = {start}
    slot = start
    while (slot := parents.get(slot, start)) in contents and slot not in seen:
        seen.add(slot)
        passed.append(slot)
        ends = channel in needed[slot] or channel in contents[slot].filled()
        if ends or any(write.channel == channel for write in written[slot]):
            while passed:
                needed[passed.pop()].add(channel)
        if ends:
            return
