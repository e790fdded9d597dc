"""The guard around one call: how it stands to another guard, and to its run's record."""

import asyncio
import contextlib
import time
from collections.abc import Awaitable, Callable, Mapping
from typing import Any

from outlive.base import background, flow
from outlive.base.flow import Flow
from outlive.db import Store, Tx
from outlive.effects.errors import (
    EffectFailed,
)
from outlive.effects.inner import Kind
from outlive.effects.policy import DEFAULT_POLICY, EffectPolicy
from outlive.effects.tables import calls, effects, trail
from outlive.errors import UsageError
from outlive.kernel import send_gate
from outlive.kernel.attempt import Attempt
from outlive.kernel.effects import merged_guards
from outlive.kernel.effects.call import TOOK_OVER, Call
from outlive.kernel.effects.current import Sending, open_body
from outlive.kernel.effects.inner_sends import Asking, InnerSend
from outlive.kernel.effects.pursuit import Pursuit
from outlive.kernel.effects.sending import Body
from outlive.kernel.entries import Entry
from outlive.kernel.frameworks import called_from
from outlive.kernel.trail import Spot
from outlive.runs import failures
from outlive.runs.model import Halt, StepKind


def guard(
    store: Store,
    policy: EffectPolicy,
    name: str,
    arguments: Mapping[str, Any],
    body: Body,
    injected: Mapping[str, Any] | None = None,
) -> Any:
    """Call `body(arguments to send)` under `policy`, or answer from the record."""
    return flow.run(_Guard(Call.of(store, policy, name, arguments, injected or {}), body).run())


async def aguard(
    store: Store,
    policy: EffectPolicy,
    name: str,
    arguments: Mapping[str, Any],
    body: Callable[[dict[str, Any]], Awaitable[Any]],
    injected: Mapping[str, Any] | None = None,
) -> Any:
    """`guard` for an async body, which is not interrupted when the caller is cancelled."""
    guarded = _Guard(Call.of(store, policy, name, arguments, injected or {}), body)
    token = called_from.set(asyncio.current_task())
    task, began = background.spawn(flow.arun(guarded.run())), time.monotonic()
    called_from.reset(token)
    try:
        return await background.outcome(task)
    except asyncio.CancelledError as error:
        if guarded.is_answering:
            guarded.hurry()
            result = await background.outcome(task)
            send_gate.put_off_cancellation()
            return result
        guarded.abandoned = True
        await flow.arun(guarded.keep_cancellation(error, began))
        raise
    except (Halt, Exception) as error:
        guarded.note(error)
        raise
    finally:
        guarded.abandoned = True


class _Guard(Pursuit):
    def __init__(self, call: Call, body: Body) -> None:
        self._outer = open_body()
        self._takes_over = self._redundant = False
        if self._outer is not None and not self._outer.ended:
            call = call.in_line_of(self._outer.call.origin)
            self._relate_to(self._outer, call)
        if self._takes_over and self._outer is not None:
            call = call.placed(self._outer.call.place)
        elif not self._redundant:
            call = call.placed()
        around = self._outer and (self._outer.outer if self._takes_over else self._outer)
        self._inner: InnerSend | None = None
        if around is not None and not self._redundant:
            about = Kind.EFFECT, call.name, call.name, call.likeness(), call.intent_key
            gives_way = call.policy is DEFAULT_POLICY
            asking = Asking(*about, is_named=bool(call.intent), gives_way=gives_way)
            self._inner = around.inner.find(call.key, asking)
            call = call.but(in_body=self._inner.for_an_effect())
        super().__init__(call, body)
        self._entry: Entry | None = None
        if call.attempt is not None and call.spot is not None:
            request = ["effect", call.name]
            self._entry = Entry(
                call.attempt, call.spot, StepKind.EFFECT, call.name, request=request
            )
            self._entry.is_abandoned = lambda: self.abandoned
        self._is_hurried = False

    def _relate_to(self, outer: Sending, inner: Call) -> None:
        """Two guards around one call count as one: the one that says more."""
        same_intent = inner.shares_intent_with(outer.call)
        if outer.call.name != inner.name and not same_intent:
            return
        if outer.call.policy is DEFAULT_POLICY and not outer.row.doubt:
            self._takes_over = True
        elif inner.approval and not outer.call.approved:
            raise UsageError(f"{inner.name} has two guards. Ask for approval on the outer one.")
        else:
            # A function that is an effect itself has called another, which only shares its name.
            is_a_namesake = outer.call.place and outer.is_a_function
            self._redundant = same_intent or (inner.intent is None and not is_a_namesake)

    def run(self) -> Flow[Any]:
        attempt = self._call.attempt
        with attempt.children.working() if attempt else contextlib.nullcontext():
            result = yield from self._result()
        if isinstance(result, failures.Raised):
            raise failures.thaw(result.error)
        return result

    def _result(self) -> Flow[Any]:
        call, attempt = self._call, self._call.attempt
        if self._redundant:
            assert self._outer is not None
            return (yield from merged_guards.run(call, self._body, self._outer))
        if self._takes_over and self._outer is not None:
            yield from _withdraw(self._outer)
        if self._inner is not None:
            yield from self._inner.note()
        if attempt is None:
            self._call = yield from call.with_origin()
        if attempt is None or (entry := self._entry) is None:
            return (yield from self.pursue())
        spot, trail = entry.spot, attempt.trail
        with attempt.halts.effect_in_flight():
            yield from entry.recall.flow()
            mark = trail.marks.get(spot.key)
            self._is_done = was_done = mark is not None and mark.result
            if mark is not None and was_done:
                self._had_its_result = not (mark.error or mark.excused)
                trail.skip(spot.key)
            elif not self._may_give_way(attempt, spot):
                yield from send_gate.hold(attempt, spot, lambda: self.abandoned)
        try:
            with attempt.halts.effect_in_flight():
                result = yield from self._pursue_on_record(attempt, spot, entry)
            self._is_done = True
            if not was_done or (mark is not None and mark.queued):
                yield from send_gate.in_turn(
                    attempt, spot, lambda: self._is_hurried or self.abandoned
                )
        finally:
            trail.passed(spot.key)
        return result

    @property
    def is_answering(self) -> bool:
        """Whether the effect is done, so that its caller waits only for the result's turn."""
        return self._is_done and self._entry is not None and not self._entry.attempt.halted

    def hurry(self) -> None:
        self._is_hurried = True

    def keep_cancellation(self, error: asyncio.CancelledError, began: float) -> Flow[None]:
        """The effect goes on, but its caller does not hear of it, and must not on replay."""
        if (entry := self._entry) is not None and not entry.attempt.has_record(entry.key):
            entry.spot.raised()
            entry.attempt.given_up.add(entry.key)
            yield from entry.keep_cancellation(error, began)

    def note(self, error: BaseException) -> None:
        """In the caller's own task, since the guard ran in another."""
        call = self._call
        if call.attempt is not None and isinstance(error, Halt):
            call.attempt.halts.halt(call.place)
        elif call.spot is not None:
            call.spot.raised()

    def _may_give_way(self, attempt: Attempt, spot: Spot) -> bool:
        """Whether what its place owes is the guard inside it, which only its body can come to."""
        if self._call.policy is not DEFAULT_POLICY or not attempt.trail.owes(spot.place.id):
            return False
        owed = attempt.trail.owed(spot.place.id)
        return any((mark.label, mark.trace.hint) == (spot.label, TOOK_OVER) for mark in owed)

    def _pursue_on_record(self, attempt: Attempt, spot: Spot, entry: Entry) -> Flow[Any]:
        if entry.replaces and not self.abandoned:
            # Before the send, or a replay could be given the error of an effect that has happened.
            yield from entry.forget_error()
        try:
            result = yield from self.pursue()
        except Exception as error:
            # What the run does next rests on this answer, so a replay must get the same one.
            attempt.trail.cover(spot.key)
            if isinstance(error, EffectFailed) and (mark := attempt.trail.marks.get(spot.key)):
                mark.sent, mark.refused = False, True
            if not (self._has_given_way or self.abandoned):
                yield from send_gate.in_line(attempt, spot, entry.keep_error.flow(error))
            raise
        attempt.trail.cover(spot.key)
        return result


def _withdraw(outer: Sending) -> Flow[None]:
    """Remove the row of a guard that only knew that the tool might be an effect."""

    def withdraw(tx: Tx) -> None:
        tx.delete(effects, key=outer.row.key)
        tx.delete(trail, effect=outer.row.key)
        tx.delete(calls, effect=outer.row.key)

    yield from outer.call.store.write(withdraw)
    outer.handed_over = True
    if outer.call.attempt is not None and outer.call.key is not None:
        outer.call.attempt.trail.marks[outer.call.key].sent = False
