"""A run's input as ADK's user message."""

from typing import Any

from google.genai import types

from outlive import UsageError
from outlive.adapter import run_key


def prepare(input: Any) -> str | types.Content:
    if isinstance(input, str) and input:
        return input
    try:
        message = to_message(input)
    except (TypeError, ValueError):
        message = None
    if message is None or not message.parts or input == "":
        raise UsageError(
            "The input must be a string that is not empty, or a types.Content or its parts, "
            f"not {input!r:.80}."
        )
    if any(part.function_call for part in message.parts):
        raise UsageError("A user's message cannot hold a function call.")
    return message


def to_message(input: Any) -> types.Content:
    if isinstance(input, dict) and "parts" in input:
        input = types.Content.model_validate(input)
    parts = input.parts if isinstance(input, types.Content) else types.UserContent(input).parts
    return types.Content(role="user", parts=parts)


def message_id_of(tenant: str, run_id: str) -> str:
    """The id of the event that holds a run's message, unless a host's runner stored it."""
    return f"run-{run_key(tenant, run_id).hex()[:32]}"
