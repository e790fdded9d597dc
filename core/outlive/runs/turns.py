"""One run at a time on a thread: accepting runs, ending them, and passing the turn on.

A run keeps the turn until it ends, through crashes and waits. Whoever may pass the turn locks the
thread's row first and the run's second.
"""

from dataclasses import dataclass
from enum import StrEnum
from functools import partial
from typing import Any

from sqlalchemy import bindparam, func, select

from outlive.base import telemetry
from outlive.base.names import user_key
from outlive.db import Query, Row, Store, Tx
from outlive.effects import states as effects
from outlive.history.tables import threads
from outlive.history.threads import ThreadOwnedByAnother, ThreadRef
from outlive.runs import journal
from outlive.runs.model import (
    ENDED,
    NotRetryable,
    RunConflict,
    RunReason,
    RunStatus,
    StepKind,
    ThreadWaiting,
)
from outlive.runs.status import move
from outlive.runs.tables import agent_key, contents, run_key, runs, turn_key, turns
from outlive.runs.views import view
from outlive.waits import asking, signals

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


class OnWaiting(StrEnum):
    """What a new message does when its thread's run waits for a person or an event."""

    REFUSE = "refuse"
    QUEUE = "queue"
    SUPERSEDE = "supersede"


@dataclass(frozen=True)
class Request:
    tenant: str
    id: str
    agent: str
    version: str
    framework: str
    thread: str
    user: str | None
    digest: bytes
    input: bytes
    data: bytes


def accept(tx: Tx, store: Store, request: Request, on_waiting: OnWaiting) -> Row:
    """Commit a run's input, or find the run that has this id."""
    key = run_key(request.tenant, request.id)
    tx.lock(key)
    signal_floor = signals.latest_soon(tx, request.tenant)
    if (existing := tx.get(runs, key=key)) is not None:
        if existing.request not in (None, request.digest):
            raise RunConflict(
                f"Run {request.id!r} exists with other input, or for another agent, thread or "
                "user. Give a new message a new run_id.",
                view(tx, store, existing),
            )
        return existing._replace(id=request.id)  # a tombstone does not keep its id
    turn = _make_way(tx, store, _lock_thread(tx, request), on_waiting)
    turn = tx.change(turns, turn, holder=turn.holder or key, last_position=turn.last_position + 1)
    tx.insert(contents, run=key, input=request.input, data=request.data)
    return tx.create(
        runs,
        key=key,
        tenant=request.tenant,
        id=request.id,
        agent=request.agent,
        version=request.version,
        agent_key=agent_key(request.agent, request.version),
        thread=request.thread,
        turn=turn.key,
        position=turn.last_position,
        user_id=request.user,
        user_key=turn.user_key,
        request=request.digest,
        status=RunStatus.QUEUED,
        attempt=0,
        due_at=tx.now if turn.holder == key else None,
        woken=False,
        alone=False,
        deaths=0,
        deaths_alone=0,
        failures=0,
        last_seq=0,
        signal_floor=signal_floor(),
        created_at=tx.now,
        updated_at=tx.now,
    )


def _lock_thread(tx: Tx, request: Request) -> Row:
    key, user = turn_key(request.tenant, request.thread), user_key(request.tenant, request.user)
    new = {"key": key, "framework": request.framework, "user_key": user, "last_position": 0}
    turn = None
    while turn is None:
        tx.insert_many(turns, [new], "ignore")
        turn = tx.get(turns, key=key, lock=True)
    owner = turn.user_key
    if turn.last_position == 0 and request.framework != "job":
        # Its history can be older than its first durable run.
        said = tx.get(threads, key=ThreadRef(request.tenant, request.framework, request.thread).key)
        owner = (said and said.user_key) or owner
    if turn.framework != request.framework or owner != user:
        whose = "another user" if owner != user else f"{turn.framework} runs"
        raise ThreadOwnedByAnother(
            f"Thread {request.thread!r} belongs to {whose}. Use another thread."
        )
    return turn


def _make_way(tx: Tx, store: Store, turn: Row, on_waiting: OnWaiting) -> Row:
    holder = turn.holder and tx.get(runs, key=turn.holder, lock=True)
    if not holder or holder.status != RunStatus.WAITING:
        return turn
    if holder.reason != RunReason.UNKNOWN:
        is_due = holder.due_at is not None and holder.due_at <= tx.now
        if is_due or on_waiting is OnWaiting.QUEUE:
            return turn
        if on_waiting is OnWaiting.REFUSE:
            run = view(tx, store, holder)
            open_waits = ", ".join(f"{wait.kind} {wait.id}" for wait in run.waits) or run.reason
            raise ThreadWaiting(
                f"Run {run.id!r} on thread {run.thread!r} is waiting for: {open_waits}. Answer "
                'that first, or pass on_waiting="queue" or "supersede".',
                run,
            )
    end(tx, turn, holder, RunStatus.CANCELLED, RunReason.SUPERSEDED)
    return tx.get(turns, key=turn.key)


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
    **columns: Any,
) -> Row:
    note = outcome if status is RunStatus.FAILED else None
    run = move(tx, run, status, reason, note=note, **columns)
    if outcome is not None:
        tx.update(contents, {"run": run.key}, outcome=outcome)
    asking.withdraw_open(tx, run.key)
    tx.once_committed.append(partial(telemetry.run_ended, run.agent, status))
    if status is RunStatus.CANCELLED:
        effects.give_up_unsent(tx, run.key)
        journal.drop_temporary(tx, run.key)
    if turn.holder == run.key:
        successor = _successor(tx, turn, run)
        tx.change(turns, turn, holder=successor and successor.key)
        if successor is not None:
            tx.change(runs, successor, due_at=tx.now)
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
    return tx.first(_ANY, turn=turn, after=0) is not None


def _successor(tx: Tx, turn: Row, run: Row) -> Row | None:
    if turn.last_position == run.position:
        return None
    return tx.first(_NEXT, turn=turn.key, after=run.position)


def park(tx: Tx, turn: Row, run: Row, reason: RunReason, until: float | None) -> Row:
    if run.woken:
        return move(tx, run, RunStatus.QUEUED, due_at=tx.now)
    run = move(tx, run, RunStatus.WAITING, reason, due_at=until, deaths=0, deaths_alone=0)
    if reason is RunReason.UNKNOWN and _successor(tx, turn, run) is not None:
        return end(tx, turn, run, RunStatus.CANCELLED, RunReason.SUPERSEDED)
    return run


def back_off(tx: Tx, run: Row, pause: float, outcome: bytes | None) -> Row:
    """Queue a run that raised and has retries left."""
    due_at, failures = tx.now + pause, run.failures + 1
    return move(
        tx, run, RunStatus.QUEUED, RunReason.RETRY, due_at=due_at, note=outcome, failures=failures
    )


def cancel(tx: Tx, run: Row) -> Row:
    turn, run = lock(tx, run)
    return run if run.status in ENDED else end(tx, turn, run, RunStatus.CANCELLED)


def retry(tx: Tx, store: Store, run: Row, allowed_by: str | None = None) -> Row:
    """Queue a failed run again. One that is already on its way is left as it is.

    With `allowed_by`, its replay may leave the path that it has taken so far.
    """
    turn, run = lock(tx, run)
    if run.status not in ENDED:
        return run
    if run.status != RunStatus.FAILED:
        why = f"is {run.status}, and only a failed run can be retried."
    elif run.request is None:
        why = "was removed."
    elif allowed_by is not None and run.reason != RunReason.DIVERGED:
        why = "has not diverged, so there is nothing to allow. Retry it without that."
    elif (
        tx.scalar(_WITHDRAWN, turn=run.turn, after=run.position) < turn.last_position - run.position
    ):
        why = "cannot go on, because its thread has had later runs. Send a new message."
    else:
        tx.change(turns, turn, holder=run.key)
        tx.update(contents, {"run": run.key}, outcome=None)
        if allowed_by is not None:
            run = tx.change(runs, run, last_seq=run.last_seq + 1)
            journal.add(tx, run.key, run, StepKind.NOTE, journal.ALLOWED, allowed_by)
        counts: dict[str, Any] = {
            "deaths": 0,
            "deaths_alone": 0,
            "failures": 0,
            "deadline_at": None,
        }
        return move(tx, run, RunStatus.QUEUED, RunReason.RETRY, due_at=tx.now, **counts)
    raise NotRetryable(f"Run {run.id!r} {why}", view(tx, store, run))
