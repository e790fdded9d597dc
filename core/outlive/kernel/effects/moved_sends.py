"""After an allowed divergence: a send that has moved to another run of the family.

It was a run's own and is now a child's, say. `earlier_sends.py` cannot see that, since it knows one
run's record. Pruning keeps what this looks for.
"""

import math
from collections.abc import Iterator
from typing import NamedTuple

from sqlalchemy import bindparam, select

from outlive.base.names import digest
from outlive.db import Query, Row, Tx
from outlive.effects import states
from outlive.effects.model import EffectState
from outlive.effects.tables import calls, effects
from outlive.kernel.earlier_sends import Likeness
from outlive.kernel.effects.call import Call
from outlive.kernel.marks import Trace
from outlive.runs import family, journal
from outlive.runs.model import StepKind
from outlive.runs.tables import runs, steps

_NOTES = Query(
    select(*steps.c["seq", "name", "detail", "attempt", "at", "trace"])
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
    """The run that was allowed to leave it."""
    allowed: Row
    """The latest note that says so."""
    kept: set[str]
    """The keys of that run's sends that are still on its path."""
    left: set[bytes]
    """The runs that it has left behind. Those that are open go on."""


def _old_paths(tx: Tx, asker: Row) -> Iterator[_OldPath]:
    for (top,) in sorted(tx.tuples(_ALLOWED, run=asker.new_path)):
        notes = tx.all(_NOTES, run=top)
        allowed = next((note for note in notes[::-1] if note.name == journal.ALLOWED), None)
        if allowed is None:  # it has been removed meanwhile
            continue
        later = [note for note in notes if note.seq > allowed.seq]
        kept = {note.detail for note in later if note.name == journal.KEPT}
        met = {note.detail for note in later if note.name == journal.CHILD}
        met |= {one.detail for one in notes if one.trace and Trace.unpack(one.trace).key in kept}
        left = set(_started_by(tx, top, set(map(bytes.fromhex, met)))) - {top}
        yield _OldPath(top, allowed, kept, left)


def _other_side(tx: Tx, asker: Row, path: _OldPath) -> Iterator[tuple[bytes, float, float]]:
    """The runs that may have sent what the asker is about to, and between which times."""
    if asker.key in path.left:
        for run in _started_by(tx, path.top, path.left):
            yield run, path.allowed.at, math.inf
        return
    if asker.key != path.top:
        yield path.top, 0, path.allowed.at
    for run in sorted(path.left):
        yield run, 0, math.inf


def sent_by_another_run(tx: Tx, call: Call) -> Row | None:
    """The effect that this call stands for, locked. Each stands for one action at most."""
    assert call.attempt is not None and call.spot is not None
    asker, intent = call.attempt.row, call.policy.parsed_intent
    tx.lock(digest("new path", asker.new_path.hex(), call.name))  # both sides may be at work
    # Calls with one intent are one action, unless it reads more than the arguments show.
    reads_more = intent and any(map(intent.reads, (*call.injected, *call.policy.may_differ)))
    sharers = {asker.key} if intent and not reads_more else set()
    asked = Likeness.unpack(call.spot.anywhere or "?")

    def is_equal(row: Row, links: list[Row]) -> bool:
        """Also if an approver has changed what the earlier call asked for."""
        if row.call is None or (reads_more and row.turn is None):
            return False
        theirs = (Trace.unpack(link.trace).anywhere for link in links if link.trace)
        if any(text and asked.equals(Likeness.unpack(text)) for text in theirs):
            return True
        return not call.differences(states.args_of(call.store, row))

    def is_free(path: _OldPath, row: Row, links: list[Row]) -> bool:
        """Not if the asker's side has come to it, or another call there stands for it by now."""
        others = {link.run for link in links} - sharers - {row.run, None}
        if asker.key in path.left:
            return others.isdisjoint(path.left)
        own = (link for link in links if link.run == path.top and link.run not in sharers)
        traces = [Trace.unpack(link.trace) for link in own if link.trace]
        is_met = any(t.order[0] > path.allowed.attempt or t.key in path.kept for t in traces)
        return not is_met and others <= {path.top, *path.left}

    for path in _old_paths(tx, asker):
        for run, since, until in _other_side(tx, asker, path):
            for row in tx.all(_SENT, run=run, name=call.name):
                if since <= row.first_at <= until:
                    links = tx.find(calls, effect=row.key)
                    if is_equal(row, links) and is_free(path, row, links):
                        return tx.get(effects, key=row.key, lock=True)
    return None


def written_by_another_run(tx: Tx, asker: Row, name: str, likeness: str) -> Row | None:
    """The note of the write that one of `once_writes.py` stands for."""
    for path in _old_paths(tx, asker):
        for run, since, until in _other_side(tx, asker, path):
            for note in tx.find(steps, run=run, kind=StepKind.NOTE, name=name):
                trace = Trace.unpack(note.trace)
                is_kept = run == path.top and trace.key in path.kept
                if since <= note.at <= until and not is_kept and trace.anywhere == likeness:
                    return note
    return None


def _started_by(tx: Tx, top: bytes, but: set[bytes]) -> Iterator[bytes]:
    """The run, and all that it has started, as its children or not."""
    seen, left = {top, *but}, [top]
    while left:
        yield (run := left.pop())
        for note in tx.all(_NOTES, run=run):
            if note.name == journal.CHILD and (key := bytes.fromhex(note.detail)) not in seen:
                seen.add(key)
                left.append(key)
