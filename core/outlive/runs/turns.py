"""One run at a time on a thread: parking runs, ending them, and passing the turn on.

A run keeps the turn until it ends, through crashes and waits. Whoever may pass the turn locks the
thread's row as well as the run's.
"""

import math
from collections.abc import Collection
from functools import partial
from typing import Any

from sqlalchemy import bindparam, func, select

from outlive.base import telemetry
from outlive.db import Query, Row, Store, Tx
from outlive.effects import states as effects
from outlive.notices import outbox
from outlive.runs import corrections, family, journal, undo_requests
from outlive.runs.model import ENDED, NotRetryable, RunReason, RunStatus
from outlive.runs.new_rows import NO_PLACE
from outlive.runs.outlook import Outlook, next_look, outlook
from outlive.runs.status import make_due, move
from outlive.runs.tables import contents, runs, turns
from outlive.runs.views import view
from outlive.waits import asking

_later = select(runs).where(runs.c.turn == bindparam("turn"), runs.c.position > bindparam("after"))
_NEXT = Query(
    _later.where(runs.c.status == RunStatus.QUEUED)
    .order_by(runs.c.position)
    .limit(1)
    .with_for_update()
)
_ANY = Query(_later.limit(1))
# Counted, because a later run that was pruned is no longer found.
_WITHDRAWN = Query(
    _later.with_only_columns(func.count()).where(
        runs.c.attempt == 0, runs.c.status != RunStatus.QUEUED
    )
)


def lock(tx: Tx, run: Row) -> tuple[Row, Row]:
    """Lock a run's thread and then the run, and return both as they are now."""
    turn = tx.get_soon(turns, key=run.turn, lock=True)
    locked = tx.get(runs, key=run.key, lock=True)
    return turn(), locked


def end(
    tx: Tx,
    turn: Row,
    run: Row,
    status: RunStatus,
    reason: RunReason | None = None,
    outcome: bytes | None = None,
    *,
    may_undo: bool = True,
    **columns: Any,
) -> Row:
    note = outcome if status is RunStatus.FAILED else None
    run = move(tx, run, status, reason, note=note, **columns)
    if outcome is not None:
        tx.update(contents, {"run": run.key}, outcome=outcome)
    asking.withdraw_open(tx, run.key)
    tx.once_committed.append(partial(telemetry.run_ended, run.agent, status))
    outbox.run_ended(tx, run)
    if status is RunStatus.CANCELLED:
        effects.give_up_unsent(tx, run.key)
        journal.drop_temporary(tx, run.key)
    if turn.holder == run.key:
        successor = _successor(tx, turn, run)
        tx.change(turns, turn, holder=successor and successor.key)
        if successor is not None:
            make_due(tx, successor)
    if may_undo and run.undo is None and status in (run.undo_on or "").split():
        return undo_requests.ask_for_run(tx, run, undo_requests.BY_ITSELF)
    return run


def unfinished_before(tx: Tx, run: Row) -> list[Row]:
    """The runs that started and ended abnormally since the thread's last completed one."""
    earlier = runs.c.turn == run.turn, runs.c.position < run.position
    completed = select(runs.c.position).where(*earlier, runs.c.status == RunStatus.COMPLETED)
    floor = tx.scalar(completed.order_by(runs.c.position.desc()).limit(1)) or 0
    if floor == run.position - 1:
        return []
    since = select(runs).where(*earlier, runs.c.position > floor, runs.c.attempt > 0)
    return tx.all(since.order_by(runs.c.position))


def has_runs(tx: Tx, turn: bytes) -> bool:
    return tx.first(_ANY, turn=turn, after=NO_PLACE - 1) is not None


def _successor(tx: Tx, turn: Row, run: Row) -> Row | None:
    if turn.last_position == run.position:
        return None
    return tx.first(_NEXT, turn=turn.key, after=run.position)


def park(
    tx: Tx,
    store: Store,
    turn: Row,
    run: Row,
    reason: RunReason,
    until: float | None,
    children: Collection[bytes],
) -> Row:
    """It goes on at `until`, or when one of these `children` ends, whose end locks its row."""
    times = until, run.deadline_at, next_look(tx, store.database, children)
    until = min(filter(None, times), default=None)
    if run.woken or (children and until is not None and until <= tx.now):
        return move(tx, run, RunStatus.QUEUED, due_at=tx.now)
    columns: dict[str, Any] = {"awaits": family.tags(children), "deaths": 0, "deaths_alone": 0}
    run = move(tx, run, RunStatus.WAITING, reason, due_at=until, **columns)
    may_give_way = (reason is RunReason.UNKNOWN or children) and _successor(tx, turn, run)
    if may_give_way and (
        reason is RunReason.UNKNOWN or outlook(tx, store.database, run) is Outlook.UNKNOWN
    ):
        return cancel(tx, run, RunReason.SUPERSEDED)
    return run


def back_off(tx: Tx, run: Row, pause: float, outcome: bytes | None) -> Row:
    """Queue a run that raised and has retries left."""
    due_at, failures = min(tx.now + pause, run.deadline_at or math.inf), run.failures + 1
    return move(
        tx, run, RunStatus.QUEUED, RunReason.RETRY, due_at=due_at, note=outcome, failures=failures
    )


def lock_tree(tx: Tx, run: Row) -> list[Row]:
    """Lock a run and its descendants that are not detached. Parents come first in the result."""
    locked: set[bytes] = set()
    tree = family.attached(tx, run.key)
    # Until it is locked, a run may start another.
    while new := [row for row in tree if row.key not in locked]:
        for key in sorted({row.turn for row in new}):
            tx.get_soon(turns, key=key, lock=True)
        for key in sorted(row.key for row in new):
            tx.get_soon(runs, key=key, lock=True)
            locked.add(key)
        tree = family.attached(tx, run.key)
    return tree


def cancel(tx: Tx, run: Row, reason: RunReason | None = None, *, may_undo: bool = True) -> Row:
    """With its descendants, also if it has ended itself. Returns the run as it is now."""
    root, *descendants = lock_tree(tx, run)
    root = cancel_alone(tx, root, reason, may_undo)
    # Where an ancestor is undone, that takes back the effects of them all in one order.
    undoes = {root.key: may_undo and root.undo is None}
    for row in descendants:
        row = cancel_alone(tx, row, None, undoes[row.parent])
        undoes[row.key] = undoes[row.parent] and row.undo is None
    return root


def cancel_alone(tx: Tx, run: Row, reason: RunReason | None, may_undo: bool) -> Row:
    if run.status not in ENDED:
        turn, run = lock(tx, run)
    if run.status in ENDED:
        return run
    return end(tx, turn, run, RunStatus.CANCELLED, reason, may_undo=may_undo)


def retry(
    tx: Tx,
    store: Store,
    run: Row,
    allowed_by: str | None = None,
    deadline_at: float | None = None,
    asker: bytes | None = None,
) -> Row:
    """Queue a failed run again. One that is already on its way is left as it is.

    With `allowed_by`, its replay may leave the path that it has taken so far. Its own deadline
    starts afresh, and `deadline_at` is its parent's. `asker` is the run that asks, if one does.
    """
    turn, run = lock(tx, run)
    if run.status not in ENDED:
        return run
    if run.status != RunStatus.FAILED:
        why = f"is {run.status}, and only a failed run can be retried."
    elif run.request is None:
        why = "was removed."
    elif run.undo is not None:
        why = "was undone, so its record no longer says what is so. Start a new run."
    elif allowed_by is not None and run.reason != RunReason.DIVERGED:
        why = "has not diverged, so there is nothing to allow. Retry it without that."
    elif (
        tx.scalar(_WITHDRAWN, turn=run.turn, after=run.position) < turn.last_position - run.position
    ):
        why = "cannot go on, because its thread has had later runs. Send a new message."
    else:
        tx.change(turns, turn, holder=run.key)
        tx.update(contents, {"run": run.key}, outcome=None)
        corrections.reopen_steps(tx, run.key)
        if allowed_by is not None:
            *_, root = run, *family.ancestors(tx, run)
            run = tx.change(runs, run, new_path=root.key)
            run = journal.append(tx, run, journal.ALLOWED, allowed_by)
            _tell_of_a_new_path(tx, run, root.key, asker)
        counts: dict[str, Any] = {
            "deaths": 0,
            "deaths_alone": 0,
            "failures": 0,
            "deadline_at": deadline_at,
        }
        return move(tx, run, RunStatus.QUEUED, RunReason.RETRY, due_at=tx.now, **counts)
    raise NotRetryable(f"Run {run.id!r} {why}", view(tx, store, run))


def _tell_of_a_new_path(tx: Tx, run: Row, root: bytes, asker: bytes | None) -> None:
    """What the run no longer sends, the new code of one of its kin may, and the other way round."""
    keys = {kin.key for kin in family.attached(tx, root)} | set(family.led_to(tx, run.key))
    over = (RunStatus.COMPLETED, RunStatus.CANCELLED)
    for seen in tx.among(runs, keys - {run.key}):
        if seen.status not in over and seen.new_path != root:
            kin = tx.get(runs, key=seen.key, lock=True)
            if kin.status == RunStatus.RUNNING and kin.key != asker:
                # An attempt reads its row once, so this one has to make way for another.
                move(tx, kin, RunStatus.QUEUED, RunReason.HANDED_BACK, due_at=tx.now, new_path=root)
            else:
                tx.update(runs, {"key": kin.key}, new_path=root)
