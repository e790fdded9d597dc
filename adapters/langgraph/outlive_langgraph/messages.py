"""A run's input, and the channel in which a graph keeps its messages."""

from typing import Any

from langgraph.prebuilt import ToolNode
from langgraph.types import Command

from outlive import UsageError
from outlive_langgraph import private
from outlive_langgraph.places import Graph


def prepare(graph: Graph, input: Any) -> Any:
    if isinstance(input, Command) and input.resume is not None:
        raise UsageError(
            "A durable run is not resumed with a Command. Answer its wait with "
            "ledger.waits.answer or approve, then call resume(run_id)."
        )
    key = transcript_key(graph)
    if key is not None and isinstance(input, str):
        return {key: [{"role": "user", "content": input}]}
    return input


def transcript_key(graph: Graph) -> str | None:
    """The channel that holds the graph's messages."""
    nodes = (node.bound for node in graph.nodes.values())
    keys = [private.messages_key(node) for node in nodes if isinstance(node, ToolNode)]
    return next((key for key in (*keys, "messages") if key in graph.channels), None)


def takes(graph: Graph, key: str) -> bool:
    """Whether the graph's input may write to this channel."""
    if builder := getattr(graph, "builder", None):
        return key in builder.schemas[builder.input_schema]
    return not isinstance(graph.input_channels, str) and key in graph.input_channels


def as_list(messages: Any) -> list[Any]:
    return messages if isinstance(messages, list) else [] if messages is None else [messages]
