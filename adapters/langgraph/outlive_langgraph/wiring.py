"""A copy of a compiled graph in which each `ToolNode` guards, records and awaits its calls."""

import asyncio
import contextlib
import copy
import dataclasses
import functools
from collections.abc import Awaitable, Callable
from concurrent.futures import Future
from contextvars import ContextVar
from typing import Any, TypeAlias, TypeVar

from langchain_core.messages import ToolMessage
from langchain_core.runnables import Runnable, RunnableLambda
from langchain_core.runnables.base import RunnableBinding
from langgraph.prebuilt import ToolNode
from langgraph.prebuilt.tool_node import ToolCallRequest
from langgraph.pregel import Pregel

from outlive import UnstorableValue
from outlive.adapter import (
    Attempt,
    Place,
    Store,
    ToolPolicies,
    Truth,
    at,
    background,
    call_outcomes,
    current_attempt,
    flow,
)
from outlive_langgraph import guarding, private
from outlive_langgraph.places import Scope, call_name, calls_in, current_scope, position_in_node
from outlive_langgraph.private import RunnableCallable, Wrappers
from outlive_langgraph.recording import tool_entry
from outlive_langgraph.run_history import Entry, RunSaver, Until

Graph: TypeAlias = Pregel[Any, Any, Any, Any]
Handler: TypeAlias = Callable[[ToolCallRequest], Awaitable[Any]]
G = TypeVar("G", bound=Graph)

refusals: ContextVar[dict[str, str]] = ContextVar("outlive_refusals")
"""By checkpoint: what to answer the tool calls that a person did not let past a breakpoint."""


class Wiring:
    def __init__(self, store: Store, policies: ToolPolicies) -> None:
        self._store, self._policies = store, policies
        self.tools: set[str] = set()
        """The names of the tools in every `ToolNode` that was reached."""

    def graph(self, graph: G) -> G:
        twin = copy.copy(graph)
        twin.nodes = {
            name: node.copy({"bound": self._node(node.bound)}) for name, node in graph.nodes.items()
        }
        return twin

    def _node(self, node: Runnable[Any, Any]) -> Runnable[Any, Any]:
        if isinstance(node, Pregel):
            return self.graph(node)
        if isinstance(node, ToolNode):
            return self._tool_node(node)
        if isinstance(node, RunnableBinding):
            return node.model_copy(update={"bound": self._node(node.bound)})
        if (fallen_back_from := getattr(node, "runnable", None)) and hasattr(node, "fallbacks"):
            twin = copy.copy(node)
            vars(twin)["runnable"] = self._node(fallen_back_from)
            if isinstance(fallen_back_from, ToolNode):
                amend = RunnableLambda(lambda output: output, _each_with_its_effects)
                vars(twin)["fallbacks"] = [fallback | amend for fallback in node.fallbacks]
            return twin
        return _off_the_loop(node) if isinstance(node, RunnableCallable) else node

    def _tool_node(self, node: ToolNode) -> ToolNode:
        self.tools.update(node.tools_by_name)
        guarded = with_innermost(node, self._guard, self._aguard)
        wrap, inner = private.wrappers_of(guarded)
        key = private.messages_key(node)

        async def awrap(request: ToolCallRequest, handler: Handler) -> Any:
            attempt, scope = current_attempt(), current_scope()
            if attempt is None or scope is None:
                return await inner(request, handler)
            calls = len(scope.task.calls or calls_in(request.state, key))
            return await _in_turn(attempt, scope, request, lambda: inner(request, handler), calls)

        return private.with_wrappers(guarded, Wrappers(wrap, awrap))

    def _guard(self, request: ToolCallRequest, handler: Callable[..., Any]) -> Any:
        return handler(guarding.guarded(request, self._store, self._policies))

    async def _aguard(self, request: ToolCallRequest, handler: Handler) -> Any:
        request = guarding.guarded(request, self._store, self._policies)
        tool = request.tool
        if tool is not None and getattr(tool, "coroutine", True) is None:
            # A guarded call may wait for long, and the loop's own pool has only a few threads.
            vars(tool)["ainvoke"] = _threaded(tool.invoke)
        return await handler(request)


def with_innermost(node: ToolNode, last: Callable[..., Any], alast: Callable[..., Any]) -> ToolNode:
    """A copy of `node` with one more wrapper, inside those that it has."""
    first, afirst = private.wrappers_of(node)

    def wrap(request: ToolCallRequest, handler: Callable[..., Any]) -> Any:
        inner = functools.partial(last, handler=handler)
        return inner(request) if first is None else first(request, inner)

    async def awrap(request: ToolCallRequest, handler: Handler) -> Any:
        inner = functools.partial(alast, handler=handler)
        if afirst is not None:
            try:
                return await afirst(request, inner)
            except NotImplementedError as error:
                if first is None or not private.lacks_async_form(error):
                    raise
        if first is None:
            return await inner(request)
        loop = asyncio.get_running_loop()
        return await _threaded(first)(
            request, lambda asked: asyncio.run_coroutine_threadsafe(inner(asked), loop).result()
        )

    return private.with_wrappers(node, Wrappers(wrap, awrap))


def _threaded(fn: Callable[..., Any]) -> Callable[..., Awaitable[Any]]:
    return lambda *args, **kwargs: background.in_thread(functools.partial(fn, *args, **kwargs))


def _off_the_loop(node: RunnableCallable) -> RunnableCallable:
    """A run is async, but sync nodes and middleware work in it, each on a thread of its own."""
    if node.func is None:
        return node
    twin, threaded, native = copy.copy(node), _threaded(node.func), node.afunc

    async def either(*args: Any, **kwargs: Any) -> Any:
        if native is not None and not private.is_sync(node):
            try:
                return await native(*args, **kwargs)
            except NotImplementedError as error:
                if not private.lacks_async_form(error):
                    raise
        return await threaded(*args, **kwargs)

    twin.afunc = either
    return twin


async def _in_turn(
    attempt: Attempt,
    node: Scope,
    request: ToolCallRequest,
    proceed: Callable[[], Awaitable[Any]],
    calls: int,
) -> Any:
    """One call of a `ToolNode`, which starts its calls in their order, each in its own task."""
    task, ended = node.task, Future[None]()
    position = len(task.tool_calls)
    task.tool_calls.append(ended)
    position_in_node.set((task, position))
    name, call = call_name(node, position), request.tool_call
    try:
        key = tool_entry(name, call["name"], None).key
        found = attempt.recorded(key) if task.checkpointed else None
        if found is not None and isinstance(found.value, ToolMessage):
            result = found.value
        elif (refusal := refusals.get({}).get(task.checkpoint_id)) is not None:
            result = guarding.told(call, refusal)
        else:
            guarding.fate_of_call.set(fate := guarding.Fate())
            with at(Place(f"around {name}", call_id=node.place.call_id or call["id"])):
                result = await proceed()
            if not fate.answered and (fate.called or attempt.number > 1):
                result = await _with_its_effects(attempt, result)
        await _record(attempt, node, tool_entry(name, call["name"], result), result, calls)
    except asyncio.CancelledError:
        ended.set_result(None)
        raise
    except BaseException:
        # The node would end now, and leave the others running with nobody to hear of them.
        ended.set_result(None)
        await asyncio.sleep(0)
        for other in task.tool_calls:
            await Until(other).arun()
        raise
    ended.set_result(None)
    return result


async def _with_its_effects(attempt: Attempt, result: Any) -> Any:
    """Told only of an error, or of a refusal on replay, a model would do it all again."""
    if not isinstance(result, ToolMessage):
        return result
    call_id = result.tool_call_id
    found = await call_outcomes(attempt.store, attempt.caller, [call_id], [attempt.run_id])
    if found[call_id].truth is Truth.NOT_RUN:
        return result
    said, text = result.content, found[call_id].text
    content = f"{said} {text}" if isinstance(said, str) else [*said, {"type": "text", "text": text}]
    return result.model_copy(update={"content": content})


async def _each_with_its_effects(output: Any) -> Any:
    """A `ToolNode`'s fallback answers every call, also those that were done."""
    if (attempt := current_attempt()) is None:
        return output
    if type(output) is dict:
        return {key: await _each_with_its_effects(value) for key, value in output.items()}
    if type(output) is list:
        return [await _with_its_effects(attempt, item) for item in output]
    return await _with_its_effects(attempt, output)


async def _record(attempt: Attempt, node: Scope, entry: Entry, result: Any, calls: int) -> None:
    saver = node.task.config["configurable"].get(private.CHECKPOINTER)
    if calls == 1 and node.task.checkpointed and isinstance(saver, RunSaver):
        saver.journal(node.task.id, entry)
        return
    # The node's writes wait for its slowest call. A `Command` may hold the whole state.
    if isinstance(result, ToolMessage):
        with contextlib.suppress(UnstorableValue):
            await flow.arun(dataclasses.replace(entry, value=result).record(attempt))
    await flow.arun(entry.record(attempt))
