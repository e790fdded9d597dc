"""One attempt from its claim to the transaction that says how it ended."""

import asyncio
import contextlib
import contextvars
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from typing import Any

from outlive.base import background, flow, telemetry
from outlive.base.telemetry import log
from outlive.db import Row, Tx, leases
from outlive.db.store import current_fence
from outlive.effects.policy import backoff
from outlive.errors import DatabaseError, LeaseLost, UnreadableValue, UnstorableValue
from outlive.kernel.attempt import Attempt
from outlive.kernel.effects.current import sending
from outlive.runs import failures, turns
from outlive.runs.model import ReplayDiverged, Run, RunReason, RunStatus
from outlive.runs.status import move
from outlive.runs.tables import runs
from outlive.runs.views import pack_outcome, view

_REASONS = [
    RunReason.UNKNOWN,
    RunReason.APPROVAL,
    RunReason.QUESTION,
    RunReason.EVENT,
    RunReason.TIMER,
]
"""A run that waits for several things gives the first of these."""


@dataclass(frozen=True)
class Finished:
    """What an adapter returns when the framework has run to its end."""

    output: Any
    """The framework's own result."""
    text: str | None
    stored: Any
    """What `Durable._load_output` makes the result from. It must not grow with the thread."""
    also: Callable[[Tx], Any] | None = None
    """Runs in the transaction that completes the run."""


@dataclass(frozen=True)
class Retries:
    limit: int = 0
    backoff: float = 1


@dataclass(frozen=True)
class Ending:
    run: Run | None
    """None if the run has another owner by now."""
    error: BaseException | None = None
    """What to raise to a caller."""


def outside_any_run() -> contextvars.Context:
    """The caller's context, less its run and effect: a run that it starts is not part of those."""
    context = contextvars.copy_context()
    context.run(current_fence.set, None)
    context.run(sending.set, None)
    return context


class Execution:
    """Holds an attempt's lease, for as long as the task that makes this object lives."""

    def __init__(self, attempt: Attempt, retries: Retries) -> None:
        self.attempt = attempt
        self._retries = retries
        self._work: asyncio.Task[Finished] | None = None
        self._patient = True
        self._loop = loop = asyncio.get_running_loop()
        self.task = asyncio.current_task()
        """The task whose end lets the lease expire."""
        self._lease = leases.heartbeat(attempt.store.database).hold(
            leases.Lease(
                runs,
                attempt.key,
                attempt.number,
                alive=lambda: loop.is_running() and not (self.task and self.task.done()),
                on_lost=self._on_lost,
            )
        )

    def _on_lost(self) -> None:
        self.attempt.lose(self.attempt.lease_lost())
        with contextlib.suppress(RuntimeError):  # the loop has been closed
            self._loop.call_soon_threadsafe(self._interrupt)

    def _interrupt(self) -> None:
        if self._work is not None:
            self._work.cancel()

    def hand_back_now(self) -> None:
        """Stop waiting for the step in hand. An effect in flight goes on under its own lease."""
        self.attempt.draining = self.attempt.drained = True
        self._patient = False
        self._interrupt()

    async def perform(self, execute: Callable[[Attempt], Awaitable[Finished]]) -> Ending:
        row = self.attempt.row
        about = {"run": row.id, "agent": row.agent, "version": row.version, "attempt": row.attempt}
        with telemetry.span("attempt", **about) as span:
            ending = await self._perform(execute)
            span.set_attribute("outlive.status", str(ending.run.status) if ending.run else "lost")
        if ending.run:
            telemetry.attempt_ended(row.agent, row.id, ending.run.status, ending.run.reason)
        return ending

    async def _perform(self, execute: Callable[[Attempt], Awaitable[Finished]]) -> Ending:
        async def work() -> Finished:
            with self.attempt.bind():
                try:
                    return await execute(self.attempt)
                except SystemExit as exit:  # asyncio would stop the whole loop for it
                    raise RuntimeError(f"The agent called exit({exit.code!r}).") from exit

        self._work = background.spawn(work(), outside_any_run())
        try:
            await asyncio.wait([self._work])
        except asyncio.CancelledError:
            # Callers only detach, so the loop itself is shutting down.
            self.hand_back_now()
            await self.conclude(None)
            raise
        try:
            result: Finished | BaseException = self._work.result()
        except BaseException as error:
            result = error
        return await self.conclude(result)

    async def conclude(self, result: Finished | BaseException | None) -> Ending:
        """Record how the attempt ended, and give up the lease. None hands the run back."""
        attempt = self.attempt
        try:
            # Effects are shielded, and the process may exit once this returns: let them report.
            await asyncio.sleep(0)
            while attempt.effects_in_flight and self._patient:
                await asyncio.sleep(0.005)
            if isinstance(attempt.lost, LeaseLost):
                return Ending(None)
            try:
                return await self._commit(result)
            except UnstorableValue as error:
                return await self._commit(error)
        except DatabaseError as error:
            return Ending(None, attempt.lost or error)
        finally:
            attempt.lose(attempt.lease_lost())
            leases.heartbeat(attempt.store.database).drop(self._lease)

    async def _commit(self, result: Finished | BaseException | None) -> Ending:
        attempt, store = self.attempt, self.attempt.store
        if attempt.halted:
            result = None if attempt.lost else attempt.fault
        if isinstance(result, BaseException) and not isinstance(result, Exception):
            result = RuntimeError(f"The agent was interrupted by {result!r}.")
        outcome = None
        if isinstance(result, Finished):
            outcome = pack_outcome(store, text=result.text, output=result.stored)
        elif result is not None:
            outcome = pack_outcome(store, error=failures.describe(result))

        def commit(tx: Tx) -> Run | UnreadableValue | None:
            turn, run = turns.lock(tx, attempt.row)
            if run.status != RunStatus.RUNNING or run.attempt != attempt.number:
                return None
            ended = self._end(tx, turn, run, result, outcome)
            try:
                return view(tx, store, ended)
            except UnreadableValue as error:  # a damaged payload must not undo the ending
                return error

        run = await flow.arun(store.write(commit, fenced=False))
        if isinstance(run, UnreadableValue):
            return Ending(None, run)
        # A heartbeat just after the commit finds the lease gone, which takes nothing from it.
        lost = None if isinstance(attempt.lost, LeaseLost) else attempt.lost
        if run is None or lost is not None:
            return Ending(run, lost)
        if isinstance(result, Finished):
            return Ending(run.model_copy(update={"output": result.output}))
        if result is not None and run.status is RunStatus.QUEUED:
            log.warning("Run %s raised %s, and will be retried", run.id, type(result).__name__)
        return Ending(run, result if run.status is RunStatus.FAILED else None)

    def _end(
        self,
        tx: Tx,
        turn: Row,
        run: Row,
        result: Finished | Exception | None,
        outcome: bytes | None,
    ) -> Row:
        attempt = self.attempt
        if isinstance(result, Finished):
            if result.also is not None:
                result.also(tx)
            return turns.end(tx, turn, run, RunStatus.COMPLETED, outcome=outcome)
        if result is not None:
            failed = run.failures + 1
            if failed <= self._retries.limit and attempt.fault is None:
                return turns.back_off(tx, run, backoff(self._retries.backoff, failed), outcome)
            reason = RunReason.DIVERGED if isinstance(result, ReplayDiverged) else RunReason.ERROR
            return turns.end(tx, turn, run, RunStatus.FAILED, reason, outcome, failures=failed)
        if attempt.pauses and not attempt.lost and not attempt.drained:
            reason = min((pause.reason for pause in attempt.pauses), key=_REASONS.index)
            times = [pause.until for pause in attempt.pauses if pause.until is not None]
            return turns.park(tx, turn, run, reason, min(times, default=None))
        # After a database error, a pause keeps a worker from spinning on this run.
        delay = 1 if attempt.lost else 0
        return move(tx, run, RunStatus.QUEUED, RunReason.HANDED_BACK, due_at=tx.now + delay)
