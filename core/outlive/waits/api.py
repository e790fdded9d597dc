"""`ledger.waits`: reading waits and answering them, from any process."""

from collections.abc import Callable, Mapping
from typing import Any

from sqlalchemy import ColumnElement, or_, select

from outlive import values
from outlive.base.flow import Flow, operation
from outlive.base.names import check_name
from outlive.db import Row, Store, Tx
from outlive.db.damage import whole
from outlive.db.once import Once, Token, WriteOnce, steer, write_plainly
from outlive.db.records import PAGE_SIZE, Page, member, merge_pages, moment, read_page
from outlive.db.store import current_run_key
from outlive.decisions.deciding import Decider, Subject
from outlive.decisions.model import Action
from outlive.errors import InvalidInput, NotFound, UnstorableValue, UsageError
from outlive.runs import status as run_status
from outlive.runs.tables import run_key, runs
from outlive.waits import asking, checking, signals
from outlive.waits.model import Wait, WaitClosed, WaitKind, WaitStatus
from outlive.waits.tables import waits


class Waits:
    """Finds waits and answers them, from any process.

    An answer only queues the run, and `resume` or a worker continues it. A wait is answered once:
    the same answer again is harmless, and another raises `WaitClosed`. `by` is recorded but not
    checked, so your application decides who may answer. To answer another tenant's wait, pass the
    `Wait` itself rather than its id.
    """

    _write_once: WriteOnce = staticmethod(write_plainly)

    def __init__(self, store: Store) -> None:
        self._store = store

    @operation
    def get(self, id: str, *, allow_damaged: bool = False) -> Flow[Wait]:
        """One wait. A damaged one raises `UnreadableValue`, unless that is allowed."""
        store, tenant = self._store, self._store.tenant
        wait = yield from store.read(lambda tx: asking.view(tx, store, _find(tx, tenant, id)))
        return whole(wait, f"Wait {id}", unless=allow_damaged)

    @operation
    def list(
        self,
        *,
        status: str | None = None,
        kind: str | None = None,
        run_id: str | None = None,
        all_tenants: bool = False,
        limit: int = PAGE_SIZE,
        after: str | None = None,
        newest_first: bool = False,
    ) -> Flow[Page[Wait]]:
        """A page of waits, oldest first. `status="open"` gives those that have not ended."""
        store, tenant = self._store, self._store.tenant
        if all_tenants and not store.sees_all_tenants:
            raise UsageError(f"This ledger sees only tenant {tenant!r}, so it cannot list all.")
        # A run's key holds its tenant. Naming that too would draw SQLite to the tenant's index.
        is_any = all_tenants or run_id is not None
        query = select(waits) if is_any else select(waits).where(waits.c.tenant == tenant)
        if kind is not None:
            query = query.where(waits.c.kind == member(WaitKind, kind, "kind"))
        if run_id is not None:
            query = query.where(waits.c.run == run_key(tenant, run_id))
        wanted = None if status is None else member(WaitStatus, status, "status")

        order = [waits.c.created_at, waits.c.id]

        def read(tx: Tx) -> Page[tuple[Row, Wait]]:
            return read_page(
                tx,
                query if wanted is None else query.where(has_status(wanted, tx.now)),
                order,
                lambda row: (row, asking.view(tx, store, row)),
                limit=limit,
                after=after,
                newest_first=newest_first,
            )

        pages = []
        for shard in (yield from store.shards()) if all_tenants else [store]:
            pages.append((yield from shard.read(read)))
        return merge_pages(pages, order, limit=limit, newest_first=newest_first)

    @operation
    def approve(
        self, id: str | Wait, *, by: str, args: Mapping[str, Any] | None = None
    ) -> Flow[Wait]:
        """Let the call go ahead. `args` replaces some of the arguments that were shown.

        If a replay shows other arguments, the run asks again, and the fourth time it stops as
        diverged. The model is told of an edit, so that it reports what was sent.

        An edit is checked against `wait.accepts`: types, bounds, choices, patterns, formats and
        nested models all count. One that does not fit raises `InvalidInput`, and the wait stays
        open.

        - The tool gets an edit in its parameter's type: `150.0` as an `int`, `"2030-01-31"` as a
          `date`. You may also give a `Decimal`, a `datetime` or a model. `"150"` is no `int`, and
          NaN and infinity never fit.
        - What an edit leaves alone is sent as it was shown. A field that its model does not have is
          refused.
        - An edit may set an optional parameter that the model left out, but none that is injected
          or in `ignore=`.
        - Without an annotation or a schema, an edit must be of the kind that was shown, and a whole
          number must stay whole.

        Some things only the run can judge: a pydantic validator may refuse the edit or change a
        number that is to stay, or the edit may make the effect's intent invalid or taken. The run
        then sends nothing, and opens a new wait with the model's arguments, a new deadline and a
        `problem`. An edit of a framework's own approval is not checked against the intent of an
        effect inside the tool; the model is told of a conflict there, as for any call.
        """
        return self._close(id, WaitStatus.APPROVED, by, checking.edited, args)

    @operation
    def reject(self, id: str | Wait, *, by: str, reason: str | None = None) -> Flow[Wait]:
        """Refuse an approval or a question. The agent is told, with the reason."""
        return self._close(id, WaitStatus.REJECTED, by, checking.reason, reason)

    @operation
    def answer(self, id: str | Wait, value: Any, *, by: str) -> Flow[Wait]:
        """Answer a question. A value that does not fit `wait.accepts` raises `InvalidInput`.

        Text is read as another type if the schema takes no text. This also approves an ADK
        confirmation that shows a payload to fill in, given a value of that payload's type.
        """
        return self._close(id, WaitStatus.ANSWERED, by, checking.answer, value)

    def _close(
        self,
        id: str | Wait,
        status: WaitStatus,
        by: str,
        answer_to: Callable[[Wait, Any], Any],
        given: Any,
    ) -> Flow[Wait]:
        store, tenant = self._store, self._store.tenant
        wait_id = id.id if isinstance(id, Wait) else id
        if isinstance(id, Wait) and store.sees_all_tenants:
            store, tenant = Store(store.database, id.tenant), id.tenant
        decider = Decider(store, check_name(by, "by"))

        def look(tx: Tx) -> tuple[Row, Wait]:
            row = _find(tx, tenant, wait_id)
            # Nobody can have seen what a damaged one asks.
            wait = whole(asking.view(tx, store, row), f"Wait {row.id}")
            if wait.status is not WaitStatus.OPEN and decider.is_person:
                raise _closed(tx, decider, wait)
            return row, wait

        def recall(tx: Tx) -> Wait:
            """For a replay. The answer was taken, also if its run has been removed since."""
            if tx.get(waits, id=wait_id, tenant=tenant) is not None:
                return look(tx)[1]
            return _removed(tx, tenant, wait_id, status, by)

        said = dict(given) if isinstance(given, Mapping) else given
        once = Once("answer", [tenant, wait_id, str(status), said])
        # What a wait shows never changes, so a long check need hold no lock.
        try:
            first, seen = yield from store.reread(look)
        except NotFound:
            return (yield from steer(store, self._write_once, once, lambda tx: look(tx)[1], recall))
        is_form = status is WaitStatus.ANSWERED and checking.fills_in(seen, given)
        if status not in _ANSWERS.get(seen.kind, ()) and not is_form:
            raise UsageError(f"Wait {seen.id} is for {_HOW_TO_END[seen.kind]}.")
        try:
            answer = answer_to(seen, given)
        except RecursionError:
            raise UnstorableValue("The answer contains itself or is nested too deeply.") from None
        except InvalidInput:
            if seen.status is WaitStatus.OPEN:
                raise
            raise (yield from store.read(lambda tx: _closed(tx, decider, seen))) from None
        packed = store.pack(answer, "The answer")

        def close(tx: Tx) -> Wait:
            run = tx.get(runs, key=first.run, lock=True)
            row, wait = look(tx)
            if wait.status is not WaitStatus.OPEN:
                # The same answer again is harmless, so a caller that lost the reply may repeat it.
                same = status is WaitStatus.REJECTED or (
                    values.canonical(answer) == values.canonical(wait.answer)
                )
                if wait.status is status and same:
                    return wait
                raise _closed(tx, decider, wait)
            row = asking.close(tx, row, status, answer=packed, answered_by=by, answered_at=tx.now)
            run_status.wake(tx, run)
            closed = asking.view(tx, store, row)
            subject = Subject(row.id, row.tool, run.key, row.run_id, run.user_key)
            decider.note(tx, _ACTIONS[status], subject, closed.entered)
            return closed

        # It sets another run going, as a send does. A run's own wait lies ahead in its record.
        is_own = current_run_key() == first.run
        once = once._replace(
            is_held=not is_own, group=(tenant, first.run_id), possible_since=first.created_at
        )
        return (yield from steer(store, self._write_once, once, close, recall))


def _removed(tx: Tx, tenant: str, id: str, status: WaitStatus, by: str) -> Wait:
    kind = WaitKind.APPROVAL if status is WaitStatus.APPROVED else WaitKind.QUESTION
    known = {"id": id, "tenant": tenant, "kind": kind, "status": status, "answered_by": by}
    gone = dict.fromkeys(("payload", "tool", "args", "event", "deadline", "answer", "answered_at"))
    return Wait.model_validate({**known, **gone, "run_id": "", "created_at": moment(tx.now)})


def _closed(tx: Tx, decider: Decider, wait: Wait) -> WaitClosed:
    how = wait.describe_end()
    if wait.status is WaitStatus.WITHDRAWN:
        last = decider.latest(tx, "run", wait.run_id)
        if last is not None and last.action in (Action.CANCEL, Action.UNDO):
            how = f"withdrawn, since {last.describe()}"
    return WaitClosed(f"Wait {wait.id} is already {how}. This answer was not taken.", wait)


_ACTIONS = {
    WaitStatus.APPROVED: Action.APPROVE,
    WaitStatus.REJECTED: Action.REJECT,
    WaitStatus.ANSWERED: Action.ANSWER,
}
_ANSWERS = {
    WaitKind.APPROVAL: (WaitStatus.APPROVED, WaitStatus.REJECTED),
    WaitKind.QUESTION: (WaitStatus.ANSWERED, WaitStatus.REJECTED),
}
_HOW_TO_END = {
    WaitKind.APPROVAL: "an approval: approve or reject it",
    WaitKind.QUESTION: "a question: answer or reject it",
    WaitKind.EVENT: "an event: send that with `ledger.signal`",
    WaitKind.TIMER: "a time: it ends by itself, or when its run is cancelled",
}


def has_status(status: WaitStatus, now: float | ColumnElement[float]) -> Any:
    """A wait expires at its deadline, whether or not its run has noticed."""
    is_open = waits.c.status == WaitStatus.OPEN
    if status is WaitStatus.OPEN:
        return is_open & or_(waits.c.deadline.is_(None), waits.c.deadline > now)
    if status is WaitStatus.EXPIRED:
        return (waits.c.status == status) | (is_open & (waits.c.deadline <= now))
    return waits.c.status == status


def _find(tx: Tx, tenant: str, wait_id: str) -> Row:
    row = tx.get(waits, id=check_name(wait_id, "The wait's id"), tenant=tenant)
    if row is None:
        raise NotFound(f"Tenant {tenant!r} has no wait {wait_id!r}.")
    return row


def send_signal(
    store: Store, write_once: WriteOnce, event: str, payload: Any, by: str | None
) -> Flow[int]:
    tenant, decider = store.tenant, Decider(store, by)
    check_name(event, "The event's name")
    packed = store.pack(payload, "The signal's payload")

    def send(tx: Tx, token: Token | None) -> int:
        if token is not None and token.earlier is not None:
            return token.earlier
        signal = signals.add(tx, tenant, event, packed)
        if by is not None:
            decider.note(tx, Action.SIGNAL, Subject(event), payload)
        listeners = tx.find(waits, listening=signal.event_key)
        for listener in sorted(listeners, key=lambda row: row.run):
            run = tx.get(runs, key=listener.run, lock=True)
            row = tx.get(waits, id=listener.id, status=WaitStatus.OPEN)
            if row is not None and not asking.is_overdue(tx, row):
                asking.deliver(tx, row, signal)
                run_status.wake(tx, run)
        return int(signal.number)

    once = Once("signal", [tenant, event, payload], None, (tenant, event), is_held=False)
    return (yield from write_once(store, once, send))
