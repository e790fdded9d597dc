"""After an allowed divergence: a send that has moved to another run of the family.

It was a run's own and is now a child's, say. `earlier_sends.py` cannot see that, since it knows one
run's record. Pruning keeps what this looks for.
"""

from collections.abc import Iterator
from typing import NamedTuple

from sqlalchemy import bindparam, select

from outlive.db import Query, Row, Tx
from outlive.effects import states
from outlive.effects.model import EffectState
from outlive.effects.tables import calls, effects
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
        effects.c.first_at <= bindparam("before"),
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


def _old_paths(tx: Tx, asker: Row) -> Iterator[tuple[_OldPath, bytes]]:
    """Each allowed run of the family and each run that it has left behind, but for the asker."""
    for (top,) in sorted(tx.tuples(_ALLOWED, run=asker.new_path)):
        notes = tx.all(_NOTES, run=top)
        allowed = next((note for note in notes[::-1] if note.name == journal.ALLOWED), None)
        if allowed is None:  # it has been removed meanwhile
            continue
        later = [note for note in notes if note.seq > allowed.seq]
        kept = {note.detail for note in later if note.name == journal.KEPT}
        met = {note.detail for note in later if note.name == journal.CHILD}
        met |= {one.detail for one in notes if one.trace and Trace.unpack(one.trace).key in kept}
        for run in _started_before(tx, top, allowed.at, set(map(bytes.fromhex, met))):
            if run != asker.key:
                yield _OldPath(top, allowed, kept), run


def sent_by_another_run(tx: Tx, call: Call) -> Row | None:
    """The effect that this call stands for, locked. Each stands for one action at most."""
    assert call.attempt is not None
    asker, intent = call.attempt.row, call.policy.parsed_intent
    # Calls with one intent are one action, unless it reads more than the arguments show.
    reads_more = intent and any(map(intent.reads, (*call.injected, *call.policy.may_differ)))
    sharers = (asker.key,) if intent and not reads_more else ()

    def is_left(path: _OldPath, row: Row) -> bool:
        """Not if the new path has come to it, or a call of another run stands for it by now."""
        links = [link for link in tx.find(calls, effect=row.key) if link.run is not None]
        if any(link.run not in (path.top, row.run, *sharers) for link in links):
            return False
        own = (link for link in links if link.run == path.top and link.run not in sharers)
        traces = [Trace.unpack(link.trace) for link in own if link.trace]
        return not any(t.order[0] > path.allowed.attempt or t.key in path.kept for t in traces)

    for path, run in _old_paths(tx, asker):
        for row in tx.all(_SENT, run=run, name=call.name, before=path.allowed.at):
            is_comparable = row.call is not None and not (reads_more and row.turn is None)
            if is_comparable and not call.differences(states.args_of(call.store, row)):
                locked = tx.get(effects, key=row.key, lock=True)
                if is_left(path, row):
                    return locked
    return None


def written_by_another_run(tx: Tx, asker: Row, name: str, likeness: str) -> Row | None:
    """The note of the write that one of `once_writes.py` stands for."""
    for path, run in _old_paths(tx, asker):
        for note in tx.find(steps, run=run, kind=StepKind.NOTE, name=name):
            trace = Trace.unpack(note.trace)
            is_left = note.at <= path.allowed.at and trace.key not in path.kept
            if is_left and trace.anywhere == likeness:
                return note
    return None


def _started_before(tx: Tx, top: bytes, before: float, but: set[bytes]) -> Iterator[bytes]:
    """The run, and all that it has started, as its children or not."""
    seen, left = {top, *but}, [top]
    while left:
        yield (run := left.pop())
        for note in tx.all(_NOTES, run=run):
            is_earlier_start = note.name == journal.CHILD and note.at <= before
            if is_earlier_start and (key := bytes.fromhex(note.detail)) not in seen:
                seen.add(key)
                left.append(key)
