from dataclasses import dataclass
from datetime import datetime
from enum import StrEnum
from typing import Any, TypeAlias

from outlive.db.records import Record
from outlive.runs.model import Caller, Run, RunStatus


class EffectState(StrEnum):
    STARTED = "started"
    COMPLETED = "completed"
    RETRYABLE = "retryable"
    WAITING = "waiting"
    FAILED = "failed"
    UNKNOWN = "unknown"


_S = EffectState

# The three not-applied states lead to `completed` only when a late result disproves a verdict.
TRANSITIONS: dict[EffectState, frozenset[EffectState]] = {
    _S.STARTED: frozenset({_S.COMPLETED, _S.RETRYABLE, _S.FAILED, _S.WAITING, _S.UNKNOWN}),
    _S.RETRYABLE: frozenset({_S.STARTED, _S.FAILED, _S.COMPLETED}),
    _S.WAITING: frozenset({_S.STARTED, _S.FAILED, _S.COMPLETED}),
    _S.FAILED: frozenset({_S.STARTED, _S.COMPLETED}),
    _S.UNKNOWN: frozenset({_S.COMPLETED, _S.RETRYABLE, _S.STARTED}),
    _S.COMPLETED: frozenset(),
}


class Undoing(StrEnum):
    BEGUN = "begun"
    DONE = "done"


class Effect(Record):
    id: str
    tenant: str
    name: str
    intent: str | None
    """None if the effect is identified by its place in a run."""
    args: dict[str, Any]
    key: str
    """What the tool hands the service."""
    state: EffectState
    attempt: int
    result: Any
    error: str | None
    run: Caller
    """Whose call it was. Outside a durable run its `id` is None."""
    flagged: bool
    """A late result contradicted a verdict, so the effect may have happened twice."""
    removed: bool
    """It was erased or pruned: done, with its arguments and result removed."""
    created_at: datetime
    updated_at: datetime
    undone: bool = False
    """It was completed, and has since been taken back."""
    undoes: str | None = None
    """The id of the effect that this one takes back."""
    damaged: tuple[str, ...] = ()
    """The fields that could not be read, and are empty."""
    returns: dict[str, Any] | None = None
    """The JSON schema of its result, if that is known and a person may have to enter one."""
    correctable: bool = False
    """Its result came with a verdict, or could not be stored, so `effects.correct` takes one."""

    @property
    def run_id(self) -> str | None:
        return self.run.id


class Undo(Record):
    """How far an undo has got. Each list has the newest effect first."""

    run: Run
    """The run that does the undoing. It waits for an unknown effect, and fails on a refusal."""
    undone: tuple[Effect, ...]
    pending: tuple[Effect, ...]
    """Those that it has yet to take back, or to hear of."""
    standing: tuple[Effect, ...]
    """Those that stay: they have no `undo`, or that failed."""

    @property
    def status(self) -> RunStatus:
        return self.run.status


class Transition(Record):
    """One entry of an effect's trail."""

    state: EffectState
    attempt: int
    at: datetime
    by: str
    why: str
    detail: Any
    damaged: tuple[str, ...] = ()
    """The fields that could not be read, and are empty."""


@dataclass(frozen=True)
class Applied:
    """The verdict that the effect happened. Callers get `result`, in the declared type."""

    result: Any = None


@dataclass(frozen=True)
class NotApplied:
    """The verdict that the effect did not happen, and that no request is still on its way."""


Verdict: TypeAlias = Applied | NotApplied
