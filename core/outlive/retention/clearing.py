"""A framework's own "clear": a delete, after which the thread's name is still its user's."""

from outlive.base.names import user_key
from outlive.citations import log
from outlive.db import Store, Tx
from outlive.history import threads as history
from outlive.history.tables import threads
from outlive.history.threads import ThreadOwnedByAnother, ThreadRef
from outlive.retention import deleting
from outlive.runs.tables import turn_key, turns


def clear_stored(tx: Tx, store: Store, thread: ThreadRef) -> None:
    """Like `delete_stored`, with what is kept beside the thread. An empty thread remains.

    Without that, whoever wrote to it next would own it. Its citations remain until the next
    request, without any text: an application that trims a history clears it and puts some back.
    """
    tenant, name = thread.tenant, thread.name
    turn = tx.get(turns, key=turn_key(tenant, name), lock=True)
    turn = turn if turn is not None and turn.framework == thread.framework else None
    named = tx.find(threads, tenant=tenant, name=name)
    rows = [row for row in named if row.framework.partition("/")[0] == thread.framework]
    owners = {row.user_key for row in (*rows, turn) if row is not None} - {None}
    if thread.user is not None and owners - {user_key(tenant, thread.user)}:
        raise ThreadOwnedByAnother(f"Thread {name!r} belongs to another user.")
    entries = log.read(tx, store, turn.key) if turn else []
    deleting.delete(tx, tenant, name, rows, with_runs=turn is not None)
    if turn is not None:
        tx.insert(turns, "ignore", **{**turn._asdict(), "holder": None})
        log.retire(tx, turn.key)
        log.copy(tx, (log.as_cleared(store, entry) for entry in entries), turn.key)
    for row in (row for row in rows if row.key == thread.key):
        tx.insert(threads, "ignore", **row._asdict())
        history.advance(tx, history.lock_or_create(tx, thread))
