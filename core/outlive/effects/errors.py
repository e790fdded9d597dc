"""What an effect's body raises to say "not applied", and what its caller can be told."""

from datetime import timedelta

from outlive.base.names import check_name
from outlive.db.records import seconds
from outlive.effects.model import Effect
from outlive.errors import OutliveError


class TryAgain(OutliveError):
    """Raise it in an effect's body to say that nothing happened, and a later attempt may work.

    `after` is the pause before that attempt, in place of the policy's `backoff`. When the policy's
    `attempts` are used up, the caller gets `EffectFailed`.
    """

    def __init__(self, message: str = "", *, after: timedelta | float | None = None) -> None:
        super().__init__(message)
        self.after = None if after is None else seconds(after, "after")


class Refused(OutliveError):
    """Raise it in an effect's body to say that nothing happened, and that trying again is useless.

    The caller gets `EffectFailed`.
    """


class WaitFor(OutliveError):
    """Raise it in an effect's body to say that nothing can happen until `ledger.signal(event)`.

    The run waits, and the body is called again on a signal that is sent after this attempt began.
    If none comes within `timeout`, the effect fails. Outside a run the caller gets `EffectWaiting`.
    """

    def __init__(self, event: str, *, timeout: timedelta | float = timedelta(hours=48)) -> None:
        super().__init__(check_name(event, "The event's name"))
        self.event = event
        self.timeout = seconds(timeout, "timeout")


class McpToolError(OutliveError):
    """A guarded MCP tool answered with an error. It may have acted first, so the effect is unknown.

    If a server's errors always mean that nothing was done, list this class in `fail_on=`. A timeout
    or a lost connection is unknown even then. A call whose arguments break the tool's `inputSchema`
    is not sent at all, and the model is told why.
    """


class EffectError(OutliveError):
    """The base of the errors that a call to an effect raises when it has no result to give.

    In a durable agent, the model gets the message as the tool's result.
    """

    def __init__(self, message: str, effect: Effect | None = None) -> None:
        super().__init__(message)
        self.effect = effect
        """The effect's record, if there is one that this caller may see."""


class OutcomeUnknown(EffectError):
    """The effect may or may not have happened. Settle it with `ledger.effects.resolve`.

    A durable run waits instead of raising this, unless it has `on_unknown="report"`.
    """


class IntentConflict(EffectError):
    """An earlier call had this intent, but other arguments, another name or another user.

    The message says what that call did. If it was another user's, the message reveals nothing of
    it, and `effect` is None.
    """


class InProgress(EffectError):
    """Another caller is still sending this effect after the policy's `patience`.

    A sync call on an event loop raises it at once, since waiting would block the loop.
    """


class EffectFailed(EffectError, Refused):
    """The effect is known not to have happened. A new call starts it afresh."""


class EffectWaiting(EffectError):
    """Outside a run: the effect has not happened, and waits for an event. Call again after it."""


class NotApproved(EffectError):
    """The approval was rejected or has expired. Nothing was sent."""


class ResultUnavailable(EffectError):
    """The effect happened, but its result could not be stored or has been removed."""


class StaleVerdict(OutliveError):
    """The effect is no longer unknown, or has had another attempt, since you looked at it.

    The message says who decided what, and when. `effect` is its present record.
    """

    def __init__(self, message: str, effect: Effect) -> None:
        super().__init__(message)
        self.effect = effect
