"""The reasons for which a person is needed, and the words for them."""

from datetime import datetime
from enum import StrEnum

from outlive.db.records import Record
from outlive.operating.roles import Role


class Trouble(StrEnum):
    UNKNOWN = "unknown"
    FLAGGED = "flagged"
    APPROVAL = "approval"
    QUESTION = "question"
    DEAD = "dead"
    UNSERVED = "unserved"
    RETRYING = "retrying"
    FAILED = "failed"


_MEANINGS = {
    Trouble.UNKNOWN: "effect{s} of {name} with an unknown outcome",
    Trouble.FLAGGED: "effect{s} of {name} whose verdict a late result contradicted",
    Trouble.APPROVAL: "call{s} of {name} to approve",
    Trouble.QUESTION: "question{s} to answer",
    Trouble.DEAD: "run{s} of {name} whose process died, not yet taken over",
    Trouble.UNSERVED: "due run{s} or schedule{s} of {name} that no live worker serves",
    Trouble.FAILED: "run{s} of {name} that failed in the last day",
}
_SUBJECTS = {Role.HANDLER: "notice{s} for handler {name}", Role.UNDO: "undo{s} of {name}"}
_PLIGHTS = {
    Trouble.UNKNOWN: "waiting for an unknown effect to be settled",
    Trouble.APPROVAL: "waiting for an approval",
    Trouble.QUESTION: "waiting for an answer",
    Trouble.DEAD: "whose process died, not yet taken over",
    Trouble.UNSERVED: "that no live worker serves",
    Trouble.RETRYING: "being retried after failing",
    Trouble.FAILED: "that failed in the last day",
}


class Concern(Record):
    """Records of one tenant that need a person for the same reason."""

    kind: Trouble
    tenant: str
    name: str | None
    """The effect, tool, agent or handler."""
    count: int
    since: datetime
    role: Role | None = None
    """Set if they are runs of a handler, or undos."""

    def describe(self) -> str:
        if self.role is None:
            words = _MEANINGS[self.kind]
        else:
            words = f"{_SUBJECTS[self.role]} {_PLIGHTS[self.kind]}"
        return f"{self.count} {words.format(s='s' * (self.count > 1), name=self.name or 'a tool')}"
