"""A run that another run starts. To the parent's replay, starting it is like sending something."""

import contextlib
import dataclasses
from dataclasses import dataclass
from typing import Any, NamedTuple

from outlive.base.flow import Flow
from outlive.base.names import digest, new_id
from outlive.db import Store, Tx
from outlive.errors import LeaseLost
from outlive.kernel import send_gate
from outlive.kernel.attempt import Attempt, current_attempt, digest_of
from outlive.kernel.earlier_sends import Likeness
from outlive.kernel.effects.call import being_undone
from outlive.kernel.entries import Entry
from outlive.kernel.places import tool_call_key
from outlive.kernel.trail import Spot
from outlive.runs import journal
from outlive.runs.model import StepKind


@dataclass
class Parent:
    """The calling run, and where in it the call stands."""

    attempt: Attempt
    spot: Spot | None
    made_the_id: bool

    def __post_init__(self) -> None:
        spot = self.spot
        self._entry = Entry(self.attempt, spot, StepKind.STEP, journal.CHILD) if spot else None

    @property
    def is_noted(self) -> bool:
        """Whether this very call has been committed before, on the path that the run is on."""
        mark = self.spot and self.attempt.trail.marks.get(self.spot.key)
        return bool(mark and mark.sent and not mark.excused)

    def inheritance(self, *, is_child: bool, detached: bool = False) -> dict[str, Any]:
        """The columns that a run has from the run that starts it."""
        row = self.attempt.row
        if not is_child or self.spot is None:
            return {"heard": row.heard}
        tie = {"detached": True} if detached else {"deadline_at": row.deadline_at}
        return {"heard": row.heard, "parent": row.key, "budget": row.budget, **tie}

    def hold(self, child: bytes, *, is_bounded: bool = True) -> Flow[None]:
        """Raises what the child raised before, if that stands: asking again would continue it."""
        if self._entry is None:
            return
        is_retry = self.attempt.has_record(self._entry.key)
        yield from self._entry.recall_error()
        if is_retry or not (self.is_noted or self.attempt.has_record(child.hex())):
            yield from send_gate.hold(self.attempt, self._entry.spot)
            self.attempt.proceed(beside_pauses=True)
            if is_bounded:
                yield from self.attempt.afford.flow(model_call=False)

    def announce(self, child: bytes) -> Flow[None]:
        """For a run in another database. The note comes first, so no replay misses the run."""
        if self.spot is not None and not self.is_noted:
            yield from self.hold(child, is_bounded=False)
            yield from self.attempt.store.write_for(self.attempt, lambda tx: self.note(tx, child))

    def raised(self, error: Exception) -> Flow[None]:
        if self._entry is not None and not self.attempt.has_record(self._entry.key):
            with contextlib.suppress(LeaseLost):  # the parent has ended, and hears of nothing
                yield from self._entry.keep_error.flow(error)

    def note(self, tx: Tx, child: bytes) -> None:
        """A replay will ask for the child's outcome again, so pruning must keep it."""
        attempt, spot = self.attempt, self.spot
        attempt.check(tx)
        is_known = attempt.has_record(child.hex())
        if self.is_noted or (is_known and spot is None):
            return
        trace = attempt.trail.trace(spot, excuses=False) if spot else None
        call_id = spot and spot.place.call_id
        attempt.tenure.note(
            tx,
            StepKind.NOTE,
            journal.CHILD,
            detail=child.hex(),
            key=None if is_known else digest(child.hex()),
            request=tool_call_key(attempt.caller, call_id) if call_id else None,
            trace=trace and trace.pack(),
        )

        def mark() -> None:
            if spot is not None and trace is not None:
                attempt.trail.add(spot, trace).sent = True

        tx.once_committed.append(mark)


class Placed(NamedTuple):
    run_id: str
    """The same when the calling run is replayed."""
    parent: Parent | None = None
    apart: Parent | None = None
    """In place of `parent`, if no transaction can hold both runs."""


def place_run(
    store: Store,
    agent: str,
    run_id: str | None,
    input: object = None,
    *,
    verb: str = "run",
    asked: bytes | None = None,
) -> Placed:
    """`asked` is a digest of its request, whichever way it is started."""
    attempt = current_attempt()
    if attempt is None:
        return Placed(run_id or new_id())
    made_the_id = run_id is None
    place, spot, label = attempt.locate(), None, f"a run of {agent!r}"
    # Any number of runs may try one undo. Its places are named after its effect.
    owner = (being_undone.get() or attempt.key).hex()
    if run_id is None:
        request = digest_of([verb, agent, input])
        if place is None:
            key = attempt.unplaced.key(request.hex())
        else:
            spot = attempt.trail.find(place, label, request, lambda: place.key(verb, agent))
            spot = spot if asked is None else _or_earlier(attempt, spot, Likeness.of(asked))
            key = spot.key
        run_id = digest(owner, key).hex()[:32]
    elif place is not None:
        spot = attempt.trail.at(place, place.key("child", run_id), label)
    if spot is not None:
        attempt.trail.meet(spot.key)
        for each in spot.place.and_outers():
            each.met_run = True
    parent = Parent(attempt, spot, made_the_id)
    return Placed(run_id, parent) if store.can_join(attempt.store) else Placed(run_id, apart=parent)


def _or_earlier(attempt: Attempt, spot: Spot, asked: Likeness) -> Spot:
    """The key gives the run its id, so one that was started from another place keeps that."""
    key = attempt.earlier_sends.take(spot, asked) or spot.key
    spot.place.taken.add(key)
    return dataclasses.replace(spot, key=key, anywhere=asked.pack())
