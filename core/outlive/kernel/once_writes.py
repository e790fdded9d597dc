"""A run's write that sets other work going, such as a signal. See `db/once.py`.

A run knows its own by a note. One that another run may come to, or that goes to another ledger,
leaves a receipt beside it too.
"""

import dataclasses
import functools
from typing import Any, NamedTuple, Self, TypeVar, cast

from outlive import values
from outlive.base.flow import Flow
from outlive.base.names import digest
from outlive.db import Store, Tx
from outlive.db.once import Once, OnceOp, Token
from outlive.errors import UsageError
from outlive.kernel import send_gate
from outlive.kernel.attempt import Attempt, current_attempt
from outlive.kernel.earlier_sends import Likeness, likeness_of
from outlive.kernel.effects import moved_sends
from outlive.kernel.effects.current import is_in_a_shared_body, lasting_key, open_body
from outlive.kernel.marks import Mark
from outlive.kernel.places import Place
from outlive.kernel.trail import Spot
from outlive.runs import journal
from outlive.runs.model import StepKind
from outlive.runs.tables import receipts
from outlive.values import freshness

T = TypeVar("T")


class _Asked(NamedTuple):
    name: str
    about: str
    likeness: Likeness
    """As it is, and without the present time."""
    hint: str | None

    @classmethod
    def of(cls, once: Once) -> Self:
        about, content = (
            values.canonical(freshness.without_defaults(part, []))
            for part in (once.about, once.content)
        )
        hint = None if once.content is None else digest(once.name, content).hex()[:16]
        forms = about, freshness.without_the_time(about)
        likeness = Likeness.of(*(digest(once.name, form, content) for form in forms))
        return cls(once.name, about, likeness, hint)


def write(store: Store, once: Once, op: OnceOp[T]) -> Flow[T]:
    """Outside any place, a repeat cannot be told from a replay."""
    attempt, body = current_attempt(), open_body()
    if attempt is not None and (place := attempt.locate()) is not None:
        return (yield from _in_a_run(store, once, op, attempt, place))
    if attempt is not None or body is None:
        return (yield from store.write(lambda tx: op(tx, None)))
    asked = _Asked.of(once)
    token = Token(body.lasting_key("once", asked.name, asked.about))
    slot = body.lasting_key("alike", asked.hint) if asked.hint else None
    yield from body.begin_to_send()
    return (yield from store.write(lambda tx: _with_receipt(tx, store, op, token, asked, slot)))


def _in_a_run(store: Store, once: Once, op: OnceOp[T], attempt: Attempt, place: Place) -> Flow[T]:
    """A replay need not come to it."""
    trail, asked, name = attempt.trail, _Asked.of(once), once.name
    spot = trail.at(place, place.key("once", name, asked.about), name)
    spot = dataclasses.replace(spot, anywhere=asked.likeness.pack(), hint=asked.hint)
    slot = lasting_key(attempt, place.key("alike", asked.hint)) if asked.hint else None
    unmet = _unmet(attempt, spot)
    key = attempt.earlier_sends.take(spot, asked.likeness) or spot.key
    if not attempt.has_record(key):
        key = (yield from _varied(attempt, spot, asked.likeness, unmet)) or key
    unmet.pop(key, None)
    if (found := attempt.recorded(key)) is not None:
        trail.skipped.add(spot.key)  # so it is still on the path
        return cast(T, found.value)
    if once.is_held:
        yield from send_gate.hold(attempt, spot)
    if moved_sends.may_have_moved(attempt, place):
        yield from send_gate.note_what_is_kept(attempt)
        moved = functools.partial(_moved, attempt, place, asked)
        if theirs := (yield from attempt.store.read(moved)):
            return cast(T, theirs[0])
    if (body := open_body()) is not None:
        yield from body.begin_to_send()
    trace = trail.trace(spot, excuses=False)
    token = Token(lasting_key(attempt, spot.key), attempt.key)
    is_near = store.can_join(attempt.store)
    needs_receipt = is_in_a_shared_body() or not is_near
    # Where the run has notes of such writes, those have said that this one is new.
    is_judged = bool(needs_receipt and asked.hint and trail.hinted(place, asked.hint))

    def make(tx: Tx) -> T:
        if needs_receipt:
            return _with_receipt(tx, store, op, token, asked, slot, is_judged=is_judged)
        return op(tx, token)

    def note(tx: Tx, result: T) -> T:
        attempt._note(tx, spot.key, name, result, trace)
        if (run := once.leads_to(result)) is not None:
            about: dict[str, Any] = {"detail": run.hex(), "request": digest(spot.key)}
            attempt.tenure.note(tx, StepKind.NOTE, journal.CHILD, **about)
        return result

    def both(tx: Tx) -> T:
        attempt.check(tx)
        return note(tx, make(tx))

    if is_near:
        result = yield from store.write_for(attempt, both)
    else:
        result = yield from store.write(make)
        yield from attempt.store.write_for(attempt, lambda tx: note(tx, result))
    trail.add(spot, trace).once = True
    return result


def _unmet(attempt: Attempt, spot: Spot) -> dict[str, Mark]:
    """By key, the writes with its hint that earlier executions of its place made."""
    place, hint = spot.place, spot.hint
    if hint is None:
        return {}
    if hint not in place.unmet:
        place.unmet.setdefault(hint, {m.trace.key: m for m in attempt.trail.hinted(place, hint)})
    return place.unmet[hint]


def _varied(
    attempt: Attempt, spot: Spot, asked: Likeness, unmet: dict[str, Mark]
) -> Flow[str | None]:
    """The key of the write that this one is, though it holds something else than before."""
    for key, mark in tuple(unmet.items()):
        if mark.excused or ((theirs := likeness_of(mark)) and asked.fits(theirs)):
            return key
    if (yield from send_gate.stays_unmet(attempt, spot.place, unmet)):
        attempt.diverged(f"it came to a {spot.label} with another name, id or time than before")
    return None


def _with_receipt(
    tx: Tx,
    store: Store,
    op: OnceOp[T],
    token: Token,
    asked: _Asked,
    slot: bytes | None,
    *,
    is_judged: bool = False,
) -> T:
    """`slot` finds the receipt by the write's position among those with its hint."""
    tx.lock(token.key)
    found, likeness = tx.get(receipts, key=token.key), asked.likeness.requests[-1]
    if found is None and slot is not None and not is_judged:
        found = tx.get(receipts, key=slot)
        if found is not None and found.likeness != likeness:
            raise UsageError(
                f"This {asked.name} was not made, since it may be a repeat: an earlier try made "
                "one that differs only in its name, id or time. Derive those from the arguments."
            )
    result = op(tx, token._replace(earlier=None if found is None else found.number))
    if found is None:
        number = int(result) if isinstance(result, int) else 0
        for key in filter(None, (token.key, slot)):
            tx.insert(
                receipts, "ignore", key=key, tenant=store.tenant, number=number, likeness=likeness
            )
    return result


def _moved(attempt: Attempt, place: Place, asked: _Asked, tx: Tx) -> tuple[Any] | None:
    note = moved_sends.written_by_another_run(tx, attempt, place, asked.name, asked.likeness)
    return None if note is None else (attempt.store.unpack(note.value),)
