"""A run's journal: what it recorded, and what happened to it, numbered without gaps."""

from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

from sqlalchemy import Double, LargeBinary, bindparam, case, func, null, select

from outlive.base.names import digest, printable
from outlive.db import Clock, Query, Row, Store, Tx
from outlive.db.damage import Damage
from outlive.db.records import moment
from outlive.plans import changes
from outlive.runs.model import PROGRESS, RunStatus, Step, StepKind
from outlive.runs.tables import runs, steps

CHILD = "child run"
"""The name of a note whose detail is the key of a run that this one started or asked for."""
ALLOWED = "divergence allowed"
"""The name of a note whose detail is who let the run leave its path."""
KEPT = "still on the path"
"""The name of a note whose detail is the key of a send that the new path has not left behind."""
KNOWN = "known to have failed"
"""The name of a note whose detail is the key of a run that has seen this one fail, and is not its
parent."""
SIGNALLED = "error signalled"
"""The name of a note: a signal was sent while an error that failed this attempt was being handled.
It has a detail if the run has `retries=`."""
WRITES = (
    "signal",
    "schedule",
    "schedule resumed",
    "scheduled run",
    "retry",
    "undo",
    "answer",
    "verdict",
)
"""The names of the notes of `kernel/once_writes.py` whose write may set other work going."""

# The details of entries that a replay looks for.
FATAL = "failed the run"
DOUBTFUL = "may have failed the run"
CANCELLED = "cancelled"
TEMPORARY = "temporary"

# A write for a run renews its lease: the heartbeat skips a locked row, and a busy run's row is
# hardly ever free.
_lease = bindparam("lease", type_=Double)
IS_HALF_SPENT = runs.c.due_at < Clock() + _lease * 0.5
RENEWED = Clock() + _lease

_number = (
    runs.update()
    .where(runs.c.key == bindparam("run"), runs.c.owner.is_not(None))
    .where(
        runs.c.attempt
        == func.coalesce(bindparam("claim", type_=runs.c.attempt.type), runs.c.attempt)
    )
    .values(
        last_seq=runs.c.last_seq + 1, due_at=case((IS_HALF_SPENT, RENEWED), else_=runs.c.due_at)
    )
    .returning(runs.c.last_seq, runs.c.attempt)
)
_NUMBER = Query(_number)
_NUMBER_PROGRESS = Query(_number.values(deaths=0, deaths_alone=0))
_FIELDS = "detail", "key", "request", "value", "trace", "said"
# Its row is not named, so this is only for values that SQL may move.
_ADD_AS_LAST = Query(
    steps.insert()
    .inline()
    .values(
        {
            column.key: bindparam(
                column.key, type_=LargeBinary if column.key in ("value", "said") else column.type
            )
            for column in steps.c
        }
        | {"seq": select(runs.c.last_seq).where(runs.c.key == bindparam("run")).scalar_subquery()}
    )
    .returning(steps.c.seq)
)
_SINCE = Query(
    select(steps)
    .where(steps.c.run == bindparam("run"), steps.c.seq > bindparam("after"))
    .order_by(steps.c.seq)
    .limit(bindparam("limit"))
)
_FOR_REPLAY = Query(
    select(steps)
    .where(steps.c.run == bindparam("run"), steps.c.kind != StepKind.STATUS)
    .order_by(steps.c.seq)
)


def note(
    tx: Tx,
    run: bytes,
    kind: StepKind,
    name: str,
    *,
    claim: int | None = None,
    lease: float | None = None,
    check: Callable[[Row | None], None] = lambda _: None,
    heard: Callable[[int], None] = lambda _: None,
    **columns: Any,
) -> None:
    """Add an entry to a running run, locking its row, unless attempt `claim` does not own it.

    If it does not, `check` gets None, as in `tx.expect`. The entry's number may be `heard`.
    """
    number = _NUMBER_PROGRESS if kind in PROGRESS else _NUMBER
    can_move = all(tx.can_move(columns.get(field) or b"") for field in ("value", "said"))
    mine = {"run": run, "claim": claim, "lease": lease}
    if claim is not None and can_move and tx.guess_any(number, **mine):
        tx.guess_now()
        entry = {"run": run, "kind": kind, "name": printable(name), "attempt": claim, "at": tx.now}
        entry.update({field: columns.get(field) for field in _FIELDS})
        tx.overhear(lambda added: heard(added.seq), _ADD_AS_LAST, **entry)
        return

    def enter(numbered: Row | None) -> None:
        check(numbered)
        if numbered is not None:
            add(tx, run, numbered, kind, name, **columns)
            heard(numbered.last_seq)

    tx.expect(enter, number, **mine)


def add(
    tx: Tx,
    run: bytes,
    numbered: Row,
    kind: StepKind,
    name: str,
    detail: str | None = None,
    key: bytes | None = None,
    request: bytes | None = None,
    value: bytes | None = None,
    trace: str | None = None,
    said: bytes | None = None,
) -> None:
    """Add the entry for which the run's `last_seq` has just been raised."""
    tx.insert(
        steps,
        run=run,
        seq=numbered.last_seq,
        key=key,
        request=request,
        kind=kind,
        name=printable(name),
        detail=detail,
        value=value,
        attempt=numbered.attempt,
        at=tx.now,
        trace=trace,
        said=said,
    )


def append(tx: Tx, run: Row, name: str, detail: str | None = None, key: bytes | None = None) -> Row:
    """Add a note for a run whose row is locked, and return that row as it is now."""
    run = tx.change(runs, run, last_seq=run.last_seq + 1)
    add(tx, run.key, run, StepKind.NOTE, name, detail, key)
    return run


def for_replay(tx: Tx, run: bytes) -> list[Row]:
    return tx.all(_FOR_REPLAY, run=run)


def by_key(entries: Sequence[Row]) -> dict[bytes, Row]:
    """The entries that a replay looks for. The first in a place stands."""
    return {row.key: row for row in reversed(entries) if row.key is not None}


def since(tx: Tx, store: Store, run: bytes, after: int, limit: int) -> list[Step]:
    return [_step(Damage(store), row) for row in tx.all(_SINCE, run=run, after=after, limit=limit)]


def _step(damage: Damage, row: Row) -> Step:
    value = damage.unpack("value", row.value)
    if row.kind == StepKind.PLAN and not damage.fields:
        value = damage.read("value", lambda: changes.of_entry(row.name, value)[0])
    return damage.record(
        Step,
        seq=row.seq,
        kind=row.kind,
        name=row.name,
        detail=row.detail,
        value=value,
        attempt=row.attempt,
        at=moment(row.at),
    )


def last_moved(tx: Tx, run: bytes, reasons: Collection[str]) -> float | None:
    """When its status last changed for one of these reasons."""
    moves = steps.c.run == run, steps.c.kind == StepKind.STATUS, steps.c.detail.in_(reasons)
    return tx.scalar(select(func.max(steps.c.at)).where(*moves))  # type: ignore[no-any-return]


def first_ran(tx: Tx, run: bytes) -> float | None:
    claims = steps.c.run == run, steps.c.kind == StepKind.STATUS, steps.c.name == RunStatus.RUNNING
    return tx.scalar(select(func.min(steps.c.at)).where(*claims))  # type: ignore[no-any-return]


def doubt(tx: Tx, run: bytes, details: Mapping[str, str]) -> None:
    """A replay tries the work of these errors again, if nothing rests on them."""
    for key, detail in details.items():
        tx.update(steps, {"run": run, "key": digest(key)}, detail=detail)


def retrace(tx: Tx, run: bytes, key: bytes, trace: str) -> None:
    tx.update(steps, {"run": run, "key": key}, trace=trace)


def forget(tx: Tx, run: bytes, key: bytes) -> None:
    """The entry stays for people to read, but no replay finds it."""
    tx.update(steps, {"run": run, "key": key}, key=None, trace=None)


def drop_temporary(tx: Tx, run: bytes) -> None:
    mine = steps.c.run == run, steps.c.detail == TEMPORARY
    gone = "value", "said", "key", "trace"
    tx.execute(steps.update().where(*mine).values(dict.fromkeys(gone, null())))
