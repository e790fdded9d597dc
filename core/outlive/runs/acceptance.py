"""Committing a run's input: whose its thread is, and what becomes of a run that waits there."""

from enum import StrEnum

from outlive.base.names import user_key
from outlive.db import Row, Store, Tx
from outlive.history.tables import threads
from outlive.history.threads import ThreadOwnedByAnother, ThreadRef
from outlive.runs import new_rows, turns
from outlive.runs.model import RunConflict, RunReason, RunStatus, ThreadWaiting
from outlive.runs.new_rows import Request
from outlive.runs.outlook import Outlook, outlook
from outlive.runs.tables import runs
from outlive.runs.tables import turns as turn_rows
from outlive.runs.views import view
from outlive.waits import signals


class OnWaiting(StrEnum):
    """What a new message does when its thread's run waits for a person or an event."""

    REFUSE = "refuse"
    QUEUE = "queue"
    SUPERSEDE = "supersede"


def accept(
    tx: Tx, store: Store, request: Request, on_waiting: OnWaiting, *, is_known: bool = False
) -> Row:
    """Commit a run's input, or find the run with this id. Unless it `is_known`, they must agree."""
    key = request.key
    tx.lock(key, first=True)
    signal_floor = signals.latest_soon(tx, request.tenant)
    # A parent asks for its children again on every replay.
    existing = tx.get(runs, key=key) if request.inherited else tx.guess_free(runs, key=key)
    if existing is not None:
        if not is_known and existing.request not in (None, request.digest):
            raise RunConflict(
                f"Run {request.id!r} exists with other input, or for another agent, thread or "
                "user. Give a new message a new run_id.",
                view(tx, store, existing),
            )
        return existing._replace(id=request.id)  # a tombstone does not keep its id
    turn = _lock_thread(tx, request)
    if not request.delay and (request.at or 0) <= tx.now:
        turn = make_way(tx, store, turn, on_waiting)
    return new_rows.create(tx, request, turn, signal_floor())


def _lock_thread(tx: Tx, request: Request) -> Row:
    new, turn = new_rows.new_thread(request), None
    is_own = request.thread == request.id
    if is_own and tx.may_guess(turn_rows):
        turn = tx.guess_free(turn_rows, key=new["key"], lock=True) or tx.draft(turn_rows, **new)
        if request.at is None:  # or a time that has just passed could seem to lie ahead
            tx.guess_now()
    while turn is None:
        tx.insert_many(turn_rows, [new], "ignore")
        turn = tx.get(turn_rows, key=new["key"], lock=True)
    owner, user = turn.user_key, new["user_key"]
    if request.if_theirs is not None and owner == user_key(request.tenant, request.if_theirs):
        user = owner
    if turn.last_position == 0 and request.framework != "job":
        # Its history can be older than its first durable run.
        key = ThreadRef(request.tenant, request.framework, request.thread).key
        said = tx.guess_row(threads, None, key=key)() if is_own else tx.get(threads, key=key)
        owner = (said and said.user_key) or owner
    if turn.framework != request.framework or owner != user:
        whose = "another user" if owner != user else f"{turn.framework} runs"
        raise ThreadOwnedByAnother(
            f"Thread {request.thread!r} belongs to {whose}. Use another thread."
        )
    return turn


def make_way(tx: Tx, store: Store, turn: Row, on_waiting: OnWaiting) -> Row:
    holder = turn.holder and tx.get(runs, key=turn.holder, lock=True)
    if not holder or holder.status != RunStatus.WAITING:
        return turn
    ahead = outlook(tx, store.database, holder)
    if holder.reason != RunReason.UNKNOWN and ahead is not Outlook.UNKNOWN:
        if ahead >= Outlook.BUSY or on_waiting is OnWaiting.QUEUE:
            return turn
        if on_waiting is OnWaiting.REFUSE:
            run = view(tx, store, holder)
            open_waits = ", ".join(f"{wait.kind} {wait.id}" for wait in run.waits) or run.reason
            raise ThreadWaiting(
                f"Run {run.id!r} on thread {run.thread!r} is waiting for: {open_waits}. Answer "
                'that first, or pass on_waiting="queue" or "supersede".',
                run,
            )
    turns.cancel(tx, holder, RunReason.SUPERSEDED)
    return tx.get(turn_rows, key=turn.key)
