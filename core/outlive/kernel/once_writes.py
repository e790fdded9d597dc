"""A run's write that sets other work going, such as a signal. See `db/once.py`."""

import dataclasses
import functools
from typing import Any, TypeVar, cast

from outlive import values
from outlive.base.flow import Flow
from outlive.base.names import digest
from outlive.db import Store, Tx
from outlive.db.once import Once, OnceOp
from outlive.kernel import send_gate
from outlive.kernel.attempt import Attempt, current_attempt
from outlive.kernel.children import lasting_key
from outlive.kernel.earlier_sends import Likeness
from outlive.kernel.effects import moved_sends
from outlive.kernel.effects.current import sending
from outlive.kernel.trail import Spot
from outlive.runs.model import StepKind
from outlive.values import freshness

T = TypeVar("T")


def write(store: Store, once: Once, op: OnceOp[T]) -> Flow[T]:
    """A replay need not come to it. Outside any place, a repeat cannot be told from a replay."""
    attempt, now, name = current_attempt(), sending.get(), once.name
    place = attempt.locate() if attempt else None
    if place is None and (attempt or now is None or now.ended):
        return (yield from store.write(lambda tx: op(tx, None)))
    about, content = (
        values.canonical(freshness.without_defaults(part, []))
        for part in (once.about, once.content)
    )
    if attempt is None or place is None:  # in an effect's body, which a resend runs again
        assert now is not None
        token = now.lasting_key("once", name, about)
        return (yield from store.write(lambda tx: op(tx, token)))
    trail, asked = attempt.trail, Likeness.of(digest(name, about, content))
    spot = trail.at(place, place.key("once", name, about), name)
    hint = None if once.content is None else digest(name, content).hex()[:16]
    spot = dataclasses.replace(spot, anywhere=asked.pack(), hint=hint)
    place.taken.add(spot.key)
    key = attempt.earlier_sends.take(spot, asked) or spot.key
    if not attempt.has_record(key):
        key = _under_another_name(attempt, spot) or key
    if (found := attempt.recorded(key)) is not None:
        trail.skipped.add(spot.key)  # so it is still on the path
        return cast(T, found.value)
    if once.is_held:
        yield from send_gate.hold(attempt, spot)
    if attempt.row.new_path is not None:
        yield from send_gate.note_what_is_kept(attempt)
        moved = functools.partial(_moved, attempt, name, asked)
        if theirs := (yield from attempt.store.read(moved)):
            return cast(T, theirs[0])
    trace = trail.trace(spot, excuses=False)
    token = lasting_key(attempt, spot.key)

    def note(tx: Tx, result: T) -> T:
        packed = attempt.store.pack(result, name)
        entry = {"key": digest(spot.key), "value": packed, "trace": trace.pack()}
        attempt.tenure.note(tx, StepKind.NOTE, name, **entry)
        tx.once_committed.append(lambda: attempt._remember(spot.key, name, packed))
        return result

    def both(tx: Tx) -> T:
        attempt.check(tx)
        return note(tx, op(tx, token))

    if store.can_join(attempt.store):
        result = yield from store.write_for(attempt, both)
    else:
        result = yield from store.write(lambda tx: op(tx, token))
        yield from attempt.store.write_for(attempt, lambda tx: note(tx, result))
    trail.add(spot, trace).once = True
    return result


def _under_another_name(attempt: Attempt, spot: Spot) -> str | None:
    """The key of an equal write that was made here and has not been met, if that is allowed."""
    marks = attempt.trail.hinted(spot.place, spot.hint) if spot.hint else ()
    if (left := next((m for m in marks if m.trace.key not in spot.place.taken), None)) is None:
        return None
    if not left.excused:
        attempt.diverged(f"it came to a {spot.label} with another name than before")
    spot.place.taken.add(left.trace.key)
    return left.trace.key


def _moved(attempt: Attempt, name: str, asked: Likeness, tx: Tx) -> tuple[Any] | None:
    note = moved_sends.written_by_another_run(tx, attempt.row, name, asked.pack())
    return None if note is None else (attempt.store.unpack(note.value),)
