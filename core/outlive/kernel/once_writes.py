"""A run's write that sets other work going, such as a signal. See `db/once.py`.

A run knows its own by a note. One that another run may come to, or that goes to another ledger,
leaves a row of `made_once` beside it too.
"""

import dataclasses
import functools
import sys
from typing import Any, NamedTuple, Self, TypeVar, cast

from outlive import values
from outlive.base.flow import Flow
from outlive.base.names import digest, new_id
from outlive.db import Row, Store, Tx
from outlive.db.once import Once, OnceOp, Token, write_plainly
from outlive.effects.inner import Kind
from outlive.errors import DatabaseError, OutliveError, UsageError, WriteInDoubt
from outlive.kernel import occasions, send_gate
from outlive.kernel.attempt import Attempt, current_attempt
from outlive.kernel.earlier_sends import Likeness, likeness_of
from outlive.kernel.effects import moved_sends
from outlive.kernel.effects.current import open_body
from outlive.kernel.effects.inner_sends import Asking
from outlive.kernel.entries import Entry
from outlive.kernel.marks import ERRORS, Mark, Tag
from outlive.kernel.places import Place
from outlive.kernel.trail import Spot
from outlive.runs import journal
from outlive.runs.model import StepKind
from outlive.runs.tables import made_once
from outlive.values import freshness

T = TypeVar("T")

_BEGUN = "begun"
"""As a note's detail: the write goes to another ledger, and may or may not have been made."""
_TAKEN_BACK = (
    "An earlier try has made this {} and deleted it, and it may have come due in between. So it is "
    "not made again. Make it last, when nothing can fail any more."
)


class _Asked(NamedTuple):
    name: str
    about: str
    likeness: Likeness
    """As it is, and without the present time. Its `wording` is that of its content."""
    hint: str | None

    @classmethod
    def of(cls, once: Once) -> Self:
        about, content = (
            values.canonical(freshness.without_defaults(part, []))
            for part in (once.about, once.content)
        )
        forms = (freshness.without_the_time(about), freshness.without_the_time(content))
        requests = digest(once.name, about, content), digest(once.name, *forms)
        loose = digest(freshness.without_ids_and_times(once.content or once.about))
        hint = None if once.group is None else digest(once.name, *once.group).hex()[:16]
        return cls(once.name, about, Likeness.of(*requests, wording=loose), hint)

    def token_in_a_body(self, once: Once, key: str | None, own: bytes) -> Flow[bytes | None]:
        if (body := open_body()) is None:
            return None
        about = Kind.WRITE, f"A {self.name}", self.hint or self.name, self.likeness, own
        asking = Asking(*about, is_named=not (self.hint or once.binds), binds=once.binds)
        send, back = body.inner.find(key, asking), once.taken_back_by
        if send.earlier is not None and back is not None:
            theirs = _Asked.of(back).likeness.pack()
            if any(note.likeness == theirs for note in body.inner.since(send.earlier.note.at)):
                raise UsageError(_TAKEN_BACK.format(self.name))
        yield from send.note()
        return send.target


def write(store: Store, once: Once, op: OnceOp[T]) -> Flow[T]:
    if (attempt := current_attempt()) is not None:
        place = attempt.locate() or attempt.unplaced
        return (yield from _in_a_run(store, once, op, attempt, place))
    if open_body() and (
        key := (yield from _Asked.of(once).token_in_a_body(once, None, digest(new_id())))
    ):
        return (yield from store.write(lambda tx: _unless_made(tx, store, op, Token(key))))
    return (yield from write_plainly(store, once, op))


def _in_a_run(store: Store, once: Once, op: OnceOp[T], attempt: Attempt, place: Place) -> Flow[T]:
    trail, asked, name = attempt.trail, _Asked.of(once), once.name
    spot = trail.at(place, place.key("once", name, asked.about), name)
    handled = None if sys.exception() is place.handling else sys.exception()
    # What tells of an error need not come again, since the next try may succeed.
    tells_of_an_error = handled is not None and not once.is_held
    is_its_own_answer = once.possible_since is not None and not once.is_held
    sets_others_going = name in journal.WRITES and not is_its_own_answer
    if handled is not None and sets_others_going:
        attempt.signalled_errors.append(handled)
    is_claimed = once.may_vary and not tells_of_an_error
    binds = (once.binds or is_claimed) and place is not attempt.unplaced
    anywhere = asked.likeness.pack()
    spot = dataclasses.replace(
        spot, request=anywhere if binds else None, hint=asked.hint, anywhere=anywhere
    )
    if once.may_vary and not once.is_held and place is not attempt.unplaced:
        # A step or a task that comes back with other arguments has another place to write from.
        tags = [] if _is_in_a_step(place) else [Tag.MAY_POLL]
        tags += [Tag.OF_AN_ERROR] if tells_of_an_error else []
        tags += [Tag.IN_A_BODY] if open_body() else []
        spot = dataclasses.replace(spot, tags=tuple(tags))
    for each in place.and_outers():
        each.met_run = True
    unmet = _unmet(attempt, spot)
    key = attempt.earlier_sends.take(spot, asked.likeness) or spot.key
    if not attempt.has_record(key) and once.possible_since is not None:
        yield from _check_sequel(attempt, spot, once.possible_since, unmet)
    elif not attempt.has_record(key):
        key = (yield from _varied(attempt, spot, asked.likeness, unmet)) or key
    unmet.pop(key, None)
    if not attempt.has_record(key) and once.may_vary:
        yield from _check_it_has_not_moved(attempt, spot, asked.likeness)
    if sets_others_going and not attempt.has_record(key) and occasions.answers_a_halt(attempt):
        raise attempt.halts.halt(place)
    if place is attempt.unplaced and once.may_vary:
        yield from occasions.check_it_is_no_repeat(attempt, f"a {name}", key)
    trail.meet(key)
    if once.taken_back_by is not None and _was_taken_back(attempt, place, key, once.taken_back_by):
        raise UsageError(_TAKEN_BACK.format(name))
    entry = Entry(attempt, dataclasses.replace(spot, key=key), StepKind.STEP, name)
    if (found := attempt.recorded(key)) is not None and found.kind in ERRORS:
        yield from entry.recall_error()
    if (found := attempt.recorded(key)) is not None:
        trail.skipped.add(spot.key)  # so it is still on the path
    try:
        if found is None:
            return (yield from _make(store, once, op, attempt, entry.spot, asked))
        if found.detail == _BEGUN:
            return (yield from _finish_apart(store, once, op, attempt, key, found.value))
    except OutliveError as error:
        if isinstance(error, DatabaseError if found else WriteInDoubt):
            attempt.lose(error)  # it may have been made, so the run must not do without it
        yield from _keep_refusal(entry, error)
        raise
    return cast(T, found.value)


def _keep_refusal(entry: Entry, error: OutliveError) -> Flow[None]:
    """The run may act on it. An outage of the run's own database has ended the attempt instead."""
    noted = entry.attempt.recorded(entry.key)
    if noted is None or noted.detail == _BEGUN:
        entry.replaces = noted is not None
        yield from entry.keep_error.flow(error)
        if (mark := entry.attempt.trail.marks.get(entry.key)) is not None and mark.error:
            mark.once = False


def _is_in_a_step(place: Place) -> bool:
    """Or in a task. What lies around its tool call does not count: a recorded reply leads there."""
    tool = next((one for one in place.and_outers() if one.own_call), None)
    return len(place.claims) > len(tool.claims if tool else ())


def _make(
    store: Store, once: Once, op: OnceOp[T], attempt: Attempt, spot: Spot, asked: _Asked
) -> Flow[T]:
    if spot.request or once.is_held or Tag.OF_AN_ERROR in spot.tags:
        yield from send_gate.hold(attempt, spot)
    trace = attempt.trail.trace(spot, excuses=False)

    def note(tx: Tx, value: Any, detail: str | None = None) -> None:
        if detail is not None:  # a write of its own has checked that already
            attempt.check(tx)
        attempt._note(tx, spot.key, once.name, value, trace, detail)
        tx.once_committed.append(lambda: setattr(attempt.trail.add(spot, trace), "once", True))

    may_have_moved = moved_sends.may_have_moved(attempt, spot.place)
    if may_have_moved:
        yield from send_gate.note_what_is_kept(attempt)

    def take(tx: Tx) -> Row | None:
        theirs = moved_sends.written_by_another_run(tx, attempt, spot, asked.likeness)
        if theirs is not None:
            note(tx, attempt.store.unpack(theirs.value), moved_sends.source_of(theirs))
        return theirs

    # A body's note, or one for another ledger, is committed before the write can look.
    looks_first = may_have_moved and (open_body() or not store.can_join(attempt.store))
    if looks_first and (theirs := (yield from attempt.store.write_for(attempt, take))):
        return cast(T, attempt.store.unpack(theirs.value))
    own = digest(attempt.key.hex(), spot.key)
    shared = yield from asked.token_in_a_body(once, spot.key, own)
    token = Token(shared or own, attempt.key)
    if not store.can_join(attempt.store):  # the note comes first, so that no replay misses it
        yield from attempt.store.write_for(attempt, lambda tx: note(tx, token.key, _BEGUN))
        return (yield from _finish_apart(store, once, op, attempt, spot.key, token.key))

    def both(tx: Tx) -> T:
        attempt.check(tx)
        if may_have_moved and (theirs := take(tx)):  # both sides may be at work
            return cast(T, attempt.store.unpack(theirs.value))
        result = _unless_made(tx, store, op, token) if shared else op(tx, token)
        note(tx, result)
        if (run := once.leads_to(result)) is not None:
            about: dict[str, Any] = {"detail": run.hex(), "request": digest(spot.key)}
            attempt.tenure.note(tx, StepKind.NOTE, journal.CHILD, **about)
        return result

    return (yield from store.write_for(attempt, both))


def _finish_apart(
    store: Store, once: Once, op: OnceOp[T], attempt: Attempt, key: str, token: bytes
) -> Flow[T]:
    make = functools.partial(_unless_made, store=store, op=op, token=Token(token))
    result = yield from store.write(make)

    def note(tx: Tx) -> None:
        attempt.check(tx)
        journal.forget(tx, attempt.key, digest(key))
        attempt._note(tx, key, once.name, result, attempt.trail.marks[key].trace)

    yield from attempt.store.write_for(attempt, note)
    return result


def _unless_made(tx: Tx, store: Store, op: OnceOp[T], token: Token) -> T:
    tx.lock(token.key)
    if (found := tx.get(made_once, key=token.key)) is not None:
        return op(tx, token._replace(earlier=found.number))
    result = op(tx, token)
    number = int(result) if isinstance(result, int) else 0
    tx.insert(made_once, key=token.key, tenant=store.tenant, number=number)
    return result


def _was_taken_back(attempt: Attempt, place: Place, key: str, back: Once) -> bool:
    """By a try that has failed. A replay would come to that write too, but a new try may not."""
    trail, body = attempt.trail, open_body()
    tries = [*place.retries, *([place.id] if body and body.row.attempt > 1 else [])]
    own, theirs = trail.marks.get(key), _Asked.of(back).likeness.pack()
    later = (m for id in tries for m in tuple(trail.under(id)) if own and m.first > own.first)
    return any(mark.trace.anywhere == theirs for mark in later)


def _unmet(attempt: Attempt, spot: Spot) -> dict[str, Mark]:
    """By key, the writes of its group that earlier executions of its place made."""
    place, hint, trail = spot.place, spot.hint, attempt.trail
    if hint is None:
        return {}
    if hint not in place.unmet:
        place.unmet.setdefault(hint, {mark.trace.key: mark for mark in trail.hinted(place, hint)})
    return place.unmet[hint]


def _check_it_has_not_moved(attempt: Attempt, spot: Spot, asked: Likeness) -> Flow[None]:
    """Into a step, from where a replay need not come to it, as a deploy may move it."""

    def is_equal(mark: Mark) -> bool:
        theirs = likeness_of(mark)
        return mark.first[0] > attempt.trail.record.allowed and bool(theirs and asked.fits(theirs))

    for outer in list(spot.place.and_outers())[1:]:
        unmet = _unmet(attempt, dataclasses.replace(spot, place=outer))
        if (yield from send_gate.stays_unmet(attempt, outer, unmet, is_equal)):
            attempt.diverged(f"it came to a {spot.label} that it had sent from another place")


def _check_sequel(attempt: Attempt, spot: Spot, since: float, unmet: dict[str, Mark]) -> Flow[None]:
    def has_led_to_it(mark: Mark) -> bool:
        at = attempt._recorded_at(mark.trace.key)
        return at is not None and at <= since and mark.first[0] > attempt.trail.record.allowed

    if spot.place is not attempt.unplaced and (
        yield from send_gate.stays_unmet(attempt, spot.place, unmet, has_led_to_it)
    ):
        attempt.diverged(f"it came to the {spot.label} after the one that it came to before")


def _varied(
    attempt: Attempt, spot: Spot, asked: Likeness, unmet: dict[str, Mark]
) -> Flow[str | None]:
    """The key of the write that this one is, though it holds something else than before."""
    allowed = attempt.trail.record.allowed
    for key, mark in tuple(unmet.items()):
        theirs, is_left = likeness_of(mark), mark.first[0] <= allowed
        if theirs and (asked.fits(theirs) or (is_left and asked.wording == theirs.wording)):
            return key

    def is_a_rival(mark: Mark) -> bool:
        """Code that has read its plan may have skipped it, unless only ids tell the two apart."""
        is_alike = (theirs := likeness_of(mark)) is not None and theirs.wording == asked.wording
        return mark.first[0] > allowed and (is_alike or mark.first > attempt.trail.planned_until)

    if spot.place is attempt.unplaced:  # where a continued run need not start from the top
        return None
    if (yield from send_gate.stays_unmet(attempt, spot.place, unmet, is_a_rival)):
        attempt.diverged(f"it came to a {spot.label} that is not the one that it came to before")
    return None
