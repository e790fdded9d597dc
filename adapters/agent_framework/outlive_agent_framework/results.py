"""A finished run's response as a stored value, and as the framework's `AgentResponse` again."""

import contextlib
from typing import Any

from agent_framework import AgentResponse

from outlive import UnreadableValue, UnstorableValue
from outlive.adapter import values
from outlive_agent_framework import encoding

_FIELDS = "messages", "response_id", "agent_id", "created_at", "finish_reason", "usage_details"


def dump(response: AgentResponse[Any]) -> dict[str, Any]:
    fields = {name: getattr(response, name) for name in _FIELDS}
    # The framework's own entries describe every tool, for its evaluations.
    own = {k: v for k, v in response.additional_properties.items() if not k.startswith("_")}
    stored = {"fields": encoding.dump(fields | {"additional_properties": own}, "The response")}
    # A reply that does not fit its format raises only for whoever reads its value.
    with contextlib.suppress(ValueError, UnstorableValue):
        if response.value is not None:
            # As bytes, so that a run can be read where the value's class is not at hand.
            stored["value"] = values.dumps(encoding.dump(response.value))
    return stored


def load(stored: dict[str, Any], response_format: Any) -> AgentResponse[Any]:
    value = None
    with contextlib.suppress(KeyError, UnreadableValue):
        value = encoding.load(values.loads(stored["value"]))
    fields = encoding.load(stored["fields"])
    return AgentResponse(**fields, value=value, response_format=response_format)
