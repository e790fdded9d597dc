"""A run's journal: what it recorded, and what happened to it, numbered without gaps."""

from collections.abc import Callable, Iterable

from sqlalchemy import bindparam, func, select

from outlive.base.names import digest, printable
from outlive.db import Query, Row, Store, Tx
from outlive.db.records import moment
from outlive.effects.model import EffectState
from outlive.effects.tables import calls, effects
from outlive.runs.model import PROGRESS, Step, StepKind
from outlive.runs.tables import runs, steps

CHILD = "child run"
"""The name of a note whose detail is the key of a run that this one started or asked for."""

_number = (
    runs.update()
    .where(runs.c.key == bindparam("run"), runs.c.owner.is_not(None))
    .where(
        runs.c.attempt
        == func.coalesce(bindparam("claim", type_=runs.c.attempt.type), runs.c.attempt)
    )
    .values(last_seq=runs.c.last_seq + 1)
    .returning(runs.c.last_seq, runs.c.attempt, runs.c.due_at)
)
_NUMBER = Query(_number)
_NUMBER_PROGRESS = Query(_number.values(deaths=0, deaths_alone=0))
_LAST_SENT = Query(
    select(func.max(effects.c.first_at))
    .join(calls, calls.c.effect == effects.c.key)
    .where(calls.c.run == bindparam("run"))
    .where(effects.c.state.in_([EffectState.STARTED, EffectState.UNKNOWN, EffectState.COMPLETED]))
)
_SINCE = Query(
    select(steps)
    .where(steps.c.run == bindparam("run"), steps.c.seq > bindparam("after"))
    .order_by(steps.c.seq)
    .limit(bindparam("limit"))
)
_RECORDED = Query(
    select(steps.c.key, steps.c.request, steps.c.kind, steps.c.name, steps.c.value)
    .where(steps.c.run == bindparam("run"), steps.c.key.is_not(None))
    .order_by(steps.c.seq.desc())
)


def note(
    tx: Tx,
    run: bytes,
    kind: StepKind,
    name: str,
    *,
    claim: int | None = None,
    detail: str | None = None,
    key: bytes | None = None,
    request: bytes | None = None,
    value: bytes | None = None,
    check: Callable[[Row | None], None] = lambda _: None,
) -> None:
    """Add an entry to a running run, locking its row, unless attempt `claim` does not own it.

    `check` gets that row, or None, as in `tx.expect`.
    """

    def enter(numbered: Row | None) -> None:
        check(numbered)
        if numbered is not None:
            add(tx, run, numbered, kind, name, detail, key, request, value)

    tx.expect(enter, _NUMBER_PROGRESS if kind in PROGRESS else _NUMBER, run=run, claim=claim)


def add(
    tx: Tx,
    run: bytes,
    numbered: Row,
    kind: StepKind,
    name: str,
    detail: str | None,
    key: bytes | None = None,
    request: bytes | None = None,
    value: bytes | None = None,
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
    )


def recorded(tx: Tx, run: bytes) -> dict[bytes, Row]:
    """The entries that a replay looks for, by key. The first in a place stands."""
    return {row.key: row for row in tx.all(_RECORDED, run=run)}


def since(tx: Tx, store: Store, run: bytes, after: int, limit: int) -> list[Step]:
    return [
        Step(
            seq=row.seq,
            kind=row.kind,
            name=row.name,
            detail=row.detail,
            value=store.unpack(row.value, strict=False),
            attempt=row.attempt,
            at=moment(row.at),
        )
        for row in tx.all(_SINCE, run=run, after=after, limit=limit)
    ]


def mark_caught(tx: Tx, run: bytes, keys: Iterable[str]) -> None:
    """Code went on from these refusals to another effect, so they stand as a job's errors do."""
    for key in keys:
        tx.update(steps, {"run": run, "key": digest(key)}, kind=StepKind.ERROR)


def forget_failures(tx: Tx, run: bytes) -> None:
    """Let a failed run try again what failed last, instead of replaying the failure.

    A caught error stands if the run got further after it, or started an effect that may have
    happened: what it did then rests on that error. Trying again could pay by both ways.
    """
    mine = steps.c.run == run
    progress = tx.scalar(select(func.max(steps.c.seq)).where(mine, steps.c.kind.in_(PROGRESS)))
    last_errors = (steps.c.kind == StepKind.ERROR) & (steps.c.seq > (progress or 0))
    if (sent_at := tx.scalar(_LAST_SENT, run=run)) is not None:
        last_errors &= steps.c.at > sent_at
    failures = last_errors | (steps.c.kind == StepKind.REFUSAL)
    tx.execute(steps.update().where(mine, failures).values(key=None))
