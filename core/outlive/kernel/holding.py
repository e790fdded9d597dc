"""P8: a continued run takes the path that it took before, or stops before it sends anything new.

Concurrent work comes to its record in any order, so being early is no divergence. Whoever is early
waits: an outcome until those that were seen before it, and a new send until nothing is owed.
"""

import functools
from collections.abc import Callable

from outlive.base import flow
from outlive.base.flow import Flow
from outlive.kernel import trail as trails
from outlive.kernel.attempt import Attempt
from outlive.kernel.halts import inside_effect
from outlive.kernel.marks import Mark, Order
from outlive.kernel.places import Place, strand
from outlive.kernel.trail import Spot, patience_for
from outlive.runs.model import StepKind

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
    trail, moves, still = attempt.trail, -1, 0.0
    while (mark := awaited()) is not None:
        if moves != trail.moves:
            moves, still = trail.moves, 0.0
        if still >= patience_for(mark) or attempt.halts.is_over or is_moot():
            return mark
        if not (yield from flow.can_wait()):
            return mark
        yield from trail.bells.wait(topic, lambda: awaited() is None, _POLL)
        still += _POLL  # and not the clock's time, in which a blocked loop gave nobody a chance
    return None


def _owed_in(attempt: Attempt, id: str) -> Callable[[], Mark | None]:
    trail, found = attempt.trail, None

    def awaited() -> Mark | None:
        nonlocal found
        if found is None or not found.owed:
            found = next(trail.owed(id), None) if trail.owes(id) else None
        return found

    return awaited


def check_order(attempt: Attempt, spot: Spot, inside: str | None = None) -> None:
    """A job's own task does one thing at a time, so there nobody is merely early."""
    if (skipped := attempt.trail.skipped_by(spot, inside)) is not None:
        attempt.diverged(f"it came to {spot.label} where it had come to {skipped.label}")


def yield_to_rival(attempt: Attempt, place: Place, request: bytes, hint: str | None) -> Flow[None]:
    """A record of this request with another hint is a sibling's, or this step's own.

    In the second case the step holds something that varies, such as the time, and nobody comes.
    """
    if hint is not None and place.trusts_hints:
        rival = functools.partial(attempt.trail.rival, place, request, hint)
        if (yield from _until(attempt, place.id, rival)) and (yield from flow.can_wait()):
            place.trusts_hints = False


def in_turn(attempt: Attempt, spot: Spot) -> Flow[None]:
    """Wait until code has seen all that it saw before this outcome. A new outcome comes last.

    So a race has the winner that it had, also if that was a timer.
    """
    trail, scope = attempt.trail, spot.place.scope
    if not trail.has_expected:
        return
    own = trail.marks.get(spot.key)
    own = own if own is not None and own.queued else None
    scope = own.trace.scope if own else scope

    def earlier() -> Mark | None:
        first = trail.next_up(scope)
        return None if first is own or (own and not own.queued) else first

    try:
        if earlier() is not None and (yield from flow.can_wait()):
            topic, halts = spot.key if own else scope, attempt.halts
            if (yield from _until(attempt, topic, earlier, lambda: bool(halts.pauses))):
                trail.give_up_order(scope)
        if trail.served.get(scope) not in (None, strand()) and (yield from flow.can_wait()):
            for _ in range(_TICKS):
                yield from flow.sleep(0)
            if own is None:
                trail.served.pop(scope, None)
    finally:
        trail.passed(spot.key)


def hold(
    attempt: Attempt, spot: Spot, is_abandoned: Callable[[], bool] = lambda: False
) -> Flow[None]:
    """Return once something new may be sent from here, which is when its scope owes nothing."""
    halts, scope = attempt.halts, _owing(attempt, spot.place)
    if not attempt.trail.owes(scope) or attempt.has_record(_cleared(spot)):
        return
    owed = _owed_in(attempt, scope)
    left = yield from _until(attempt, scope, owed, lambda: is_abandoned() or bool(halts.pauses))
    if left is None or is_abandoned():
        return
    # It may itself be what the others wait for: it holds their lock, or blocks their event loop.
    if not (halts.is_over or halts.pauses):
        halts.aside.append(spot)
    raise halts.halt(spot.place)


def _owing(attempt: Attempt, place: Place) -> str:
    """Its scope, unless a change of code has put the place in another than its marks name."""
    return place.scope if attempt.trail.owes(place.scope) else place.id


def judge_aside(attempt: Attempt) -> Flow[None]:
    """After sends have stepped aside: clear them for the next attempt, or fail as diverged.

    If the record is met now, this one attempt has come both to them and to it, so they are no
    alternative to anything in it.
    """
    for spot in list(attempt.halts.aside):
        scope = _owing(attempt, spot.place)
        if (left := (yield from _until(attempt, scope, _owed_in(attempt, scope)))) is not None:
            if not attempt.halts.is_over:
                what = f"it came to {spot.label}, and not to {left.label}"
                attempt.halts.fault = attempt.divergence(what)
            return
        yield from attempt.record.flow(_cleared(spot), None, kind=StepKind.NOTE, name="cleared")


def _cleared(spot: Spot) -> str:
    return f"cleared {spot.request or spot.key}"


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


def rests_on(attempt: Attempt, spot: Spot, seen: Order) -> Flow[bool]:
    """Whether the run has acted on an error, so that trying again could pay by both ways.

    What it did after the error may as well have been a sibling's work. If so, the replay comes to
    that without the error.
    """
    trail, place = attempt.trail, spot.place
    around = place.path[0] if (yield from flow.can_wait()) else place.scope
    later = [mark for mark in trail.owed(around) if mark.first > seen] if trail.owes(around) else []
    if spot.sequential and any(m.trace.sequential and (m.pins or m.result) for m in later):
        return True
    pins = [mark for mark in later if mark.pins]
    if any(spot.key in mark.trace.follows for mark in pins):
        return True
    if (yield from _until(attempt, around, lambda: next((m for m in pins if m.owed), None))):
        return True
    trail.excuse(mark for mark in later if mark.owed and mark.trace.scope == place.scope)
    return False


def await_cancellation(attempt: Attempt, seconds: float) -> Flow[None]:
    """Stand in for a step that was cancelled after `seconds`. Returns if that does not recur."""
    left = 2 * seconds + trails.PATIENCE
    while left > 0 and not attempt.halted and (yield from flow.can_wait()):
        yield from flow.sleep(_POLL)
        left -= _POLL
