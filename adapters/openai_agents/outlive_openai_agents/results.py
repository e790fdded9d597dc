"""A finished run's result as a stored value, and as the SDK's `RunResult` again."""

import contextlib
from collections.abc import Callable
from typing import Any

from agents import (
    Agent,
    HandoffCallItem,
    HandoffOutputItem,
    ItemHelpers,
    MessageOutputItem,
    ReasoningItem,
    RunContextWrapper,
    RunItem,
    RunResult,
    ToolCallItem,
    ToolCallOutputItem,
    items,
)
from agents.result import RunResultBase
from agents.usage import deserialize_usage, serialize_usage

from outlive import UnreadableValue
from outlive.adapter import values
from outlive_openai_agents import encoding

_FROM_THE_MODEL = MessageOutputItem, ToolCallItem, HandoffCallItem, ReasoningItem


def text_of(result: RunResultBase) -> str | None:
    """A structured output's text is its JSON."""
    output = result.final_output
    if output is None or isinstance(output, str):
        return output
    last = result.new_items[-1] if result.new_items else None
    if isinstance(last, MessageOutputItem):
        return ItemHelpers.text_message_output(last)
    return str(output)


def dump(result: RunResultBase) -> dict[str, Any]:
    return {
        "final_output": encoding.dump_value(result.final_output),
        "last_agent": result.last_agent.name,
        "new_items": [_dump_item(item) for item in result.new_items],
        "usage": serialize_usage(result.context_wrapper.usage),
    }


def _dump_item(item: RunItem) -> dict[str, Any]:
    stored: dict[str, Any] = {"class": type(item).__name__, "agent": item.agent.name}
    if isinstance(item, HandoffOutputItem):
        stored["target"] = item.target_agent.name
    raw = encoding.dump_item(item.raw_item)
    if isinstance(item, ToolCallOutputItem):
        if item.custom_data:
            stored["custom_data"] = item.custom_data
        if type(item.output) is not str or item.output != raw.get("output"):
            # As bytes, so that a run can be read where a tool's classes are not at hand.
            stored["output"] = values.dumps(encoding.dump_value(item.output))
    return stored | {"raw": raw}


def load(stored: dict[str, Any], input: Any, named: Callable[[str], Agent[Any]]) -> RunResult:
    new_items = [_load_item(item, named) for item in stored["new_items"]]
    context = RunContextWrapper(None, usage=deserialize_usage(stored["usage"]))
    last_agent = named(stored["last_agent"])
    output = values.restore(stored["final_output"])
    return RunResult(input, new_items, [], output, [], [], [], [], context, last_agent)


def _load_item(stored: dict[str, Any], named: Callable[[str], Agent[Any]]) -> Any:
    cls, agent, raw = getattr(items, stored["class"]), named(stored["agent"]), stored["raw"]
    if cls is HandoffOutputItem:
        return HandoffOutputItem(agent, raw, agent, named(stored["target"]))
    if cls is ToolCallOutputItem:
        output = raw.get("output")
        with contextlib.suppress(KeyError, UnreadableValue):
            output = values.restore(values.loads(stored["output"]))
        return ToolCallOutputItem(agent, raw, output, custom_data=stored.get("custom_data"))
    return cls(agent, encoding.load_items([raw])[0] if cls in _FROM_THE_MODEL else raw)
