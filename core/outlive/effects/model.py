from dataclasses import dataclass
from datetime import datetime
from enum import StrEnum
from typing import Any, TypeAlias

from outlive.db.records import Record
from outlive.runs.model import Caller, Run, RunStatus


class EffectState(StrEnum):
    """What is known about whether an effect happened."""

    STARTED = "started"
    """Committed just before the call, which is now in flight."""
    COMPLETED = "completed"
    """It happened, and a repeat gets its result."""
    RETRYABLE = "retryable"
    """It did not happen, and may be sent again."""
    WAITING = "waiting"
    """It did not happen, and is sent again when the event of its `WaitFor` arrives."""
    FAILED = "failed"
    """It did not happen. A new call starts it afresh, under a new key."""
    UNKNOWN = "unknown"
    """It may have happened: its body raised some other error, or its process died."""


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
    """The record of one action on the world, such as a refund."""

    id: str
    tenant: str
    name: str
    intent: str | None
    """None if the effect is identified by its place in a run."""
    args: dict[str, Any]
    key: str
    """The idempotency key that its body gets as `current_effect().key`."""
    state: EffectState
    attempt: int
    """The number of its latest attempt to send."""
    result: Any
    error: str | None
    run: Caller
    """Whose call it was. Outside a durable run its `id` is None."""
    flagged: bool
    """A late outcome contradicted a verdict, so check with the service what really happened."""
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
    """How far an undo has got. Each list has the newest effect first.

    - An effect that is in flight or unknown is settled first, and older effects wait for it. They
      wait for an unknown undo too.
    - If an undo raises `Refused`, or its approval is rejected, its effect stands. The others are
      undone, and `status` is `failed`. A refused undo is sent again only if you ask again.
    - Once an effect is undone its intent is free, and a new call sends it under a new key. While
      the undo is under way, such a call makes its run wait, or outside a run raises `InProgress`.
    - A run that had met the effect still replays with the result that it had, and sends nothing.
    - An effect and one that its body calls are each undone by their own `undo`. So declare the
      refund on only one of them.
    - An undo is bound by no deadline, budget or limit.
    - What was pruned or erased cannot be undone, and erasing a user undoes nothing.
    """

    run: Run
    """The run that does the undoing, whose agent is `outlive.undo`."""
    undone: tuple[Effect, ...]
    """The effects that were taken back. They stay `completed`, and have `undone` set."""
    pending: tuple[Effect, ...]
    """The effects that it has yet to take back, or whose outcome is not settled."""
    standing: tuple[Effect, ...]
    """The effects that stay, because they have no `undo` or it was refused."""

    @property
    def status(self) -> RunStatus:
        """The status of `run`."""
        return self.run.status


class Transition(Record):
    """One entry of an effect's trail: the state that it entered, when, by whom and why."""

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
    """The verdict that the effect happened. Callers and `undo` get `result`, in the declared type.

    `ledger.effects.resolve` checks the result against the function's return annotation, whose JSON
    schema is `Effect.returns`. It takes:

    - anything, if the function is a durable agent's tool that has no `undo` and returns one of
      JSON's types, since the result only goes to the model;
    - anything, for an MCP tool, or a function that returns None, has no annotation, or returns a
      framework's own class or a type that pydantic cannot describe;
    - text, if the function returns `str`, where no result is `""`;
    - otherwise, what fits the schema.

    The conversion can still fail, because a validator may refuse the result, and one from
    `reconcile` is not checked beforehand. The effect then stays completed, and the run fails with a
    `ResultUnavailable` that its code cannot catch, until you call `ledger.effects.correct`. The
    result is handed over as it is instead if the declared type is one of JSON's, or if the effect
    was sent by a release that stored no schema.
    """

    result: Any = None


@dataclass(frozen=True)
class NotApplied:
    """The verdict that the effect did not happen, and that no request is still on its way.

    Its run then sends it again. If that run has completed or was cancelled, the next call with the
    same arguments sends it under the same key, and a call with other arguments starts afresh under
    a new key. For an effect made outside a run, other arguments remain a conflict.
    """


Verdict: TypeAlias = Applied | NotApplied
