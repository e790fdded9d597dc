from datetime import datetime
from enum import IntEnum, StrEnum
from typing import Any, Self

from outlive.db.damage import unreadable
from outlive.db.records import Record
from outlive.errors import OutliveError
from outlive.plans.model import Plan
from outlive.waits.model import Wait


class RunStatus(StrEnum):
    QUEUED = "queued"
    RUNNING = "running"
    WAITING = "waiting"
    COMPLETED = "completed"
    FAILED = "failed"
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
    # Waiting
    APPROVAL = "approval"
    QUESTION = "question"
    EVENT = "event"
    TIMER = "timer"
    UNKNOWN = "unknown"
    CHILD = "child"
    """Stored as `event`, which any build can read, beside the children that it waits for."""
    # Queued
    CRASHED = "crashed"
    HANDED_BACK = "handed_back"
    RETRY = "retry"
    UNSERVED = "unserved"
    """It is due, and no live worker serves its agent at its version."""
    DELAYED = "delayed"
    LIMITED = "limited"
    """A `Limit` has no room for it."""
    # Ended
    ERROR = "error"
    STOPPED = "stopped"
    """A guardrail or a limit ended it on purpose. Stored as no reason, which any build can read."""
    DEADLINE = "deadline"
    BUDGET = "budget"
    DIVERGED = "diverged"
    CRASH_LOOP = "crash_loop"
    SUPERSEDED = "superseded"


class Watched(IntEnum):
    EVENTS = 1
    STREAM = 2
    """By `stream`, whose reader wants the framework's own events, also from a worker."""


class StepKind(StrEnum):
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
    """One entry of a run's journal."""

    seq: int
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
    id: str
    tenant: str
    agent: str
    version: str
    thread: str
    user: str | None
    status: RunStatus
    reason: RunReason | None
    attempt: int
    input: Any
    data: Any
    text: str | None
    output: Any
    error: str | None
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
    """Of the exception that failed it."""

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
    """From `raise_for_status`."""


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
    """A replay asked for something other than what the run's record has in that place."""


class OutOfBounds(OutliveError):
    """Ends a run at its deadline or its budget. No code of the user's sees it."""

    def __init__(self, message: str, reason: RunReason) -> None:
        super().__init__(message)
        self.reason = reason


class Halt(BaseException):
    """Unwinds an attempt that cannot go on now. Let it pass.

    It is no `Exception`, because frameworks turn those into text for the model.
    """
