"""Every private name of LangGraph that Outlive uses.

`needs.py` lists them for the check that `durable` makes, and `tests/test_private.py` tries them.
"""

import copy
import functools
import sys
import traceback
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

from langchain_core.language_models import BaseChatModel
from langchain_core.messages import BaseMessage
from langchain_core.runnables import RunnableConfig
from langchain_core.runnables.config import run_in_executor
from langchain_core.tools import BaseTool
from langgraph.prebuilt import ToolNode
from langgraph.types import StateSnapshot, interrupt

from outlive_langgraph.needs import SEAMS, SNAPSHOT_TAKES_SAVER, ensure_config


def _constant(name: str) -> Any:
    """A key of a task's config, or of its writes. A run's saver has to set or recognise them."""
    return SEAMS.need(f"langgraph._internal._constants:{name}")


CALL = _constant("CONFIG_KEY_CALL")
CHECKPOINTER = _constant("CONFIG_KEY_CHECKPOINTER")
DURABILITY = _constant("CONFIG_KEY_DURABILITY")
RESUMING = _constant("CONFIG_KEY_RESUMING")
_NODE_ERROR = _constant("CONFIG_KEY_NODE_ERROR")
_READ = _constant("CONFIG_KEY_READ")
_SCRATCHPAD = _constant("CONFIG_KEY_SCRATCHPAD")
_SEND = _constant("CONFIG_KEY_SEND")
ERROR = _constant("ERROR")
NULL_TASK_ID = _constant("NULL_TASK_ID")
RETURN = _constant("RETURN")

if TYPE_CHECKING:
    from langgraph._internal._runnable import RunnableCallable
    from langgraph.checkpoint.serde.types import _DeltaSnapshot as DeltaSnapshot
    from langgraph.checkpoint.serde.types import _Transcript as Transcript
    from langgraph.checkpoint.serde.types import _TranscriptEntry as TranscriptEntry
    from langgraph.checkpoint.serde.types import _TranscriptRef as TranscriptRef
    from langgraph.checkpoint.serde.types import _TranscriptWrite as TranscriptWrite
else:
    # What a node's function is compiled to.
    RunnableCallable = SEAMS.need("langgraph._internal._runnable:RunnableCallable")

    # A saver for delta and transcript channels takes and returns these, which have no public name.
    _TYPES = "langgraph.checkpoint.serde.types"
    DeltaSnapshot = SEAMS.need(f"{_TYPES}:_DeltaSnapshot", "value")
    Transcript = SEAMS.need(f"{_TYPES}:_Transcript", "transcript_id, entries, has_later_entries")
    TranscriptEntry = SEAMS.need(f"{_TYPES}:_TranscriptEntry", "seq, message_id, value")
    TranscriptRef = SEAMS.need(f"{_TYPES}:_TranscriptRef", "transcript_id, head")
    TranscriptWrite = SEAMS.need(f"{_TYPES}:_TranscriptWrite", "transcript_id, base, head, entries")

__all__ = [
    "CALL",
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


ERROR_SOURCE = _constant("ERROR_SOURCE_NODE")
UNFINISHED = (ERROR, ERROR_SOURCE, *map(_constant, ["INTERRUPT", "RESUME"]))
"""What a task that has not finished may have written."""

GENERATE = "_generate_with_cache", "_agenerate_with_cache"
"""A chat model's methods for one prompt. Above them, its callbacks would miss a replayed call."""

SUMMARIZE = "_create_summary", "_acreate_summary"
"""Where `SummarizationMiddleware` still has messages. Its public hooks are bound too early."""

INTERNAL_CALL = "lc_internal_call"
"""In the metadata of a middleware's own call of a model, which need not be tagged `nostream`."""


def is_plumbing(channel: str) -> bool:
    """Whether LangGraph made this channel to trigger nodes. Pruning need not keep its writes."""
    return channel.startswith(("branch:", "join:", "__start__", "__pregel_"))


def reads_as_stock(serde: object) -> bool:
    """Whether a `JsonPlusSerializer` has no hook of its user's. No public name tells."""
    return getattr(serde, "_custom_unpack_ext_hook", None) is False


def next_nodes(channel_values: Mapping[str, Any]) -> set[str]:
    """The nodes that a checkpoint triggers. LangGraph skips those that the graph does not have."""
    edges = (name.partition("branch:to:") for name in channel_values)
    sent = {send.node for send in channel_values.get("__pregel_tasks", ())}
    return sent | {node for before, _, node in edges if not before}


def config_of(graph: Any, config: RunnableConfig | None) -> RunnableConfig:
    """The config under which this invocation of the graph will run."""
    merged: RunnableConfig = ensure_config(graph.config, config)
    return merged


def watch_writes(task: RunnableConfig) -> list[tuple[str, Any]]:
    """A list that grows by the channel and the value of each of the task's writes."""
    seen: list[tuple[str, Any]] = []
    send = task["configurable"][_SEND]

    def watched(writes: Sequence[tuple[str, Any]]) -> None:
        seen.extend(writes)
        send(writes)

    task["configurable"][_SEND] = watched
    return seen


def state_after(task: RunnableConfig, channels: list[str]) -> dict[str, Any]:
    """With the task's own writes, as its conditional edges see it."""
    state: dict[str, Any] = task["configurable"][_READ](channels, True)
    return state


def state_before(task: RunnableConfig, channel: str) -> Any:
    """One channel as the task found it, which its input need not include."""
    return task["configurable"][_READ]([channel], False).get(channel)


class StepsLeft(int):
    """A `recursion_limit` of which some steps are used.

    The loop adds it to its current step to find its last. Its errors still name the whole limit.
    """

    used = 0

    def __radd__(self, step: int) -> int:
        return step + int(self) - self.used


def only_asks_a_model(node: object) -> bool:
    """Whether this is the model node of `create_agent`, with no middleware around the call."""
    fn = getattr(node, "func", None)
    is_its = getattr(fn, "__qualname__", None) == "create_agent.<locals>.model_node"
    return is_its and _held(fn, "wrap_model_call_handler") is None


def runnable_of(tool: BaseTool) -> object:
    """What `as_tool()` was called on, if that made this tool."""
    fn = getattr(tool, "func", None)
    name = getattr(fn, "__qualname__", None)
    if name == "convert_runnable_to_tool.<locals>.invoke_wrapper":
        return _held(fn, "runnable")
    return getattr(fn, "__self__", None)


def _held(fn: Any, name: str) -> Any:
    return fn.__closure__[fn.__code__.co_freevars.index(name)].cell_contents


def name_of(model: BaseChatModel, options: Mapping[str, Any]) -> str:
    given = {name: value for name, value in options.items() if name != "run_manager"}
    about = model._get_ls_params_with_defaults(**given)
    return about.get("ls_model_name") or about.get("ls_provider", "model")


def streams(model: BaseChatModel, options: Mapping[str, Any], *, awaited: bool) -> bool:
    return model._should_stream(async_api=awaited, **{**options, "stream": True})


GENERATING, STREAMING = ("_generate", "_agenerate"), ("_stream", "_astream")
"""What a subclass overrides to change a model's plain call, and its stream."""


def streams_anyway(model: BaseChatModel, options: Mapping[str, Any], *, awaited: bool) -> bool:
    """Whether `invoke` streams with these options, of which one is the call's `run_manager`."""
    return model._should_stream(async_api=awaited, **options)


def messages_for(model: BaseChatModel, input: Any) -> list[BaseMessage]:
    return model._convert_input(input).to_messages()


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
        # `interrupt` is a function that code imports by name, and it passes its arguments to
        # nothing until it raises. So they are read from its frame.
        frames = (frame for frame, _ in traceback.walk_stack(sys._getframe()))
        asked = next(frame for frame in frames if frame.f_code is interrupt.__code__).f_locals
        return answer(asked["value"], asked["response_schema"])

    _replace(config, resume=_NoAnswers(), interrupt_counter=lambda: 0, get_null_resume=resume)
    number_tasks(config, count)


def number_tasks(config: RunnableConfig, count: Callable[[str], int]) -> None:
    subgraphs, tasks = (functools.partial(count, what) for what in ("subgraph", "task"))
    _replace(config, subgraph_counter=subgraphs, call_counter=tasks)


def _replace(config: RunnableConfig, **parts: Any) -> None:
    for name, value in parts.items():
        object.__setattr__(config["configurable"][_SCRATCHPAD], name, value)


def is_sync(node: RunnableCallable) -> bool:
    """Whether the node has no async form but the one that LangGraph derives."""
    return node.afunc is None or getattr(node.afunc, "func", None) is run_in_executor


def lacks_async_form(error: NotImplementedError) -> bool:
    """Whether middleware with only a sync hook raised this. It has no type of its own."""
    return str(error).startswith("Asynchronous implementation of awrap_")


def is_mcp_error_result(error: Exception) -> bool:
    """`langchain.mcp` raises one type for the server's answer and, with a cause, for a timeout."""
    module = sys.modules.get("langchain.mcp.tools")
    # The second is its earlier name. With neither, the outcome is unknown, which is safe.
    kind = getattr(module, "_MCPToolError", None) or getattr(module, "_MCPToolExecutionError", ())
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
    if SNAPSHOT_TAKES_SAVER:
        prepare = functools.partial(graph._aprepare_state_snapshot, saver=saver)
    else:  # in early releases of 1.2
        prepare = graph.copy({"checkpointer": saver})._aprepare_state_snapshot
    state: StateSnapshot = await prepare(config, saved)
    return state
