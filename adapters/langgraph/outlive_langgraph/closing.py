"""What a thread's transcript lacks after an abnormal end, and must have before the next message."""

from collections.abc import Mapping, Sequence
from typing import Any

from langchain_core.messages import AIMessage, ToolCall, ToolMessage, convert_to_messages
from langchain_core.runnables import RunnableConfig
from langgraph.channels import LastValue
from langgraph.checkpoint.base import CheckpointTuple
from langgraph.prebuilt import ToolNode

from outlive import Run
from outlive.adapter import Attempt, Truth, call_outcomes
from outlive.flow import arun
from outlive_langgraph import private
from outlive_langgraph.checkpoints import namespace_of
from outlive_langgraph.wiring import Graph


def transcript_key(graph: Graph) -> str | None:
    """The channel that holds the graph's messages."""
    nodes = (node.bound for node in graph.nodes.values())
    keys = [private.messages_key(node) for node in nodes if isinstance(node, ToolNode)]
    return next((key for key in (*keys, "messages") if key in graph.channels), None)


def open_calls(messages: Any) -> list[ToolCall]:
    """The calls of the last reply that have no result."""
    answered = set()
    for message in reversed(messages if isinstance(messages, list) else ()):
        if isinstance(message, AIMessage):
            return [call for call in message.tool_calls if call["id"] not in answered]
        if not isinstance(message, ToolMessage):
            break
        answered.add(message.tool_call_id)
    return []


async def missing_messages(
    attempt: Attempt,
    graph: Graph,
    config: RunnableConfig,
    head: CheckpointTuple | None,
    earlier: Sequence[Run],
) -> list[Any]:
    """Results for the open tool calls, then the messages of runs that never got to store theirs."""
    key = transcript_key(graph)
    if key is None or isinstance(graph.channels[key], LastValue):
        return []
    if head is None:
        return _unseen_input(earlier, key)
    messages = head.checkpoint["channel_values"].get(key)
    if not isinstance(messages, list) and (earlier or head.pending_writes or _goes_on(head)):
        at_head = {**config["configurable"], **head.config["configurable"]}
        messages = (await graph.aget_state({"configurable": at_head})).values.get(key)
    results = await _results(attempt, open_calls(messages), head, key, earlier)
    ids, last = [run.id for run in earlier], head.metadata.get("run_id")
    if last in ids:
        earlier = earlier[ids.index(last) + (head.metadata.get("source") != "input") :]
    elif head.metadata.get("source") == "update" or not last:
        earlier = ()  # written by other code since, so it is not known what they stored
    return [*results, *_unseen_input(earlier, key)]


def _goes_on(head: CheckpointTuple) -> bool:
    return not namespace_of(head.config) and any(
        private.is_plumbing(channel) and value != []
        for channel, value in head.checkpoint["channel_values"].items()
    )


def _unseen_input(runs: Sequence[Run], key: str) -> list[Any]:
    inputs = (run.input.get(key) for run in runs if isinstance(run.input, Mapping))
    return [message for given in inputs for message in as_list(given)]


def as_list(messages: Any) -> list[Any]:
    return messages if isinstance(messages, list) else [] if messages is None else [messages]


async def _results(
    attempt: Attempt, calls: list[ToolCall], head: CheckpointTuple, key: str, runs: Sequence[Run]
) -> list[ToolMessage]:
    if not calls:
        return []
    # New input makes LangGraph drop the writes of the calls that did finish.
    written = (as_list(value) for _, channel, value in head.pending_writes or () if channel == key)
    finished = {
        message.tool_call_id: message
        for messages in written
        for message in convert_to_messages(messages)
        if isinstance(message, ToolMessage)
    }
    ids = [call["id"] or "" for call in calls]
    last = head.metadata.get("run_id")
    run_ids = [run.id for run in runs if run.id == last]
    outcomes = await arun(call_outcomes(attempt.store, attempt.caller, ids, run_ids))
    return [
        finished.get(id)
        or ToolMessage(
            outcomes[id].text,
            tool_call_id=id,
            name=call["name"],
            status="success" if outcomes[id].truth is Truth.DONE else "error",
        )
        for id, call in zip(ids, calls, strict=True)
    ]
