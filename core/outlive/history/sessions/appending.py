"""Adding items to a session at the revision that the writer holds."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from sqlalchemy import Double, LargeBinary, bindparam, exists, select

from outlive.db import Clock, Query, Tx
from outlive.history import items, tables, threads
from outlive.history.items import Item
from outlive.history.sessions import state
from outlive.history.sessions.model import Appended, SessionChanged, SessionMissing
from outlive.history.threads import ThreadRef


class Encoded(NamedTuple):
    item: Item
    changes: list[dict[str, Any]]


_thread, _item = tables.threads.c, tables.items.c
_same_item = (_item.thread == bindparam("thread_key")) & (_item.ref == bindparam("item_ref"))
_advance = (
    tables.threads.update()
    .where(
        _thread.key == bindparam("thread_key"),
        _thread.revision == bindparam("held"),
        ~exists().where(_same_item),
    )
    .values(
        revision=_thread.revision + 1,
        last_seq=_thread.last_seq + 1,
        updated_at=Clock(),
        stamp=bindparam("item_stamp", type_=Double),
    )
    .returning(_thread.key, _thread.last_seq, _thread.stamp)
)
_advanced = _advance.cte("advanced")

_ADVANCE = Query(_advance)
_ADVANCE_AND_INSERT = Query(
    tables.items.insert()
    .inline()
    .from_select(
        ["thread", "seq", "stamp", "ref", "payload"],
        select(_advanced, bindparam("item_ref"), bindparam("item_payload", type_=LargeBinary)),
    )
)
_FIND = Query(select(_item.seq).where(_same_item))


def append(tx: Tx, ref: ThreadRef, held: int, batch: Sequence[Encoded]) -> Appended:
    if len(batch) == 1 and _append_one(tx, ref, held, batch[0].item):
        if batch[0].changes:
            state.write(tx, batch[0].changes)
        return Appended(held + 1, [True])

    thread = threads.lock(tx, ref)
    if thread is None:
        raise SessionMissing(f"Session {ref.name} not found. Create it before appending to it.")
    stored = {
        item_ref: tx.scalar(_FIND, thread_key=ref.key, item_ref=item_ref)
        for item_ref in dict.fromkeys(one.item.ref for one in batch)
    }
    if thread.revision != held:
        if None in stored.values():
            raise SessionChanged(
                f"Session {ref.name} has been modified in storage since it was loaded. "
                "Load it again, then append."
            )
        # A repeat of a write whose reply was lost. If nothing else has happened, catch up.
        last_held = thread.last_seq - (thread.revision - held)
        missed = [item_ref for item_ref, seq in stored.items() if seq > last_held]
        if len(missed) != thread.revision - held:
            return Appended(held, [False] * len(batch))
        return Appended(thread.revision, _first_of(batch, missed))

    added = _first_of(batch, [item_ref for item_ref, seq in stored.items() if seq is None])
    new = [one for one, is_new in zip(batch, added, strict=True) if is_new]
    if new:
        items.append(tx, thread, [one.item for one in new])
        tx.change(tables.threads, thread, revision=held + len(new), stamp=new[-1].item.stamp)
        state.write(tx, [row for one in new for row in one.changes])
    return Appended(held + len(new), added)


def _append_one(tx: Tx, ref: ThreadRef, held: int, item: Item) -> bool:
    """The usual case, in one round trip. False, with nothing changed, if it is not that case."""
    given = {
        "thread_key": ref.key,
        "held": held,
        "item_ref": item.ref,
        "item_stamp": item.stamp,
    }
    if tx.dialect.name == "postgresql" and tx.can_move(item.payload):  # else the number comes first
        return tx.execute(_ADVANCE_AND_INSERT, item_payload=item.payload, **given) > 0
    advanced = tx.tuples(_ADVANCE, **given)
    return bool(advanced) and tx.insert(
        tables.items, thread=ref.key, seq=advanced[0][1], **item._asdict()
    )


def _first_of(batch: Sequence[Encoded], refs: Sequence[bytes | None]) -> list[bool]:
    """Mark where each of `refs` first occurs in the batch."""
    left = dict.fromkeys(refs, True)
    return [left.pop(one.item.ref, False) for one in batch]
