"""What a failed run has recorded of a result that a person has corrected since."""

import json

from sqlalchemy import bindparam, select

from outlive.base.names import place_id
from outlive.db import Query, Tx
from outlive.effects.states import CORRECTED
from outlive.effects.tables import calls, trail
from outlive.runs import journal
from outlive.runs.model import StepKind
from outlive.runs.tables import steps

_CORRECTIONS = Query(
    select(calls.c.trace, trail.c.at)
    .join(trail, trail.c.effect == calls.c.effect)
    .where(calls.c.run == bindparam("run"), calls.c.trace.is_not(None), trail.c.why == CORRECTED)
)
_STEPS = Query(
    select(*steps.c["key", "trace", "at"]).where(
        steps.c.run == bindparam("run"), steps.c.kind == StepKind.STEP, steps.c.trace.is_not(None)
    )
)


def reopen_steps(tx: Tx, run: bytes) -> None:
    """Forget the steps around such an effect, or a retry would be given the wrong result by them.

    They run again as after a crash just before their end. What followed them stays on the record,
    so a replay that now goes another way stops before it sends.
    """
    corrected: dict[str, float] = {}
    for call in tx.all(_CORRECTIONS, run=run):
        _, _, path, *_ = json.loads(call.trace)
        corrected |= {place: max(call.at, corrected.get(place, 0)) for place in path}
    for step in tx.all(_STEPS, run=run) if corrected else ():
        key, *_ = json.loads(step.trace)
        if step.at <= corrected.get(place_id(key), 0):
            journal.forget(tx, run, step.key)
