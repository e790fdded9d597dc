"""A caller's way to a run's outcome: own the run, wait for its owner, or clear its thread first."""

import asyncio
import contextlib
import time
from dataclasses import dataclass
from enum import Enum, auto
from typing import Any

from outlive.base import background, flow
from outlive.base.flow import Flow
from outlive.db import Row, Store, Tx
from outlive.db.database import Database
from outlive.effects.declared import Declared
from outlive.kernel import audience, removed_results, undo_run
from outlive.kernel.admission import Admission
from outlive.kernel.children import Parent, Placed
from outlive.kernel.execution import Ending, Execution, outside_any_run
from outlive.kernel.program import Program
from outlive.runs import claims, journal
from outlive.runs.able_workers import AbleWorkers
from outlive.runs.claims import Claim
from outlive.runs.model import ENDED, Run, RunReason, RunStatus, RunTimeout, VersionMismatch
from outlive.runs.outlook import Outlook, ahead_of, is_delayed, is_due, outlook
from outlive.runs.tables import run_key, runs
from outlive.runs.views import view

_OWN_CALLER_FIRST = 1.0
"""How long a due run is left to the caller that waits for it, before the next in line takes it."""


@dataclass(frozen=True)
class _Due:
    """A run can be claimed, which takes a write."""


class Idle(Enum):
    """Why there is nothing to claim."""

    BUSY = auto()
    """Someone else is at work."""
    RESTING = auto()


def next_step(
    tx: Tx,
    database: Database,
    program: Program,
    run: Row,
    *,
    settles: bool,
    staff: AbleWorkers | None = None,
) -> Row | Idle:
    """The row to claim so that an open run gets on: its own, or that of the run ahead of it.

    Continuing a run that waits for an unknown effect is how it `settles` that again.
    """
    if is_due(tx, database, run):
        return run
    if run.status == RunStatus.WAITING:
        ahead = outlook(tx, database, run, staff)
        is_unknown = run.reason == RunReason.UNKNOWN or ahead is Outlook.UNKNOWN
        if ahead is Outlook.DUE or (settles and is_unknown):
            return run
        return Idle.BUSY if ahead is Outlook.BUSY else Idle.RESTING
    if (holder := ahead_of(tx, run)) is None:
        return Idle.RESTING if is_delayed(tx, run) else Idle.BUSY
    if (ahead := outlook(tx, database, holder, staff)) is not Outlook.DUE:
        return Idle.BUSY if ahead is Outlook.BUSY else Idle.RESTING
    overdue = tx.now - (holder.due_at or holder.updated_at)
    if not program.serves(holder):
        return Idle.RESTING if overdue > database.lease else Idle.BUSY
    is_left_to_caller = holder.attempt == 0 and holder.parent is None
    return Idle.BUSY if is_left_to_caller and overdue < _OWN_CALLER_FIRST else holder


def mismatch(tx: Tx, store: Store, program: Program, run: Row) -> VersionMismatch:
    return VersionMismatch(
        f"Run {run.id!r} belongs to {run.agent!r} at version {run.version!r}, and this is "
        f"{program.name!r} at {program.version!r}. Continue it with that code, or list its "
        "version in accepts=.",
        view(tx, store, run),
    )


async def drive_undo(
    declared: Declared, store: Store, undo: bytes | None = None, *, of: bytes | None = None
) -> None:
    """Bring an undo, or that `of` a run, to its end or to a wait. Its run says how that went."""

    async def drive() -> None:
        row = await flow.arun(
            store.read(lambda tx: tx.get(runs, key=undo or tx.get(runs, key=of).undo))
        )
        if row.status not in ENDED:
            program = undo_run.program_of(declared, row.version)
            with contextlib.suppress(undo_run.UndoIncomplete):
                await Driver(
                    Admission(program, Store(store.database, row.tenant), Placed(row.id))
                ).outcome()

    await background.outcome(background.spawn(drive(), outside_any_run()))


class Driver:
    def __init__(
        self, admission: Admission, timeout: float | None = None, emit: audience.Emit | None = None
    ) -> None:
        self._agent, self._store = admission.program, admission.store
        self._admission, self._emit = admission, emit
        self._deadline = None if timeout is None else time.monotonic() + timeout
        self._key = b""
        self._left_failed: Exception | None = None
        self._has_failed = self.accepted = False
        self.answered = asyncio.Event()
        """Set once the run has been accepted or refused."""

    async def outcome(self) -> Run:
        key = run_key(self._store.tenant, self._admission.run_id)
        heard = self._emit and audience.listening(self._store.database, key, self._emit)
        caller = self._admission.caller
        try:
            with heard or contextlib.nullcontext():
                run = await self._outcome()
        except Exception as error:
            if caller is not None:
                await flow.arun(self._before_raising(caller, error))
            raise
        if caller is None:
            return run
        if run.status is RunStatus.FAILED:
            await flow.arun(self._note_that_a_run_knows(caller))
        is_new = not caller.is_repeat
        return await flow.arun(removed_results.guarded(caller.attempt, key, run, is_new=is_new))

    def _before_raising(self, caller: Parent, error: Exception) -> Flow[None]:
        is_shared = self._store.database.is_same(caller.attempt.store.database)
        if self._has_failed or error is self._left_failed:
            yield from self._note_that_a_run_knows(caller)
        else:
            caller.met_outage(error, is_accepted=self.accepted or is_shared)
        yield from caller.raised(error)

    def _note_that_a_run_knows(self, caller: Parent) -> Flow[None]:
        def note(tx: Tx) -> None:
            run = tx.get(runs, key=self._key, lock=True)
            if run.request is not None and run.parent is None:
                journal.append(tx, run, journal.KNOWN, caller.attempt.key.hex())

        return self._store.write_for(caller.attempt, note)

    async def _outcome(self) -> Run:
        while isinstance(found := await self.own(), Claim):
            how = {"is_patient": True, "is_called_by_a_run": self._admission.caller is not None}
            execution = Execution(self._agent, self._store, found, **how)
            run, error = await execution.perform()
            await self._finish_undo(run)
            if error is not None:
                self._has_failed = run is not None and run.status is RunStatus.FAILED
                if run is None or not self._admission.is_own_child(found.run):
                    raise error
                assert self._admission.parent is not None
                self._admission.parent.attempt.children.ended[self._key] = Ending(run, error)
                return run
            is_parked_on_children = (
                run and run.status not in ENDED and execution.attempt.children.awaited
            )
            if run and run.status is not RunStatus.QUEUED and not is_parked_on_children:
                return run
        await self._finish_undo(found)
        if self._left_failed is not None:
            raise self._left_failed
        if found.status is not RunStatus.COMPLETED or found.removed:
            return found
        return found.model_copy(
            update={"output": await self._agent.load_output(found.raise_for_status())}
        )

    async def _finish_undo(self, run: Run | None) -> None:
        if run is not None and run.undone:
            await drive_undo(self._agent.declared, self._store, of=self._key)

    async def own(self) -> Claim | Run:
        """The claim on the run, or the run itself if there is nothing for this caller to do."""
        pause = 0.01
        step: Claim | Run | _Due | Idle = _Due()
        while True:
            if isinstance(step, _Due):
                try:
                    if not self.accepted:
                        await flow.arun(self._admission.hold())
                    step = await flow.arun(self._store.write(self._claim, fenced=False))
                    if self._emit and not self.accepted:
                        audience.call_for(self._store.database, self._key)
                    self.accepted = True
                finally:
                    self.answered.set()
            elif isinstance(step, Idle):
                await self._check_deadline()
                await asyncio.sleep(pause)
                pause = min(pause * 2, 0.2)
                step = await flow.arun(self._store.read(self._look))
            elif isinstance(step, Run) or step.run.key == self._key:
                return step
            else:
                ending = await Execution(self._agent, self._store, step, is_patient=True).perform()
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

    def _look(self, tx: Tx) -> Run | _Due | Idle:
        found = self._next(tx, tx.get(runs, key=self._key))
        return found if isinstance(found, Run | Idle) else _Due()

    def _claim(self, tx: Tx) -> Claim | Run | _Due | Idle:
        run = tx.get(runs, key=self._key) if self.accepted else self._admission.admit(tx)
        self._key = run.key
        if not self.accepted:
            self._left_failed = self._admission.error_of(tx, run)
        target = self._next(tx, run)
        if isinstance(target, Run | Idle):
            return target
        made_from = self._admission.request if target is run and tx.is_draft(runs, run) else None
        if not made_from and tx.get(runs, key=target.key, lock=True) != target:
            return _Due()
        how: dict[str, Any] = {
            "by_parent": self._admission.parent is not None,
            "request": made_from,
        }
        return claims.claim(tx, self._store, target, self._agent.terms, **how) or _Due()

    def _next(self, tx: Tx, run: Row) -> Row | Run | Idle:
        """The row of the run to claim, if there is one."""
        store, program, parent = self._store, self._agent, self._admission.parent
        if run.status in ENDED:
            return view(tx, store, run)
        if not program.serves(run):
            raise mismatch(tx, store, program, run)
        step = next_step(tx, store.database, program, run, settles=not self.accepted)
        # Its parent may hold the very slot that it needs, and has to park.
        is_held_child = run.held and parent and run.parent == parent.attempt.key
        gives_up = step is Idle.RESTING or (step is Idle.BUSY and is_held_child)
        return view(tx, store, run) if gives_up else step
