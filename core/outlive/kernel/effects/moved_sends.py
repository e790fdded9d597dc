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
from outlive.runs import journal
from outlive.runs.model import StepKind
from outlive.runs.tables import runs, steps

_NOTES = Query(
    select(*steps.c["name", "detail", "at"]).where(
        steps.c.run == bindparam("run"),
        steps.c.kind == StepKind.NOTE,
        steps.c.name.in_([journal.ALLOWED, journal.CHILD]),
    )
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
    before = max((note.at for note in notes if note.name == journal.ALLOWED), default=0)
    about = {"name": call.name, "before": before, "agent": attempt.row.agent}
    for run in _started_before(tx, top, before):
        for row in tx.all(_SENT, run=run, **about):
            if row.call is not None and not call.differences(states.args_of(call.store, row)):
                locked = tx.get(effects, key=row.key, lock=True)
                if len(tx.find(calls, effect=row.key)) == 1:
                    return locked
    return None


def _started_before(tx: Tx, top: bytes, before: float) -> Iterator[bytes]:
    """The run, and all that it has started, as its children or not."""
    seen, left = {top}, [top]
    while left:
        yield (run := left.pop())
        for note in tx.all(_NOTES, run=run):
            is_earlier_start = note.name == journal.CHILD and note.at <= before
            if is_earlier_start and (key := bytes.fromhex(note.detail)) not in seen:
                seen.add(key)
                left.append(key)
