from enum import StrEnum

from outlive.db.records import Record
from outlive.history.messages import ToolUse
from outlive.runs.model import Run, RunStatus
from outlive.waits.model import Wait


class EventKind(StrEnum):
    TEXT = "text"
    """More of the reply `message`."""
    TEXT_END = "text_end"
    """The reply `message` is whole, and recorded."""
    DISCARD = "discard"
    """Drop all that has come for the reply `message`."""
    TOOL_CALL = "tool_call"
    TOOL_RESULT = "tool_result"
    WAIT = "wait"
    STATUS = "status"
    END = "end"
    DAMAGED = "damaged"
    """What a step said cannot be read. `text` names the step."""


class RunEvent(Record):
    kind: EventKind
    cursor: str
    """Pass it as `after=` to get what follows, and nothing else."""
    message: str | None = None
    """The reply that it is part of, by an id that is unique in the run."""
    agent: str | None = None
    text: str = ""
    call: ToolUse | None = None
    """With a result, it has no `args`."""
    result: str | None = None
    wait: Wait | None = None
    """As it is now, so it may have been answered."""
    status: RunStatus | None = None
    run: Run | None = None
    """At the end, and with a status of waiting that still holds."""
