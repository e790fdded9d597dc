"""The one place where a run's status changes. Callers hold the lock on its row."""

from typing import Any

from outlive.db import Row, Tx
from outlive.runs import journal
from outlive.runs.model import TRANSITIONS, RunReason, RunStatus, StepKind
from outlive.runs.tables import runs

_STORED_AS: dict[RunReason | None, RunReason | None] = {
    RunReason.CHILD: RunReason.EVENT,
    RunReason.DEADLINE: None,
    RunReason.BUDGET: None,
}
"""A build from before these reasons may share the database, and has to read every row."""


def move(
    tx: Tx,
    run: Row,
    status: RunStatus,
    reason: RunReason | None = None,
    *,
    due_at: float | None = None,
    owner: str | None = None,
    note: bytes | None = None,
    **columns: Any,
) -> Row:
    if status not in TRANSITIONS[run.status]:
        raise AssertionError(f"A run cannot go from {run.status} to {status}.")
    run = tx.change(
        runs,
        run,
        status=status,
        reason=_STORED_AS.get(reason, reason),
        stopped_by=reason if reason in (RunReason.DEADLINE, RunReason.BUDGET) else None,
        due_at=due_at,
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
