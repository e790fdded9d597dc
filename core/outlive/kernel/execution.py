"""One attempt from its claim to the transaction that says how it ended."""

import asyncio
import contextlib
import contextvars
from collections.abc import Mapping
from typing import Any, NamedTuple

from outlive.base import background, flow, telemetry
from outlive.base.names import digest
from outlive.base.telemetry import log
from outlive.db import Row, Store, Tx, leases
from outlive.db.damage import MALFORMED, unreadable
from outlive.db.store import current_fence
from outlive.effects.policy import backoff
from outlive.errors import DatabaseError, LeaseLost, UnstorableValue, UsageError
from outlive.kernel import audience, frameworks, send_gate
from outlive.kernel.attempt import Attempt, current_attempt
from outlive.kernel.current import CurrentRun
from outlive.kernel.effects.current import sending
from outlive.kernel.places import Place, at
from outlive.kernel.program import Finished, Program
from outlive.kernel.retries import (
    NOT_RETRIED,
    dead_end,
    errors_to_retry,
    short_of_its_record,
    was_signalled,
)
from outlive.runs import failures, journal, turns
from outlive.runs.claims import Claim
from outlive.runs.model import (
    ENDED,
    OutOfBounds,
    ReplayDiverged,
    Run,
    RunReason,
    RunStatus,
    Watched,
)
from outlive.runs.status import move
from outlive.runs.tables import runs
from outlive.runs.view_extras import ViewExtras
from outlive.runs.views import pack_outcome, view

_REASONS = [
    RunReason.UNKNOWN,
    RunReason.APPROVAL,
    RunReason.QUESTION,
    RunReason.CHILD,
    RunReason.EVENT,
    RunReason.TIMER,
]
"""A run that waits for several things gives the first of these."""


class Ending(NamedTuple):
    run: Run | None
    """None if the run has another owner by now."""
    error: BaseException | None = None
    """What to raise to a caller."""


def outside_any_run() -> contextvars.Context:
    """The caller's context, less its run: a run that it starts is no part of that.

    Frameworks and adapters keep the current call, graph and trace in context variables, so theirs
    are as they were before the run began. The application's own are passed on.
    """
    context = now = contextvars.copy_context()
    if (attempt := current_attempt()) is not None and attempt.surroundings is not None:
        context, theirs = attempt.surroundings.copy(), frameworks.context_variables()
        for variable, value in now.items():
            if variable not in theirs:
                context.run(variable.set, value)
    context.run(current_fence.set, None)
    context.run(sending.set, None)
    return context


def _attempt_at(store: Store, claim: Claim, program: Program) -> Attempt:
    """One whose record makes no sense is made only to fail, and executes nothing."""
    if claim.content is not None:
        with contextlib.suppress(*MALFORMED):
            return Attempt(store, claim, report_unknown=program.report_unknown)
    attempt = Attempt(store, Claim(claim.run._replace(deadline_at=None), claim.content, None))
    part = "input" if claim.content is None else "journal"
    attempt.halts.fault = unreadable(f"Run {claim.run.id!r}", part)
    return attempt


async def _traceback_of(error: BaseException) -> str | None:
    """On a thread of its own, since it reads files and the loop's pool may be full of tools."""
    try:
        return await asyncio.wrap_future(background.on_thread(lambda: failures.traceback_of(error)))
    except RuntimeError:  # no thread can be started
        return failures.traceback_of(error)


class Execution:
    """Holds an attempt's lease, for as long as the task that makes this object lives."""

    def __init__(
        self,
        program: Program,
        store: Store,
        claim: Claim,
        *,
        is_patient: bool = False,
        is_called_by_a_run: bool = False,
    ) -> None:
        """It `is_patient` if a caller waits for it, so that it holds no worker's slot."""
        attempt = _attempt_at(store, claim, program)
        attempt.voice.live = program.live
        attempt.undo, self._has_caller = program.undo, is_patient
        attempt.children.is_patient = is_patient and not claim.run.has_slots
        self.attempt, self._program = attempt, program
        self._is_called_by_a_run = is_called_by_a_run
        self._work: asyncio.Task[Finished] | None = None
        self._started_by: str | None = claim.content and claim.content.traceparent
        self._failure: BaseException | None = None
        """What the attempt was recorded as having failed with, also if the run is retried."""
        self._patient = True
        self._loop = loop = asyncio.get_running_loop()
        self.task = asyncio.current_task()
        """The task whose end lets the lease expire."""
        self._lease = leases.heartbeat(attempt.store.database).hold(
            leases.Lease(
                runs,
                attempt.key,
                attempt.number,
                attempt.tenant,
                alive=lambda: loop.is_running() and not (self.task and self.task.done()),
                on_lost=self._on_lost,
            )
        )

    def _on_lost(self) -> None:
        self.attempt.lose(self.attempt.lease_lost())
        self._interrupt()

    def _interrupt(self) -> None:
        with contextlib.suppress(RuntimeError):  # the loop has been closed
            self._loop.call_soon_threadsafe(lambda: self._work and self._work.cancel())

    @property
    def is_sending(self) -> bool:
        guests = tuple(self.attempt.children.guests.values())
        return bool(self.attempt.halts.effects_in_flight) or any(
            g.execution.is_sending for g in guests
        )

    def drain(self) -> None:
        """Any thread may call it."""
        self.attempt.halts.draining = True
        with contextlib.suppress(RuntimeError):
            self._loop.call_soon_threadsafe(self.attempt.drain)

    def _hand_to_a_stream(self) -> None:
        if not self.attempt.is_rooted:
            self.drain()

    def hand_back_now(self) -> None:
        """Stop waiting for the step in hand. An effect in flight goes on under its own lease."""
        self.attempt.halts.draining = self.attempt.halts.drained = True
        self._patient = False
        self._interrupt()
        self.attempt.children.hand_back_now()

    async def perform(self, *, by_worker: bool = False) -> Ending:
        row, database = self.attempt.row, self.attempt.store.database
        hand_back = self._hand_to_a_stream if by_worker else None
        was_streamed = row.watched == Watched.STREAM and self._program.live is not False
        span = telemetry.attempt_span(row, self._started_by, is_agent=self._program.is_agent)
        with (
            telemetry.within(span),
            audience.performing(database, row.key, hand_back, was_streamed=was_streamed) as emit,
        ):
            self.attempt.emit = emit
            ending = await self._perform()
            span.set_attribute("outlive.status", str(ending.run.status) if ending.run else "lost")
            if (error := ending.error if self._failure is None else self._failure) is not None:
                telemetry.mark_failed(span, error)
        if ending.run:
            telemetry.attempt_ended(row.agent, row.id, ending.run.status, ending.run.reason)
        if self.attempt.children.guests:
            has_ended = ending.run is None or ending.run.status in ENDED
            await self.attempt.children.see_off(has_ended=has_ended, has_caller=self._has_caller)
        return ending

    async def _execute(self) -> Finished:
        if (fault := self.attempt.halts.fault) is not None:
            raise fault
        with self.attempt.bind():
            try:
                return await self._program.execute(self.attempt, await self._options())
            except SystemExit as exit:  # asyncio would stop the whole loop for it
                raise RuntimeError(f"The agent called exit({exit.code!r}).") from exit

    async def _options(self) -> dict[str, Any]:
        build, refused = self._program.options, self._program.refused_options
        if build is None:
            return {}
        with at(Place("options")):  # every attempt calls it, and must find what it has started
            built = flow.call(lambda: build(CurrentRun(self.attempt)), inline=True)
            options = await flow.arun(built)
        if not isinstance(options, Mapping | None):
            raise UsageError(f"options(run) must return a dict, not a {type(options).__name__}.")
        for name in options or ():
            if name in refused:
                raise UsageError(f"options(run) may not set {name}: {refused[name]}")
        return dict(options or {})

    async def _perform(self) -> Ending:
        self._work = background.spawn(self._execute(), outside_any_run())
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
        attempt, halts = self.attempt, self.attempt.halts
        try:
            # Effects are shielded, and the process may exit once this returns: let them report.
            await asyncio.sleep(0)
            while self._patient and (halts.effects_in_flight or self._children_get_on):
                await asyncio.sleep(0.005)
            if halts.aside and not (halts.is_over or halts.pauses):
                with contextlib.suppress(LeaseLost):
                    await flow.arun(send_gate.judge_aside(attempt))
            if isinstance(halts.lost, LeaseLost):
                return Ending(None)
            try:
                return await self._commit(result)
            except UnstorableValue as error:
                return await self._commit(error)
        except DatabaseError as error:
            return Ending(None, halts.lost or error)
        finally:
            attempt.lose(attempt.lease_lost())
            leases.heartbeat(attempt.store.database).drop(self._lease)

    @property
    def _children_get_on(self) -> bool:
        """Beside a pause they get as far as they can, so that a person sees all at once."""
        halts = self.attempt.halts
        return bool(halts.pauses and not halts.is_over and self.attempt.children.under_way.total())

    async def _commit(self, result: Finished | BaseException | None) -> Ending:
        attempt, store, halts = self.attempt, self.attempt.store, self.attempt.halts
        if isinstance(result, Exception) and not attempt.halted:
            halts.fault = dead_end(attempt, result)
            is_last = not self._program.retries.allow(result, attempt.row.failures + 1)
            if is_last and (attempt.row.parent or self._is_called_by_a_run):
                halts.fault = halts.fault or short_of_its_record(attempt, result)
            if self._program.retries.limit and was_signalled(attempt, result):
                failures.advise(result, NOT_RETRIED)
        if halts.pauses and not halts.is_over:
            halts.fault = attempt.bounds.overdue()
        if attempt.halted:
            result = None if halts.lost else halts.fault
        if isinstance(result, BaseException) and not isinstance(result, Exception):
            result = RuntimeError(f"The agent was interrupted by {failures.describe(result)}.")
        outcome = None
        if isinstance(result, Finished):
            outcome = pack_outcome(store, text=result.text, output=result.stored)
        elif isinstance(result, OutOfBounds):
            outcome = pack_outcome(store, error=str(result))
        elif result is not None:
            raised = failures.freeze(result)
            text, frames = failures.describe(result), await _traceback_of(result)
            outcome = pack_outcome(store, error=text, raised=raised, traceback=frames)

        def commit(tx: Tx) -> Run | None:
            is_done = isinstance(result, Finished) and not attempt.voice.was_live
            turn, run = (
                attempt.tenure.lock_to_complete(tx) if is_done else turns.lock(tx, attempt.row)
            )
            if run.status != RunStatus.RUNNING or run.attempt != attempt.number:
                return None
            attempt.plan.fold(tx)
            run, near = self._end(tx, turn, run, result, outcome), ViewExtras(tx)
            if isinstance(result, Finished):
                may_have_plan = attempt.number > 1 or attempt.plan.was_used
                near.know(attempt.content._replace(outcome=outcome), may_have_plan=may_have_plan)
            return view(tx, store, run, near)

        run = await flow.arun(store.write(commit, fenced=False))
        if run is not None and isinstance(result, Exception):
            self._failure = result
        # A heartbeat just after the commit finds the lease gone, which takes nothing from it.
        lost = None if isinstance(halts.lost, LeaseLost) else halts.lost
        if run is None or lost is not None:
            return Ending(run, lost)
        if isinstance(result, Finished):
            return Ending(run.model_copy(update={"output": result.output}))
        if result is not None and run.status is RunStatus.QUEUED:
            log.warning("Run %s raised %s, and will be retried", run.id, type(result).__name__)
        raises = run.status is RunStatus.FAILED and not isinstance(result, OutOfBounds)
        return Ending(run, result if raises else None)

    def _end(
        self,
        tx: Tx,
        turn: Row,
        run: Row,
        result: Finished | Exception | None,
        outcome: bytes | None,
    ) -> Row:
        halts = self.attempt.halts
        if isinstance(result, Finished):
            if result.also is not None:
                result.also(tx)
            if self.attempt.has_temporary:
                journal.drop_temporary(tx, run.key)
            return turns.end(tx, turn, run, RunStatus.COMPLETED, outcome=outcome)
        if result is not None:
            return self._fail(tx, turn, run, result, outcome)
        if halts.pauses and not halts.is_over:
            reason = min((pause.reason for pause in halts.pauses), key=_REASONS.index)
            until = min(filter(None, (pause.until for pause in halts.pauses)), default=None)
            store, children = self.attempt.store, frozenset(self.attempt.children.awaited)
            return turns.park(tx, store, turn, run, reason, until, children)
        # After a database error, a pause keeps a worker from spinning on this run.
        delay = 1 if halts.lost else 0
        return move(tx, run, RunStatus.QUEUED, RunReason.HANDED_BACK, due_at=tx.now + delay)

    def _fail(self, tx: Tx, turn: Row, run: Row, error: Exception, outcome: bytes | None) -> Row:
        attempt, retries, failed = self.attempt, self._program.retries, run.failures + 1
        if run.watched == Watched.STREAM:  # it may be streaming that its model has refused
            run = tx.change(runs, run, watched=None)
        if attempt.halts.fault is None:
            journal.doubt(tx, run.key, errors_to_retry(attempt, error))
            if was_signalled(attempt, error):
                key = digest("signalled", run.attempt)
                how = "has retries" if retries.limit else None
                run = journal.append(tx, run, journal.SIGNALLED, how, key)
            elif retries.allow(error, failed):
                return turns.back_off(tx, run, backoff(retries.backoff, failed), outcome)
        reason: RunReason | None = None if retries.is_final(error) else RunReason.ERROR
        if isinstance(error, ReplayDiverged):
            reason = RunReason.DIVERGED
        elif isinstance(error, OutOfBounds):
            reason = error.reason
        return turns.end(tx, turn, run, RunStatus.FAILED, reason, outcome, failures=failed)
