import reprlib
from datetime import datetime
from enum import StrEnum
from typing import Any

from outlive import values
from outlive.db.records import Record, stamp
from outlive.errors import OutliveError


class WaitKind(StrEnum):
    """What a run waits for."""

    APPROVAL = "approval"
    """Permission to make a tool call. Approve or reject it."""
    QUESTION = "question"
    """A value from a person. Answer or reject it."""
    EVENT = "event"
    """A call of `ledger.signal`."""
    TIMER = "timer"
    """A time. It ends by itself."""


class WaitStatus(StrEnum):
    """Whether a wait is open, or how it ended."""

    OPEN = "open"
    APPROVED = "approved"
    REJECTED = "rejected"
    ANSWERED = "answered"
    EXPIRED = "expired"
    """Its deadline passed. For an approval or a question, that counts as a rejection."""
    WITHDRAWN = "withdrawn"
    """Its run ended, or asks something else now."""


class Wait(Record):
    """Something that a run waits for, stored so that any process can answer it."""

    id: str
    tenant: str
    run_id: str
    kind: WaitKind
    status: WaitStatus
    payload: Any
    """What is shown to whoever answers."""
    tool: str | None
    """For an approval, the name of the tool."""
    args: dict[str, Any] | None
    """For an approval, the arguments that will be sent."""
    event: str | None
    """For an event, its name."""
    deadline: datetime | None
    answer: Any
    """A question's answer, an event's payload, an approval's arguments or a rejection's reason."""
    answered_by: str | None
    answered_at: datetime | None
    created_at: datetime
    damaged: tuple[str, ...] = ()
    """The fields that could not be read, and are empty."""
    accepts: dict[str, Any] | None = None
    """The JSON schema of an approval's arguments or of a question's answer, if one is known.

    An approval's lists every argument that may be given, and marks as `readOnly` those that cannot
    be edited.
    """
    problem: str | None = None
    """Why an earlier answer could not be carried out, so that it is asked again."""

    @property
    def rejectable(self) -> bool:
        """False where a rejection would fail the run, so that it is refused."""
        return (self.accepts or {}).get("x-rejectable") is not False

    @property
    def entered(self) -> Any:
        """Its answer; of an approval, only the arguments that were changed, or None."""
        if self.status is not WaitStatus.APPROVED:
            return self.answer
        given, shown = self.answer if isinstance(self.answer, dict) else {}, self.args or {}
        return {
            name: value
            for name, value in given.items()
            if name not in shown or values.canonical(value) != values.canonical(shown[name])
        } or None

    def describe_end(self) -> str:
        """Its status, with who gave it that and when."""
        if self.status is WaitStatus.WITHDRAWN:
            return "withdrawn, since its run has ended or asks something else now"
        at = self.deadline if self.status is WaitStatus.EXPIRED else self.answered_at
        words = f"{self.status} by {self.answered_by}" if self.answered_by else str(self.status)
        words += f" at {stamp(at)}" if at else ""
        if self.entered is not None:
            words += f", with {reprlib.repr(self.entered)}"
        return words

    def describe_problem(self, why: str) -> str:
        """For the `problem` of the wait that asks again."""
        return f"This was {self.describe_end()}, which could not be carried out: {why.rstrip('.')}."

    @property
    def refusal(self) -> str:
        """What to tell a model when this wait was rejected or has expired."""
        if self.status is WaitStatus.EXPIRED:
            return (
                "Nobody answered before the deadline, so this counts as rejected and was not done."
            )
        return f"This was rejected and was not done. {self.answer or ''}".strip()


class WaitClosed(OutliveError):
    """The wait has another answer, has expired or was withdrawn."""

    def __init__(self, message: str, wait: Wait) -> None:
        super().__init__(message)
        self.wait = wait
        """The wait as it is now."""


class NoAnswer(OutliveError):
    """Raised inside a run whose question was rejected, or whose wait passed its deadline."""

    def __init__(self, wait: Wait) -> None:
        super().__init__(wait.refusal)
        self.wait = wait
        """The wait, whose `status` says which it was."""
