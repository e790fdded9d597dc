"""A caller's way to a run's outcome: own the run, wait for its owner, or clear its thread first."""

import asyncio
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from outlive.base import flow
from outlive.db import Row, Tx
from outlive.kernel.admission import Admission
from outlive.kernel.execution import Execution
from outlive.runs import claims
from outlive.runs.claims import Claim
from outlive.runs.model import ENDED, Run, RunReason, RunStatus, RunTimeout, VersionMismatch
from outlive.runs.tables import runs, turns
from outlive.runs.views import view

_OWN_CALLER_FIRST = 1.0
"""How long a due run is left to the caller that waits for it, before the next in line takes it."""


@dataclass(frozen=True)
class _Due:
    """A run can be claimed, which takes a write."""


@dataclass(frozen=True)
class _Busy:
    """Someone else is at work."""


class Driver:
    def __init__(
        self,
        admission: Admission,
        timeout: float | None = None,
        emit: Callable[[Any], None] | None = None,
    ) -> None:
        self._agent, self._store = admission.program, admission.store
        self._admission, self._emit = admission, emit
        self._deadline = None if timeout is None else time.monotonic() + timeout
        self._key = b""
        self.accepted = False
        self.answered = asyncio.Event()
        """Set once the run has been accepted or refused."""

    async def outcome(self) -> Run:
        try:
            return await self._outcome()
        except Exception as error:
            if (parent := self._admission.parent) is not None:
                await flow.arun(parent.raised(error))
            raise

    async def _outcome(self) -> Run:
        while isinstance(found := await self.own(), Claim):
            ending = await Execution(self._agent, self._store, found, self._emit).perform()
            if ending.error is not None:
                raise ending.error
            if ending.run is not None and ending.run.status is not RunStatus.QUEUED:
                return ending.run
        if found.status is not RunStatus.COMPLETED or found.removed:
            return found
        return found.model_copy(update={"output": await self._agent.load_output(found)})

    async def own(self) -> Claim | Run:
        """The claim on the run, or the run itself if there is nothing for this caller to do."""
        pause = 0.01
        step: Claim | Run | _Due | _Busy = _Due()
        while True:
            if isinstance(step, _Due):
                try:
                    if not self.accepted:
                        await flow.arun(self._admission.hold())
                    step = await flow.arun(self._store.write(self._claim, fenced=False))
                    self.accepted = True
                finally:
                    self.answered.set()
            elif isinstance(step, _Busy):
                await self._check_deadline()
                await asyncio.sleep(pause)
                pause = min(pause * 2, 0.2)
                step = await flow.arun(self._store.read(self._look))
            elif isinstance(step, Run) or step.run.key == self._key:
                return step
            else:
                ending = await Execution(self._agent, self._store, step).perform()
                if ending.error is not None and ending.run is None:
                    raise ending.error
                step = _Due()

    async def _check_deadline(self) -> None:
        if self._deadline is not None and time.monotonic() >= self._deadline:
            store = self._store
            run = await flow.arun(
                store.read(lambda tx: view(tx, store, tx.get(runs, key=self._key)))
            )
            raise RunTimeout(f"Run {run.id!r} is still {run.status}. Ask again with resume.", run)

    def _look(self, tx: Tx) -> Run | _Due | _Busy:
        found = self._next(tx, tx.get(runs, key=self._key))
        return found if isinstance(found, Run | _Busy) else _Due()

    def _claim(self, tx: Tx) -> Claim | Run | _Due | _Busy:
        run = tx.get(runs, key=self._key) if self.accepted else self._admission.admit(tx)
        self._key = run.key
        target = self._next(tx, run)
        if isinstance(target, Run | _Busy):
            return target
        locked = tx.get(runs, key=target.key, lock=True)
        if locked != target:
            return _Due()
        return claims.claim(tx, self._store, locked, self._agent.terms) or _Due()

    def _next(self, tx: Tx, run: Row) -> Row | Run | _Busy:
        """The row of the run to claim, if there is one."""
        store = self._store
        if run.status in ENDED:
            return view(tx, store, run)
        if not self._agent.serves(run):
            raise VersionMismatch(
                f"Run {run.id!r} belongs to {run.agent!r} at version {run.version!r}, and this is "
                f"{self._agent.name!r} at {self._agent.version!r}. Continue it with that code, or "
                "list its version in accepts=.",
                view(tx, store, run),
            )
        if claims.is_due(tx, store, run):
            return run
        if run.status == RunStatus.WAITING:
            # Continuing is how settling an unknown effect is tried again.
            settles = not self.accepted and run.reason == RunReason.UNKNOWN
            return run if settles else view(tx, store, run)
        if run.due_at is not None:
            return _Busy()
        holder = tx.get(runs, key=tx.get(turns, key=run.turn).holder)
        if holder is None or holder.key == run.key:
            return _Busy()  # the turn has passed since the run was read
        if not claims.is_due(tx, store, holder):
            return view(tx, store, run) if holder.status == RunStatus.WAITING else _Busy()
        overdue = tx.now - holder.due_at
        if not self._agent.serves(holder):
            return view(tx, store, run) if overdue > store.database.lease else _Busy()
        unstarted = holder.attempt == 0 and overdue < _OWN_CALLER_FIRST
        return _Busy() if unstarted else holder
