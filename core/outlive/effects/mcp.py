"""What an MCP server says of a tool and of a call, whichever framework's client heard it."""

from collections.abc import Mapping
from typing import Any

from pydantic import BaseModel

from outlive.effects.errors import McpToolError


def is_read_only(hints: BaseModel | Mapping[str, Any] | None) -> bool:
    """Whether a tool's annotations say that it changes nothing. Clients spell that in two ways."""
    given = hints.model_dump() if isinstance(hints, BaseModel) else hints or {}
    return any(given.get(name) is True for name in ("readOnlyHint", "read_only_hint"))


def raise_if_error(result: Mapping[str, Any]) -> None:
    """An error result must not be recorded as a success. `result` is in the protocol's own form."""
    if result.get("isError"):
        raise McpToolError(" ".join(part.get("text", "") for part in result.get("content", ())))
