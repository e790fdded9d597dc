"""The banner after a decision. It is read from the ledger each time, so it stays true."""

from typing import NamedTuple

from outlive.base import flow
from outlive.db import Tx, leases
from outlive.decisions.deciding import Decider
from outlive.decisions.model import Action
from outlive.effects.tables import effects
from outlive.ledger import Ledger
from outlive.operating.roles import name_of
from outlive.operating.steering import find_effect
from outlive.runs import views
from outlive.runs.able_workers import AbleWorkers
from outlive.runs.model import ENDED, RunReason, RunStatus
from outlive.runs.tables import runs
from outlive.runs.undo_requests import open_undo_of

_DONE: dict[str, str] = {
    Action.APPROVE: "Approved.",
    Action.REJECT: "Rejected.",
    Action.ANSWER: "Answered.",
    Action.APPLIED: "Recorded that it happened.",
    Action.NOT_APPLIED: "Recorded that it did not happen.",
}
_WAITS_FOR: dict[str | None, str] = {
    RunReason.APPROVAL: "an approval",
    RunReason.QUESTION: "an answer",
    RunReason.EVENT: "an event",
    RunReason.TIMER: "a time",
    RunReason.UNKNOWN: "an unknown effect to be settled",
    RunReason.CHILD: "a child",
}


class Banner(NamedTuple):
    tone: str
    done: str
    run_id: str | None = None
    now: str = ""
    """How that run stands."""


def banner(ledger: Ledger, who: str, kind: str, subject: str) -> Banner | None:
    store = ledger._store
    if kind == "effect":
        subject = find_effect(ledger, subject).id
    decider = Decider(store, None)
    decision = flow.run(store.read(lambda tx: decider.latest(tx, kind, subject)))
    if decision is None:
        return None
    if decision.by != who:
        done = f"{decision.describe()}."
    else:
        done = _DONE.get(decision.action) or f"You {decision.what}."
    if decision.action == Action.UNDO_EFFECT:  # its own run is left as it is
        key = bytes.fromhex(subject)
        undo = flow.run(store.read(lambda tx: open_undo_of(tx, tx.get(effects, key=key))))
        return _with_run(ledger, done, undo.id if undo else None, is_undo=False)
    return _with_run(ledger, done, decision.run_id, decision.action == Action.UNDO)


def _with_run(ledger: Ledger, done: str, run_id: str | None, is_undo: bool) -> Banner:
    store, tenant = ledger._store, ledger.tenant
    if run_id is None:
        return Banner("good", done)

    def read(tx: Tx) -> Banner:
        row = views.find(tx, tenant, run_id)
        if is_undo and row.undo is not None:
            row = tx.get(runs, key=row.undo) or row
        run = views.view(tx, store, row)
        tone, now = "good", f"is {run.status}."
        if run.status in ENDED:
            tone = "bad" if run.status is RunStatus.FAILED else tone
            now = now if run.status is RunStatus.CANCELLED else f"has {run.status}."
        elif run.status is RunStatus.WAITING:
            tone, now = "held", f"is waiting for {_WAITS_FOR.get(run.reason, 'something else')}."
        elif run.status is RunStatus.RUNNING:
            if leases.owner_gone(tx, store.database, row):
                tone, now = "held", "has lost its process, and no other has taken it over yet."
        elif not AbleWorkers(tx, store.database).serving(row):
            until = "its parent goes on" if row.parent else "the application resumes it"
            tone = "held"
            now = (
                f"is queued, but no live worker serves {name_of(run)}. Nothing more happens until "
                f"one starts, or {until}."
            )
        return Banner(tone, done, run.id, now)

    return flow.run(store.read(read))
