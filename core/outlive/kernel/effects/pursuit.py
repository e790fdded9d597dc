"""Bringing one call of an effect to an outcome: it sends at most once, or says what is known."""

import asyncio
import contextlib
import time
from typing import Any, NoReturn

from outlive.base import flow, telemetry
from outlive.base.flow import Flow
from outlive.db import Row, Tx, leases
from outlive.db.damage import unreadable
from outlive.effects import reconciling, states
from outlive.effects.errors import (
    EffectError,
    EffectFailed,
    EffectWaiting,
    InProgress,
    IntentConflict,
    ResultUnavailable,
)
from outlive.effects.model import EffectState
from outlive.effects.tables import effects
from outlive.errors import DatabaseError, UnreadableValue, UsageError
from outlive.kernel import citations, context
from outlive.kernel.attempt import Attempt
from outlive.kernel.effects import approval, late_outcomes, results, starting, telling
from outlive.kernel.effects.call import Call
from outlive.kernel.effects.foreign_effects import outwait_undo
from outlive.kernel.effects.sending import Body, Sent, send, span_of, transact
from outlive.kernel.effects.starting import Found, Start
from outlive.runs.model import RunReason
from outlive.waits.model import WaitKind, WaitStatus

_SHORT_PAUSE = 10
"""A run sleeps through a pause up to this many seconds, and gives up its process for a longer."""
_CLASHES = {
    Found.CONFLICT: "has already been asked for, in a call that differs from this one",
    Found.OTHER_USER: "belongs to another user",
}


class Pursuit:
    def __init__(self, call: Call, body: Body) -> None:
        self._call, self._body = call, body
        self._is_done = self._has_given_way = self._has_looked = self._had_its_result = False
        self._sends = 0
        self._cause: BaseException | None = None
        self._asked_about: set[int] = set()
        patience = call.policy.span("patience")
        self._patient_until = time.monotonic() + (
            2 * call.store.database.lease if patience is None else patience
        )
        self.abandoned = False
        """Nobody awaits the result, so no further attempt starts."""

    def pursue(self) -> Flow[Any]:
        try:
            return (yield from self._pursue())
        except UnreadableValue as error:
            # Code or a model that was told of it could take the effect for one that has failed.
            if self._call.attempt is not None:
                self._call.attempt.cannot_read(f"Effect {self._call.name}", error)
            raise
        except EffectError as error:
            call, effect = self._call, error.effect
            if effect is not None and call.attempt is not None:
                [shown] = yield from citations.quotable(call.store, [effect], call.attempt)
                whole, told = telling.describe(effect), telling.describe(shown)
                error.args = (str(error).replace(whole, told),)
            raise

    def _pursue(self) -> Flow[Any]:
        attempt = self._call.attempt
        was_met = attempt is not None and self._call.key in attempt.trail.marks
        asked, args = self._call, self._call.args
        if asked.policy.approval and asked.key and (yield from approval.was_asked(asked)):
            self._call = yield from approval.obtain(asked, args)
        while True:
            start, sent = yield from self._start()
            call, row = self._call, start.row
            if start.found is Found.NEEDS_APPROVAL:
                args = call.args if row is None else self._stored_args(row)
                self._call = yield from approval.obtain(call, args)
            elif start.found in _CLASHES and self._is_unsent_edit():
                problem = f"{call.intent} {_CLASHES[start.found]}"
                self._call = yield from approval.obtain(asked, args, problem)
            elif start.found is Found.SEND:
                if sent is None:
                    sent = yield from self._send(start)
                if sent.passes:
                    if sent.error is not None:
                        raise sent.error
                    return sent.value
                yield from self._after_error(sent)
            elif start.found is Found.OUT_OF_BOUNDS and call.attempt is not None:
                yield from call.attempt.afford.flow(model_call=False)
            elif start.found is Found.BEING_UNDONE and call.attempt and not call.is_inner:
                yield from outwait_undo(call.attempt, row.key)
            elif start.found is not Found.HELD:
                self._refuse(start)
            elif row.state == EffectState.COMPLETED:
                is_own = attempt and row.run == attempt.key and (was_met or self._sends)
                if attempt is not None and not is_own:
                    yield from citations.inherit(attempt, [row.run_id])
                return (yield from self._replay(row))
            else:
                yield from self._wait_out(start)

    def _is_unsent_edit(self) -> bool:
        call = self._call
        mark = call.attempt.trail.marks.get(call.key or "") if call.attempt else None
        return call.is_edited and not (mark and mark.sent)

    def _start(self) -> Flow[tuple[Start, Sent | None]]:
        call, attempt = self._call, self._call.attempt
        if self.abandoned:
            raise asyncio.CancelledError
        if attempt and not (self._is_done and attempt.halts.aside):
            attempt.proceed(beside_pauses=call.needs_approval)
        mark = attempt.trail.marks.get(call.spot.key) if attempt and call.spot else None
        if attempt is None or call.spot is None or (mark and mark.sent and not mark.excused):
            return (yield from self._begin(call))
        if left := attempt.trail.record.left_behind_by(call.spot.key):
            attempt.diverged(f"with a corrected result it came to {call.name} before {left}")
        trace = attempt.trail.trace(call.spot)
        start, sent = yield from self._begin(call.but(trace=trace))
        if start.found in (Found.SEND, Found.HELD):
            mark = attempt.trail.add(call.spot, trace)
            mark.sent, mark.refused = True, False
        else:
            attempt.trail.take_back(trace)
        return start, sent

    def _begin(self, call: Call) -> Flow[tuple[Start, Sent | None]]:
        packed, may_resend = call.pack(), self._sends < call.policy.attempts
        if call.policy.transactional:
            return (yield from transact(call, packed, self._body))
        asked_at = time.monotonic()
        how = {"may_resend": may_resend, "is_first_look": not self._has_looked}
        start = yield from call.store.write(lambda tx: starting.start(tx, call, packed, **how))
        self._has_looked = True
        # An outage can hold back the commit's reply until someone else has settled the effect.
        late = start.found is Found.SEND and time.monotonic() - asked_at > call.store.database.lease
        if late and not (yield from call.store.read(lambda tx: starting.stands(tx, start.row))):
            return (yield from self._start())
        return start, None

    def _send(self, start: Start) -> Flow[Sent]:
        call, row = self._call, start.row
        args = call.args if row.attempt == 1 else self._stored_args(row)
        before = row.call if row.attempt == 1 else call.pack()
        with telemetry.within(span_of(call, row)) as span:
            sent = yield from send(call, start, self._body, args)
            span.set_attribute("outlive.state", str(sent.row.state))
            if (failure := sent.failure) is not None:
                telemetry.mark_failed(span, failure)
        self._has_given_way = sent.handed_over
        if not sent.passes:
            self._call = call.restored(before)
        return sent

    def _stored_args(self, row: Row) -> dict[str, Any]:
        """The first call's arguments, in this call's types wherever the two must be equal."""
        call = self._call
        stored = states.args_of(call.store, row)
        free = set() if call.approved else set(call.policy.may_differ)
        kept = {name: value for name, value in call.args.items() if name not in free}
        kept = call.as_before(kept, stored)
        return kept | {name: value for name, value in stored.items() if name in free}

    def _after_error(self, sent: Sent) -> Flow[None]:
        call, row = self._call, sent.row
        self._sends += 1
        self._cause = sent.error
        if row.state == EffectState.FAILED:
            self._fail(row)
        resends = self._sends < call.policy.attempts and call.policy.idempotent_for is not None
        if row.state == EffectState.UNKNOWN and resends:
            yield from flow.sleep(call.policy.pause_after(self._sends))

    def _fail(self, row: Row) -> NoReturn:
        effect = states.view(self._call.store, row)
        raise EffectFailed(telling.describe(effect), effect) from self._cause

    def _refuse(self, start: Start) -> NoReturn:
        call = self._call
        if start.found is Found.TOOL_IN_DOUBT:
            raise telling.unknown(call.store, start.row, "This call was not sent. ")
        if start.found is Found.BEING_UNDONE:
            raise InProgress(
                f"This call was not sent: an earlier {call.name} with its intent is being undone. "
                "Call again later."
            )
        if start.found is Found.UNTRACEABLE and call.attempt is not None:
            why = (
                f"{call.name} was not sent: a run of the earlier path may have sent it, and has "
                "been removed or is in another shard or ledger. If you know that it has not, give "
                "the effect an intent."
            )
            call.attempt.stop(UsageError(why))
        if start.found is Found.PARTLY_DONE:
            raise ResultUnavailable(
                f"This call was not sent: an earlier {call.name} with its intent was done in part, "
                "and the record of which part was removed. Finish it under another intent.",
                states.view(call.store, start.row),
            )
        if start.found is Found.SPENT_BY_AN_UNDO:
            raise IntentConflict(
                f"This call was not sent: {call.intent} was spent to undo an earlier effect with "
                "the same intent as this one. Put the key of the effect to undo in its intent."
            )
        if start.found is Found.OTHER_USER:
            raise IntentConflict("Conflict: this call was not sent. The action is another user's.")
        if call.intent is None and call.attempt is not None:
            call.attempt.diverged(
                f"{call.name} stands where {start.row.name} was called with other arguments"
            )
        if call.attempt is not None and self._was_sent_by_an_earlier_attempt(call.attempt):
            call.attempt.diverged(f"it calls {call.name} with other arguments than before")
        raise telling.conflict(call, start.row)

    def _was_sent_by_an_earlier_attempt(self, attempt: Attempt) -> bool:
        mark = attempt.trail.marks.get(self._call.key or "")
        return (
            mark is not None and mark.sent and not mark.excused and mark.first[0] < attempt.number
        )

    def _replay(self, row: Row) -> Flow[Any]:
        call = self._call
        if row.result is None:
            if row.call is None and self._had_its_result and call.attempt is not None:
                call.attempt.diverged(f"it needs the result of {call.name}, which has been removed")
            effect = states.view(call.store, row)
            why = effect.error or "It was removed."
            raise ResultUnavailable(
                f"{call.name} was done and must not be repeated, but has no result. {why}", effect
            )
        stored = call.store.unpack(row.result)
        if not isinstance(stored, dict) or "value" not in stored:
            raise unreadable(f"Effect {row.key.hex()}", "result")
        if "changes" in stored:
            context.watch(call.injected).reapply(stored["changes"])
        return (yield from results.typed(call.store, call.attempt, row, stored, call.returns))

    def _wait_out(self, start: Start) -> Flow[None]:
        """Return once it is worth looking at the effect again; otherwise park or raise."""
        call, row = self._call, start.row
        with contextlib.suppress(DatabaseError):
            if (yield from late_outcomes.deliver(call.store.database, row.key, row.attempt)):
                return
        match row.state:
            case EffectState.STARTED:
                yield from self._await_owner(row)
            case EffectState.UNKNOWN:
                yield from self._settle(start)
            case EffectState.RETRYABLE:
                if call.attempt and row.due_at - start.now > _SHORT_PAUSE:
                    call.attempt.pause(RunReason.TIMER, row.due_at)
                yield from flow.sleep(row.due_at - start.now)
            case EffectState.WAITING:
                yield from self._await_event(start)
            case _:
                self._fail(row)

    def _await_owner(self, row: Row) -> Flow[None]:
        call, pause = self._call, 0.01

        def changed(tx: Tx) -> bool:
            now = tx.get(effects, key=row.key)
            return (
                now is None or now.owner is None or leases.owner_gone(tx, call.store.database, now)
            )

        while (yield from flow.can_wait()) and time.monotonic() < self._patient_until:
            yield from flow.sleep(pause)
            if self.abandoned or (yield from call.store.read(changed)):
                return
            pause = min(pause * 2, 0.25)
        if call.intent is None:
            # It is this run's own call, from an earlier attempt. A model would only try again.
            return (yield from self._park(row, RunReason.TIMER, row.due_at))
        raise InProgress(
            f"{call.name} is being carried out by another caller, so this call was not sent. "
            "Call again later for its result.",
            states.view(call.store, row),
        )

    def _await_event(self, start: Start) -> Flow[None]:
        call, row = self._call, start.row
        if call.attempt is None:
            effect = states.view(call.store, row)
            raise EffectWaiting(f"{call.name} was not done yet: it waits for {row.event}.", effect)
        wait = yield from call.attempt.ask.flow(
            f"effect {row.key.hex()} {row.attempt}",
            WaitKind.EVENT,
            tool=call.name,
            event=row.event,
            after_signal=row.signal_floor,
            timeout=row.due_at - start.now,
        )
        if wait.status is WaitStatus.OPEN:
            call.attempt.park([wait])

    def _settle(self, start: Start) -> Flow[None]:
        call, row = self._call, start.row
        may_ask = reconciling.may_judge(
            call.policy, row, call.attempt.key if call.attempt else None
        )
        if may_ask and row.attempt not in self._asked_about:
            after = yield from reconciling.reconcile(call.store, call.policy, row, start.now)
            if after.state != EffectState.UNKNOWN or after.attempt != row.attempt:
                return
            early_by = row.began_at + (call.policy.span("settle_after") or 0) - start.now
            if 0 < early_by <= _SHORT_PAUSE and (yield from flow.can_wait()):
                return (yield from flow.sleep(early_by))
            self._asked_about.add(row.attempt)
        if call.attempt is None or call.attempt.report_unknown:
            raise telling.unknown(call.store, row) from self._cause
        resend_at = None
        if starting.key_is_enforced(call, row, start.now):
            resend_at = start.now + max(call.policy.pause_after(row.attempt), 1)
        yield from self._park(row, RunReason.UNKNOWN, resend_at)

    def _park(self, seen: Row, reason: RunReason, until: float | None) -> Flow[None]:
        """Park the run until the effect moves on. Returns if it already has."""
        call = self._call
        assert call.attempt is not None

        def block(tx: Tx) -> bool:
            row = tx.get(effects, key=seen.key, lock=True)
            unmoved = row is not None and (row.state, row.attempt) == (seen.state, seen.attempt)
            if unmoved:
                starting.link(tx, call, row, blocked=True)
            return unmoved

        if (yield from call.store.write(block)):
            call.attempt.pause(reason, until)
