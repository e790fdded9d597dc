"""The one place where a run's status changes. Callers hold the lock on its row."""

from typing import Any

from outlive.db import Row, Tx
from outlive.runs import family, journal, queue
from outlive.runs.able_workers import AbleWorkers
from outlive.runs.model import ENDED, TRANSITIONS, RunReason, RunStatus, StepKind
from outlive.runs.tables import runs, slots
from outlive.streams.tables import drafts

_STORED_AS: dict[RunReason | None, RunReason | None] = {
    RunReason.CHILD: RunReason.EVENT,
    RunReason.DEADLINE: None,
    RunReason.BUDGET: None,
}
"""A build from before these reasons may share the database, and has to read every row."""


def move(
    tx: Tx, run: Row, status: RunStatus, reason: RunReason | None = None, **columns: Any
) -> Row:
    """`_move`, and what follows from it for other runs."""
    if run.has_slots:
        _free_slots(tx, run, at_once=status is not RunStatus.CANCELLED)
    run = _move(tx, run, status, reason, **columns)
    _tell_ancestors(tx, run)
    return run


def _move(
    tx: Tx,
    run: Row,
    status: RunStatus,
    reason: RunReason | None = None,
    *,
    due_at: float | None = None,
    owner: str | None = None,
    note: bytes | None = None,
    awaits: bytes | None = None,
    has_slots: bool | None = None,
    **columns: Any,
) -> Row:
    if status not in TRANSITIONS[run.status]:
        raise AssertionError(f"A run cannot go from {run.status} to {status}.")
    if run.drafted and run.status == RunStatus.RUNNING:
        tx.delete(drafts, run=run.key)
    run = tx.change(
        runs,
        run,
        status=status,
        reason=_STORED_AS.get(reason, reason),
        stopped_by=reason if reason in (RunReason.DEADLINE, RunReason.BUDGET) else None,
        due_at=due_at,
        ready=(status is RunStatus.QUEUED and due_at is not None and due_at <= tx.now) or None,
        rank=run.rank or 0,
        held=None,
        has_slots=has_slots,
        awaits=awaits,
        owner=owner,
        woken=False,
        last_seq=run.last_seq + 1,
        updated_at=tx.now,
        **columns,
    )
    journal.add(tx, run.key, run, StepKind.STATUS, status, reason, value=note)
    return run


def wake(tx: Tx, run: Row | None) -> None:
    """Something that the run waits for has come. If it is about to park, it must not."""
    if run is None:
        return
    if run.status == RunStatus.WAITING:
        move(tx, run, RunStatus.QUEUED, due_at=tx.now)
    elif run.status == RunStatus.RUNNING:
        tx.change(runs, run, woken=True)


def make_due(tx: Tx, run: Row, since: float | None = None) -> None:
    """For a queued run that had to wait for others."""
    due = tx.change(runs, run, due_at=since or tx.now, ready=True, rank=run.rank or 0)
    _tell_ancestors(tx, due)


def let_ask_again(tx: Tx, bucket: bytes, count: int, last_tenant: str) -> None:
    """Return the next runs that a bucket holds back to the front of the queue."""
    for run in queue.HELD.lock_next(tx, count, last_tenant, bucket=bucket):
        make_due(tx, run, run.created_at)


def _free_slots(tx: Tx, run: Row, *, at_once: bool) -> None:
    """A cancelled run may have an effect in flight, which whoever counts next looks for."""
    held = tx.find(slots, run=run.key)
    if at_once:
        tx.delete(slots, run=run.key)
    for slot in held:
        let_ask_again(tx, slot.bucket, 1, run.tenant)


def _tell_ancestors(tx: Tx, child: Row) -> None:
    """A parked parent goes on when its child ends, or is due with no worker to take it."""
    while child.parent is not None and child.status != RunStatus.RUNNING:
        has_ended = child.status in ENDED
        due_at = tx.now if has_ended else child.due_at
        if due_at is None or (not has_ended and AbleWorkers(tx).serving(child)):
            return
        parent = tx.get(runs, key=child.parent, lock=True)
        if not family.is_parked_on(parent, child.key):
            return
        if due_at <= tx.now:
            child = _move(tx, parent, RunStatus.QUEUED, due_at=tx.now)
        else:
            child = tx.change(runs, parent, due_at=min(due_at, parent.due_at or due_at))
