"""A run that another run starts. To the parent's replay, starting it is like sending something."""

import contextlib
import dataclasses
import functools
import json
from dataclasses import dataclass
from typing import Any, NamedTuple

from outlive import values
from outlive.base.flow import Flow
from outlive.base.names import digest, new_id
from outlive.db import Row, Store, Tx
from outlive.effects.inner import Kind
from outlive.errors import DatabaseError, LeaseLost, WriteInDoubt
from outlive.kernel import earlier_sends, occasions, send_gate
from outlive.kernel.attempt import Attempt, current_attempt, digest_of
from outlive.kernel.earlier_sends import Likeness
from outlive.kernel.effects import moved_sends
from outlive.kernel.effects.current import open_body
from outlive.kernel.effects.inner_sends import Asking, InnerSend
from outlive.kernel.effects.replay_keys import spot_despite_defaults
from outlive.kernel.entries import Entry
from outlive.kernel.marks import Tag
from outlive.kernel.places import Place, tool_call_key
from outlive.kernel.trail import Spot
from outlive.runs import journal, undo_requests
from outlive.runs.model import StepKind
from outlive.runs.tables import run_key
from outlive.values import freshness


@dataclass
class Parent:
    """The calling run, and where in it the call stands."""

    attempt: Attempt
    spot: Spot | None
    made_the_id: bool

    def __post_init__(self) -> None:
        spot = self.spot
        self._entry = Entry(self.attempt, spot, StepKind.STEP, journal.CHILD) if spot else None
        mark = spot and self.attempt.trail.marks.get(spot.key)
        self.is_repeat = bool(mark and mark.sent)
        """Whether the run has been asked for before, on whichever path."""
        self._answers_a_halt = occasions.answers_a_halt(self.attempt)
        self.stand_in: str | None = None
        """For a failed run in another shard or ledger: what may have done its work here."""

    @property
    def is_noted(self) -> bool:
        """Whether this very call has been committed before, on the path that the run is on."""
        mark = self.spot and self.attempt.trail.marks.get(self.spot.key)
        return bool(mark and mark.sent and not mark.excused)

    def inheritance(self, *, is_child: bool, detached: bool = False) -> dict[str, Any]:
        """The columns that a run has from the run that starts it."""
        row = self.attempt.row
        if not is_child or self.spot is None:
            tries = self.spot and moved_sends.failed_tries(self.attempt, self.spot.place)
            tried = json.dumps(tries) if tries else row.tried
            return {"heard": row.heard, "new_path": row.new_path, "tried": tried}
        tie = {"detached": True} if detached else {"deadline_at": row.deadline_at}
        return self.inheritance(is_child=False) | {"parent": row.key, "budget": row.budget, **tie}

    def hold(self, child: bytes, *, is_bounded: bool = True) -> Flow[None]:
        """Raises what the child raised before, if that stands: asking again would continue it."""
        if self._answers_a_halt and not self.attempt.has_record(child.hex()):
            raise self.attempt.halts.halt(self.spot.place if self.spot else None)
        if self._entry is None:
            if self.made_the_id:
                yield from occasions.check_it_is_no_repeat(self.attempt, "a run", child.hex())
            return
        yield from send_gate.note_what_is_kept(self.attempt)
        is_retry = self.attempt.has_record(self._entry.key)
        yield from self._entry.recall_error()
        if is_retry or not (self.is_noted or self.attempt.has_record(child.hex())):
            yield from send_gate.hold(self.attempt, self._entry.spot)
            self.attempt.proceed(beside_pauses=True)
            if is_bounded:
                yield from self.attempt.afford.flow(model_call=False)

    def announce(self, child: bytes) -> Flow[None]:
        """For a run in another database. The note comes first, so no replay misses the run."""
        yield from self.hold(child, is_bounded=False)
        if self.spot is not None and not self.is_noted:
            yield from self.attempt.store.write_for(self.attempt, lambda tx: self.note(tx, child))

    @property
    def has_gone_on(self) -> bool:
        """Whether the record goes on from this call, so that the run has acted on its outcome."""
        return bool(self.is_repeat and self.spot and self.attempt.trail.owes(self.spot.place.scope))

    def asks_again_for(self, failed: Row) -> bool:
        """Whether this call comes after that run's failure, and is not merely replayed after it."""
        attempt = self.attempt
        asked_at = max(attempt._retried_at or 0, attempt._recorded_at(failed.key.hex()) or 0)
        return not self.is_repeat or asked_at >= failed.updated_at or attempt.number == 1

    def met_outage(self, error: Exception, *, is_accepted: bool = False) -> None:
        """A run that exists goes on once its database is back, so nobody may take it for failed."""
        is_recalled = self._entry is not None and self.attempt.has_record(self._entry.key)
        may_exist = is_accepted or self.is_repeat or isinstance(error, WriteInDoubt)
        if isinstance(error, DatabaseError) and may_exist and not is_recalled:
            self.attempt.lose(error)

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
    """In place of `parent`, if that is in another database or shard."""
    is_known: bool = False
    """A run that has this id is this one, though a fresh default may make their inputs differ."""
    inner: InnerSend | None = None
    """If an effect's body asks for it."""
    stays_failed: bool = False
    """An earlier try of that body has acted on its failure."""

    def hold(self, key: bytes, *, is_bounded: bool = True) -> Flow[None]:
        """Call before the run is accepted."""
        if self.inner is not None:
            yield from self.inner.note()
        if self.parent is not None:
            yield from self.parent.hold(key, is_bounded=is_bounded)
        elif self.apart is not None:
            yield from self.apart.announce(key)


@dataclass
class Asked:
    """What a new run is asked to do, as far as that says which run it is."""

    verb: str = "start"
    whom: object = None
    """Its tenant, thread and user."""
    input: Any = None
    data: Any = None
    name: str | None = None
    is_tied: bool = True
    """An undo of the calling run takes it back too."""
    is_delayed: bool = False

    def likeness(self, agent: str) -> Likeness:
        to, data = digest_of([agent, self.whom]).hex(), values.canonical(self.data)
        requests = (digest(to, input, data) for input in (self.whole, self.steady or self.whole))
        return Likeness.of(*requests)

    def of(self, agent: str) -> str:
        return digest_of([agent, self.whom, self.steady or self.whole]).hex()

    @functools.cached_property
    def whole(self) -> str:
        return values.canonical(self.input)

    @functools.cached_property
    def steady(self) -> str | None:
        """Its input without its fresh defaults, if it can have any."""
        if not freshness.has_factories(self.input):
            return None
        return values.canonical(freshness.without_defaults(self.input, []))


def place_run(store: Store, agent: str, run_id: str | None, asked: Asked) -> Placed:
    attempt, body = current_attempt(), open_body()
    placed = (
        _in_a_run(store, attempt, agent, run_id, asked) if attempt else Placed(run_id or new_id())
    )
    if body is None:
        return placed
    own, made = run_key(store.tenant, placed.run_id), None if run_id else placed.run_id
    if asked.whom is None:  # it is only resumed
        return placed._replace(stays_failed=body.inner.stays_failed(own))
    about = Kind.RUN, f"A run of {agent}", agent, asked.likeness(agent), own, made
    caller = placed.parent or placed.apart
    spot = caller.spot if caller else None
    inner = body.inner.find(spot.key if spot else None, Asking(*about, is_named=made is None))
    if inner.earlier is not None and made and (earlier := inner.earlier.note.run_id):
        placed = placed._replace(run_id=earlier, is_known=True)
    return placed._replace(inner=inner, stays_failed=inner.stays_failed)


def _in_a_run(
    store: Store, attempt: Attempt, agent: str, run_id: str | None, asked: Asked
) -> Placed:
    made_the_id = run_id is None
    place, spot, label = attempt.locate(), None, f"a run of {agent!r}"
    if run_id is None:
        if place is None:
            key = attempt.unplaced.key(asked.of(agent))
        else:
            key = (spot := _spot_of(attempt, place, agent, label, asked)).key
        run_id = digest(attempt.key.hex(), key).hex()[:32]
    elif place is not None:
        spot = attempt.trail.at(place, place.key("child", run_id), label)
    if spot is not None:
        if asked.verb == "run" and asked.is_tied:
            spot = dataclasses.replace(spot, tags=(Tag.CALLED,))
        elif asked.is_delayed:
            spot = dataclasses.replace(spot, tags=(Tag.DELAYED,))
        attempt.trail.meet(spot.key)
        for each in spot.place.and_outers():
            each.met_run = True
    parent = Parent(attempt, spot, made_the_id)
    near, apart = (parent, None) if store.can_join(attempt.store) else (None, parent)
    is_known = spot is None or (parent.is_repeat and _is_its_own(attempt, spot))
    return Placed(run_id, near, apart, made_the_id and is_known)


def _is_its_own(attempt: Attempt, spot: Spot) -> bool:
    """Where the path is not checked, a key goes by position, and may be another request's."""
    return attempt.trail.checks_path or attempt.trail.marks[spot.key].trace.request == spot.request


def _spot_of(attempt: Attempt, place: Place, agent: str, label: str, asked: Asked) -> Spot:
    """Its `data` may vary, so that only tells apart runs which are otherwise equal."""
    whole, steady = asked.whole, asked.steady
    data, next_key = values.canonical(asked.data), functools.partial(place.key, asked.verb, agent)
    to = digest_of([agent, asked.whom]).hex()
    how = asked.verb, asked.name, to
    loose = None if steady is None and asked.data is None else digest(*how, steady or whole)
    exact = digest(*how, whole) if loose is None else digest(*how, whole, data)
    spot = spot_despite_defaults(attempt, place, agent, exact, loose, next_key, label)
    if agent == undo_requests.AGENT:
        return dataclasses.replace(spot, anywhere=earlier_sends.UNDO)
    likeness = asked.likeness(agent)
    # The key gives the run its id, so one that was started from another place keeps that.
    key = attempt.earlier_sends.take(spot, likeness, is_undone=asked.is_tied) or spot.key
    place.taken.add(key)
    return dataclasses.replace(spot, key=key, anywhere=likeness.pack())
