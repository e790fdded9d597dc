"""The transaction before an effect: it decides whether this call may send, and commits that."""

import contextlib
import functools
import itertools
from collections.abc import Sequence
from enum import Enum, auto
from typing import Any, NamedTuple

from sqlalchemy import bindparam, select

from outlive.base.folded_names import folded_key
from outlive.base.names import digest, new_id, user_key
from outlive.db import Query, Row, Tx
from outlive.db.damage import whole
from outlive.effects import inner, states
from outlive.effects.model import EffectState, Undoing
from outlive.effects.tables import KEY_PREFIX, calls, effects, inner_sends, trail
from outlive.kernel.effects import moved_sends, second_tries
from outlive.kernel.effects.call import Call
from outlive.runs import undo_requests
from outlive.runs.model import RunStatus
from outlive.runs.tables import runs
from outlive.waits import signals

_FOR_GOOD = 1e12


class Found(Enum):
    SEND = auto()
    """The effect is now started, by this call."""
    HELD = auto()
    """The effect's state says why nothing is sent."""
    NEEDS_APPROVAL = auto()
    CONFLICT = auto()
    OTHER_USER = auto()
    TOOL_IN_DOUBT = auto()
    """The row is an earlier call of this tool on this thread."""
    OUT_OF_BOUNDS = auto()
    BEING_UNDONE = auto()
    UNTRACEABLE = auto()
    """A run that may have sent it is out of sight."""
    PARTLY_DONE = auto()
    """It has failed after its body had sent something, and the record of that is gone."""
    SPENT_BY_AN_UNDO = auto()
    """Its result would pass for the undo of a second booking, which it has not cancelled."""


class Start(NamedTuple):
    found: Found
    row: Row
    now: float
    noted: Sequence[inner.Noted] = ()


def start(
    tx: Tx, call: Call, packed: bytes, *, may_resend: bool, is_first_look: bool = False
) -> Start:
    """`may_resend` is whether this call has attempts left for an unknown effect."""
    floor = signals.latest_soon(tx, call.caller.tenant)
    while True:
        row, linked = _lock(tx, call, is_first_look)
        if row and row.state == EffectState.FAILED and call.in_body and call.in_body.stays_failed:
            found = Found.HELD
        elif row is None or row.state == EffectState.FAILED:
            afresh, row = _start_afresh(tx, call, packed, row, floor())
            if afresh is None:
                continue  # another caller has just made the row
            found = afresh
        elif not linked and _is_being_undone(tx, call, row):
            found = Found.BEING_UNDONE
        elif call.within and row.within and _is_repeat(tx, call, row.within):
            found = Found.SPENT_BY_AN_UNDO
        else:
            found, row = _meet(tx, call, row, may_resend)
        if found in (Found.SEND, Found.HELD) and not linked:
            link(tx, call, row, blocked=False, sends=found is Found.SEND)
        elif found in (Found.SEND, Found.HELD) and call.trace is not None:
            tx.update(calls, {"key": call.link_key}, trace=call.trace.pack())  # on the path again
        if found in (Found.SEND, Found.HELD) and (body := call.in_body) and row is not None:
            tx.update(inner_sends, {"effect": body.effect, "key": body.key}, met=row.key)
        is_again = found is Found.SEND and row is not None and row.attempt > 1
        return Start(found, row, tx.now, inner.sent_by(tx, row) if is_again else ())


def _is_being_undone(tx: Tx, call: Call, row: Row) -> bool:
    if row.state != EffectState.COMPLETED or row.undoes is not None:
        return False
    is_asked = call.within is None and undo_requests.open_undo_of(tx, row) is not None
    return is_asked or row.undoing == Undoing.BEGUN


def _is_repeat(tx: Tx, call: Call, earlier: bytes) -> bool:
    """Whether the effect that is being undone had spent the intent that undoing `earlier` freed."""
    if earlier == call.within:
        return False
    rows = (tx.get(effects, key=key) for key in (call.within, earlier))
    ours, theirs = (whole(states.view(call.store, row), f"Effect {row.key.hex()}") for row in rows)
    return ours.intent is not None and ours.intent == theirs.intent


def stands(tx: Tx, started: Row) -> bool:
    """Whether the attempt that made `started` is still the one in flight."""
    row = tx.get(effects, key=started.key)
    return row is not None and (row.state, row.attempt) == (EffectState.STARTED, started.attempt)


def link(tx: Tx, call: Call, row: Row, *, blocked: bool, sends: bool = False) -> None:
    if (key := call.link_key) is not None:
        is_own = sends or call.attempt is None or row.run == call.attempt.key
        tx.insert(
            calls,
            "update",
            key=key,
            effect=row.key,
            run=call.attempt and call.attempt.key,
            place=call.key or "",
            request=call.request,
            tool_call=call.tool_call,
            blocked=blocked,
            pending=(not is_own and row.state != EffectState.COMPLETED) or None,
            **({} if call.trace is None else {"trace": call.trace.pack()}),
        )


def _lock(tx: Tx, call: Call, is_first_look: bool) -> tuple[Row | None, bool]:
    """The effect that this call is about, and whether the call has met it before."""
    repeat_after = call.policy.span("repeat_after")
    may_have_moved = _may_have_moved(call)
    goes_by_link = repeat_after is not None or call.has_fresh_intent or call.has_taken
    if (goes_by_link or may_have_moved) and call.key is not None:
        # A replay gets the effect that it had, however long ago that was.
        earlier = tx.get(calls, key=call.link_key)
        row = earlier and tx.get(effects, key=earlier.effect, lock=True)
        # An approver may have given an unsent call other arguments, and with them another intent.
        is_unsent = row and row.state in (EffectState.FAILED, EffectState.RETRYABLE)
        is_stale = is_unsent and call.is_edited and not goes_by_link
        if row and not (is_stale or (earlier.pending and row.undoing == Undoing.DONE)):
            return states.doubt_if_orphaned(tx, call.store, row), not earlier.pending
    if (row := _of_another_call(tx, call)) is not None:
        return states.doubt_if_orphaned(tx, call.store, row), False
    if (instant := call.instant) is not None:
        tx.lock(instant)
    earlier = tx.get_soon(calls, key=call.link_key) if call.may_be_replayed else None
    if is_first_look and not (call.may_be_replayed or call.needs_approval or may_have_moved):
        row = tx.guess_free(effects, intent_key=call.intent_key, lock=True)
        tx.guess_now()
    else:
        row = tx.get(effects, intent_key=call.intent_key, lock=True)
    if earlier is not None and (met := earlier()) is not None and not met.pending:
        # An undo frees the intent, and another call may have spent it again.
        own = row if row and row.key == met.effect else tx.get(effects, key=met.effect)
        if own is not None and own.state == EffectState.COMPLETED and (own.undoing or own.undo):
            return own, True
    if row is None or row.state == EffectState.FAILED:
        row = _spelled_otherwise(tx, call) or row
    if may_have_moved and (row is None or row.state == EffectState.FAILED):
        row = moved_sends.sent_by_another_run(tx, call) or row
    if row is None:
        return None, False
    if row.call is None and row.state in (EffectState.RETRYABLE, EffectState.WAITING):
        return states.move(tx, row, EffectState.FAILED, "its arguments were removed"), False
    if row.state == EffectState.RETRYABLE and _is_displaced(tx, call, row):
        why = "it was not sent, and a call with other arguments came"
        return states.move(tx, row, EffectState.FAILED, why), False
    if (
        repeat_after is not None
        and row.state == EffectState.COMPLETED
        and row.updated_at + repeat_after <= tx.now
        and (row.name == call.name or row.updated_at + (row.spent_for or 0) <= tx.now)
    ):
        tx.change(effects, row, **states.freed(row))
        return None, False
    return states.doubt_if_orphaned(tx, call.store, row), False


def _may_have_moved(call: Call) -> bool:
    attempt, spot = call.attempt, call.spot
    return bool(attempt and spot and moved_sends.may_have_moved(attempt, spot.place))


def _of_another_call(tx: Tx, call: Call) -> Row | None:
    """The effect of the earlier call that this one stands for, unless that is to be sent anew."""
    theirs = call.taken and tx.get(calls, key=call.taken)
    key = theirs.effect if theirs else call.in_body and call.in_body.met
    row = key and tx.get(effects, key=key, lock=True)
    if not row or row.state == EffectState.FAILED:
        return None
    # A try that has taken it back means the next one to send it.
    is_taken_back = row.undoing == Undoing.DONE and call.place and call.place.retries
    return None if is_taken_back else row


def _spelled_otherwise(tx: Tx, call: Call) -> Row | None:
    """The latest effect that has the call's intent under another text."""
    if call.spelled is None or not call.spelled.others:
        return None
    texts = {digest("intent", call.caller.tenant, text): text for text in call.spelled.others}
    size = 1 << (len(texts) - 1).bit_length()  # so that few statements are ever compiled
    keys = {f"k{n}": key for n, key in enumerate(itertools.islice(itertools.cycle(texts), size))}
    rows = [row for row in tx.all(_by_intents(size), **keys) if row.state != EffectState.FAILED]
    rows.sort(key=lambda row: row.updated_at, reverse=True)
    return next((row for row in rows if _is_same_action(call, row, texts[row.intent_key])), None)


@functools.cache
def _by_intents(count: int) -> Query:
    keys: list[Any] = [bindparam(f"k{n}") for n in range(count)]
    found = select(effects).where(effects.c.intent_key.in_(keys))
    return Query(found.order_by(effects.c.key).with_for_update())


def _is_same_action(call: Call, row: Row, text: str) -> bool:
    """A guessed text may be another action's own, as when it gives the hour in another zone."""
    assert call.spelled is not None
    if row.call is None:
        return text == call.spelled.as_given or call.instant in (None, row.instant)
    args = states.args_of(call.store, row)  # a damaged one must not pass for another action
    with contextlib.suppress(Exception):  # the arguments of another effect need not fit this intent
        theirs = call.with_args(args).spelled
        assert theirs is not None
        return (theirs.instant or theirs.text) == (call.spelled.instant or call.spelled.text)
    return text == call.spelled.as_given


def _is_displaced(tx: Tx, call: Call, unsent: Row) -> bool:
    """Nobody will resend it, so it must not refuse other arguments for ever.

    A call with the same ones resends it instead, which keeps the service's key.
    """
    if unsent.run is None:
        return False
    if call.attempt is not None and call.attempt.key == unsent.run:
        # A try that does not count has only stopped to ask, and the answer may be other arguments.
        if unsent.tries == unsent.attempt or unsent.due_at or unsent.error:
            return False
    elif tx.get(runs, key=unsent.run).status not in (RunStatus.CANCELLED, RunStatus.COMPLETED):
        return False
    return bool(call.differences(states.args_of(call.store, unsent)))


def _start_afresh(
    tx: Tx, call: Call, packed: bytes, failed: Row | None, signal_floor: int
) -> tuple[Found | None, Row | None]:
    if call.intent is None and (earlier := second_tries.earlier_call_in_doubt(tx, call)):
        return Found.TOOL_IN_DOUBT, earlier
    if call.intent is None and _may_have_moved(call):
        if moved_sends.has_lost_track(tx, call):
            return Found.UNTRACEABLE, None
        if (theirs := moved_sends.sent_by_a_twin(tx, call)) is not None:
            return Found.CONFLICT, theirs
    goes_on = failed is not None and _goes_on(tx, call, failed)
    if goes_on and failed is not None:
        if failed.call is None:
            return Found.PARTLY_DONE, failed
        if _is_another_users(call, failed):
            return Found.OTHER_USER, failed
    if _is_out_of_bounds(tx, call):
        return Found.OUT_OF_BOUNDS, None
    if call.needs_approval:
        return Found.NEEDS_APPROVAL, None
    tenant, own_id = call.caller.tenant, new_id()
    line = second_tries.line_of(tx, call.attempt) if call.attempt and call.intent is None else None
    columns = {
        **_attempt_columns(tx, call, signal_floor),
        "name": call.name,
        "call": packed,
        "service_key": KEY_PREFIX + own_id,
        "folded": folded_key("intent", tenant, call.intent),
        "folded_user": None if call.attempt else folded_key("user", tenant, call.caller.user),
        "turn": line,
        "user_id": call.caller.user,
        "user_key": user_key(tenant, call.caller.user),
        "tries": 1,
        "retried": False,
        "first_at": tx.now,
        "undoes": call.undoes,
        "within": call.within,
        "undo": None,
        "instant": call.instant,
        "spent_for": call.intent and (call.policy.span("repeat_after") or _FOR_GOOD),
    }
    if failed is not None:
        if failed.user_key != columns["user_key"]:
            # Erasing the earlier user would no longer find this row.
            tx.update(trail, {"effect": failed.key}, detail=None)
        columns.update(attempt=failed.attempt + 1, error=None)
        if goes_on and not call.differences(states.args_of(call.store, failed)):
            # Its body may have named its sends after the key.
            columns.update(service_key=failed.service_key, first_at=failed.first_at)
        return Found.SEND, states.move(
            tx, failed, EffectState.STARTED, "called anew", by=call.by, **columns
        )
    columns.update(
        key=bytes.fromhex(own_id),
        tenant=tenant,
        intent_key=call.intent_key,
        state=EffectState.STARTED,
        doubt=False,
        attempt=1,
        cleared=0,
        flagged=False,
        created_at=tx.now,
        updated_at=tx.now,
        last_seq=1,
    )
    row = tx.create(effects, "ignore", **columns)
    if row is None:
        return None, None
    states.add_to_trail(tx, row, "called", call.by)
    states.tell_original(tx, row, call.by)
    return Found.SEND, row


def _goes_on(tx: Tx, call: Call, failed: Row) -> bool:
    """Whether the call takes up an effect whose body had sent something before it failed."""
    repeat_after = call.policy.span("repeat_after")
    if repeat_after is not None and failed.updated_at + repeat_after <= tx.now:
        inner.forget(tx, failed)
        return False
    return inner.is_partly_done(tx, failed)


def _is_another_users(call: Call, row: Row) -> bool:
    return None not in (row.user_id, call.caller.user) and row.user_id != call.caller.user


def _is_out_of_bounds(tx: Tx, call: Call) -> bool:
    """An effect inside another is part of that one, which has to finish."""
    attempt = None if call.is_inner else call.attempt
    return attempt is not None and attempt.bounds.exceeded(tx, model_call=False) is not None


def _meet(tx: Tx, call: Call, row: Row, may_resend: bool) -> tuple[Found, Row]:
    if row.call is None:
        return Found.HELD, row
    if _is_another_users(call, row):
        return Found.OTHER_USER, row
    # The call that it stands for asked the same, though its approver may have changed that.
    is_moved = _may_have_moved(call) and row.intent_key != call.intent_key
    is_answer = (call.has_taken or is_moved) and row.state == EffectState.COMPLETED
    if not is_answer and (
        row.name != call.name or call.differences(states.args_of(call.store, row))
    ):
        return Found.CONFLICT, row
    why = _reason_to_resend(tx, call, row, may_resend)
    if why is None:
        if row.state == EffectState.WAITING and row.due_at <= tx.now:
            error = call.store.pack(f"{row.event} did not come in time.", "The error")
            row = states.move(tx, row, EffectState.FAILED, "its deadline passed", error=error)
        return Found.HELD, row
    if not row.doubt and _is_out_of_bounds(tx, call):
        return Found.OUT_OF_BOUNDS, row
    if call.needs_approval:
        return Found.NEEDS_APPROVAL, row
    # Read under the effect's lock, so that it covers the signal that this attempt answers.
    columns = _attempt_columns(tx, call, signals.latest(tx, call.caller.tenant))
    columns.update(attempt=row.attempt + 1, tries=row.tries + 1)
    if row.doubt and row.run is not None:  # it may have happened, and then it is its sender's
        columns.update(run=row.run, run_id=row.run_id, thread=row.thread)
    elif columns["run"] != row.run:
        columns["undo"] = None
    return Found.SEND, states.move(tx, row, EffectState.STARTED, why, **columns)


def _reason_to_resend(tx: Tx, call: Call, row: Row, may_resend: bool) -> str | None:
    match row.state:
        case EffectState.RETRYABLE if row.due_at is None or row.due_at <= tx.now:
            return "tried again"
        case EffectState.WAITING:
            signal = signals.first_after(tx, row.tenant, row.event, row.signal_floor)
            return "its event arrived" if signal and signal.created_at <= row.due_at else None
        case EffectState.UNKNOWN if may_resend and key_is_enforced(call, row, tx.now):
            return "resent while the service enforces the key"
    return None


def key_is_enforced(call: Call, row: Row, now: float) -> bool:
    window = call.policy.span("idempotent_for")
    return window is not None and row.call is not None and now < row.first_at + window


def _attempt_columns(tx: Tx, call: Call, signal_floor: int) -> dict[str, Any]:
    database = call.store.database
    return {
        "owner": database.backend.owner,
        "due_at": tx.now + database.lease,
        "began_at": tx.now,
        "signal_floor": signal_floor,
        "run": call.attempt and call.attempt.key,
        "run_id": call.caller.id,
        "thread": call.caller.thread,
        "reconciler": call.policy._reconciler(call.name),
        "undoer": call.policy._undoer(call.name),
        "expected": call.expected,
    }
