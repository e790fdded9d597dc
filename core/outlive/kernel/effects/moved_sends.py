"""After an allowed divergence: an effect without an intent that has moved to another agent.

It was a run's own and is now a child's, or the other way round. `earlier_sends.py` cannot see that,
since it knows one run's record.
"""

from collections.abc import Iterator

from sqlalchemy import bindparam, select

from outlive.db import Query, Row, Tx
from outlive.effects import states
from outlive.effects.model import EffectState
from outlive.effects.tables import calls, effects
from outlive.kernel.effects.call import Call
from outlive.kernel.marks import Trace
from outlive.runs import journal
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
    .join(runs, runs.c.key == effects.c.run)
    .where(
        effects.c.run == bindparam("run"),
        effects.c.name == bindparam("name"),
        effects.c.state != EffectState.FAILED,
        effects.c.first_at <= bindparam("before"),
        runs.c.agent != bindparam("agent"),
    )
    .order_by(effects.c.first_at)
)


def sent_by_another_agent(tx: Tx, call: Call) -> Row | None:
    """The effect that this call stands for, locked. Each stands for one call at most."""
    attempt = call.attempt
    if attempt is None or (top := attempt.row.new_path) is None:
        return None
    notes = tx.all(_NOTES, run=top)
    allowed = next((note for note in notes[::-1] if note.name == journal.ALLOWED), None)
    if allowed is None:  # that run has been removed
        return None
    later = [note for note in notes if note.seq > allowed.seq]
    kept = {note.detail for note in later if note.name == journal.KEPT}
    met = {note.detail for note in later if note.name == journal.CHILD}
    met |= {note.detail for note in notes if note.trace and Trace.unpack(note.trace).key in kept}

    def is_left(row: Row) -> bool:
        """Not if the new path has come to it, or a call of another run stands for it by now."""
        links = [link for link in tx.find(calls, effect=row.key) if link.run is not None]
        own = [Trace.unpack(link.trace) for link in links if link.run == top and link.trace]
        is_met = any(trace.order[0] > allowed.attempt or trace.key in kept for trace in own)
        return not is_met and all(link.run in (top, row.run) for link in links)

    about = {"name": call.name, "before": allowed.at, "agent": attempt.row.agent}
    for run in _started_before(tx, top, allowed.at, set(map(bytes.fromhex, met))):
        for row in tx.all(_SENT, run=run, **about):
            if row.call is not None and not call.differences(states.args_of(call.store, row)):
                locked = tx.get(effects, key=row.key, lock=True)
                if is_left(row):
                    return locked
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
