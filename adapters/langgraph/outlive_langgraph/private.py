"""Every private name of LangGraph that Outlive uses. tests/test_private.py fails when one moves."""

import copy
import functools
import inspect
import sys
from collections.abc import Callable, Mapping
from types import FrameType
from typing import Any, NamedTuple

from langchain_core.language_models import BaseChatModel
from langchain_core.messages import BaseMessage
from langchain_core.runnables import RunnableConfig
from langchain_core.runnables.config import run_in_executor
from langchain_core.tools import BaseTool

# Keys of a task's config, and of its writes. A run's saver has to set or recognise them.
from langgraph._internal._constants import CONFIG_KEY_CHECKPOINTER as CHECKPOINTER
from langgraph._internal._constants import CONFIG_KEY_DURABILITY as DURABILITY
from langgraph._internal._constants import CONFIG_KEY_NODE_ERROR as _NODE_ERROR
from langgraph._internal._constants import CONFIG_KEY_RESUMING as RESUMING
from langgraph._internal._constants import CONFIG_KEY_SCRATCHPAD as _SCRATCHPAD
from langgraph._internal._constants import ERROR, NULL_TASK_ID, RETURN

# What a node's function, and a task with its writers, are compiled to.
from langgraph._internal._runnable import RunnableCallable, RunnableSeq

# A saver for delta and transcript channels takes and returns these, which have no public name.
from langgraph.checkpoint.serde.types import _DeltaSnapshot as DeltaSnapshot
from langgraph.checkpoint.serde.types import _Transcript as Transcript
from langgraph.checkpoint.serde.types import _TranscriptEntry as TranscriptEntry
from langgraph.checkpoint.serde.types import _TranscriptRef as TranscriptRef
from langgraph.checkpoint.serde.types import _TranscriptWrite as TranscriptWrite
from langgraph.prebuilt import ToolNode
from langgraph.types import StateSnapshot, interrupt

__all__ = [
    "CHECKPOINTER",
    "DURABILITY",
    "ERROR",
    "NULL_TASK_ID",
    "RESUMING",
    "RETURN",
    "DeltaSnapshot",
    "RunnableCallable",
    "Transcript",
    "TranscriptEntry",
    "TranscriptRef",
    "TranscriptWrite",
    "is_plumbing",
]


def is_plumbing(channel: str) -> bool:
    """Whether LangGraph made this channel to trigger nodes. Pruning need not keep its writes."""
    return channel.startswith(("branch:", "join:", "__start__", "__pregel_"))


def next_nodes(channel_values: Mapping[str, Any]) -> set[str]:
    """The nodes that a checkpoint triggers. LangGraph skips those that the graph does not have."""
    edges = (name.partition("branch:to:") for name in channel_values)
    sent = {send.node for send in channel_values.get("__pregel_tasks", ())}
    return sent | {node for before, _, node in edges if not before}


# Callbacks are the one hook that reaches every task, tool and model of a compiled graph, also
# those that a function calls. They are given a description of what starts, not the thing itself,
# which is therefore read from the frame that called them.


def _caller(*functions: Callable[..., Any]) -> Mapping[str, Any]:
    """The variables of the function that called the hook, if it is one of these."""
    frame: FrameType | None = sys._getframe(1)
    while frame is not None and frame.f_globals.get("__name__", "").startswith(_GO_BETWEENS):
        frame = frame.f_back
    found = frame is not None and any(frame.f_code is fn.__code__ for fn in functions)
    return frame.f_locals if frame is not None and found else {}


_GO_BETWEENS = ("outlive_langgraph.", "outlive.base.flow", "langchain_core.callbacks.")


def is_awaited() -> bool:
    """In a property that gives a callback: whether the manager that asks for it is async."""
    return bool(sys._getframe(2).f_code.co_flags & inspect.CO_COROUTINE)


def starting_task() -> RunnableConfig | None:
    """In `on_chain_start`, if a task starts: the config that its function is about to get."""
    return _caller(RunnableSeq._start, RunnableSeq._astart).get("config")


def starting_tool() -> tuple[BaseTool | None, RunnableConfig | None]:
    """In `on_tool_start`: the tool, and the config that it is about to get."""
    found = _caller(BaseTool.run, BaseTool.arun)
    return found.get("self"), found.get("config")


def starting_prompts() -> list[list[BaseMessage]]:
    """In `on_chat_model_start`: the lists that are about to be sent."""
    model = BaseChatModel
    if found := _caller(model.generate, model.agenerate):
        return list(found["messages"])
    found = _caller(model.stream, model.astream)
    return [found["messages"]] if found else []


def is_functional(task: RunnableConfig) -> bool:
    """Whether this is a `@task`, whose result goes into the checkpoint of its caller."""
    return task["metadata"]["langgraph_path"][-1] is True


def error_to_handle(task: RunnableConfig) -> BaseException | None:
    """For a node's error handler, what the node raised."""
    return getattr(task["configurable"].get(_NODE_ERROR), "error", None)


class _NoAnswers(list[Any]):
    def append(self, answer: Any) -> None:
        """LangGraph would give it to whichever `interrupt()` comes first next time."""


def take_over_task(
    config: RunnableConfig, answer: Callable[[Any, Any], Any], count: Callable[[str], int]
) -> None:
    """Replace what LangGraph matches by order of arrival within a task.

    That order differs between attempts when calls run in parallel, are retried or are skipped.

    Args:
        config: The task's.
        answer: Gets the value and the schema of each `interrupt()`. None lets it interrupt.
        count: Numbers each subgraph and `@task` that the task starts.
    """

    def resume(consume: bool = False) -> Any:
        asked = _caller(interrupt)
        return answer(asked["value"], asked["response_schema"])

    scratchpad = config["configurable"][_SCRATCHPAD]
    for name, value in {
        "resume": _NoAnswers(),
        "interrupt_counter": lambda: 0,
        "get_null_resume": resume,
        "subgraph_counter": functools.partial(count, "subgraph"),
        "call_counter": functools.partial(count, "task"),
    }.items():
        object.__setattr__(scratchpad, name, value)


def is_sync(node: RunnableCallable) -> bool:
    """Whether the node has no async form but the one that LangGraph derives."""
    return node.afunc is None or getattr(node.afunc, "func", None) is run_in_executor


def lacks_async_form(error: NotImplementedError) -> bool:
    """Whether middleware with only a sync hook raised this. It has no type of its own."""
    return str(error).startswith("Asynchronous implementation of awrap_")


def is_mcp_error_result(error: Exception) -> bool:
    """`langchain.mcp` raises one type for the server's answer and, with a cause, for a timeout."""
    kind = getattr(sys.modules.get("langchain.mcp.tools"), "_MCPToolError", ())
    return isinstance(error, kind) and error.__cause__ is None


class Wrappers(NamedTuple):
    wrap: Any
    awrap: Any


def wrappers_of(node: ToolNode) -> Wrappers:
    return Wrappers(node._wrap_tool_call, node._awrap_tool_call)


def messages_key(node: ToolNode) -> str:
    return node._messages_key


def with_wrappers(node: ToolNode, wrappers: Wrappers) -> ToolNode:
    """A copy of `node`. Its constructor's arguments cannot be read back or changed."""
    twin = copy.copy(node)
    twin._wrap_tool_call, twin._awrap_tool_call = wrappers
    twin.func, twin.afunc = twin._func, twin._afunc
    if not any(wrappers_of(node)):
        # Around a wrapper it handles every error, not only the types that it was told to.
        twin._handle_tool_errors = False
        for name in ("_execute_tool_sync", "_execute_tool_async"):
            setattr(twin, name, getattr(node, name))
    return twin


def with_body(tool: BaseTool, run: Callable[..., Any], arun: Callable[..., Any]) -> BaseTool:
    """A copy of `tool` in which `run(body, *args, **kwargs)` stands around its body.

    Only there are the arguments validated, and errors not yet turned into text.
    """

    @functools.wraps(tool._run)
    def blocking(*args: Any, **kwargs: Any) -> Any:
        return run(tool._run, *args, **kwargs)

    @functools.wraps(tool._arun)
    async def awaited(*args: Any, **kwargs: Any) -> Any:
        return await arun(tool._arun, *args, **kwargs)

    twin = tool.model_copy()
    vars(twin).update(_run=blocking, _arun=awaited)
    return twin


def bodies_of(tool: BaseTool) -> list[Callable[..., Any]]:
    """The methods in which a subclass of `BaseTool` does its work."""
    return [tool._run] if type(tool)._arun is BaseTool._arun else [tool._run, tool._arun]


async def own_state(graph: Any, saver: Any, config: RunnableConfig) -> StateSnapshot:
    """A graph's state at a checkpoint. `aget_state` would look for a subgraph in its namespace."""
    saved = await saver.aget_tuple(config)
    state: StateSnapshot = await graph._aprepare_state_snapshot(config, saved, saver=saver)
    return state
