"""`ledger.erase`. It can be repeated, and finishes what an interrupted call began."""

import logging
from collections.abc import Iterable, Sequence

from sqlalchemy import select

from outlive.base.flow import Flow, call
from outlive.base.names import check_name, user_key
from outlive.db import Row, Store, Tx
from outlive.db.large import transfers
from outlive.db.location import SqliteFile
from outlive.decisions.deciding import Decider, Subject
from outlive.decisions.model import Action
from outlive.decisions.queries import key_of
from outlive.decisions.tables import decisions
from outlive.effects.tables import effects
from outlive.errors import DatabaseUnavailable, UsageError
from outlive.history.tables import threads
from outlive.retention import tombstones
from outlive.retention.model import Removed
from outlive.runs import turns
from outlive.runs.model import ENDED
from outlive.runs.tables import runs
from outlive.runs.tables import turns as turn_rows
from outlive.schedules.tables import schedules
from outlive.usage.tables import usage

log = logging.getLogger("outlive")

_WHY = "its user was erased"


def erase(
    store: Store, user: str, namespaces: Iterable[Sequence[str]], by: str | None
) -> Flow[Removed]:
    from outlive.memory import owning

    tenant, further = store.tenant, owning.checked(namespaces, "namespaces", of_anyone=False)
    key = user_key(tenant, check_name(user, "user"))
    assert key is not None
    decider = Decider(store, "the user" if by == user else by)

    def begin(tx: Tx) -> int:
        # Cancelling fences the owners, so nothing of the user's is written behind the erasure.
        ended = _stop_work(tx, key)
        decider.note_if_named(tx, Action.ERASE, Subject(""))
        return ended

    ended_schedules = yield from store.write(begin, fenced=False)
    counts = {}
    for name, table, remove in (
        ("runs", runs, _erase_run),
        ("effects", effects, lambda tx, row: tombstones.erase_effect(tx, row.key, _WHY)),
        ("threads", threads, lambda tx, row: tombstones.delete_thread(tx, row.key)),
    ):
        theirs = select(table.c.key).where(table.c.user_key == key)
        counts[name] = yield from tombstones.in_batches(store, theirs, remove)
    owned = yield from store.read(lambda tx: owning.shelves_of(tx, tenant, user, further))
    memories, other = yield from store.write(lambda tx: _erase_rest(tx, key, owned), fenced=False)
    # An upload that a kill has left behind does not say whose it is.
    yield from transfers.sweep(store.database, store.where, give_up_after=0)
    if not (yield from call(lambda: store.database.backend.scrub(rebuild=False))):
        log.warning(
            "A user was erased, but a long read keeps their data in the -wal file of %s. "
            "Call vacuum() once it has ended.",
            store.database.location,
        )
    other = {name: n for name, n in {**other, "schedules": ended_schedules}.items() if n}
    return Removed(**counts, memories=memories, other=other)


def vacuum(store: Store) -> Flow[None]:
    database = store.database
    if not isinstance(database.location, SqliteFile):
        raise UsageError("Only a SQLite file is rebuilt this way. On PostgreSQL run VACUUM FULL.")
    yield from store.write(lambda _: None, fenced=False)  # refused unless this process may write
    if not (yield from call(lambda: database.backend.scrub(rebuild=True))):
        raise DatabaseUnavailable(
            f"A long read keeps earlier pages of {database.location} in use. Try again after it."
        )


def _stop_work(tx: Tx, user: bytes) -> int:
    # Also those from before it was the user's.
    for row in tx.all(select(*schedules.c["tenant", "name"]).where(schedules.c.user_key == user)):
        tx.delete(decisions, about=key_of(row.tenant, "schedule", row.name))
    ended_schedules = tx.delete(schedules, user_key=user)
    open_runs = select(runs).where(runs.c.user_key == user, runs.c.status.not_in(ENDED))
    for run in tx.all(open_runs.order_by(runs.c.turn, runs.c.position.desc())):
        turns.cancel(tx, run, may_undo=False)
    return ended_schedules


def _erase_run(tx: Tx, found: Row) -> bool:
    _, run = turns.lock(tx, tx.get(runs, key=found.key))
    if run.status not in ENDED:
        run = turns.cancel(tx, run, may_undo=False)
    tombstones.bury_run(tx, run)
    tombstones.drop_turn_if_unused(tx, run.turn)
    return True


def _erase_rest(tx: Tx, user: bytes, shelves: set[bytes]) -> tuple[int, dict[str, int]]:
    from outlive.db.declared import metadata
    from outlive.memory import erasing as memory

    memories = memory.erase(tx, user, shelves)
    # The tenant's totals stay what they were.
    tx.update(usage, {"user_key": user}, user_id=None, user_key=None, run_id=None, run=None)
    # Pruning keeps a thread its user's after its last run has gone.
    for turn in tx.find(turn_rows, user_key=user):
        tombstones.drop_turn_if_unused(tx, turn.key)
    # Whatever these four hold by now has arrived since the erasure began, and is whole.
    done = (runs.name, effects.name, threads.name, turn_rows.name)
    return memories, {
        table.name.removeprefix("outlive_"): tx.delete(table, user_key=user)
        for table in metadata.tables.values()
        if "user_key" in table.c and table.name not in done
    }
