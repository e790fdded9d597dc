"""Runs that a framework's own server executes, on threads that its clients name."""

from dataclasses import dataclass
from typing import Any

from sqlalchemy import bindparam, select

from outlive.db import Query, Row, Tx
from outlive.history.threads import ThreadOwnedByAnother
from outlive.kernel.addressing import Addressing
from outlive.kernel.admission import Admission
from outlive.kernel.driving import Driver
from outlive.kernel.durable import Durable
from outlive.kernel.execution import Execution
from outlive.runs import turns
from outlive.runs.claims import Claim
from outlive.runs.model import Run
from outlive.runs.tables import runs, turn_key

_earlier = (
    select(runs.c.key)
    .where(runs.c.turn == bindparam("turn"), runs.c.position < bindparam("before"))
    .limit(1)
)
_EARLIER = Query(_earlier)
_EARLIER_OF_AGENT = Query(_earlier.where(runs.c.agent == bindparam("agent")))


@dataclass(frozen=True)
class _UnlessTaken(Admission):
    otherwise: str = ""

    def admit(self, tx: Tx) -> Row:
        if turns.has_runs(tx, turn_key(self.store.tenant, self.otherwise)):
            raise ThreadOwnedByAnother(self.otherwise)
        run = super().admit(tx)  # which locks the thread, and is undone by an error
        before = {"turn": run.turn, "before": run.position}
        is_first = tx.first(_EARLIER, **before) is None
        if not is_first and tx.first(_EARLIER_OF_AGENT, **before, agent=run.agent) is None:
            raise ThreadOwnedByAnother(run.thread)
        return run


async def adopt(
    agent: Durable, input: Any, *, thread: str, otherwise: str, user: str, run_id: str, data: Any
) -> Execution | Run:
    """Own a run that the caller executes itself, and ends with `Execution.conclude`.

    A client's name for its conversation is unique only for one agent and user. So the run takes
    `thread` unless that is someone else's, and `otherwise` if it is, or was for an earlier run.
    If there is nothing to execute, the run is returned instead.
    """

    async def own(name: str) -> Execution | Run:
        to: Addressing = {"thread": name, "user": user, "run_id": run_id, "data": data}
        admission = agent._sending(input, to, is_child=False)
        if name != otherwise:
            admission = _UnlessTaken(**vars(admission), otherwise=otherwise)
        found = await Driver(admission).own()
        return (
            Execution(admission.program, admission.store, found)
            if isinstance(found, Claim)
            else found
        )

    try:
        return await own(thread)
    except ThreadOwnedByAnother:
        return await own(otherwise)
