"""A finished run's output and text, from its last checkpoint."""

from collections.abc import Mapping
from typing import Any

from langchain_core.messages import AIMessage, BaseMessage, ToolMessage

from outlive_langgraph import private
from outlive_langgraph.history import OutliveSaver
from outlive_langgraph.places import Graph


async def load(graph: Graph, saver: OutliveSaver, thread: str, checkpoint_id: str | None) -> Any:
    """What `invoke` returned at that checkpoint, or None if it has been pruned."""
    address = {"thread_id": thread, "checkpoint_id": checkpoint_id, private.CHECKPOINTER: saver}
    state = await graph.aget_state({"configurable": address})
    if state.metadata is None:
        return None
    keys = graph.output_channels
    if isinstance(keys, str):
        return state.values if isinstance(graph.stream_channels, str) else state.values.get(keys)
    return {key: state.values[key] for key in keys if key in state.values}


def text_of(output: Any, key: str | None) -> str | None:
    if isinstance(output, Mapping):
        output = output.get(key or "messages")
    if isinstance(output, list) and output and isinstance(output[-1], BaseMessage):
        output = output[-1]
    if isinstance(output, AIMessage | ToolMessage):
        return str(output.text)
    return output if isinstance(output, str) else None
