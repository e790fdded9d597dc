"""Values and messages in AG-UI's forms."""

import json
from typing import Any

from ag_ui import core as ag

from outlive import values
from outlive.db import Row
from outlive.errors import UnstorableValue
from outlive.history.messages import Message, ToolUse

OURS = "outlive:"
"""How the id of each message that a client is given begins, so that none is ever taken for new."""
STORED = f"{OURS}stored:"
"""What follows is the message's id in the thread's history."""


def message_id(run: Row, name: str | None) -> str:
    return f"{OURS}{run.key.hex()[:12]}:{name}"


def as_json(value: Any) -> Any:
    """What a browser can parse, which NaN is not. None if the value has no such form."""
    try:
        return json.loads(json.dumps(values.plain(value)), parse_constant=lambda _: None)
    except (UnstorableValue, TypeError):
        return None


def arguments(call: ToolUse) -> str:
    if isinstance(call.args, str):
        return call.args
    return json.dumps(as_json(call.args) or {}, ensure_ascii=False)


def messages(said: list[Message], *, show_tools: bool) -> list[ag.Message]:
    """What the application has told the model as `system` is left out."""
    shown: list[ag.Message] = []
    for one in said:
        about: dict[str, Any] = {"id": one.id, "content": one.text}
        if one.withheld:
            about["metadata"] = {"withheld": True}
        calls = [
            ag.ToolCall(id=c.id, function=ag.FunctionCall(name=c.name, arguments=arguments(c)))
            for c in (one.calls if show_tools else ())
        ]
        if one.role == "user":
            shown.append(ag.UserMessage(**about))
        elif one.role == "tool" and show_tools:
            shown.append(ag.ToolMessage(tool_call_id=one.call_id or "", **about))
        elif one.role == "assistant" and (one.text or calls):
            about["content"] = one.text or None
            shown.append(ag.AssistantMessage(name=one.agent, tool_calls=calls or None, **about))
    return shown
