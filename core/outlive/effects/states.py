"""The effect state machine on rows. Callers hold the lock on the effect's row."""

from collections.abc import Iterable
from functools import partial
from typing import Any

from sqlalchemy import bindparam, select

from outlive.base import telemetry
from outlive.db import Query, Row, Store, Tx, leases
from outlive.db.damage import MALFORMED, Damage, unreadable
from outlive.db.records import moment, stamp
from outlive.decisions.deciding import this_process
from outlive.effects.errors import StaleVerdict
from outlive.effects.model import TRANSITIONS, Applied, Effect, EffectState, Undoing, Verdict
from outlive.effects.return_types import expected_of
from outlive.effects.tables import calls, effects, trail
from outlive.notices import outbox
from outlive.runs import status as run_status
from outlive.runs.model import Caller
from outlive.runs.tables import runs

FOUND_APPLIED, FOUND_NOT_APPLIED = "found applied", "found not applied"
CORRECTED = "result corrected"
RECONCILE = "reconcile"
SOURCE = "source"
"""In a stored result that is not the call's own: `FOUND_APPLIED` or `CORRECTED`."""

_ONE_BLOCKED = Query(
    select(calls.c.key).where(calls.c.effect == bindparam("effect"), calls.c.blocked).limit(1)
)
_UNDOING: dict[str, tuple[Undoing | None, str]] = {
    EffectState.COMPLETED: (Undoing.DONE, "undone"),
    EffectState.FAILED: (None, "not undone"),
}


def move(
    tx: Tx,
    row: Row,
    state: EffectState,
    why: str,
    *,
    by: str | None = None,
    detail: bytes | None = None,
    due_at: float | None = None,
    owner: str | None = None,
    **columns: Any,
) -> Row:
    if state not in TRANSITIONS[row.state]:
        raise AssertionError(f"An effect cannot go from {row.state} to {state}.")
    if state is not EffectState.STARTED:
        columns["doubt"] = state is EffectState.UNKNOWN
    if state is EffectState.FAILED:
        columns["expected"] = None
    columns.update(state=state, due_at=due_at, owner=owner, updated_at=tx.now)
    was_in_flight = row.state == EffectState.STARTED
    was_in_doubt, row = row.doubt, note(tx, row, why, by=by, detail=detail, **columns)
    tell_original(tx, row, by)
    if state is EffectState.UNKNOWN and not was_in_doubt:
        outbox.effect_unknown(tx, row)
    if state is EffectState.UNKNOWN:
        tx.once_committed.append(partial(telemetry.effect_unknown, row.name, row.key.hex(), why))
    # Only a second caller waits for an effect that is in flight.
    elif state is not EffectState.STARTED and (
        not was_in_flight or tx.guess_first(None, _ONE_BLOCKED, effect=row.key)()
    ):
        wake_blocked_runs(tx, row)
    return row


def note(
    tx: Tx,
    row: Row,
    why: str,
    *,
    by: str | None = None,
    detail: bytes | None = None,
    **columns: Any,
) -> Row:
    """Change the row and add the trail's entry for that."""
    row = tx.change(effects, row, last_seq=row.last_seq + 1, **columns)
    add_to_trail(tx, row, why, by, detail)
    return row


def add_to_trail(
    tx: Tx, row: Row, why: str, by: str | None = None, detail: bytes | None = None
) -> None:
    tx.insert(
        trail,
        effect=row.key,
        seq=row.last_seq,
        state=row.state,
        attempt=row.attempt,
        at=tx.now,
        actor=by or this_process(),
        why=why,
        detail=detail if row.call is not None else None,
    )


def tell_original(tx: Tx, undo: Row, by: str | None) -> None:
    """If this effect takes another back, note on that one how far it has got."""
    if undo.undoes is None:
        return
    undoing, why = _UNDOING.get(undo.state, (Undoing.BEGUN, "being undone"))
    original = tx.get(effects, key=undo.undoes, lock=True)
    if original.undoing != undoing:
        columns: dict[str, Any] = {"undoing": undoing}
        if undoing is Undoing.DONE:
            # Only a declared intent can be called for again. Old callers find it by their links.
            columns.update({} if original.turn else freed(original), updated_at=tx.now)
        note(tx, original, why, by=by, **columns)
        if undoing is not Undoing.BEGUN:
            wake_blocked_runs(tx, original)


def freed(row: Row) -> dict[str, Any]:
    """The columns of an effect whose intent may be spent again. A search still finds it by that."""
    folded = None if row.call is None else row.folded or row.intent_key
    return {"intent_key": None, "folded": folded}


def wake_blocked_runs(tx: Tx, row: Row) -> None:
    for call in tx.find(calls, effect=row.key, blocked=True):
        tx.change(calls, call, blocked=False)
        run_status.wake(tx, tx.get(runs, key=call.run, lock=True))


def doubt(tx: Tx, row: Row, why: str, **columns: Any) -> Row:
    return move(tx, row, EffectState.UNKNOWN, why, due_at=tx.now, **columns)


def doubt_if_orphaned(tx: Tx, store: Store, row: Row) -> Row:
    if row.state == EffectState.STARTED and leases.owner_gone(tx, store.database, row):
        return doubt(tx, row, "its owner is gone")
    return row


def owner_died(tx: Tx, store: Store, run: Row) -> None:
    """The run is being taken from its owner, and so are the effects that it has in flight."""
    for row in tx.find(effects, run=run.key, owner=run.owner, lock=True):
        doubt(tx, row, "its owner is gone")


def give_up_unsent(tx: Tx, run: bytes, why: str = "its run was cancelled") -> None:
    for row in tx.find(effects, run=run, lock=True):
        if row.state in (EffectState.RETRYABLE, EffectState.WAITING):
            move(tx, row, EffectState.FAILED, why)


def pack_result(store: Store, name: str, value: Any, changes: Any = None) -> bytes:
    packed = {"value": value} if changes is None else {"value": value, "changes": changes}
    return store.pack(packed, f"The result of {name}")


def pack_given(store: Store, name: str, value: Any, source: str) -> bytes:
    return store.pack({"value": value, SOURCE: source}, f"The result of {name}")


def may_have_verdict(row: Row) -> bool:
    """Most have two entries in their trail: called, and returned."""
    return row.state == EffectState.COMPLETED and row.call is not None and row.last_seq > 2


def with_verdicts(tx: Tx, rows: Iterable[Row]) -> set[bytes]:
    """The keys of those that a verdict completed. Earlier releases say so only in the trail."""
    if not (keys := [row.key for row in rows if may_have_verdict(row)]):
        return set()
    found = select(trail.c.effect).where(trail.c.why == FOUND_APPLIED)
    batches = (keys[at : at + 500] for at in range(0, len(keys), 500))
    return {row.effect for one in batches for row in tx.all(found.where(trail.c.effect.in_(one)))}


def complete(tx: Tx, row: Row, why: str, result: bytes | None, **columns: Any) -> Row:
    if row.call is None:  # a tombstone takes no content back
        result, columns["error"] = None, None
    return move(tx, row, EffectState.COMPLETED, why, result=result, **{"error": None, **columns})


def settle(
    tx: Tx, store: Store, key: bytes, attempt: int, verdict: Verdict, by: str, **columns: Any
) -> Row:
    """Apply a verdict about one attempt of an unknown effect."""
    row = doubt_if_orphaned(tx, store, tx.get(effects, key=key, lock=True))
    if row.state != EffectState.UNKNOWN or row.attempt != attempt:
        raise StaleVerdict(
            f"{_what_came_first(tx, row, attempt)}The verdict is about attempt {attempt} of "
            f"{row.name}, which is now {row.state} at attempt {row.attempt}. Nothing was changed; "
            "look at the effect again.",
            view(store, row),
        )
    if isinstance(verdict, Applied):
        result = pack_given(store, row.name, verdict.result, FOUND_APPLIED)
        return complete(tx, row, FOUND_APPLIED, result, by=by)
    return move(
        tx,
        row,
        EffectState.RETRYABLE,
        FOUND_NOT_APPLIED,
        by=by,
        cleared=attempt,
        tries=0,
        **columns,
    )


def _what_came_first(tx: Tx, row: Row, attempt: int) -> str:
    """Who has ended the doubt about that attempt, or about a later one, how and when."""
    entries = select(*trail.c["state", "attempt", "at", "actor", "why"])
    said, was_unknown = [], False
    for entry in tx.all(entries.where(trail.c.effect == row.key).order_by(trail.c.seq)):
        ends_doubt = was_unknown and entry.state != EffectState.UNKNOWN
        was_unknown = entry.state == EffectState.UNKNOWN and entry.attempt >= attempt
        if not (ends_doubt or entry.why == CORRECTED):
            continue
        what = {
            FOUND_APPLIED: f"{entry.actor} found that it happened",
            FOUND_NOT_APPLIED: f"{entry.actor} found that it did not happen",
            CORRECTED: f"{entry.actor} corrected its result",
        }.get(entry.why)
        if what is None and entry.state == EffectState.STARTED:
            what = f"Process {entry.actor} sent it again under the same key"
        what = what or f"Its own result came late, from process {entry.actor},"
        said.append(f"{what} at {stamp(moment(entry.at))}. ")
    return "".join(said[:1] + said[1:][-2:])


def args_of(store: Store, row: Row) -> dict[str, Any]:
    try:
        return dict(store.unpack(row.call, strict=False)["args"])
    except MALFORMED as error:
        raise unreadable(f"Effect {row.key.hex()}", "args") from error


def view(store: Store, row: Row, *, strict: bool = False, has_verdict: bool = False) -> Effect:
    """It `has_verdict` if `with_verdicts` says so."""

    def read_result() -> tuple[Any, bool]:
        if row.result is None:
            return None, True
        stored = store.unpack(row.result, strict=False)
        return stored["value"], SOURCE in stored

    def read_call() -> tuple[str | None, dict[str, Any]]:
        call = store.unpack(row.call, strict=strict)
        return (None, {}) if call is None else (call.get("intent"), call["args"])

    damage = Damage(store, strict=strict)
    intent, args = damage.read("intent args", read_call, (None, {}))
    result, is_not_own = damage.read("result", read_result, (None, False))
    damage.strict = False  # nothing rests on the text of an error
    stands = row.state == EffectState.COMPLETED and row.undoing != Undoing.DONE
    expected = None if row.state == EffectState.STARTED else expected_of(store, row, damage)
    return damage.record(
        Effect,
        id=row.key.hex(),
        tenant=row.tenant,
        name=row.name,
        intent=intent,
        args=args,
        key=row.service_key,
        state=row.state,
        attempt=row.attempt,
        result=result,
        error=damage.unpack("error", row.error),
        run=Caller(tenant=row.tenant, thread=row.thread, user=row.user_id, id=row.run_id),
        flagged=bool(row.flagged),
        removed=row.call is None,
        created_at=moment(row.created_at),
        updated_at=moment(row.updated_at),
        undone=row.undoing == Undoing.DONE,
        undoes=row.undoes and row.undoes.hex(),
        returns=expected and expected.schema,
        correctable=stands and row.call is not None and (is_not_own or has_verdict),
    )
