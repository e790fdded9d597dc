"""A run that another run starts. To the parent's replay, starting it is like sending something."""

import contextlib
from dataclasses import dataclass

from outlive.base.flow import Flow
from outlive.base.names import digest, new_id
from outlive.db import Store, Tx
from outlive.errors import LeaseLost
from outlive.kernel import holding
from outlive.kernel.attempt import Attempt, current_attempt, digest_of
from outlive.kernel.entries import Entry
from outlive.kernel.trail import Spot
from outlive.runs import journal
from outlive.runs.model import StepKind


@dataclass
class Parent:
    """The calling run, which is kept in the same database, and where in it the call stands."""

    attempt: Attempt
    spot: Spot | None

    def __post_init__(self) -> None:
        spot = self.spot
        self._entry = Entry(self.attempt, spot, StepKind.STEP, journal.CHILD) if spot else None

    def hold(self, child: bytes) -> Flow[None]:
        """Raises what the child raised before, if that stands: asking again would continue it."""
        if self._entry is None:
            return
        is_retry = self.attempt.has_record(self._entry.key)
        yield from self._entry.recall_error()
        if is_retry or not self.attempt.has_record(child.hex()):
            yield from holding.hold(self.attempt, self._entry.spot)
            if self.attempt.halts.was_swallowed:
                self.attempt.proceed()

    def raised(self, error: Exception) -> Flow[None]:
        if self._entry is not None and not self.attempt.has_record(self._entry.key):
            with contextlib.suppress(LeaseLost):  # the parent has ended, and hears of nothing
                yield from self._entry.keep_error.flow(error)

    def note(self, tx: Tx, child: bytes) -> None:
        """A replay will ask for the child's outcome again, so pruning must keep it."""
        attempt = self.attempt
        if not attempt.has_record(child.hex()):
            journal.note(
                tx,
                attempt.key,
                StepKind.NOTE,
                journal.CHILD,
                claim=attempt.number,
                detail=child.hex(),
                key=digest(child.hex()),
                trace=self.spot and attempt.trail.trace(self.spot, excuses=False).pack(),
            )


def place_run(
    store: Store, agent: str, run_id: str | None, input: object = None
) -> tuple[str, Parent | None]:
    """The run's id, which is the same when its parent is replayed, and that parent."""
    attempt = current_attempt()
    if attempt is None:
        return run_id or new_id(), None
    place, spot, label = attempt.locate(), None, f"a run of {agent!r}"
    if place is not None:
        if run_id is None:
            request = digest_of(["run", agent, input])
            spot = attempt.trail.find(place, label, request, lambda: place.key("run", agent))
            run_id = digest(attempt.key.hex(), spot.key).hex()[:32]
        else:
            spot = attempt.trail.at(place, place.key("child", run_id), label)
        attempt.trail.meet(spot.key)
    is_here = attempt.store.database.is_same(store.database)
    return run_id or new_id(), Parent(attempt, spot) if is_here else None
