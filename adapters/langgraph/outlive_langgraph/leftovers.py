"""What a thread's transcript lacks after an abnormal end, and must have before the next message."""

import functools
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from langchain_core.messages import AIMessage, BaseMessage, ToolCall, ToolMessage
from langchain_core.runnables import RunnableConfig
from langgraph.channels import LastValue
from langgraph.checkpoint.base import CheckpointTuple
from langgraph.pregel import Pregel
from langgraph.types import StateSnapshot

from outlive import StepKind
from outlive.adapter import (
    Attempt,
    Truth,
    Unfinished,
    call_outcomes,
    note_stored,
    split_unstored,
    unfinished_before,
)
from outlive_langgraph import private
from outlive_langgraph.checkpoints import id_of
from outlive_langgraph.messages import as_list, takes, transcript_key
from outlive_langgraph.places import Graph

_ADDED_BY = "outlive_added_by"
"""In the metadata of a checkpoint that only adds what was missing: the run that added it."""

_IN_A_NODE = (StepKind.MODEL, StepKind.TOOL, StepKind.EFFECT, StepKind.WAIT)


def open_calls(messages: Any) -> list[ToolCall]:
    """The calls of the last reply that have no result."""
    answered: set[str] = set()
    for message in reversed(as_list(messages)):
        if isinstance(message, AIMessage):
            return [call for call in message.tool_calls if call["id"] not in answered]
        if not isinstance(message, ToolMessage):
            break
        answered.add(message.tool_call_id)
    return []


def _messages(value: Any) -> list[BaseMessage]:
    return [message for message in as_list(value) if isinstance(message, BaseMessage)]


async def unfinished(attempt: Attempt, config: RunnableConfig) -> list[Unfinished]:
    """The thread's earlier runs that this one has yet to close up after."""
    earlier = await unfinished_before(attempt)
    if earlier and attempt.number > 1 and await latest(config, {_ADDED_BY: attempt.run_id}):
        return []
    return earlier


async def missing_messages(
    attempt: Attempt,
    graph: Graph,
    config: RunnableConfig,
    head: CheckpointTuple | None,
    earlier: Sequence[Unfinished],
) -> list[Any]:
    """Results for the open tool calls, then the messages of runs that never got to store theirs.

    Args:
        attempt: Of the thread's next run, which has not begun.
        graph: The run's.
        config: Names the thread and the saver.
        head: The checkpoint that the run starts from.
        earlier: What `unfinished` gave.
    """
    key = transcript_key(graph)
    if key is None or isinstance(graph.channels[key], LastValue):
        return []
    begun, unstored = await split_unstored(earlier, functools.partial(_has_stored, config))
    inputs = [run.input for run in unstored if isinstance(run.input, Mapping) and takes(graph, key)]
    unseen = [message for given in inputs for message in as_list(given.get(key))]
    if head is None:
        return unseen
    messages = head.checkpoint["channel_values"].get(key)
    # With its id, so that LangGraph does not apply the writes that may have failed the last run.
    at_head = {**config["configurable"], **head.config["configurable"]}
    if not isinstance(messages, list) and _goes_on(head):
        messages = (await graph.aget_state({"configurable": at_head})).values.get(key)
    # Models reuse call ids, so only the run that made these calls is asked about them.
    is_theirs = begun and head.metadata.get("run_id") in [run.id for run in earlier]
    run_ids = [begun[-1].id] if is_theirs else []
    # New input makes LangGraph drop the writes of the calls that did finish.
    written = (value for _, channel, value in head.pending_writes or () if channel == key)
    finished = [message for many in written for message in as_list(many)]
    results = await _results(attempt, open_calls(messages), finished, run_ids)
    if run_ids and not results:
        state = await graph.aget_state({"configurable": at_head}, subgraphs=True)
        known = {message.id for message in _messages(messages)}
        for said in _in_subgraphs(graph, state, key, known):
            results += [*said, *await _results(attempt, open_calls(said), [], run_ids)]
    return [*results, *unseen]


def with_input(graph: Graph, missing: list[Any], input: Any) -> Mapping[str, Any] | None:
    """The input with `missing` before its own messages, if the graph can take it so."""
    key = transcript_key(graph)
    if key is None or not (isinstance(input, Mapping) and takes(graph, key)):
        return None
    return {**input, key: [*missing, *as_list(input.get(key))]}


async def add_alone(
    attempt: Attempt, graph: Graph, config: RunnableConfig, missing: list[Any]
) -> str | None:
    """Add `missing` in a checkpoint of its own, and return the id of that."""
    pending = (await graph.aget_state(config)).tasks
    updated = await graph.aupdate_state(
        {**config, "metadata": {_ADDED_BY: attempt.run_id}},
        {transcript_key(graph): missing},
        as_node=pending[0].name if pending else None,
    )
    return id_of(updated)


async def note_failure(attempt: Attempt, config: RunnableConfig) -> None:
    if await _is_in_state(config, attempt.run_id):
        await note_stored(attempt)


async def _has_stored(config: RunnableConfig, run: Unfinished) -> bool:
    return any(kind in _IN_A_NODE for kind, _ in run.journal) or await _is_in_state(config, run.id)


async def _is_in_state(config: RunnableConfig, run_id: str) -> bool:
    last = await latest(config, {"run_id": run_id})
    if last is not None and last.metadata.get("source") != "input":
        return True
    return await latest(config, {_ADDED_BY: run_id}) is not None


async def latest(config: RunnableConfig, filter: dict[str, Any]) -> CheckpointTuple | None:
    saver = config["configurable"][private.CHECKPOINTER]
    return next(iter([one async for one in saver.alist(config, filter=filter, limit=1)]), None)


def _goes_on(head: CheckpointTuple) -> bool:
    values = head.checkpoint["channel_values"]
    return any(private.is_plumbing(channel) and values[channel] != [] for channel in values)


def _in_subgraphs(
    graph: Graph, state: StateSnapshot, key: str, known: set[str | None]
) -> Iterator[list[BaseMessage]]:
    """What unfinished subgraphs that share the transcript would have added to it."""
    for task in state.tasks:
        inner = graph.nodes[task.name].bound
        if isinstance(inner, Pregel) and isinstance(task.state, StateSnapshot):
            messages = _messages(task.state.values.get(key))
            if any(message.id in known for message in messages if message.id):
                said = [message for message in messages if message.id not in known]
                yield said
                yield from _in_subgraphs(inner, task.state, key, known | {m.id for m in said})


async def _results(
    attempt: Attempt, calls: list[ToolCall], finished: list[Any], run_ids: list[str]
) -> list[BaseMessage]:
    kept = {m.tool_call_id: m for m in finished if isinstance(m, ToolMessage)}
    ids = [call["id"] or "" for call in calls]
    outcomes = await call_outcomes(attempt.store, attempt.caller, ids, run_ids)
    return [
        kept.get(id)
        or ToolMessage(
            outcomes[id].text,
            tool_call_id=id,
            name=call["name"],
            status="success" if outcomes[id].truth is Truth.DONE else "error",
        )
        for id, call in zip(ids, calls, strict=True)
    ]
