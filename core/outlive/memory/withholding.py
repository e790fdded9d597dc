"""Putting a notice in the place of what a run remembered from a source that was revoked."""

import contextlib
from collections import defaultdict
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from sqlalchemy import bindparam, select

from outlive.base.names import user_key
from outlive.citations import log
from outlive.citations.withholding import REPLY
from outlive.db import Query, Row, Store, Tx
from outlive.memory import reading
from outlive.memory.drafts import Draft, content_of
from outlive.memory.model import Shelf
from outlive.memory.tables import memories, shelves
from outlive.memory.writing import Source, Writer
from outlive.runs.tables import turn_key

_OF_RUN = Query(
    select(memories.c.key, shelves.c.tenant, shelves.c.space, shelves.c.user_id)
    .join_from(memories, shelves, memories.c.shelf == shelves.c.id)
    .where(memories.c.run_id == bindparam("run_id"), shelves.c.tenant == bindparam("tenant"))
)


def withhold(tx: Tx, store: Store, tenant: str, run_ids: Iterable[str]) -> int:
    """Their text stays as an earlier version, which no search and no framework reads."""
    found, count = defaultdict(list), 0
    for run_id in run_ids:
        for row in tx.all(_OF_RUN, run_id=run_id, tenant=tenant):
            found[reading.shelf_of(row)].append((row.key, run_id))
    for shelf in sorted(found, key=lambda shelf: shelf.key):  # as writers lock them
        with Writer(tx, shelf) as writer:
            writer.load(key for key, _ in found[shelf])
            for row, run_id in [(writer.row(key), run_id) for key, run_id in found[shelf]]:
                if row is not None and row.run_id == run_id and reading.is_live(tx, row):
                    writer.put(store, row.key, _notice(tx, store, row), Source(None, row.thread))
                    count += 1
    return count


def _notice(tx: Tx, store: Store, row: Row) -> Draft:
    content = content_of(store, row)
    ttl = row.expires_at and row.expires_at - tx.now
    name = content.get("ref", content.get("name"))
    return Draft(REPLY, name, row.category, ttl=ttl, keywords="", passages=[])


class _Cited(NamedTuple):
    id: str
    tenant: str
    turn: bytes


def last_citing(tx: Tx, shelf: Shelf, thread: str | None) -> Row | None:
    """For `heeding`: the run of the last entry in the thread's log, though it has been pruned."""
    row = thread and log.newest(tx, turn_key(shelf.tenant, thread))
    is_theirs = row and row.user_key in (None, user_key(shelf.tenant, shelf.user))
    return _Cited(row.run_id, row.tenant, row.turn) if row and is_theirs else None


@contextlib.contextmanager
def heeding(tx: Tx, store: Store, run: Row | None) -> Iterator[None]:
    """Around a run's write. It may have waited, with what it knew from before a revocation."""
    if run is None or not log.state(tx, run.turn)[0]:
        yield
        return
    log.take_turn(tx, run.tenant)
    yield
    withhold_if_revoked(tx, store, run)


def withhold_if_revoked(tx: Tx, store: Store, run: Row) -> None:
    """Under `log.take_turn`."""
    if run.id in log.revoked_runs(log.read_if_revoked(tx, store, run.turn)):
        withhold(tx, store, run.tenant, [run.id])
