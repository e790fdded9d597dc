"""A run's input, and what Outlive has to tell a model, as the SDK's input items."""

from collections.abc import Mapping, Sequence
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


def with_edits(items: Sequence[Any], edits: Mapping[str, str]) -> list[Any]:
    """The items, with each note after its call's result. Code gets the result as it was."""
    told, left = list(items), dict(edits)
    for index in reversed(range(len(told) if left else 0)):
        item = told[index]
        is_result = isinstance(item, dict) and item.get("type") == "function_call_output"
        if is_result and (note := left.pop(item["call_id"], None)):
            output = item["output"]
            if isinstance(output, str):
                output = f"{output} {note}"
            else:
                output = [*output, {"type": "input_text", "text": note}]
            told[index] = item | {"output": output}
    return told
