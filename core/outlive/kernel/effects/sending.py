"""Running an effect's body once, and recording what it reported."""

import contextvars
import dataclasses
import itertools
import time
import traceback
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple, TypeAlias

from sqlalchemy.exc import DBAPIError

from outlive.base import flow, scopes, telemetry
from outlive.base.flow import Flow
from outlive.db import Row, Tx, leases
from outlive.db.lent_connection import lend
from outlive.effects import states
from outlive.effects.errors import WaitFor
from outlive.effects.model import EffectState
from outlive.effects.tables import effects
from outlive.errors import DatabaseError, DatabaseUnavailable, UsageError
from outlive.kernel import context, frameworks, send_gate
from outlive.kernel.effects import late_outcomes, outcomes, starting
from outlive.kernel.effects.call import Call
from outlive.kernel.effects.current import Sending, sending
from outlive.kernel.effects.outcomes import Outcome
from outlive.kernel.halts import inside_effect
from outlive.kernel.places import at
from outlive.runs import failures

Body: TypeAlias = Callable[[dict[str, Any]], Any]
"""Does the work, given the arguments to send."""


class Sent(NamedTuple):
    row: Row
    value: Any = None
    error: BaseException | None = None
    passes: bool = False
    """The value or the error goes to the caller as it is."""
    handed_over: bool = False

    @property
    def failure(self) -> BaseException | None:
        """Its error, unless that only asks for a pause, or is the inner guard's to report."""
        if self.error is None or self.handed_over or isinstance(self.error, WaitFor):
            return None
        return None if frameworks.is_pause(self.error) else self.error


def span_of(call: Call, started: Row) -> Any:
    return telemetry.effect_span(call.name, started.attempt, call.caller.thread)


@scopes.scope
def _inside(now: Sending) -> Iterator[None]:
    call = now.call
    place = call.place and call.place.within(call.key or call.intent_key.hex(), anchored=True)
    if place is not None and call.attempt and now.noted and (era := now.inner.era):
        call.attempt.trail.pass_over(place)
        place = place.within(f"{place.name} {era}", anchored=True)
    if place is not None:
        place.is_a_body = True
    tokens = sending.set(now), inside_effect.set(True)
    try:
        with at(place):
            yield
    finally:
        now.ended, now.is_done = True, now.connection is not None
        sending.reset(tokens[0])
        inside_effect.reset(tokens[1])


def send(call: Call, start: starting.Start, body: Body, args: dict[str, Any]) -> Flow[Sent]:
    """Run the body of an effect that this call has started."""
    row = start.row
    heartbeat = leases.heartbeat(call.store.database)
    lease = heartbeat.hold(leases.Lease(effects, row.key, row.attempt, row.tenant))
    now, value, failure = Sending(call, row, noted=start.noted), None, None
    try:
        watch = context.watch(call.injected)
        try:
            with _inside(now):
                value = yield from flow.call(lambda: body(args), inline=True)
        except GeneratorExit:
            raise
        except BaseException as error:
            if isinstance(error, Exception) and frameworks.is_outcome(error):
                value = failures.Raised(failures.freeze(error))
            else:
                failure = error
        if now.handed_over:
            return Sent(row, value, failure, passes=True, handed_over=True)
        # A tool that returns only to ask has not acted. One that pauses afterwards has.
        is_pause = watch.paused() if failure is None else frameworks.is_pause(failure)
        if is_pause and not now.may_have_acted:
            outcome = outcomes.PAUSED
        elif is_pause and failure is None:
            failure = UsageError(f"{call.name} asked after it had acted. Ask before you act.")
            outcome = outcomes.of_error(call, failure, has_acted=True)
        elif failure is None:
            outcome = outcomes.of_result(call, value, watch.changes())
        else:
            outcome = outcomes.of_error(call, failure, has_acted=now.may_have_acted)
            if not _came_through_the_kernel(failure):
                outcome = dataclasses.replace(outcome, inner=frozenset(now.inner.met))
        now.is_done = outcome.state is EffectState.COMPLETED
        commit = _record(call, row, outcome)
        if call.attempt and call.spot and outcome.state is EffectState.COMPLETED:
            commit = send_gate.in_line(call.attempt, call.spot, commit)
        row = yield from commit
    finally:
        heartbeat.drop(lease)
    interrupted = failure is not None and not isinstance(failure, Exception)
    passes = outcome is outcomes.PAUSED or outcome.result is not None or interrupted
    return Sent(row, value, failure, passes)


def _came_through_the_kernel(error: BaseException) -> bool:
    """Then it is a child's or an inner transaction's, and says nothing of the other sends."""
    frames = traceback.walk_tb(error.__traceback__)
    modules = (frame.f_globals.get("__name__", "") for frame, _ in frames)
    in_the_body = itertools.dropwhile(lambda name: name.startswith(("outlive", "asyncio")), modules)
    return any(name.startswith("outlive.kernel") for name in in_the_body)


def _record(call: Call, started: Row, outcome: Outcome) -> Flow[Row]:
    database, trace = call.store.database, outcomes.trace_of(call)
    deadline, is_owed = time.monotonic() + database.timeout, False

    def record(tx: Tx) -> Row:
        return outcomes.record(tx, call, started, outcome, trace)

    try:
        while True:
            try:
                row, is_owed = (yield from call.store.write_at_once(record)), False
                return row
            except DatabaseError as error:
                is_owed = True
                if isinstance(error, DatabaseUnavailable) and time.monotonic() < deadline:
                    yield from flow.sleep(0.2)
                    continue
                if call.attempt is not None:
                    call.attempt.lose(error)
                raise type(error)(
                    f"{call.name} was sent, but its outcome could not be stored. This process goes "
                    "on trying, and until then it may show as unknown. It must not be retried. "
                    f"{error}"
                ) from error
    finally:
        if is_owed:  # also when the caller is cancelled or interrupted during the outage
            late_outcomes.keep(database, started, record)


class _BodyRaised(Exception):
    """Carries a body's error past the database layer, which would take it for its own."""


def transact(call: Call, packed: bytes, body: Body) -> Flow[tuple[starting.Start, Sent | None]]:
    """Start, run and complete a transactional effect in one transaction, or leave no trace."""
    variables, span = contextvars.copy_context(), None

    def run_body(tx: Tx, row: Row) -> Any:
        nonlocal span
        span = span or span_of(call, row)  # one, however often the transaction is tried
        with (
            lend(tx, call.store.database.location.naming) as connection,
            telemetry.current(span),
            _inside(Sending(call, row, connection)),
        ):
            return body(call.args)

    def all_at_once(tx: Tx) -> tuple[starting.Start, Sent | None]:
        start = starting.start(tx, call, packed, may_resend=False)
        if start.found is not starting.Found.SEND:
            return start, None
        tx.sqlalchemy()  # sends what was held back: a failure of that is not the body's
        try:
            value = variables.run(run_body, tx, start.row)
        except Exception as error:
            if isinstance(error, DBAPIError) and error.connection_invalidated:
                raise
            raise _BodyRaised from error
        done = Outcome(
            EffectState.COMPLETED, "returned", states.pack_result(call.store, call.name, value)
        )
        row = outcomes.record(tx, call, start.row, done, outcomes.trace_of(call))
        return start, Sent(row, value, passes=True)

    failure: BaseException | None = None
    try:
        return (yield from call.store.write(all_at_once))
    except _BodyRaised as carrier:
        failure = carrier.__cause__
    except BaseException as error:
        failure = error
        raise
    finally:
        if span is not None:
            state = EffectState.COMPLETED if failure is None else EffectState.FAILED
            span.set_attribute("outlive.state", str(state))
            if failure is not None:
                telemetry.mark_failed(span, failure)
            span.end()
    assert failure is not None
    raise failure
