"""Storing checkpoints and writes, and copying a thread's. Each call is one transaction."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

from sqlalchemy import LargeBinary, Table, bindparam, exists, select

from outlive.base.flow import Flow
from outlive.base.names import check_name, digest
from outlive.db import Clock, Query, Row, Store, Tx
from outlive.errors import UsageError
from outlive.history import tables as history
from outlive.history import threads
from outlive.history.checkpoints import tables, tips
from outlive.history.checkpoints.logs import Logs
from outlive.history.checkpoints.memo import Memo
from outlive.history.checkpoints.model import (
    MAX_ID,
    Address,
    Append,
    Draft,
    Pointer,
    ThreadDeleted,
    Value,
    Write,
    space,
)
from outlive.history.checkpoints.pieces import Batch, roots
from outlive.history.checkpoints.rows import Contents, StoredWrite
from outlive.history.checkpoints.tables import checkpoints, tombstones
from outlive.history.checkpoints.tips import Tip
from outlive.history.threads import ThreadRef

_c, _t = checkpoints.c, history.threads.c
_IS_THREAD, _IS_USERS = _t.key == bindparam("thread"), _t.user_id == bindparam("user")
_advance = (
    history.threads.update()
    .where(_IS_THREAD)
    .values(revision=_t.revision + 1, last_seq=_t.last_seq + 1, updated_at=Clock())
)
_ADVANCE = Query(_advance.returning(_t.revision, _t.last_seq))
_ADVANCE_FOR_USER = Query(_advance.where(_IS_USERS).returning(_t.revision, _t.last_seq))
_in_thread = exists().where(_c.thread == bindparam("thread"))
_follow = _advance.where(
    _t.revision == bindparam("held"),
    # A ledger that was restored can reach the same revision by other writes.
    _t.last_seq == bindparam("held_seq"),
    _in_thread.where(_c.slot == bindparam("parent")),
    ~_in_thread.where(_c.slot == bindparam("own")),
)
_FOLLOW, _FOLLOW_TO_GUESS = Query(_follow), Query(_follow.returning(_t.last_seq))
_lock_begun = select(_t.last_seq).where(_IS_THREAD, _t.last_seq > 0).with_for_update()
_LOCK_BEGUN, _LOCK_BEGUN_FOR_USER = Query(_lock_begun), Query(_lock_begun.where(_IS_USERS))
_OWN_AND_PARENT = Query(
    select(_c.slot, _c.seq, _c.contents).where(
        _c.thread == bindparam("thread"), _c.slot.in_([bindparam("own"), bindparam("parent")])
    )
)


def run_key(tenant: str, run: str) -> bytes:
    return digest("checkpoint run", tenant, run)


class _Lacks(Exception):
    """The parent does not have these channels' values, so the caller must encode them."""


def put(
    store: Store,
    thread: ThreadRef,
    draft: Draft,
    encode: Callable[[str], Value],
    imported: Sequence[Write] | None = None,
    memo: Memo | None = None,
) -> Flow[None]:
    """Make `draft` the latest of its namespace. One that is stored again keeps its place.

    `encode` gives the value of an unchanged channel. A checkpoint from another store brings its
    writes in `imported`, and may follow a deletion.
    """
    while True:
        try:
            op = putting(store, thread, draft, imported, tips.get(memo, thread))
            tip = yield from store.write(op)
        except _Lacks as lacks:
            encoded = {channel: encode(channel) for channel in lacks.args}
            draft = dataclasses.replace(draft, changed={**draft.changed, **encoded})
        else:
            if memo is not None:
                tips.note(memo, thread, tip)
            return


def putting(
    store: Store,
    thread: ThreadRef,
    draft: Draft,
    imported: Sequence[Write] | None,
    tip: Tip | None = None,
) -> Callable[[Tx], Tip]:
    namespace, slot = draft.address.namespace, draft.address.slot
    parent_slot = Address(namespace, draft.parent).slot if draft.parent else slot
    batch = Batch(store)
    names = {c: batch.add(v) for c, v in draft.changed.items() if isinstance(v, Value)}
    moved = {c: v for c, v in draft.changed.items() if isinstance(v, Append)}
    appends = {**moved, **draft.carried}
    write_rows = _write_rows(store, thread, slot, imported or (), batch)
    columns = {
        "thread": thread.key,
        "slot": slot,
        "space": space(namespace),
        "namespace": namespace,
        "id": draft.address.id.encode(),
        "parent": draft.parent,
        "run_key": None if draft.run is None else run_key(thread.tenant, draft.run),
        "metadata": store.seal(draft.metadata, "The checkpoint's metadata"),
    }

    # Subgraphs run side by side, and would keep finding their tips out of date.
    if tip and (namespace or tip.slot != parent_slot or tip.slot == slot):
        tip = None

    def op(tx: Tx) -> Tip:
        if tip and _follows(tx, thread, tip, slot):
            revision, seq, own, parent = tip.revision + 1, tip.last_seq + 1, None, tip.contents
        else:
            advanced, found = _take_seq(tx, thread, slot, parent_slot)
            revision, seq = advanced.revision, advanced.last_seq
            own = next((r for r in found if r.slot == slot), None)
            above = next((r for r in found if r.slot != slot), None)
            if not found and imported is None:
                _refuse_if_deleted(tx, thread, draft, empty=seq == 1)
            parent = Contents.unpack(store, above.contents) if above else Contents()

        contents = Contents(dict(draft.versions), dict(names), body=draft.body)
        contents.pointers = {c: Pointer(append.log, append.head) for c, append in appends.items()}
        for channel in draft.versions.keys() - draft.changed.keys() - appends.keys():
            if parent.versions.get(channel) == draft.versions[channel]:
                if channel in parent.names:
                    contents.names[channel] = parent.names[channel]
                elif channel in parent.pointers and channel not in draft.unchanged:
                    contents.pointers[channel] = parent.pointers[channel]
        if lacking := set(draft.unchanged) - contents.filled():
            raise _Lacks(*lacking)

        if appends:
            logs = Logs(store, tx, thread.key, namespace)
            if own:
                logs.check_replay(appends, Contents.unpack(store, own.contents).pointers)
            else:
                logs.apply(moved, draft.carried, parent.pointers)
        batch.save(tx, thread.key, roots(parent.names.values()))
        row = {**columns, "seq": own.seq if own else seq, "contents": contents.pack(store)}
        tx.insert_many(checkpoints, [row], "update")
        tx.insert_many(tables.writes, write_rows, "ignore")
        return Tip(slot, contents, revision, seq, thread.user)

    return op


def _follows(tx: Tx, thread: ThreadRef, tip: Tip, own: bytes) -> bool:
    """Lock the thread and advance it, if it is as it was at `tip` and has nothing in slot `own`."""
    held = {"held": tip.revision, "held_seq": tip.last_seq}
    given = {"thread": thread.key, "parent": tip.slot, "own": own, **held}
    return tx.guess_any(_FOLLOW_TO_GUESS, **given) or tx.execute(_FOLLOW, **given) > 0


def _take_seq(tx: Tx, thread: ThreadRef, own: bytes, parent: bytes) -> tuple[Row, list[Row]]:
    """Lock the thread, advance it, and read the checkpoints in these slots under that lock."""
    query = _ADVANCE if thread.user is None else _ADVANCE_FOR_USER
    soon = tx.first_soon(query, thread=thread.key, user=thread.user)
    found = tx.all(_OWN_AND_PARENT, thread=thread.key, own=own, parent=parent)
    if (advanced := soon()) is None:  # the thread is new, or its user differs
        if created := threads.create(tx, thread):
            return threads.advance(tx, created, 1), []
        advanced = threads.advance(tx, threads.lock_or_create(tx, thread), 1)
        found = tx.all(_OWN_AND_PARENT, thread=thread.key, own=own, parent=parent)
    return advanced, found


def put_writes(
    store: Store,
    thread: ThreadRef,
    address: Address,
    writes: Sequence[Write],
    memo: Memo | None = None,
) -> Flow[None]:
    """Store the outputs of tasks that ran from a checkpoint, which need not be stored yet."""
    batch, slot = Batch(store), address.slot
    rows = _write_rows(store, thread, slot, writes, batch)
    tip, lock = tips.get(memo, thread), _LOCK_BEGUN if thread.user is None else _LOCK_BEGUN_FOR_USER
    given = {"thread": thread.key, "user": thread.user}

    def op(tx: Tx) -> None:
        if tip and (tx.guess_any(lock, **given) or tx.tuples(lock, **given)):
            pass  # the usual case, in fewer steps
        elif threads.lock_or_create(tx, thread).last_seq == 0 and slot in _buried(tx, thread):
            raise _deleted(thread)
        batch.save(tx, thread.key)
        tx.insert_many(tables.writes, [row for row in rows if row["position"] < 0], "update")
        tx.insert_many(tables.writes, [row for row in rows if row["position"] >= 0], "ignore")

    if rows:
        yield from store.write(op)


def _write_rows(
    store: Store, thread: ThreadRef, slot: bytes, writes: Sequence[Write], batch: Batch
) -> list[dict[str, Any]]:
    return [
        {
            "thread": thread.key,
            "slot": slot,
            "task": check_name(write.task, "The task's id", limit=MAX_ID, empty=True),
            "position": write.position,
            "payload": StoredWrite(*write[:4], batch.add(write.value)).pack(store),
        }
        for write in writes
    ]


def _buried(tx: Tx, thread: ThreadRef) -> bytes:
    """The slots that the thread had when it was last deleted, joined."""
    tombstone = tx.get(tombstones, thread=thread.key)
    return b"" if tombstone is None else bytes(tombstone.slots)


def _refuse_if_deleted(tx: Tx, thread: ThreadRef, draft: Draft, *, empty: bool) -> None:
    """`draft`'s parent is not stored: tell a fresh start from the rest of a deleted history."""
    if draft.parent:
        buried = _buried(tx, thread)
        if buried and (empty or Address(draft.address.namespace, draft.parent).slot in buried):
            raise _deleted(thread)
    elif empty and draft.within:
        buried = _buried(tx, thread)
        if any(address.slot in buried for address in draft.within):
            raise _deleted(thread)


def _deleted(thread: ThreadRef) -> ThreadDeleted:
    return ThreadDeleted(
        f"Thread {thread.name!r} was deleted after this run had read it. Start a new run."
    )


def _copying(table: Table) -> Query:
    others = [column for column in table.c if column.name != "thread"]
    rows = select(bindparam("target", type_=LargeBinary), *others)
    rows = rows.where(table.c.thread == bindparam("source"))
    return Query(table.insert().from_select([table.c.thread, *others], rows))


_COPIES = {
    table: _copying(table) for table in (checkpoints, tables.writes, tables.pieces, tables.logs)
}
_ANY = Query(select(_c.seq).where(_c.thread == bindparam("thread")).limit(1))


def copy(store: Store, source: ThreadRef, target: ThreadRef) -> Flow[None]:
    """Give a thread without checkpoints all of another's, and its user. They share nothing."""
    return store.write(lambda tx: copy_in(tx, source, target))


def copy_in(tx: Tx, source: ThreadRef, target: ThreadRef) -> None:
    original = threads.lock(tx, source)
    if original is None:
        return
    row = threads.lock_or_create(tx, dataclasses.replace(target, user=original.user_id))
    if tx.scalar(_ANY, thread=target.key) is not None:
        raise UsageError(
            f"Thread {target.name!r} already has checkpoints. Delete it, or copy to a new id."
        )
    for table in (tables.writes, tables.pieces, tables.logs):
        tx.delete(table, thread=target.key)
    for table, statement in _COPIES.items():
        if not tx.can_move():
            rows = tx.find(table, thread=source.key)
            tx.insert_many(table, [{**one._asdict(), "thread": target.key} for one in rows])
        else:
            tx.execute(statement, source=source.key, target=target.key)
    threads.advance(tx, row, original.last_seq)
