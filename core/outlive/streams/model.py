from enum import StrEnum

from outlive.db.records import Record
from outlive.history.messages import ToolUse
from outlive.runs.model import Run, RunStatus
from outlive.waits.model import Wait


class EventKind(StrEnum):
    """What a `RunEvent` says, and so which of its fields are set."""

    TEXT = "text"
    """More `text` of the reply `message`, by `agent`. Parallel agents write several at once."""
    TEXT_END = "text_end"
    """The reply `message` is whole, and recorded."""
    DISCARD = "discard"
    """Drop the reply `message`: a crash, error or cancellation cut it off, or it was set aside."""
    TOOL_CALL = "tool_call"
    """The model has asked for a tool: `call`, in the reply `message`."""
    TOOL_RESULT = "tool_result"
    """What `call` returned, as the text `result`."""
    WAIT = "wait"
    """The run has asked for an approval, an answer, an event or a time: `wait`."""
    STATUS = "status"
    """The run's `status` is running, waiting or queued."""
    END = "end"
    """The run's `status` is completed, failed or cancelled, and `run` is the outcome."""
    DAMAGED = "damaged"
    """What a step said cannot be read. `text` names the step."""


class RunEvent(Record):
    """One thing that a run has said or done, from `ledger.runs.events`."""

    kind: EventKind
    cursor: str
    """Pass it as `after=` to get what follows, and nothing else."""
    message: str | None = None
    """The reply that it is part of, by an id that is unique in the run."""
    agent: str | None = None
    text: str = ""
    call: ToolUse | None = None
    """The tool call. With a result, it has no `args`."""
    result: str | None = None
    wait: Wait | None = None
    """The wait as it is now, so it may have been answered."""
    status: RunStatus | None = None
    run: Run | None = None
    """Set at the end, and with a status of waiting that still holds."""
