"""A run's input as the SDK's input items."""

from typing import Any

from agents import ItemHelpers

from outlive import UsageError
from outlive_openai_agents.history import as_json


def prepare(input: Any) -> str | list[object]:
    if isinstance(input, str):
        return input
    if isinstance(input, list | tuple):
        items = ItemHelpers.input_to_new_input_list(list(input))
        if all(isinstance(item, dict) for item in items):
            return [as_json(item) for item in items]
    raise UsageError(
        f"The input must be a string or a list of input items, not {type(input).__name__}. "
        "To continue a run, use resume(run_id)."
    )
