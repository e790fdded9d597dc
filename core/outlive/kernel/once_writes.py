"""A run's write that sets other work going, such as a signal. See `Store.write_once`."""

import dataclasses
from collections.abc import Callable
from typing import TypeVar, cast

from outlive.base.flow import Flow
from outlive.base.names import digest
from outlive.db import Store, Tx
from outlive.kernel import send_gate
from outlive.kernel.attempt import Attempt
from outlive.kernel.earlier_sends import Likeness
from outlive.runs.model import StepKind

T = TypeVar("T")


def write(attempt: Attempt, store: Store, name: str, about: str, op: Callable[[Tx], T]) -> Flow[T]:
    """A replay need not come to it. Outside any place, a repeat cannot be told from a replay."""
    if (place := attempt.locate()) is None:
        return (yield from store.write(op))
    trail, asked = attempt.trail, Likeness.of(digest(name, about))
    spot = trail.at(place, place.key("once", name, about), name)
    if (found := attempt.recorded(attempt.earlier_sends.take(spot, asked) or spot.key)) is not None:
        return cast(T, found.value)
    yield from send_gate.hold(attempt, spot)
    trace = trail.trace(dataclasses.replace(spot, anywhere=asked.pack()), excuses=False)

    def note(tx: Tx, result: T) -> T:
        packed = attempt.store.pack(result, name)
        entry = {"key": digest(spot.key), "value": packed, "trace": trace.pack()}
        attempt.tenure.note(tx, StepKind.NOTE, name, **entry)
        tx.once_committed.append(lambda: attempt._remember(spot.key, name, packed))
        return result

    def both(tx: Tx) -> T:
        attempt.check(tx)
        return note(tx, op(tx))

    if store.can_join(attempt.store):
        result = yield from store.write_for(attempt, both)
    else:  # a crash between the two repeats it
        result = yield from store.write(op)
        yield from attempt.store.write_for(attempt, lambda tx: note(tx, result))
    trail.add(spot, trace).once = True
    return result
