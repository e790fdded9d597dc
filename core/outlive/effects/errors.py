"""What an effect's body raises to say "not applied", and what its caller can be told."""

from datetime import timedelta

from outlive.base.names import check_name
from outlive.db.records import seconds
from outlive.effects.model import Effect
from outlive.errors import OutliveError


class TryAgain(OutliveError):
    """Raise it in a body: nothing was applied, and a later attempt may work."""

    def __init__(self, message: str = "", *, after: timedelta | float | None = None) -> None:
        super().__init__(message)
        self.after = None if after is None else seconds(after, "after")


class Refused(OutliveError):
    """Raise it in a body: nothing was applied, and nothing will be."""


class WaitFor(OutliveError):
    """Raise it in a body: nothing was applied, and nothing can be until `event` is signalled."""

    def __init__(self, event: str, *, timeout: timedelta | float = timedelta(hours=48)) -> None:
        super().__init__(check_name(event, "The event's name"))
        self.event = event
        self.timeout = seconds(timeout, "timeout")


class McpToolError(OutliveError):
    """A guarded MCP tool answered with an error. It may have acted first, so that is unknown.

    For a server whose errors always mean that nothing was done, list this in `fail_on=`.
    """


class EffectError(OutliveError):
    """A guarded call gave no result. The message is written for a model as well as a person."""

    def __init__(self, message: str, effect: Effect | None = None) -> None:
        super().__init__(message)
        self.effect = effect


class OutcomeUnknown(EffectError):
    """The effect may or may not have happened. Settle it with `ledger.effects.resolve`."""


class IntentConflict(EffectError):
    """An earlier call had this intent and other arguments. `effect` is None for another user's."""


class InProgress(EffectError):
    """Another caller is carrying out this effect."""


class EffectFailed(EffectError, Refused):
    """The effect is known not to have happened. A new call starts it afresh."""


class EffectWaiting(EffectError):
    """Outside a run: the effect has not happened, and waits for an event. Call again after it."""


class NotApproved(EffectError):
    """The approval was rejected or has expired. Nothing was sent."""


class ResultUnavailable(EffectError):
    """The effect happened, but its result could not be stored or has been removed."""


class StaleVerdict(OutliveError):
    """The effect is no longer unknown, or has had another attempt. Look at it again."""

    def __init__(self, message: str, effect: Effect) -> None:
        super().__init__(message)
        self.effect = effect
