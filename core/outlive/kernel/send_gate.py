"""P8: a continued run takes the path that it took before, or stops before it sends anything new.

Concurrent work comes to its record in any order, so being early is no divergence. Whoever is early
waits: an outcome until those that were seen before it, and a new send until nothing is owed.
"""

import asyncio
import contextlib
import functools
import time
from collections import deque
from collections.abc import Callable
from typing import TypeVar

from outlive.base import flow
from outlive.base.flow import Flow
from outlive.kernel import trail as trails
from outlive.kernel.attempt import Attempt
from outlive.kernel.halts import Aside, Doubt, Rivalry, inside_effect
from outlive.kernel.marks import Mark, Order
from outlive.kernel.places import Place, place_id, strand
from outlive.kernel.trail import Spot, patience_for
from outlive.runs import journal
from outlive.runs.model import Halt, StepKind

T = TypeVar("T")

_POLL = 0.1
_TICKS = 16
"""Turns of the event loop in which one outcome gets through tasks and futures to its waiter."""


def _until(
    attempt: Attempt,
    topic: str,
    awaited: Callable[[], Mark | None],
    is_moot: Callable[[], bool] = lambda: False,
) -> Flow[Mark | None]:
    """Wait until `awaited` gives None. If the replay stands still instead, return what it gives."""
    trail, moves, still, pause = attempt.trail, -1, 0.0, _POLL / 2
    while (mark := awaited()) is not None:
        if moves != trail.moves:
            # While the replay gets on, a thousand waiters must not keep the loop from it.
            moves, still, pause = trail.moves, 0.0, min(2 * pause, 16 * _POLL)
        if still >= patience_for(mark) or attempt.halts.is_over or is_moot():
            trail.stalled(still)
            return mark
        if not (yield from flow.can_wait()):
            return mark
        yield from trail.bells.wait(topic, lambda: awaited() is None, pause)
        still += pause  # and not the clock's time, in which a blocked loop gave nobody a chance
    return None


def _owed_in(
    attempt: Attempt, id: str, counts: Callable[[Mark], bool] = lambda _: True
) -> Callable[[], Mark | None]:
    trail, found = attempt.trail, None

    def awaited() -> Mark | None:
        nonlocal found
        if found is None or not found.owed:
            owed = trail.owed(id) if trail.owes(id) else ()
            found = next(filter(counts, owed), None)
        return found

    return awaited


def _ahead_of(attempt: Attempt, spot: Spot) -> Callable[[], Mark | None]:
    """All of the record, unless this very call was approved or begun: then what came before it."""
    own, body = attempt.trail.marks.get(spot.key), place_id(spot.key)
    is_own = own and own.pins and not own.excused and own.trace.request == spot.request
    on_path = own if is_own else None

    def counts(mark: Mark) -> bool:
        return body not in mark.trace.path and (on_path is None or mark.first < on_path.first)

    return _owed_in(attempt, _owing(attempt, spot.place), counts)


def check_order(attempt: Attempt, spot: Spot, inside: str | None = None) -> None:
    """A job's own task does one thing at a time, so there nobody is merely early."""
    if spot.sequential and (skipped := attempt.trail.skipped_by(spot.key, inside)):
        attempt.diverged(_instead(spot, skipped))


def _instead(spot: Spot, left: Mark) -> str:
    if spot.label == left.label:
        return f"it came to {spot.label} with other arguments than before"
    return f"it came to {spot.label} where it had come to {left.label}"


def may_borrow(attempt: Attempt, place: Place, request: bytes, hint: str | None) -> Flow[bool]:
    """Whether a record of this request with another hint is this step's own, and no sibling's.

    If it is, the step holds something that varies, such as the time, and nobody comes for it.
    """
    attempt.trail.enter(place)
    if hint is None or not attempt.trail.has_expected:
        return False
    rivalry, halts = Rivalry(place, request, hint), attempt.halts
    if attempt.has_record(_varies(place)):
        return True
    if attempt.has_record(_cleared(rivalry)):
        return False
    rival = functools.partial(attempt.trail.rival, *rivalry)
    with contextlib.suppress(asyncio.CancelledError):  # a timeout that this wait has let expire
        if (yield from _until(attempt, place.id, rival, lambda: bool(halts.pauses))) is None:
            return False
    raise _step_aside(attempt, rivalry)


def in_turn(
    attempt: Attempt, spot: Spot, is_hurried: Callable[[], bool] = lambda: False
) -> Flow[None]:
    """Wait until code has seen all that it saw before this outcome. A new outcome comes last.

    So a race has the winner that it had, also if that was a timer. After a pause the others may
    have been stopped on their way, so then it halts too rather than go first.
    """
    trail, halts, scope = attempt.trail, attempt.halts, spot.place.scope
    if not trail.has_expected:
        return
    own = trail.marks.get(spot.key)
    own = own if own is not None and own.queued else None
    scope = own.trace.scope if own else scope

    def earlier() -> Mark | None:
        first = trail.next_up(scope)
        if first is None or first is own or (own and not own.queued) or is_hurried():
            return None
        return None if spot.sequential and first.trace.sequential else first

    def is_moot() -> bool:
        """The steps ahead of it may be a heartbeat's, which would take as long as they did."""
        first, waited = trail.next_up(scope), time.monotonic() - began
        if waited > 10 * trails.PATIENCE and own and first is not None and not first.pins:
            ahead = (mark for mark in trail.owed(scope) if mark.trace.order < own.trace.order)
            trail.excuse(mark for mark in ahead if not (mark.pins or mark.trace.sequential))
        return bool(halts.pauses) and waited > _POLL

    try:
        if earlier() is not None and (yield from flow.can_wait()):
            began, verdicts = time.monotonic(), trail.verdicts
            while (yield from _until(attempt, spot.key if own else scope, earlier, is_moot)):
                if halts.pauses or halts.is_over:
                    raise halts.halt(spot.place)
                if trail.doubts == verdicts:
                    trail.give_up_order(scope)
                    break
                verdicts = trail.verdicts  # what it waits for may follow an error in doubt
        if trail.served.get(scope) not in (None, strand()) and (yield from flow.can_wait()):
            for _ in range(_TICKS):
                yield from flow.sleep(0)
            if own is None:
                trail.served.pop(scope, None)
    except asyncio.CancelledError:
        if attempt.halted:
            raise
        put_off_cancellation()
    finally:
        trail.passed(spot.key)


def in_line(attempt: Attempt, spot: Spot, commit: Flow[T]) -> Flow[T]:
    """Commit a new outcome, and hand it over as a replay will: alone, and in its order.

    Otherwise two that end at once would both win their race, and on replay only one. `commit` has
    to take its trace before it waits for anything.
    """
    if spot.sequential or not (yield from flow.can_wait()):
        return (yield from commit)
    trail, scope, ticket = attempt.trail, spot.place.scope, object()
    line = trail.lines.setdefault(scope, deque())
    line.append(ticket)
    try:
        done = yield from commit
        try:
            # One that does not move may be on a loop that is blocked until this thread ends.
            first = None
            while first is not (first := line[0]) and first is not ticket:
                yield from trail.bells.wait(ticket, lambda: line[0] is ticket, trails.PATIENCE)
            for _ in range(_TICKS if trail.handed.get(scope) not in (None, strand()) else 0):
                yield from flow.sleep(0)
        except asyncio.CancelledError:
            if attempt.halted:
                raise
            put_off_cancellation()
        trail.handed[scope] = strand()
        return done
    finally:
        trail.leave(line, ticket)


def put_off_cancellation() -> None:
    """The outcome is at hand, and only the wait for its turn has let a timeout expire.

    So the code gets it. A task that then goes on to wait for something else is cancelled there.
    """
    task = asyncio.current_task()
    assert task is not None

    def cancel_again() -> None:
        if task.cancelling():  # a timeout that has been left takes its request back
            task.uncancel()
            task.cancel()

    task.get_loop().call_soon(cancel_again)


def hold(
    attempt: Attempt, spot: Spot, is_abandoned: Callable[[], bool] = lambda: False
) -> Flow[None]:
    """Return once something new may be sent from here, which is when its scope owes nothing."""
    yield from note_what_is_kept(attempt)
    halts, scope = attempt.halts, _owing(attempt, spot.place)
    if not attempt.trail.owes(scope) or attempt.has_record(_cleared(spot)):
        return
    owed = _ahead_of(attempt, spot)
    left = yield from _until(attempt, scope, owed, lambda: is_abandoned() or bool(halts.pauses))
    if left is None or is_abandoned():
        return
    raise _step_aside(attempt, spot)


def stays_unmet(
    attempt: Attempt, place: Place, marks: dict[str, Mark], counts: Callable[[Mark], bool]
) -> Flow[bool]:
    """For marks that are not owed. Whoever comes to one takes it out of `marks`."""
    halts = attempt.halts

    def awaited() -> Mark | None:
        return next(filter(counts, marks.copy().values()), None)

    left = yield from _until(attempt, place.id, awaited, lambda: bool(halts.pauses))
    if left is not None and (halts.pauses or halts.is_over):
        raise halts.halt(place)
    return left is not None


def note_what_is_kept(attempt: Attempt) -> Flow[None]:
    """On an allowed path: for `moved_sends.py`, which may have to judge in another process."""
    for key in attempt.earlier_sends.on_the_path():
        name = f"kept {attempt.trail.record.allowed} {key}"
        yield from attempt.record.flow(
            name, None, kind=StepKind.NOTE, name=journal.KEPT, detail=key
        )


def _step_aside(attempt: Attempt, who: Aside) -> Halt:
    """It may itself be what the others wait for: it holds their lock, or blocks their loop."""
    halts = attempt.halts
    if not (halts.is_over or halts.pauses):
        halts.aside.append(who)
    return halts.halt(who.place)


def _owing(attempt: Attempt, place: Place) -> str:
    """Its scope, unless a change of code has put the place in another than its marks name."""
    return place.scope if attempt.trail.owes(place.scope) else place.id


def judge_aside(attempt: Attempt) -> Flow[None]:
    """After sends have stepped aside: clear them for the next attempt, or fail as diverged.

    If the record is met now, this one attempt has come both to them and to it, so they are no
    alternative to anything in it.
    """
    for who in attempt.halts.aside:  # others may join it meanwhile
        note = _cleared(who)
        if isinstance(who, Rivalry):
            rival = functools.partial(attempt.trail.rival, *who)
            varies = attempt.has_record(_varies(who.place))
            if varies or (yield from _until(attempt, who.place.id, rival)):
                note = _varies(who.place)
        elif isinstance(who, Doubt):
            if (yield from _until(attempt, who.place.path[0], who.unmet)):
                note = _stands(who)
        else:
            scope = _owing(attempt, who.place)
            if (left := (yield from _until(attempt, scope, _ahead_of(attempt, who)))) is not None:
                if not all(isinstance(one, Spot) for one in attempt.halts.aside):
                    continue  # that step may yet come to it
                if not attempt.halts.is_over:
                    attempt.halts.fault = attempt.divergence(_instead(who, left))
                return
        if attempt.halts.is_over:
            return
        yield from attempt.record.flow(note, None, kind=StepKind.NOTE, name="cleared")


def _cleared(who: Aside) -> str:
    if isinstance(who, Rivalry):
        return f"cleared {who.place.id} {who.request.hex()} {who.hint}"
    return f"cleared {who.name if isinstance(who, Doubt) else who.request or who.key}"


def _stands(doubt: Doubt) -> str:
    return f"stands {doubt.name}"


def _varies(place: Place) -> str:
    return f"hints vary in {place.id}"


def settle(attempt: Attempt, place: Place, label: str) -> Flow[None]:
    """Before the result of a place counts: it did not halt, and it has met its record."""
    trail, halts = attempt.trail, attempt.halts
    trail.enter(place)
    left = None
    if trail.owes(place.id) and not (place.halted or inside_effect.get()):
        owed = _owed_in(attempt, place.id)
        left = next((mark for mark in trail.owed(place.id) if mark.trace.sequential), None)
        left = left or (yield from _until(attempt, place.id, owed, lambda: place.halted))
    if place.halted or halts.lost or (left and halts.is_over):
        raise halts.halt(place)
    if left is not None:
        attempt.diverged(f"{label} ended without coming to {left.label}")
    for note in attempt.earlier_sends.to_note(place):
        yield from attempt.record.flow(note, None, kind=StepKind.NOTE, name="left behind")


def rests_on(
    attempt: Attempt, spot: Spot, seen: Order, *, is_fatal: bool = False, was_handled: bool = False
) -> Flow[bool]:
    """Whether the run has acted on an error, so that trying again could pay by both ways.

    What it did after the error may as well have been a sibling's work. If so, the replay comes to
    that without the error. If it only stands still, one that `is_fatal` steps aside to make sure,
    since a wrong verdict would fail the run for good.
    """
    trail, place = attempt.trail, spot.place
    around = place.path[0] if (yield from flow.can_wait()) else place.scope
    after = [m for m in trail.under(around) if m.trace.order > seen and m.trace.key != spot.key]
    # A signal after an error that failed the run may only have told of it, as a person can judge.
    heeds_signals = was_handled or attempt.row.failures > 0
    acts = (mark for mark in after if mark.pins or (mark.once and heeds_signals))
    if any(spot.key in mark.trace.follows for mark in acts):
        return True
    later = [mark for mark in after if mark.owed]
    if spot.sequential and any(m.trace.sequential and (m.pins or m.result) for m in later):
        return True
    # What another tool call has only asked cannot be paid twice. If it is gone, that has diverged.
    own = [each.id for each in place.and_outers() if each.call_id][-1:] or place.path[:1]
    pins = [
        mark
        for mark in later
        if mark.pins and (mark.wait is None or mark.sent or own[0] in mark.trace.path)
    ]
    doubt = Doubt(place, f"{spot.key} {seen}", pins)
    if pins and attempt.has_record(_stands(doubt)):
        attempt.halts.standing[spot.key] = pins[0]
        return True
    if not attempt.has_record(_cleared(doubt)) and (
        yield from _until(attempt, around, doubt.unmet)
    ):
        if is_fatal:
            raise _step_aside(attempt, doubt)
        return True
    steps = (mark for mark in later if mark.owed and not mark.pins)
    trail.excuse(mark for mark in steps if place.scope in mark.trace.path)
    return False


def await_cancellation(
    attempt: Attempt, seconds: float, is_abandoned: Callable[[], bool]
) -> Flow[None]:
    """Stand in for work that was cancelled after `seconds`. Returns if that does not recur."""
    left = patience = 2 * seconds + trails.PATIENCE
    while left > 0 and not attempt.halted and (yield from flow.can_wait()):
        yield from flow.sleep(_POLL)
        if is_abandoned():
            raise asyncio.CancelledError
        left -= _POLL
    attempt.trail.stalled(patience - left)
