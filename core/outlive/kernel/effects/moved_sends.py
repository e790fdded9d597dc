"""A send that has moved to another run of the family: it was a run's own and is now a child's, say.

That happens after a person has allowed a new path, and when a hook tries a failed tool again.
`earlier_sends.py` knows only one run's record. Pruning keeps what is sought here.
"""

import json
import math
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from sqlalchemy import bindparam, select

from outlive import values
from outlive.base.names import digest
from outlive.db import Query, Row, Tx
from outlive.effects import states
from outlive.effects.model import EffectState, Undoing
from outlive.effects.tables import calls, effects
from outlive.kernel.attempt import Attempt
from outlive.kernel.earlier_sends import Likeness
from outlive.kernel.effects.call import Call
from outlive.kernel.marks import Trace
from outlive.kernel.places import Place
from outlive.kernel.trail import Spot
from outlive.runs import family, journal
from outlive.runs.model import StepKind
from outlive.runs.tables import contents, runs, steps

_NOTES = Query(
    select(*steps.c["seq", "name", "detail", "request", "attempt", "at", "trace"])
    .where(
        steps.c.run == bindparam("run"),
        steps.c.kind == StepKind.NOTE,
        steps.c.name.in_([journal.ALLOWED, journal.KEPT, journal.CHILD]),
    )
    .order_by(steps.c.seq)
)
_SENT = Query(
    select(effects)
    .where(
        effects.c.run == bindparam("run"),
        effects.c.name == bindparam("name"),
        effects.c.state != EffectState.FAILED,
    )
    .order_by(effects.c.first_at)
)
_family = family.tree_of(bindparam("run", type_=runs.c.key.type))
_ALLOWED = Query(
    select(steps.c.run)
    .join(_family, _family.c.key == steps.c.run)
    .where(steps.c.kind == StepKind.NOTE, steps.c.name == journal.ALLOWED)
    .distinct()
)


class _OldPath(NamedTuple):
    top: bytes
    """The run that has left it."""
    until: float
    is_kept: Callable[[Trace], bool]
    """Whether a send of that run is on its present path."""
    left: set[bytes]
    """The runs that it has left behind. Those that are open go on."""
    is_a_try: bool = False


def may_have_moved(attempt: Attempt, place: Place) -> bool:
    return bool(attempt.row.new_path or attempt.row.tried or place.retries)


def failed_tries(attempt: Attempt, place: Place) -> list[tuple[str, list[str]]]:
    """For each tool call around the place: its run's key, and what its failed tries have left."""
    own = attempt.earlier_sends.left_by(place.retries)
    return [*json.loads(attempt.row.tried or "[]"), *([(attempt.key.hex(), own)] if own else [])]


def _old_paths(tx: Tx, attempt: Attempt, place: Place) -> Iterator[_OldPath]:
    for top, keys in failed_tries(attempt, place):
        yield _failed_try(tx, bytes.fromhex(top), set(keys))
    root = attempt.row.new_path
    for (run,) in sorted(tx.tuples(_ALLOWED, run=root)) if root else ():
        if (path := _allowed(tx, run)) is not None:
            yield path


def _failed_try(tx: Tx, top: bytes, keys: set[str]) -> _OldPath:
    started = _started_under(tx.all(_NOTES, run=top), keys)
    left = {run for child in started for run in family.led_to(tx, child, {top})}
    return _OldPath(top, math.inf, lambda trace: trace.key not in keys, left, is_a_try=True)


def _allowed(tx: Tx, top: bytes) -> _OldPath | None:
    notes = tx.all(_NOTES, run=top)
    allowed = next((note for note in notes[::-1] if note.name == journal.ALLOWED), None)
    if allowed is None:  # it has been removed meanwhile
        return None
    later = [note for note in notes if note.seq > allowed.seq]
    kept = {note.detail for note in later if note.name == journal.KEPT}
    met = {bytes.fromhex(note.detail) for note in later if note.name == journal.CHILD}
    left = set(family.led_to(tx, top, met | _started_under(notes, kept))) - {top}

    def is_kept(trace: Trace) -> bool:
        return trace.order[0] > allowed.attempt or trace.key in kept

    return _OldPath(top, allowed.at, is_kept, left)


def _started_under(notes: list[Row], keys: set[str]) -> set[bytes]:
    """The note of a schedule's run has no trace, and names the key of the schedule's own note."""
    digests = set(map(digest, keys))
    return {
        bytes.fromhex(note.detail)
        for note in notes
        if note.name == journal.CHILD
        and (Trace.unpack(note.trace).key in keys if note.trace else note.request in digests)
    }


def _other_side(tx: Tx, asker: Row, path: _OldPath) -> Iterator[tuple[bytes, float, float]]:
    """The runs that may have sent what the asker is about to, and between which times."""
    if asker.key in path.left:
        for run in family.led_to(tx, path.top, path.left):
            yield run, path.until, math.inf
        return
    if asker.key != path.top:
        yield path.top, 0, path.until
    for run in sorted(path.left):
        yield run, 0, math.inf


def sent_by_another_run(tx: Tx, call: Call) -> Row | None:
    """The effect that this call stands for, locked. Each stands for one action at most."""
    tx.lock(digest("moved", call.caller.tenant, call.name))  # both sides may be at work
    asked, reads_more = call.likeness(), _reads_more(call)

    def is_equal(row: Row, links: list[Row]) -> bool:
        """Also if an approver has changed what the earlier call asked for."""
        if row.call is None or (reads_more and row.turn is None):
            return False
        theirs = (Trace.unpack(link.trace).anywhere for link in links if link.trace)
        if any(text and asked.equals(Likeness.unpack(text)) for text in theirs):
            return True
        return not call.differences(states.args_of(call.store, row))

    found = next((row for row, links in _unclaimed(tx, call) if is_equal(row, links)), None)
    return found and tx.get(effects, key=found.key, lock=True)


def sent_by_a_twin(tx: Tx, call: Call) -> Row | None:
    """With other arguments, by a run that was asked the same: its steps have had other results."""
    assert call.attempt is not None
    asker, store = call.attempt.row, call.store
    if call.attempt.trail.record.allowed:
        return None

    def asked_of(run: Row) -> tuple[Any, ...]:
        content = tx.get(contents, run=run.key)
        given = content and [store.unpack(x, strict=False) for x in (content.input, content.data)]
        return run.agent, run.user_key, values.canonical(given)

    unclaimed = (row for row, _ in _unclaimed(tx, call))
    return next(
        (x for x in unclaimed if asked_of(tx.get(runs, key=x.run)) == asked_of(asker)), None
    )


def has_lost_track(tx: Tx, call: Call) -> bool:
    """Whether a run that may have sent it is in another shard or ledger, or has been removed.

    Deleting its thread removes a run that pruning would have kept.
    """
    assert call.attempt is not None and call.spot is not None
    attempt, place = call.attempt, call.spot.place
    tops = {bytes.fromhex(top) for top, _ in failed_tries(attempt, place)} | {attempt.row.new_path}
    if any(top and tx.get(runs, key=top) is None for top in tops):
        return True
    left = {key for path in _old_paths(tx, attempt, place) for key in path.left}
    found = list(tx.among(runs, left))
    if any(run.request is None and run.attempt for run in found):
        return True
    about: dict[str, Any] = {"kind": StepKind.NOTE, "name": journal.CHILD}
    missing = left - {run.key for run in found}
    # The note of a run that a schedule has yet to make has no trace.
    return any(note.trace for key in missing for note in tx.find(steps, detail=key.hex(), **about))


def _reads_more(call: Call) -> bool:
    intent = call.policy.parsed_intent
    return bool(intent and any(map(intent.reads, (*call.injected, *call.policy.may_differ))))


def _unclaimed(tx: Tx, call: Call) -> Iterator[tuple[Row, list[Row]]]:
    """The other side's effects of this name that no call of the asker's stands for, with links."""
    assert call.attempt is not None and call.spot is not None
    asker = call.attempt.row
    # Calls with one intent are one action, unless it reads more than the arguments show.
    sharers = {asker.key} if call.intent and not _reads_more(call) else set()

    def is_free(path: _OldPath, row: Row, links: list[Row]) -> bool:
        others = {link.run for link in links} - sharers - {row.run, None}
        if path.is_a_try and row.undoing == Undoing.DONE:  # which means the next try to send it
            return False
        if asker.key in path.left:
            return others.isdisjoint(path.left)
        own = (link for link in links if link.run == path.top and link.run not in sharers)
        is_met = any(path.is_kept(Trace.unpack(link.trace)) for link in own if link.trace)
        return not is_met and others <= {path.top, *path.left}

    for path in _old_paths(tx, call.attempt, call.spot.place):
        for run, since, until in _other_side(tx, asker, path):
            for row in tx.all(_SENT, run=run, name=call.name):
                is_meanwhile = since <= row.first_at <= until
                if is_meanwhile and is_free(path, row, links := tx.find(calls, effect=row.key)):
                    yield row, links


def written_by_another_run(tx: Tx, attempt: Attempt, spot: Spot, asked: Likeness) -> Row | None:
    """The note of the write that one of `once_writes.py` stands for. Each stands for one."""
    tx.lock(digest("moved", attempt.tenant, spot.label))
    alike: dict[str, Any] = {"kind": StepKind.NOTE, "name": spot.label}
    taken = {note.detail for note in tx.find(steps, run=attempt.key, **alike)}
    for path in _old_paths(tx, attempt, spot.place):
        for run, since, until in _other_side(tx, attempt.row, path):
            for note in tx.find(steps, run=run, **alike):
                # One with a detail has not made a write itself, or not yet.
                if note.detail is None and since <= note.at <= until:
                    trace = Trace.unpack(note.trace)
                    # For a run that was left behind, the present path is the other side.
                    is_ours = attempt.key not in path.left and run == path.top
                    is_free = source_of(note) not in taken and not (is_ours and path.is_kept(trace))
                    if is_free and asked.fits(Likeness.unpack(trace.anywhere or "?")):
                        return note
    return None


def source_of(note: Row) -> str:
    """The detail of the note that stands for this one."""
    return f"{note.run.hex()} {note.seq}"
