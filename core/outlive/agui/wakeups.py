"""What to sleep on. A due timer, a dead owner and a child's wait are not among a run's events."""

from typing import NamedTuple

from outlive.db import Row, Tx
from outlive.db.database import Database
from outlive.runs import family
from outlive.runs.outlook import ahead_of, due_at
from outlive.streams.poller import PACE, Sight


class Watch(NamedTuple):
    seconds: float
    sights: tuple[Sight, ...]


def watch(tx: Tx, database: Database, run: Row) -> Watch:
    """The run and all that it waits for, until the first is due, and for a lease at most."""
    found: dict[bytes, Row] = {}
    left: list[Row | None] = [run]
    while left:
        if (one := left.pop()) is not None and one.key not in found:
            found[one.key] = one
            left += [ahead_of(tx, one), *family.awaited(tx, one)[0]]
    times = (due_at(tx, one) for one in found.values())
    ahead = [at - tx.now + PACE for at in times if at is not None and at >= tx.now]
    return Watch(min([database.lease, *ahead]), tuple(map(Sight.from_afar, found.values())))
