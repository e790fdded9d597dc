"""One thing that a run records: a step, a tool call, a model's reply, an effect's refusal."""

import asyncio
import dataclasses
import time
from collections.abc import Callable
from typing import Any, Generic, TypeVar

from outlive import values
from outlive.base import flow
from outlive.base.flow import Flow, operation
from outlive.base.names import digest
from outlive.db import Tx
from outlive.errors import UnreadableValue, UnstorableValue
from outlive.kernel import frameworks, send_gate
from outlive.kernel.attempt import Attempt, Recorded
from outlive.kernel.marks import ERRORS, told_of
from outlive.kernel.places import Place, at, place_id
from outlive.kernel.trail import Spot
from outlive.runs import failures, journal
from outlive.runs.model import Halt, StepKind
from outlive.streams.voice import Said
from outlive.usage.model import ModelUsage

T = TypeVar("T")

_CANCELLED_AFTER = "cancelled after"


class Codec(Generic[T]):
    """A framework's value as a stored one, and back. By default it comes back as it was."""

    def dump(self, value: T) -> Any:
        return values.capture(value)

    def load(self, stored: Any) -> T:
        """Also makes again whatever changes the work had made beside its result."""
        return values.restore(stored)  # type: ignore[no-any-return]

    def stands(self, value: T) -> bool:
        """False for a result that is not recorded, so that the work is done again."""
        return True


class Entry:
    """`perform` is the whole of it. Work that is no single call uses `recall` and `keep`.

    Args:
        attempt: The current one.
        spot: Where its record is.
        kind: Of its result in the journal.
        name: What the journal calls it.
        request: If the record has one too, the two must be equal.
        inside: The name of its body's place, if that is not its key.
    """

    def __init__(
        self,
        attempt: Attempt,
        spot: Spot,
        kind: StepKind,
        name: str,
        *,
        request: Any = None,
        inside: str | None = None,
    ) -> None:
        self.attempt, self.spot, self.key = attempt, spot, spot.key
        self._kind, self._name, self._request = kind, name, request
        self._inside = inside or spot.key
        self.replaces = False
        """What is recorded here gives way to the next write, as an error that is tried again."""
        self.says: Callable[[Any], Said | None] = lambda _: None
        """For `perform`: what its result says to readers."""
        self.is_abandoned: Callable[[], bool] = lambda: False
        """For work in a task of its own, which its caller's cancellation does not reach."""

    @operation
    def recall(self) -> Flow[Recorded | None]:
        """The recorded result, once it is its turn. None if the work is to be done.

        A recorded error is raised, unless it is to be tried again.
        """
        attempt, spot, trail = self.attempt, self.spot, self.attempt.trail
        found = attempt.recorded(self.key, request=self._request)
        if found is not None and found.kind in ERRORS and not (yield from self._stands(found)):
            trail.doubt_errors(place_id(self._inside))
            found, self.replaces = None, True
        if found is not None:
            trail.skip(self._inside)
        mark = trail.marks.get(self.key)
        trail.meet(self.key, answered=found is not None or bool(mark and mark.result))
        is_untraced = mark is None and (
            attempt.has_record(self.key) or self.key in trail.record.untraced_calls
        )
        if found is None and not is_untraced:
            send_gate.check_order(attempt, spot, self._inside)
        if found is None:
            if mark is None and not (is_untraced or trail.under(place_id(self._inside))):
                trail.went_on(spot.place)
            return None
        if mark is not None and mark.queued:
            yield from send_gate.in_turn(attempt, spot)
        if found.kind in ERRORS:
            raise self._raised(failures.thaw(found.value))
        is_raced = self._kind is StepKind.STEP and not spot.sequential
        # It can go last only once the record is met, or it would follow what rests on it.
        if is_raced and mark and mark.excused and trail.next_up(mark.trace.scope) is None:
            yield from send_gate.in_line(attempt, spot, self._rejoin())
        return found

    def _rejoin(self) -> Flow[None]:
        """The path had left this result behind, and has come to it after all. So it gets a turn."""
        attempt, trail = self.attempt, self.attempt.trail
        trail.carry_excuses(self.key)
        trace = trail.trace(self.spot)._replace(anywhere=trail.marks[self.key].trace.anywhere)

        def write(tx: Tx) -> None:
            attempt.check(tx)
            journal.retrace(tx, attempt.key, digest(self.key), trace.pack())

        try:
            yield from attempt.store.write_for(attempt, write)
        except BaseException as error:
            trail.take_back(trace)
            if attempt.halted or not isinstance(error, asyncio.CancelledError):
                raise
            send_gate.put_off_cancellation()
        else:
            trail.add(self.spot, trace)

    def _stands(self, error: Recorded) -> Flow[bool]:
        attempt, mark = self.attempt, self.attempt.trail.marks.get(self.key)
        if digest(self.key) in attempt.trail.record.settled_errors:
            return True
        # Asking twice in one attempt is how a framework retries.
        doubtful = error.detail in (journal.FATAL, journal.DOUBTFUL) or self.key in attempt.raised
        seconds, seen = error.value.get(_CANCELLED_AFTER), mark.trace.order if mark else (0, 0)
        inner = attempt.trail.under(place_id(self._inside))
        if (doubtful or seconds is None) and mark and any(one.trace.order > seen for one in inner):
            return False  # its next try has begun
        if doubtful or (seconds is None and mark is not None and mark.doubtful):
            attempt.trail.meet(self.key)
            is_fatal = error.detail == journal.FATAL
            was_handled = not (is_fatal or self.key in attempt.raised)
            how = {"is_fatal": is_fatal, "was_handled": was_handled}
            with attempt.trail.doubting(place_id(self._inside)):
                if not (yield from send_gate.rests_on(attempt, self.spot, seen, **how)):
                    return False
        if seconds is None:
            return True
        attempt.trail.cover(self._inside)
        attempt.trail.meet(self.key)
        try:
            yield from send_gate.await_cancellation(attempt, seconds, self.is_abandoned)
        except asyncio.CancelledError as again:
            self._raised(again)
            raise
        return False

    def _raised(self, error: BaseException) -> BaseException:
        self.spot.raised()
        self.attempt.raised[self.key] = error, self.spot, self.attempt.trail.now()
        return error

    @operation
    def keep(
        self,
        stored: Any,
        *,
        usage: ModelUsage | None = None,
        also: Callable[[Tx], Any] | None = None,
        temporary: bool = False,
        said: Said | None = None,
    ) -> Flow[Any]:
        """Commit the result. `also` runs in that transaction, and what it returns is returned.

        A `temporary` one is removed once the run can no longer be continued.
        """
        about = {"usage": usage, "also": also, "detail": journal.TEMPORARY if temporary else None}
        done = yield from self._write(stored, self._kind, said=said, **about)
        self.attempt.raised.pop(self.key, None)
        return done

    @operation
    def keep_error(self, error: Exception) -> Flow[None]:
        """Commit an error before any code sees it, since what the run does next may rest on it."""
        attempt = self.attempt
        # A body that failed short of its own record has not shown what it would do.
        is_short = attempt.trail.owes(place_id(self._inside))
        if not (attempt.halts.is_over or is_short or frameworks.is_pause(error)):
            self._raised(error)  # first, so that a sibling's failure meanwhile has it tried again
            yield from self._write(failures.freeze(error), StepKind.ERROR)

    def recall_error(self) -> Flow[None]:
        """For work that records its errors alone: raise the one that stands, if there is one."""
        if self.attempt.has_record(self.key):
            yield from self.recall.flow()
            yield from self.forget_error()

    def keep_cancellation(self, error: asyncio.CancelledError, began: float) -> Flow[None]:
        """Commit that the work, begun at this `time.monotonic()`, was cancelled."""
        halts = self.attempt.halts
        if halts.any and not halts.is_over:
            # It may be the halt's doing, so it is not recorded, and then no code may act on it.
            raise halts.halt(self.spot.place) from error
        if not halts.is_over:
            frozen = failures.freeze(TimeoutError("It was cancelled."))
            frozen[_CANCELLED_AFTER] = round(time.monotonic() - began, 3)
            yield from self._write(frozen, StepKind.ERROR, detail=journal.CANCELLED)
            self._raised(error)

    def _tells_of(self, child: bytes) -> None:
        """Before its outcome is kept: that says how this child has ended."""
        self.spot = dataclasses.replace(self.spot, anywhere=told_of(child))

    def forget_error(self) -> Flow[None]:
        """For work that is tried again, and whose result is stored elsewhere."""
        self.attempt.trail.carry_excuses(self.key)
        yield from self.attempt.forget(self.key)
        self.attempt.raised.pop(self.key, None)
        self.replaces = False
        if (mark := self.attempt.trail.marks.get(self.key)) is not None:
            mark.error = mark.doubtful = False

    def _write(self, value: Any, kind: StepKind, **about: Any) -> Flow[Any]:
        if self.replaces:
            self.attempt.trail.carry_excuses(self.key)
        attempt, trace = self.attempt, self.attempt.trail.trace(self.spot)
        about.update(kind=kind, name=self._name, request=self._request, replaces=self.replaces)
        try:
            done = yield from attempt.record.flow(self.key, value, trace=trace, **about)
        except BaseException:  # a cancelled write may be committed, but is then replaced
            attempt.trail.take_back(trace)
            raise
        mark = attempt.trail.add(self.spot, trace)
        mark.error, mark.doubtful = kind is StepKind.ERROR, about.get("detail") == journal.CANCELLED
        mark.idle, mark.soft = kind is StepKind.PLAN, kind is StepKind.NOTE
        mark.result = not (mark.error or mark.idle) or (mark.result and mark.sent)
        self.replaces = mark.error
        return done

    @operation
    def perform(
        self,
        work: Callable[[], Any],
        codec: Codec[Any],
        *,
        place: Place | None = None,
        errors: bool = True,
        cancellations: bool = False,
        beside_pauses: bool = False,
    ) -> Flow[Any]:
        """The recorded outcome, or else that of `work`, once it is committed.

        Args:
            work: Sync or async. From async code a sync one gets a thread.
            codec: For its result.
            place: Of its body, if that is not `spot.inside()`.
            errors: Record an exception too.
            cancellations: Record that it was cancelled, as by a timeout.
            beside_pauses: Start although a sibling has paused, so that all questions show at once.
        """
        with self.attempt.children.working():
            if (found := (yield from self.recall.flow())) is not None:
                return self.load(codec, found)
            return (yield from self._do(work, codec, place, errors, cancellations, beside_pauses))

    def _do(
        self,
        work: Callable[[], Any],
        codec: Codec[Any],
        place: Place | None,
        errors: bool,
        cancellations: bool,
        beside_pauses: bool,
    ) -> Flow[Any]:
        attempt = self.attempt
        inner, began = place or self.spot.inside(self._inside), time.monotonic()
        attempt.trail.enter(inner)
        attempt.proceed(beside_pauses=beside_pauses or attempt.trail.owes(inner.id))
        try:
            with at(inner):
                value = yield from flow.call(work)
        except Halt:
            attempt.halts.halt(inner)
            raise
        except asyncio.CancelledError as error:
            if cancellations:
                yield from self.keep_cancellation(error, began)
            raise
        except Exception as error:
            if inner.halted:
                raise attempt.halts.halt(inner) from error
            if errors:
                yield from self._hand_over(self.keep_error.flow(error))
            raise
        yield from send_gate.settle(attempt, inner, self.spot.label)
        if not codec.stands(value):
            return value
        try:
            commit = self.keep.flow(codec.dump(value), said=self.says(value))
            yield from commit if self._kind is StepKind.NOTE else self._hand_over(commit)
        except UnstorableValue as error:
            if errors:
                yield from self.keep_error.flow(error)
            raise
        except asyncio.CancelledError as error:
            if cancellations:  # its caller never gets the result, which may have been committed
                self.replaces = True
                yield from self.keep_cancellation(error, began)
            raise
        return value

    def _hand_over(self, commit: Flow[Any]) -> Flow[None]:
        def in_turn() -> Flow[None]:
            yield from commit
            yield from send_gate.in_turn(self.attempt, self.spot)

        # Code races steps. A framework waits for all the calls of a reply.
        is_step = self._kind is StepKind.STEP
        return send_gate.in_line(self.attempt, self.spot, in_turn()) if is_step else in_turn()

    def load(self, codec: Codec[T], found: Recorded) -> T:
        """A value comes back as it was, or the run stops."""
        try:
            return codec.load(found.value)
        except UnreadableValue as error:
            self.attempt.stop(error)
