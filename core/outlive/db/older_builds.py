"""This build's first write to a ledger shuts out the processes of release 0.1.

Release 0.1 can open the schema, but would misread what this build records: it looks for some of a
run's effects in other places, and spells some intents in another way, so it would send them again.
From that write on, each write of theirs raises `SchemaMismatch`, and their workers stop. Until then
they go on undisturbed, so that `outlive status` from a newer release stops nobody's deployment.

A process that is shut out cannot record the outcome of an effect that it has in flight, which then
shows as unknown. So the write waits up to five seconds for a moment without one.
"""

import time

from sqlalchemy import column, select, table

from outlive.base.telemetry import log
from outlive.db import marking
from outlive.db.backend import Backend
from outlive.db.schema import OLDEST_BESIDE, meta
from outlive.db.tx import Tx

_PATIENCE = 5.0
# The layer above declares it. These columns are the same in every release.
_effects = table("outlive_effects", column("state"), column("owner"), column("due_at"))


def may_write(tx: Tx) -> bool:
    return bool(tx.scalar(select(meta.c.oldest_build)) < OLDEST_BESIDE)


def shut_out(backend: Backend, timeout: float) -> None:
    """Once this returns, every write of theirs has ended. They never had shards."""
    until = time.monotonic() + min(_PATIENCE, timeout / 2)

    def are_sending(tx: Tx) -> bool:
        in_flight = _effects.c.state == "started", _effects.c.due_at > tx.now
        owners = tx.tuples(select(_effects.c.owner).where(*in_flight).distinct())
        return not all(backend.is_dead(owner) for (owner,) in owners)

    def op(tx: Tx) -> bool:
        if may_write(tx):
            marking.outwait_writes(tx)
            if time.monotonic() < until and are_sending(tx):
                return False
            older = meta.update().where(meta.c.oldest_build < OLDEST_BESIDE)
            tx.execute(older.values(oldest_build=OLDEST_BESIDE))
            log.warning("From now on, processes of Outlive 0.1 cannot write to this ledger.")
        return True

    while not marking.alone(backend, op, timeout, 0):
        time.sleep(0.05)
    backend.has_older_beside = False
