"""The transaction after an effect: what one attempt reported, and what follows from it."""

from dataclasses import dataclass
from typing import Any

from outlive.db import Row, Tx
from outlive.effects import inner, states
from outlive.effects.errors import EffectError, Refused, TryAgain, WaitFor
from outlive.effects.model import EffectState
from outlive.effects.tables import effects
from outlive.errors import UnstorableValue
from outlive.kernel.effects.call import Call
from outlive.runs import failures
from outlive.runs.model import RunStatus, StepKind
from outlive.runs.tables import runs


@dataclass(frozen=True)
class Outcome:
    state: EffectState
    why: str
    result: bytes | None = None
    error: bytes | None = None
    delay: float | None = None
    """The pause before a retry, or the time allowed for `event`."""
    event: str | None = None
    counts: bool = True
    """Whether the attempt counts against the policy's limit."""
    inner: frozenset[bytes] = frozenset()
    """If it has failed: the targets of the sends that its body has come to."""


PAUSED = Outcome(EffectState.RETRYABLE, "paused by its framework", counts=False)


def of_result(call: Call, value: Any, changes: Any) -> Outcome:
    try:
        result = states.pack_result(call.store, call.name, value, changes)
    except Exception as error:
        # Whatever is wrong with the result, the effect has happened.
        text = str(error) if isinstance(error, UnstorableValue) else failures.describe(error)
        return Outcome(EffectState.COMPLETED, "returned", error=call.store.pack(text, "The error"))
    return Outcome(EffectState.COMPLETED, "returned", result)


def of_error(call: Call, error: BaseException, *, has_acted: bool = False) -> Outcome:
    policy: Any = call.policy
    text = call.store.pack(failures.describe(error), "The error")
    if has_acted or isinstance(error, EffectError):
        # That is about an effect inside this one, and says nothing of what else the body did.
        return Outcome(EffectState.UNKNOWN, "raised", error=text)
    if isinstance(error, WaitFor):
        why, state = "needs an event", EffectState.WAITING
        return Outcome(state, why, error=text, delay=error.timeout, event=error.event, counts=False)
    if isinstance(error, TryAgain):
        return Outcome(EffectState.RETRYABLE, "not applied", error=text, delay=error.after)
    if isinstance(error, (Refused, *policy.fail_on)):
        return Outcome(EffectState.FAILED, "refused", error=text)
    if isinstance(error, policy.retry_on):
        return Outcome(EffectState.RETRYABLE, "not applied", error=text)
    return Outcome(EffectState.UNKNOWN, "raised", error=text)


def trace_of(call: Call) -> str | None:
    """Its caller sees the result from now on, which orders it among the run's other outcomes."""
    if call.attempt is None or call.spot is None:
        return None
    return call.attempt.trail.trace(call.spot, excuses=False).pack()


def record(tx: Tx, call: Call, started: Row, outcome: Outcome, trace: str | None) -> Row:
    """Store the outcome of the attempt that made `started`, and return the effect's row.

    No run fences this: a result is evidence, whoever owns the run by now.
    """
    if call.attempt is not None and outcome.state is EffectState.COMPLETED:
        about = {"detail": started.key.hex(), "trace": trace}
        call.attempt.tenure.note_if_held(tx, StepKind.EFFECT, call.name, **about)
    row = tx.guess_row(effects, started, ("due_at",), key=started.key)()  # a heartbeat moves that
    if outcome.state is EffectState.COMPLETED:
        tx.guess_now()
    if row.state != EffectState.STARTED or row.attempt != started.attempt:
        return _record_late(tx, row, started.attempt, outcome)
    if outcome.state is EffectState.COMPLETED:
        return _complete(tx, row, outcome.why, outcome)
    error = None if row.call is None else outcome.error
    columns: dict[str, Any] = {"error": error, "detail": error}
    if outcome.state is EffectState.UNKNOWN:
        return states.doubt(tx, row, outcome.why, **columns)
    if row.doubt:
        return states.doubt(
            tx, row, f"{outcome.why}, but an earlier attempt is in doubt", **columns
        )
    if outcome.state is EffectState.FAILED and row.undoes is None:
        inner.forget(tx, row, outcome.inner)  # on its own word none of that stands
    # Cancelling locks the run's effects, so it has either committed or will see this outcome.
    if call.attempt and tx.get(runs, key=call.attempt.key).status == RunStatus.CANCELLED:
        return states.move(tx, row, EffectState.FAILED, "its run was cancelled", **columns)
    if not outcome.counts:
        columns["tries"] = row.tries - 1
    elif outcome.state is EffectState.RETRYABLE and row.tries >= call.policy.attempts:
        return states.move(tx, row, EffectState.FAILED, "attempts used up", **columns)
    delay = outcome.delay
    if delay is None and outcome.state is EffectState.RETRYABLE and outcome.counts:
        delay = call.policy.pause_after(row.tries)
    due_at = None if delay is None else tx.now + delay
    return states.move(
        tx, row, outcome.state, outcome.why, due_at=due_at, event=outcome.event, **columns
    )


def _record_late(tx: Tx, row: Row, attempt: int, outcome: Outcome) -> Row:
    why = f"attempt {attempt} {outcome.why}, late"
    if outcome.state is not EffectState.COMPLETED:
        found_applied = row.state == EffectState.COMPLETED and row.attempt == attempt == 1
        disproved = found_applied and outcome.state is not EffectState.UNKNOWN
        return states.note(
            tx, row, why, detail=outcome.error, flagged=bool(row.flagged or disproved)
        )
    flagged = bool(row.flagged or row.cleared >= attempt)
    if row.state == EffectState.COMPLETED:
        return states.note(tx, row, why, detail=outcome.result, flagged=flagged)
    if row.state == EffectState.STARTED:
        # Whatever the attempt in flight reports, "not applied" can no longer be true.
        return states.note(tx, row, why, detail=outcome.result, flagged=flagged, doubt=True)
    return _complete(tx, row, why, outcome, flagged=flagged)


def _complete(tx: Tx, row: Row, why: str, outcome: Outcome, **columns: Any) -> Row:
    if outcome.result is not None:  # so nobody will have to enter one
        columns["expected"] = None
    return states.complete(tx, row, why, outcome.result, error=outcome.error, **columns)
