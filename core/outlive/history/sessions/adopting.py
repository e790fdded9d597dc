"""Taking in what another store holds, any number of times, without undoing later writes."""

from collections.abc import Sequence
from typing import Any

from sqlalchemy import bindparam, select

from outlive import values
from outlive.base.names import digest
from outlive.db import Query, Row, Store, Tx
from outlive.history import items, threads
from outlive.history import tables as history
from outlive.history.items import Item
from outlive.history.sessions.model import SessionChanged
from outlive.history.sessions.tables import state
from outlive.history.threads import ThreadRef

_item = history.items.c
_REFS = Query(select(_item.ref).where(_item.thread == bindparam("key")).order_by(_item.seq))


def adopt_items(tx: Tx, ref: ThreadRef, theirs: Sequence[Item], stamp: float) -> bool:
    """Add the items that the session lacks, creating it if need be. False if nothing changed."""
    created = threads.create(tx, ref, stamp) is not None
    thread = threads.lock_or_create(tx, ref)
    ours = tx.tuples(_REFS, key=ref.key)
    for number, ((our,), their) in enumerate(zip(ours, theirs, strict=False), 1):
        if our != their.ref:
            raise SessionChanged(f"Item {number} is not the same in the ledger.")
    lacking = theirs[len(ours) :]
    if lacking:
        items.append(tx, thread, lacking)
        tx.change(history.threads, thread, revision=thread.revision + len(lacking), stamp=stamp)
    return created or bool(lacking)


def adopt_state(tx: Tx, store: Store, rows: Sequence[dict[str, Any]]) -> bool:
    """Take each value that is new in the other store, unless it has changed here too."""
    changed = False
    for position, row in enumerate(rows, int(tx.now * 1e9)):
        theirs = _fingerprint(store, row["payload"])
        key = {"scope": row["scope"], "name": row["name"]}
        if tx.insert(state, "ignore", **row, position=position, adopted=theirs):
            changed = True
            continue
        found: Row = tx.get(state, lock=True, **key)
        if found.adopted == theirs:
            continue
        ours = _fingerprint(store, found.payload)
        if ours not in (theirs, found.adopted):
            name, _ = store.unpack(found.payload)
            raise SessionChanged(f"The ledger has a value of its own for the state {name!r}.")
        tx.update(state, key, payload=row["payload"], adopted=theirs)
        changed |= ours != theirs
    return changed


def lacking_state(tx: Tx, store: Store, rows: Sequence[dict[str, Any]]) -> list[str]:
    """The names whose value in `rows` is neither held now nor the one last adopted."""
    lacking = []
    for row in rows:
        found = tx.get(state, scope=row["scope"], name=row["name"])
        known = (found.adopted, _fingerprint(store, found.payload)) if found else ()
        if _fingerprint(store, row["payload"]) not in known:
            lacking.append(store.unpack(row["payload"])[0])
    return lacking


def _fingerprint(store: Store, payload: bytes) -> bytes:
    return digest(values.canonical(store.unpack(payload)))
