from datetime import datetime
from enum import IntEnum, StrEnum
from typing import Any, Self

from outlive.db.damage import unreadable
from outlive.db.records import Record
from outlive.errors import OutliveError
from outlive.plans.model import Plan
from outlive.waits.model import Wait


class RunStatus(StrEnum):
    """Where a run stands. `Run.reason` says why."""

    QUEUED = "queued"
    """It is stored, and nobody is executing it yet."""
    RUNNING = "running"
    """One process has its lease, and is executing it."""
    WAITING = "waiting"
    """It needs an answer, an event, a time, a verdict or a child, and holds no process."""
    COMPLETED = "completed"
    FAILED = "failed"
    """It can be continued from its record, until its thread has had a later run."""
    CANCELLED = "cancelled"


ENDED = frozenset({RunStatus.COMPLETED, RunStatus.FAILED, RunStatus.CANCELLED})

TRANSITIONS: dict[RunStatus, frozenset[RunStatus]] = {
    RunStatus.QUEUED: frozenset({RunStatus.RUNNING, RunStatus.CANCELLED}),
    RunStatus.RUNNING: ENDED | {RunStatus.WAITING, RunStatus.QUEUED},
    RunStatus.WAITING: frozenset({RunStatus.QUEUED, RunStatus.CANCELLED}),
    RunStatus.COMPLETED: frozenset(),
    RunStatus.FAILED: frozenset({RunStatus.QUEUED}),
    RunStatus.CANCELLED: frozenset(),
}


class RunReason(StrEnum):
    """Why a run is waiting, queued, failed or cancelled."""

    APPROVAL = "approval"
    """Waiting for a person to approve a call."""
    QUESTION = "question"
    """Waiting for a person's answer."""
    EVENT = "event"
    """Waiting for `ledger.signal`."""
    TIMER = "timer"
    """Waiting for a time."""
    UNKNOWN = "unknown"
    """Waiting for an unknown effect to be settled."""
    # Stored as `event`, which any build can read, beside the children that it waits for.
    CHILD = "child"
    """Waiting for a child."""
    CRASHED = "crashed"
    """Queued because its process died."""
    HANDED_BACK = "handed_back"
    """Queued because its worker was stopped."""
    RETRY = "retry"
    """Queued to be tried again."""
    UNSERVED = "unserved"
    """Queued and due, but no live worker serves its agent at its version."""
    DELAYED = "delayed"
    """Queued until its `delay` or `at`."""
    LIMITED = "limited"
    """Queued until a `Limit` has room for it."""
    ERROR = "error"
    """Failed with an exception."""
    STOPPED = "stopped"  # stored as no reason, which any build can read
    """Failed because a guardrail or one of the framework's limits ended it on purpose.

    It raises no alarm, and only `resume` or `ledger.runs.retry` tries it again.
    """
    DEADLINE = "deadline"
    """Failed because its deadline passed."""
    BUDGET = "budget"
    """Failed because its budget was used up."""
    DIVERGED = "diverged"
    """Failed because its replay took another path. See `ReplayDiverged`."""
    CRASH_LOOP = "crash_loop"
    """Failed because its process died again and again. See `Worker`."""
    SUPERSEDED = "superseded"
    """Cancelled by a newer message on its thread."""


class Watched(IntEnum):
    EVENTS = 1
    STREAM = 2
    """By `stream`, whose reader wants the framework's own events, also from a worker."""


class StepKind(StrEnum):
    """What an entry of a run's record is about."""

    STATUS = "status"
    MODEL = "model"
    TOOL = "tool"
    STEP = "step"
    EFFECT = "effect"
    WAIT = "wait"
    PLAN = "plan"
    ERROR = "error"
    """An exception that a step, a tool or an effect raised, and raises again on replay."""
    REFUSAL = "refusal"
    """Likewise, in runs from before revision 0002, for an effect outside a job's own task."""
    NOTE = "note"
    """An adapter's own bookkeeping."""


PROGRESS = frozenset({StepKind.MODEL, StepKind.TOOL, StepKind.STEP, StepKind.EFFECT, StepKind.PLAN})


class Step(Record):
    """One entry of a run's record: a change of status, a model reply, a result or a wait."""

    seq: int
    """Its number in the record, to pass as `after=`."""
    kind: StepKind
    name: str
    """The new status, or the name of the model, tool, step or effect."""
    detail: str | None
    """The reason for a status, or the id of an effect or a wait."""
    value: Any
    attempt: int
    at: datetime
    damaged: tuple[str, ...] = ()
    """The fields that could not be read, and are empty."""


class Caller(Record):
    """On whose behalf a tool is called. It comes from the application, never from a model."""

    tenant: str
    thread: str | None = None
    user: str | None = None
    id: str | None = None
    """The run's id, inside a durable run."""


class Run(Record):
    """One input to an agent or a job, and what has become of it, as of when it was read."""

    id: str
    tenant: str
    agent: str
    version: str
    thread: str
    user: str | None
    status: RunStatus
    reason: RunReason | None
    attempt: int
    """How many attempts have begun."""
    input: Any
    data: Any
    text: str | None
    """The final reply as text, or a job's result if that is a string."""
    output: Any
    """A job's return value or, from `run` and `resume`, the framework's own result.

    `ledger.runs` knows no framework, so it gives only what was stored to rebuild that result.
    """
    error: str | None
    """Why it failed, in words."""
    waits: tuple[Wait, ...]
    """The waits that are open: its own, and those of the children that it waits for."""
    plan: Plan | None
    removed: bool
    """The run was erased or pruned: it is done, and its content is gone."""
    created_at: datetime
    updated_at: datetime
    parent: str | None = None
    """The id of the run whose child it is."""
    priority: int = 0
    undone: bool = False
    """Its undo has been asked for, or its parent's. The effects say how far that has got."""
    damaged: tuple[str, ...] = ()
    """The fields that could not be read, and are empty."""
    traceback: str | None = None
    """The exception that failed it, as Python prints it: with its causes, but no local variables.

    Credentials in URLs and headers are masked, as is what follows a name such as `password=`.
    Beyond 32,000 characters its middle is left out. It is encrypted and erased with the run.
    Models, parent runs, notices, and AG-UI or A2A clients do not get it. That of an earlier try is
    in the `value` of its status in `ledger.runs.steps`.
    """

    def raise_for_status(self) -> Self:
        """Return the run if it completed, and raise `RunNotCompleted` otherwise."""
        if self.status is RunStatus.COMPLETED:
            if "output" in self.damaged:
                raise unreadable(f"Run {self.id!r}", "output")
            return self
        why = f" ({self.reason})" if self.reason else ""
        raise RunNotCompleted(f"Run {self.id!r} is {self.status}{why}. {self.error or ''}", self)


class RunError(OutliveError):
    """An error about a run that exists. `run` is that run."""

    def __init__(self, message: str, run: Run) -> None:
        super().__init__(message.strip())
        self.run = run


class RunNotCompleted(RunError):
    """The run has not completed, from `Run.raise_for_status` or `Child.result`."""


class RunConflict(RunError):
    """The id belongs to a run with other input, or of another agent, thread or user."""


class RunTimeout(RunError, TimeoutError):
    """The run did not end within `timeout=`. It goes on."""


class NotRetryable(RunError):
    """The run has not failed, or its thread has moved on."""


class VersionMismatch(RunError):
    """The run was started by an agent or a version that this code does not serve."""


class ThreadWaiting(RunError):
    """The thread's current run waits for a person or an event, so a new message was refused."""

    @property
    def waits(self) -> tuple[Wait, ...]:
        return self.run.waits


class ReplayDiverged(OutliveError):
    """A replay took another path than the run's record, so the run stopped and sent nothing new.

    The run fails with the reason `diverged`, and its `error` names what it came to and what it
    missed. The usual cause is that something outside a step picks the path: the clock, the order of
    a `set`, or a query such as `unpaid_orders()` that no longer lists what the run has done. New
    code can do it too. Mend the cause and `resume`, or let the run go its new way with
    `ledger.runs.retry(id, allow_divergence=True, by="ann")`.
    """


class OutOfBounds(OutliveError):
    """Ends a run at its deadline or its budget. No code of the user's sees it."""

    def __init__(self, message: str, reason: RunReason) -> None:
        super().__init__(message)
        self.reason = reason


class Halt(BaseException):
    """Unwinds an attempt that cannot go on now. Let it pass.

    It is no `Exception`, because frameworks turn those into text for the model.
    """
