"""What an MCP server says of a tool and of a call, whichever framework's client heard it."""

import contextlib
from collections.abc import Mapping
from typing import Any

from pydantic import BaseModel

from outlive import values
from outlive.effects.errors import EffectFailed, McpToolError


def is_read_only(hints: BaseModel | Mapping[str, Any] | None) -> bool:
    """Whether a tool's annotations say that it changes nothing. Clients spell that in two ways."""
    given = hints.model_dump() if isinstance(hints, BaseModel) else hints or {}
    return any(given.get(name) is True for name in ("readOnlyHint", "read_only_hint"))


def check_arguments(tool: str, schema: Mapping[str, Any], arguments: Mapping[str, Any]) -> None:
    """A server would refuse these with an error, which could not be told from one after acting."""
    # Every MCP client needs these two, and nothing else in Outlive does.
    import jsonschema
    import referencing.exceptions

    checker = jsonschema.validators.validator_for(schema)
    # A schema that cannot be checked is left to its server. The empty registry fetches nothing.
    with contextlib.suppress(jsonschema.SchemaError, referencing.exceptions.Unresolvable):
        checker.check_schema(schema)
        errors = checker(schema, registry=referencing.Registry()).iter_errors(
            values.plain(arguments)
        )
        if (error := jsonschema.exceptions.best_match(errors)) is not None:
            raise EffectFailed(
                f"{tool} was not sent, because its arguments do not fit its schema: "
                f"{error.message:.500} (at {error.json_path:.200})."
            )


def raise_if_error(result: Mapping[str, Any]) -> None:
    """An error result must not be recorded as a success. `result` is in the protocol's own form."""
    if result.get("isError"):
        raise McpToolError(" ".join(part.get("text", "") for part in result.get("content", ())))
