"""A run's write that sets other work going, such as a signal. See `Store.write_once`."""

import dataclasses
from typing import TypeVar, cast

from outlive import values
from outlive.base.flow import Flow
from outlive.base.names import digest
from outlive.db import Store, Tx
from outlive.db.store import Once, OnceOp
from outlive.kernel import send_gate
from outlive.kernel.attempt import Attempt
from outlive.kernel.children import lasting_key
from outlive.kernel.earlier_sends import Likeness
from outlive.runs.model import StepKind
from outlive.values import freshness

T = TypeVar("T")


def write(attempt: Attempt, store: Store, once: Once, op: OnceOp[T]) -> Flow[T]:
    """A replay need not come to it. Outside any place, a repeat cannot be told from a replay."""
    if (place := attempt.locate()) is None:
        return (yield from store.write(lambda tx: op(tx, None)))
    trail, name = attempt.trail, once.name
    about, content = (
        values.canonical(freshness.without_defaults(part, []))
        for part in (once.about, once.content)
    )
    asked = Likeness.of(digest(name, about, content))
    spot = trail.at(place, place.key("once", name, about), name)
    if (found := attempt.recorded(attempt.earlier_sends.take(spot, asked) or spot.key)) is not None:
        return cast(T, found.value)
    if once.is_held:
        yield from send_gate.hold(attempt, spot)
    trace = trail.trace(dataclasses.replace(spot, anywhere=asked.pack()), excuses=False)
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
