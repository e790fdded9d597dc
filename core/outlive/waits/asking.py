"""A run's side of a wait: opening it, finding it again on replay, and withdrawing it."""

import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from sqlalchemy import bindparam, func, select

from outlive import values
from outlive.base.names import digest, printable
from outlive.db import Query, Row, Store, Tx
from outlive.db.damage import Damage, whole
from outlive.db.records import moment
from outlive.notices import outbox
from outlive.runs import journal
from outlive.runs.model import StepKind
from outlive.runs.tables import runs
from outlive.waits import recognizing, signals
from outlive.waits.model import Wait, WaitKind, WaitStatus
from outlive.waits.tables import waits

DEFAULT_DEADLINE = 48 * 3600.0

_CONSUMED = Query(
    select(func.max(waits.c.signal)).where(
        waits.c.run == bindparam("run"), waits.c.event == bindparam("event")
    )
)


@dataclass(frozen=True)
class Question:
    key: str
    """The place in the run that asks. It must be the same on every replay."""
    kind: WaitKind
    payload: Any = None
    tool: str | None = None
    args: dict[str, Any] | None = None
    seconds: float | None = DEFAULT_DEADLINE
    event: str | None = None
    after_signal: int | None = None
    """By default an event is the first that the run has not consumed since it was created."""
    trace: str | None = None
    """For its entry in the journal."""
    asked_at: float = field(default_factory=time.time)
    accepts: Mapping[str, Any] | None = None
    problem: str | None = None
    after: str | None = None
    """The approval whose edit had that `problem`. From then on this one stands in its place."""

    def repeats(self, earlier: Wait, known: Callable[[], set[str]]) -> bool:
        """Whether it is the question that was asked in its slot before, but for what is fresh."""
        if not (self.kind == earlier.kind == WaitKind.QUESTION):
            return False
        old, new = ([one.payload, one.tool, one.args] for one in (earlier, self))
        return recognizing.is_same(old, earlier.created_at.timestamp(), new, self.asked_at, known)

    def id_in(self, run: bytes) -> str:
        if self.after is not None:
            return _id_after(self.after)
        shown = values.canonical([self.kind, self.payload, self.tool, self.args, self.event])
        return digest("wait", run.hex(), self.key, shown).hex()[:32]


def ask(tx: Tx, store: Store, run_key: bytes, question: Question) -> Wait:
    """The wait for `question`, opened if need be. The caller holds the lock on the run's row."""
    shown = store.pack([question.payload, question.args], "What the wait shows")
    wait_id, terms = question.id_in(run_key), None
    if (row := _standing(tx, store, run_key, wait_id, question)) is None:
        if question.accepts is not None or question.problem is not None:
            # As JSON, whatever a framework has put in it, so that any process can read it.
            terms = store.pack(values.plain([question.accepts, question.problem]), "Its schema")
        row = _open(tx, tx.get(runs, key=run_key), wait_id, question, shown, terms)
    if row.status == WaitStatus.OPEN and is_overdue(tx, row):
        row = close(tx, row, WaitStatus.EXPIRED)
    return view(tx, store, row, strict=True)


def is_final(row: Row) -> bool:
    """Such a wait never changes again, so a replay needs no lock to read it."""
    return row.status not in (WaitStatus.OPEN, WaitStatus.WITHDRAWN)


def final(tx: Tx, store: Store, run_key: bytes, question: Question) -> Wait | None:
    """What `ask` would give, if that is final."""
    row = _standing(tx, store, run_key, question.id_in(run_key), question)
    return _view(store, row, row.status, strict=True) if row and is_final(row) else None


def final_among(store: Store, rows: Mapping[str, Row], run: bytes, asked: Question) -> Wait | None:
    """Like `final`, from rows that were read before. It knows only a question that is unchanged."""
    row = _latest(rows.get(asked.id_in(run)), rows.get)
    return _view(store, row, row.status, strict=True) if row and is_final(row) else None


def _standing(tx: Tx, store: Store, run_key: bytes, wait_id: str, question: Question) -> Row | None:
    if (own := tx.get(waits, id=wait_id)) is not None and own.status != WaitStatus.WITHDRAWN:
        return _latest(own, lambda id: tx.get(waits, id=id))
    rows = in_slot(tx, run_key, question.key) if question.kind is WaitKind.QUESTION else []
    known = partial(recognizing.known_ids, tx, store, run_key)
    asked = ((row, whole(view(tx, store, row), f"Wait {row.id}")) for row in rows)
    return next((row for row, wait in asked if question.repeats(wait, known)), None)


def _latest(row: Row | None, find: Callable[[str], Row | None]) -> Row | None:
    """An edit that has been asked about again is never carried out, even if it now could be."""
    while row is not None and row.status == WaitStatus.APPROVED:
        later = find(_id_after(row.id))
        if later is None or later.status == WaitStatus.WITHDRAWN:
            break
        row = later
    return row


def _id_after(wait_id: str) -> str:
    return digest("wait after", wait_id).hex()[:32]


def in_slot(tx: Tx, run_key: bytes, key: str) -> list[Row]:
    """What has been asked at `key` and still stands, the latest first."""
    rows = tx.find(waits, run=run_key, slot=slot_of(run_key, key))
    standing = (row for row in rows if row.status != WaitStatus.WITHDRAWN)
    return sorted(standing, key=lambda row: row.created_at, reverse=True)


def slot_of(run_key: bytes, key: str) -> bytes:
    return digest("slot", run_key.hex(), key)


def _open(
    tx: Tx, run: Row, wait_id: str, question: Question, shown: bytes, terms: bytes | None
) -> Row:
    slot = slot_of(run.key, question.key)
    for other in tx.find(waits, run=run.key, slot=slot):
        if other.id == wait_id:
            tx.delete(waits, id=wait_id)
        elif other.status == WaitStatus.OPEN:
            close(tx, other, WaitStatus.WITHDRAWN)
    event = question.event
    row = tx.create(
        waits,
        id=wait_id,
        slot=slot,
        tenant=run.tenant,
        run=run.key,
        run_id=run.id,
        kind=question.kind,
        status=WaitStatus.OPEN,
        tool=question.tool and printable(question.tool),
        event=event,
        listening=event and signals.event_key(run.tenant, event),
        shown=shown,
        terms=terms,
        deadline=None if question.seconds is None else tx.now + question.seconds,
        created_at=tx.now,
    )
    journal.note(tx, run.key, StepKind.WAIT, question.kind, detail=wait_id, trace=question.trace)
    outbox.wait_changed(tx, row)
    if event is None:
        return row
    after = question.after_signal
    if after is None:
        after = max(run.signal_floor, tx.scalar(_CONSUMED, run=run.key, event=event) or 0)
    signals.take_turn(tx, run.tenant)
    signal = signals.first_after(tx, run.tenant, event, after)
    return row if signal is None else deliver(tx, row, signal)


def close(tx: Tx, row: Row, status: WaitStatus, **columns: Any) -> Row:
    row = tx.change(waits, row, status=status, listening=None, **columns)
    outbox.wait_changed(tx, row)
    return row


def deliver(tx: Tx, row: Row, signal: Row) -> Row:
    answer = {"signal": signal.number, "answer": signal.payload, "answered_at": tx.now}
    return close(tx, row, WaitStatus.ANSWERED, **answer)


def withdraw_open(tx: Tx, run_key: bytes) -> None:
    where: dict[str, Any] = {"run": run_key, "status": WaitStatus.OPEN}
    if tx.handlers is None:  # then they need not be read
        tx.update(waits, where, status=WaitStatus.WITHDRAWN, listening=None)
        return
    for row in tx.find(waits, **where):
        close(tx, row, WaitStatus.WITHDRAWN)


def is_overdue(tx: Tx, row: Row) -> bool:
    return row.deadline is not None and row.deadline <= tx.now


def view(tx: Tx, store: Store, row: Row, *, strict: bool = False) -> Wait:
    expired = row.status == WaitStatus.OPEN and is_overdue(tx, row)
    return _view(store, row, WaitStatus.EXPIRED if expired else row.status, strict=strict)


def _view(store: Store, row: Row, status: WaitStatus, *, strict: bool) -> Wait:
    def read_shown() -> tuple[Any, Any]:
        payload, args = store.unpack(row.shown, strict=strict)
        return payload, args

    def read_terms() -> tuple[Any, Any]:
        accepts, problem = (None, None) if row.terms is None else store.unpack(row.terms)
        return accepts, problem

    damage = Damage(store, strict=strict)
    accepts, problem = damage.read("accepts problem", read_terms, (None, None))
    payload, args = damage.read("payload args", read_shown, (None, None))
    return damage.record(
        Wait,
        id=row.id,
        tenant=row.tenant,
        run_id=row.run_id,
        kind=row.kind,
        status=status,
        payload=payload,
        tool=row.tool,
        args=args,
        event=row.event,
        deadline=moment(row.deadline),
        answer=damage.unpack("answer", row.answer),
        answered_by=row.answered_by,
        answered_at=moment(row.answered_at),
        created_at=moment(row.created_at),
        accepts=accepts,
        problem=problem,
    )
