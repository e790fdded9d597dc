from datetime import datetime
from enum import StrEnum
from typing import Any

from outlive.db.records import Record, stamp
from outlive.errors import OutliveError


class Action(StrEnum):
    """The kind of thing that was decided on, and what was done with it."""

    APPROVE = "wait.approve"
    REJECT = "wait.reject"
    ANSWER = "wait.answer"
    APPLIED = "effect.applied"
    NOT_APPLIED = "effect.not_applied"
    CORRECT = "effect.correct"
    ACKNOWLEDGE = "effect.acknowledge"
    UNDO_EFFECT = "effect.undo"
    CANCEL = "run.cancel"
    RETRY = "run.retry"
    ALLOW_DIVERGENCE = "run.allow_divergence"
    UNDO = "run.undo"
    PAUSE = "schedule.pause"
    RESUME = "schedule.resume"
    RUN_NOW = "schedule.run_now"
    DELETE_SCHEDULE = "schedule.delete"
    SIGNAL = "event.send"
    FORGET = "memory.forget"
    FORK = "thread.fork"
    DELETE_THREAD = "thread.delete"
    REVOKE = "source.revoke"
    ERASE = "user.erase"
    PRUNE = "tenant.prune"
    REMOVE_HANDLER = "handler.remove"
    UPDATE_SETTINGS = "settings.update"
    ROTATE = "keys.rotate"

    @property
    def kind(self) -> str:
        return self.partition(".")[0]


_WORDS: dict[str, str] = {
    Action.APPROVE: "approved {name}",
    Action.REJECT: "rejected {name}",
    Action.ANSWER: "answered {name}",
    Action.APPLIED: "found that {name} happened",
    Action.NOT_APPLIED: "found that {name} did not happen",
    Action.CORRECT: "corrected the result of {name}",
    Action.ACKNOWLEDGE: "cleared the flag on {name}",
    Action.UNDO_EFFECT: "asked to undo {name}",
    Action.CANCEL: "cancelled run {subject}",
    Action.RETRY: "retried run {subject}",
    Action.ALLOW_DIVERGENCE: "let run {subject} go its new way",
    Action.UNDO: "asked to undo run {subject}",
    Action.PAUSE: "paused schedule {subject}",
    Action.RESUME: "resumed schedule {subject}",
    Action.RUN_NOW: "ran schedule {subject}",
    Action.DELETE_SCHEDULE: "deleted schedule {subject}",
    Action.SIGNAL: "sent the event {subject}",
    Action.FORGET: "forgot a memory",
    Action.FORK: "forked thread {name} as {subject}",
    Action.DELETE_THREAD: "deleted thread {subject}",
    Action.REVOKE: "revoked a source",
    Action.ERASE: "erased a user",
    Action.PRUNE: "pruned old records",
    Action.REMOVE_HANDLER: "removed handler {subject}",
    Action.UPDATE_SETTINGS: "changed the settings of {subject}",
    Action.ROTATE: "put every value under key {subject}",
}


class Decision(Record):
    """One entry of the audit log."""

    id: str
    tenant: str
    at: datetime
    by: str
    """The name that was given, or else the host and the id of the process."""
    action: str
    """What was done, such as `run.cancel`. A later release may know more of these."""
    subject: str
    """The id or the name of what was decided on. Empty for an erasure and a pruning."""
    name: str | None
    """Of the tool, the effect or the agent, or of the thread that was forked."""
    run_id: str | None
    detail: Any
    """What was entered: changed arguments, an answer, a reason, a result or a payload."""
    damaged: tuple[str, ...] = ()
    """The fields that could not be read, and are empty."""

    @property
    def kind(self) -> str:
        """The first part of `action`, such as "run"."""
        return self.action.partition(".")[0]

    @property
    def what(self) -> str:
        """The decision in words, such as "cancelled run trip-17"."""
        words = _WORDS.get(self.action, "did {action} to {subject}")
        return words.format(
            name=self.name or "a question", subject=self.subject, action=self.action
        )

    def describe(self) -> str:
        """Who did what and when, as one line."""
        return f"{self.by} {self.what} at {stamp(self.at)}"


class AlreadyDecided(OutliveError):
    """What the decider was looking at is out of date. `decision` is what they had not seen."""

    def __init__(self, decision: Decision) -> None:
        super().__init__(f"Nothing was changed: {decision.describe()}.")
        self.decision = decision
