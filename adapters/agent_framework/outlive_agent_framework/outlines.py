"""What a value says, without the ids and times that are new each time that it is made."""

import dataclasses
from collections.abc import Mapping
from typing import Any

from agent_framework import AgentResponse, AgentResponseUpdate, Content, Message, WorkflowEvent
from pydantic import BaseModel

from outlive import UnstorableValue
from outlive.adapter import attributes_of, is_storable, values
from outlive_agent_framework.holdings import is_applications, is_data

_MOST_DEPTH = 12


def outline(value: Any, depth: int = _MOST_DEPTH) -> Any:
    """A form that the ledger can store, show and compare. For plain data that is the value."""
    if _is_plain(value):
        return value
    if isinstance(value, Message):
        return {"role": str(value.role), "text": value.text}
    if isinstance(value, AgentResponse | AgentResponseUpdate):
        return value.text
    parts = _named_parts(value) if depth else None
    if parts is not None:
        return {str(name): outline(part, depth - 1) for name, part in parts.items()}
    if depth and isinstance(value, list | tuple):
        return [outline(item, depth - 1) for item in value]
    return f"<{type(value).__name__}>"


def _is_plain(value: Any) -> bool:
    try:
        return is_storable(value) and bool(values.canonical(value))
    except UnstorableValue:
        return False


def _named_parts(value: Any) -> Mapping[Any, Any] | None:
    if isinstance(value, Content):
        names = "type", "text", "name", "arguments", "function_call", "consent_link", "actions"
        return {name: part for name in names if (part := getattr(value, name, None)) is not None}
    if isinstance(value, WorkflowEvent):
        return {"type": value.type, "data": value.data}
    if isinstance(value, BaseModel):
        return dict(value)
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        return attributes_of(value)
    if isinstance(value, Mapping):
        return value
    is_plain_object = is_applications(value) and not isinstance(value, list | tuple)
    return attributes_of(value) if is_plain_object and is_data(value) else None
