"""Whether a run goes on by itself. For a parent, that depends on the children that it waits for.

A child that no live worker serves is executed by its parent, so its parent is due when it is.
"""

from collections.abc import Collection
from enum import IntEnum

from outlive.db import Row, Tx, leases
from outlive.db.database import Database
from outlive.runs import family
from outlive.runs.able_workers import AbleWorkers
from outlive.runs.model import ENDED, RunReason, RunStatus
from outlive.runs.new_rows import NO_PLACE
from outlive.runs.tables import gates, runs, turns


class Outlook(IntEnum):
    """Of several runs, the greatest counts."""

    RESTING = 0
    """It waits for a person, an event or a time."""
    UNKNOWN = 1
    BUSY = 2
    """Someone is at work, or soon will be."""
    DUE = 3


def due_at(tx: Tx, run: Row) -> float | None:
    """When it may be claimed. A run that a limit holds back may ask again when its gate may."""
    if run.due_at is not None or run.held is None or run.status != RunStatus.QUEUED:
        return run.due_at  # type: ignore[no-any-return]
    gate = tx.get(gates, bucket=run.held)
    return float(gate.check_at) if gate else tx.now


def is_due(tx: Tx, database: Database, run: Row) -> bool:
    if run.status == RunStatus.RUNNING:
        return leases.owner_gone(tx, database, run)
    return (at := due_at(tx, run)) is not None and at <= tx.now


def is_delayed(tx: Tx, run: Row) -> bool:
    is_ahead = run.due_at is not None and run.due_at > tx.now
    return run.status == RunStatus.QUEUED and run.position == NO_PLACE and is_ahead


def ahead_of(tx: Tx, run: Row) -> Row | None:
    """The run that has the turn, if this one waits for it."""
    if run.status != RunStatus.QUEUED or run.due_at is not None or run.held is not None:
        return None
    holder = tx.get(turns, key=run.turn).holder
    return None if holder in (None, run.key) else tx.get(runs, key=holder)


def outlook(tx: Tx, database: Database, run: Row, staff: AbleWorkers | None = None) -> Outlook:
    best, left, seen = Outlook.RESTING, [(run, True)], {run.key}
    staff = staff or AbleWorkers(tx, database)
    while left and best is not Outlook.DUE:
        one, has_code = left.pop()
        children, has_news = family.awaited(tx, one)
        following = [(child, has_code) for child in children]
        if has_news or is_due(tx, database, one):
            if one is not run and staff.serving(one):
                best = max(best, Outlook.BUSY)
            elif has_code:
                best = Outlook.DUE
        elif (holder := ahead_of(tx, one)) is not None:
            following.append((holder, has_code and holder.agent_key == one.agent_key))
        elif one.status != RunStatus.WAITING and not is_delayed(tx, one):
            best = max(best, Outlook.BUSY)
        elif one.reason == RunReason.UNKNOWN:
            best = max(best, Outlook.UNKNOWN)
        left += (pair for pair in following if pair[0].key not in seen)
        seen.update(row.key for row, _ in following)
    return best


def next_look(tx: Tx, database: Database, children: Collection[bytes]) -> float | None:
    """When a parent that parks on these has to go on, though none of them wakes it."""
    staff, times = AbleWorkers(tx, database), []
    for child in tx.among(runs, children):
        if child.status in ENDED:
            return tx.now
        if not staff.serving(child):
            times.append(due_at(tx, child))
    return min(filter(None, times), default=None)
