"""Reading checkpoints. "Latest" and "before" go by the order in which they were stored."""

import functools
from collections import Counter
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from sqlalchemy import Integer, and_, bindparam, select, tuple_

from outlive.base.flow import Flow
from outlive.db import Query, Row, Store, Tx
from outlive.history.checkpoints import tips
from outlive.history.checkpoints.memo import Memo
from outlive.history.checkpoints.model import Address, Checkpoint, Pointer, Replay, space
from outlive.history.checkpoints.pieces import Content, Lookup, MissingPiece, Name
from outlive.history.checkpoints.rows import Contents, StoredWrite
from outlive.history.checkpoints.tables import checkpoints, writes
from outlive.history.checkpoints.tips import Tip
from outlive.history.tables import threads
from outlive.history.threads import ThreadRef, app_key, check_user

_c, _w, _t = checkpoints.c, writes.c, threads.c
_OF_THREAD = _c.thread == bindparam("thread")
_IN_SPACE = _c.space == bindparam("space")
_VISIBLE = _c.metadata.is_not(None)
_LATEST_SLOT = select(_c.slot).where(_OF_THREAD, _IN_SPACE, _VISIBLE).order_by(_c.seq.desc())
_WHOLE = (
    select(_t.user_id, _t.revision, _t.last_seq)
    .add_columns(_c.slot, _c.namespace, _c.id, _c.parent, _c.metadata, _c.contents)
    .add_columns(_w.task, _w.position, _w.payload)
    .select_from(checkpoints.join(threads, _t.key == _c.thread))
    .outerjoin(writes, and_(_w.thread == _c.thread, _w.slot == _c.slot))
    .where(_OF_THREAD, _VISIBLE)
)
_BY_SLOT = Query(_WHOLE.where(_c.slot == bindparam("slot")))
_LATEST = Query(_WHOLE.where(_c.slot == _LATEST_SLOT.limit(1).correlate(None).scalar_subquery()))


def get(
    store: Store, thread: ThreadRef, namespace: str, id: str | None, memo: Memo
) -> Flow[Checkpoint | None]:
    """The checkpoint with this id, or else the namespace's latest.

    Which pieces it holds is always read from the database; `memo` saves fetching known ones.
    It gets none at a thread's first read: that would cost half as much again, often for nothing.
    """
    query = _BY_SLOT if id else _LATEST
    where = {"slot": Address(namespace, id).slot} if id else {"space": space(namespace)}

    known = memo if tips.get(memo, thread) else None

    def op(tx: Tx) -> tuple[Checkpoint | None, Tip | None]:
        rows = tx.all(query, thread=thread.key, **where)
        if not rows:
            return None, None
        row = rows[0]
        check_user(thread, row.user_id)
        [(checkpoint, contents)] = _assemble(store, tx, thread.key, [rows], known)
        return checkpoint, Tip(row.slot, contents, row.revision, row.last_seq, row.user_id)

    try:
        # Pieces never change, so a snapshot is needed only if some are removed meanwhile.
        found, tip = yield from store.read(op, single=True)
    except MissingPiece:
        found, tip = yield from store.read(op)
    if tip or not (namespace or id):  # a subgraph that has no checkpoint says nothing of the thread
        tips.note(memo, thread, tip)
    return found


def _assemble(
    store: Store, tx: Tx, thread: bytes, found: list[list[Row]], memo: Memo | None = None
) -> list[tuple[Checkpoint, Contents]]:
    """Checkpoints from their rows, of which each has one for each of its writes."""
    stored = [
        (
            rows[0],
            Contents.unpack(store, rows[0].contents),
            sorted(StoredWrite.unpack(store, *row[-3:]) for row in rows if row.task is not None),
        )
        for rows in found
    ]
    names = [name for _, contents, _ in stored for name in contents.names.values()]
    names += [write.name for _, _, pending in stored for write in pending]
    content = Content(store, tx, thread, names, memo=memo)
    return [
        (
            Checkpoint(
                Address(row.namespace, row.id.decode()),
                row.parent,
                contents.body,
                store.unseal(row.metadata),
                dict(contents.values(content)),
                [write.load(content) for write in pending],
            ),
            contents,
        )
        for row, contents, pending in stored
    ]


@dataclass(frozen=True)
class Search:
    """Which checkpoints to list. A thread's come latest first; a tenant's by falling id."""

    tenant: str
    framework: str
    thread: ThreadRef | None = None
    namespace: str | None = None
    id: str | None = None
    before: str | None = None
    """If this checkpoint is not among those searched, ids are compared instead of places."""


class Hit(NamedTuple):
    thread_name: str
    thread: bytes
    slot: bytes
    seq: int
    id: bytes
    user: str | None
    metadata: bytes


@functools.cache
def _searching(given: frozenset[str]) -> Query:
    position = tuple_(_c.id, _c.thread, _c.slot)
    conditions = {
        "app": _t.app_key == bindparam("app"),
        "thread": _OF_THREAD,
        "space": _IN_SPACE,
        "slot": _c.slot == bindparam("slot"),
        "id": _c.id == bindparam("id"),
        "below_id": _c.id < bindparam("below_id"),
        "below_seq": _c.seq < bindparam("below_seq"),
        "last_id": position < tuple_(*map(bindparam, ("last_id", "last_thread", "last_slot"))),
    }
    order = [_c.seq] if "thread" in given else [_c.id, _c.thread, _c.slot]
    return Query(
        select(_t.name, _c.thread, _c.slot, _c.seq, _c.id, _t.user_id, _c.metadata)
        .select_from(checkpoints.join(threads, _t.key == _c.thread))
        .where(_VISIBLE, *(condition for name, condition in conditions.items() if name in given))
        .order_by(*(column.desc() for column in order))
        .limit(bindparam("size", type_=Integer))
    )


def search(store: Store, wanted: Search, after: Hit | None, size: int) -> Flow[list[Hit]]:
    """The next page of hits. No connection is held between pages."""
    scope: dict[str, Any] = {}
    if wanted.thread is None:
        scope["app"] = app_key(wanted.tenant, wanted.framework)
    else:
        scope["thread"] = wanted.thread.key
    if wanted.namespace is not None:
        scope["space"] = space(wanted.namespace)

    def having(id: str) -> dict[str, bytes]:
        slot = Address(wanted.namespace or "", id).slot
        return {"id": id.encode()} if wanted.namespace is None else {"slot": slot}

    def op(tx: Tx) -> list[Hit]:
        def find(size: int, **where: Any) -> list[Hit]:
            rows = tx.tuples(_searching(frozenset({*scope, *where})), size=size, **scope, **where)
            return [Hit._make((*row[:-1], store.unseal(row[-1]))) for row in rows]

        where: dict[str, Any] = having(wanted.id) if wanted.id else {}
        if wanted.before:
            mark = find(1, **having(wanted.before))
            if mark and wanted.thread:
                where["below_seq"] = mark[0].seq
            else:
                where["below_id"] = wanted.before.encode()
        if after and wanted.thread:
            where["below_seq"] = after.seq
        elif after:
            where.update(last_id=after.id, last_thread=after.thread, last_slot=after.slot)
        hits = find(size, **where)
        if hits and wanted.thread:
            check_user(wanted.thread, hits[0].user)
        return hits

    return store.read(op)


def load(store: Store, hits: Sequence[Hit]) -> Flow[list[tuple[Hit, Checkpoint]]]:
    """The checkpoints of those hits that have not been removed since."""

    def op(tx: Tx) -> list[tuple[Hit, Checkpoint]]:
        rows = {hit: tx.all(_BY_SLOT, thread=hit.thread, slot=hit.slot) for hit in hits}
        loaded: dict[Hit, Checkpoint] = {}
        for thread in {hit.thread for hit in hits}:
            its = [hit for hit in hits if hit.thread == thread and rows[hit]]
            whole = _assemble(store, tx, thread, [rows[hit] for hit in its])
            loaded.update((hit, one) for hit, (one, _) in zip(its, whole, strict=True))
        return [(hit, loaded[hit]) for hit in hits if hit in loaded]

    return store.read(op)


_SEQ = select(_c.seq).where(_OF_THREAD, _c.slot == bindparam("slot")).correlate(None)
_LEADING_UP_TO = Query(
    select(_c.id, _c.slot, _c.parent, _c.contents)
    .where(_OF_THREAD, _IN_SPACE, _c.seq <= _SEQ.scalar_subquery())
    .order_by(_c.seq.desc())
    .limit(128)
)
_HEAD = Query(_LATEST_SLOT.with_only_columns(_c.id).limit(1))
_writes_at = Lookup(_w.slot, _w.slot, _w.task, _w.position, _w.payload)


def replay(
    store: Store, thread: ThreadRef, namespace: str, id: str | None, channels: Collection[str]
) -> Flow[dict[str, Replay]]:
    """Walk a checkpoint's ancestors, for each channel back to the last that holds its value."""
    where = {"thread": thread.key, "space": space(namespace)}

    def op(tx: Tx) -> dict[str, Replay]:
        fetched: dict[bytes, Row] = {}

        def fetch(id: str | None) -> Row | None:
            if id and id.encode() not in fetched:
                rows = tx.all(_LEADING_UP_TO, **where, slot=Address(namespace, id).slot)
                fetched.update((row.id, row) for row in rows)
            return fetched.get(id.encode()) if id else None

        target = fetch(id or (tx.scalar(_HEAD, **where) or b"").decode())
        remaining = set(channels)
        walked: dict[bytes, set[str]] = {}
        seeds: dict[str, Name] = {}
        pointers: dict[str, Pointer] = {}
        row = target
        while row and remaining and (row := fetch(row.parent)):
            if row.slot in walked or row == target:  # storing an id again can close a loop
                break
            walked[row.slot] = remaining
            contents = Contents.unpack(store, row.contents)
            seeds.update((c, name) for c, name in contents.names.items() if c in remaining)
            pointers.update((c, p) for c, p in contents.pointers.items() if c in remaining)
            remaining = remaining - contents.filled()

        depth = {slot: -steps for steps, slot in enumerate(walked)}
        found = sorted(
            (depth[slot], write)
            for slot, *columns in _writes_at(tx, thread.key, walked)
            if (write := StoredWrite.unpack(store, *columns)).channel in walked[slot]
        )
        content = Content(store, tx, thread.key, [*seeds.values(), *(w.name for _, w in found)])
        return {
            channel: Replay(
                content.value(seeds[channel]) if channel in seeds else pointers.get(channel),
                [write.load(content) for _, write in found if write.channel == channel],
            )
            for channel in channels
        }

    return store.read(op)


_ADDRESSES = Query(
    select(_c.namespace, _c.id, _w.task)
    .outerjoin(writes, and_(_w.thread == _c.thread, _w.slot == _c.slot))
    .where(_OF_THREAD, _VISIBLE)
    .order_by(_c.seq)
)


def inventory(store: Store, thread: ThreadRef) -> Flow[dict[Address, int]]:
    """A thread's checkpoints, oldest first, each with the number of its writes."""

    def op(tx: Tx) -> dict[Address, int]:
        counts: Counter[Address] = Counter()
        for namespace, id, task in tx.tuples(_ADDRESSES, thread=thread.key):
            counts[Address(namespace, id.decode())] += task is not None
        return dict(counts)

    return store.read(op, single=True)
