"""An operator's actions. Unlike the library's calls, they fail when they did not do as asked."""

import re
from collections.abc import Sequence
from typing import Any

from sqlalchemy import Column, select

from outlive.base import flow
from outlive.base.names import check_name
from outlive.db import Tx
from outlive.db.records import INT32
from outlive.decisions.deciding import Decider, Subject
from outlive.decisions.model import Action
from outlive.effects import states
from outlive.effects.model import Effect, Undo
from outlive.effects.tables import effects
from outlive.errors import InvalidInput, OutliveError, UsageError
from outlive.kernel.stand_ins import StandIns
from outlive.kernel.undo import Undoer
from outlive.ledger import Ledger
from outlive.operating.tallies import awaited_events
from outlive.operating.undos import previewer
from outlive.runs import views
from outlive.runs.model import ENDED, NotRetryable, Run, RunError, RunStatus
from outlive.runs.tables import run_key, runs
from outlive.waits.model import Wait
from outlive.waits.tables import waits

SHORT_ID = 12
"""How much of an effect's or a wait's id is shown, and is enough to name it."""


class StalePreview(OutliveError):
    """An undo would no longer do what its preview showed."""


def stand_ins_for(ledger: Ledger, ids: Sequence[str]) -> dict[str, str]:
    """By id, the failed runs whose work may have been done another way, and how."""
    keys = {run_key(ledger.tenant, id): id for id in ids}

    def read(tx: Tx) -> dict[str, str]:
        stand_ins = StandIns(is_unasked=True)
        found = {keys[run.key]: stand_ins.for_no_run(tx, run) for run in tx.among(runs, keys)}
        return {id: how for id, how in found.items() if how}

    return flow.run(ledger._store.read(read))


def find_effect(ledger: Ledger, id: str) -> Effect:
    if re.fullmatch(rf"[0-9a-f]{{{SHORT_ID},39}}", id):
        low, high = (bytes.fromhex(id.ljust(40, digit)) for digit in "0f")
        id = _only(ledger, effects.c.key, low, high) or id
    return ledger.effects.get(id, allow_damaged=True)


def find_wait(ledger: Ledger, id: str) -> Wait:
    if re.fullmatch(rf"[0-9a-f]{{{SHORT_ID},31}}", id):
        id = _only(ledger, waits.c.id, id.ljust(32, "0"), id.ljust(32, "f")) or id
    return ledger.waits.get(id, allow_damaged=True)


def _only(ledger: Ledger, column: Column[object], low: object, high: object) -> str | None:
    query = select(column).where(column.between(low, high), column.table.c.tenant == ledger.tenant)
    rows = flow.run(ledger._store.read(lambda tx: tx.tuples(query.limit(2))))
    if len(rows) > 1:
        raise UsageError("Several ids start like that. Give the whole id, which --json shows.")
    return next((key if isinstance(key, str) else key.hex() for (key,) in rows), None)


def require_run(ledger: Ledger, run_id: str) -> None:
    """So that a mistyped id is not taken for a run that has nothing to show."""
    tenant = ledger.tenant
    flow.run(ledger._store.read(lambda tx: views.find(tx, tenant, run_id)))


def cancel(ledger: Ledger, run_id: str, *, by: str) -> Run:
    run = ledger.runs.cancel(run_id, by=by)
    if run.status is not RunStatus.CANCELLED:
        why = f"Run {run.id!r} has already {run.status}, so it was not cancelled."
        raise RunError(f"{why} Its open children, if any, were.", run)
    return run


def retry(ledger: Ledger, run_id: str, *, by: str, allow_divergence: bool = False) -> Run:
    was = ledger.runs.get(run_id, allow_damaged=True)
    if was.status not in ENDED:
        decider = Decider(ledger._store, by)
        flow.run(ledger._store.read(lambda tx: decider.check(tx, "run", run_id, repeats=True)))
        raise NotRetryable(f"Run {was.id!r} is {was.status}; only a failed run is retried.", was)
    return ledger.runs.retry(run_id, allow_divergence=allow_divergence, by=by)


def signal(ledger: Ledger, event: str, payload: Any, *, by: str, anyway: bool) -> None:
    """If nothing waits for it, its name is likely mistyped, and its run would go on waiting."""
    if check_name(event, "The event's name") not in awaited_events(ledger, limit=INT32):
        decider = Decider(ledger._store, by)
        flow.run(ledger._store.read(lambda tx: decider.check(tx, "event", event)))
        if not anyway:
            raise InvalidInput(
                "Nothing was sent", {"event": f"{event!r} has nothing waiting for it"}
            )
    ledger.signal(event, payload, by=by)


def undo(
    ledger: Ledger,
    *,
    run_id: str | None = None,
    effect_id: str | None = None,
    by: str,
    token: str | None = None,
) -> Undo:
    """With a preview's `token`, only what that showed. It is left to a live worker, if one can."""
    look = previewer(ledger, run_id, effect_id)

    def vet(tx: Tx) -> None:
        if (now := look(tx)).refusal is not None:
            raise UsageError(now.refusal)
        if token not in (None, now.token):
            raise StalePreview(
                "Nothing was changed: more has been sent or settled since the preview, so the undo "
                "would not take back what was shown. Look at it again."
            )

    undoer = Undoer(ledger, by, vet, prefers_worker=True)
    return flow.run(undoer.effect(str(effect_id)) if run_id is None else undoer.run(run_id))


def acknowledge(ledger: Ledger, effect: Effect, *, by: str) -> None:
    """Take the flag off an effect that a person has looked into. Its trail keeps both."""
    decider = Decider(ledger._store, check_name(by, "by"))

    def clear(tx: Tx) -> None:
        row = tx.get(effects, key=bytes.fromhex(effect.id), lock=True)
        if not row.flagged:
            decider.check(tx, "effect", effect.id, repeats=[Action.ACKNOWLEDGE])
            raise UsageError(f"Effect {effect.id} is not flagged.")
        decider.note(tx, Action.ACKNOWLEDGE, Subject.of_effect(row))
        states.note(tx, row, "flag acknowledged", by=by, flagged=False)

    flow.run(ledger._store.write(clear))
