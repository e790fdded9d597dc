"""A copy of a compiled graph in which each `ToolNode` guards, records and awaits its calls."""

import asyncio
import copy
import functools
from collections.abc import Awaitable, Callable
from typing import Any, TypeAlias, TypeVar

from langchain_core.runnables import Runnable, RunnableLambda
from langchain_core.runnables.base import RunnableBindingBase
from langgraph.prebuilt import ToolNode
from langgraph.prebuilt.tool_node import ToolCallRequest
from langgraph.pregel import Pregel

from outlive.adapter import Flow, Store, ToolPolicies, background, flow
from outlive_langgraph import calls, guarding, private
from outlive_langgraph.places import Graph, calls_in, current_scope
from outlive_langgraph.private import RunnableCallable, Wrappers

Handler: TypeAlias = Callable[[ToolCallRequest], Awaitable[Any]]
G = TypeVar("G", bound=Graph)

_WIRED = "_outlive_wired"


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
        if hasattr(node, _WIRED):
            self.tools.update(getattr(node, "tools_by_name", ()))
            return node
        if isinstance(node, Pregel):
            return self.graph(node)
        if isinstance(node, ToolNode):
            return self._tool_node(node)
        if isinstance(node, RunnableBindingBase):
            return node.model_copy(update={"bound": self._node(node.bound)})
        if (fallen_back_from := getattr(node, "runnable", None)) and hasattr(node, "fallbacks"):
            twin = copy.copy(node)
            vars(twin)["runnable"] = self._node(fallen_back_from)
            if isinstance(fallen_back_from, ToolNode):
                amend = RunnableLambda(lambda output: output, calls.with_their_effects)
                vars(twin)["fallbacks"] = [fallback | amend for fallback in node.fallbacks]
            return twin
        return _off_the_loop(node) if isinstance(node, RunnableCallable) else node

    def _tool_node(self, node: ToolNode) -> ToolNode:
        self.tools.update(node.tools_by_name)
        guarded = with_innermost(node, self._guard, self._aguard)
        (inner, ainner), key = private.wrappers_of(guarded), private.messages_key(node)

        def wrap(request: ToolCallRequest, handler: Callable[..., Any]) -> Any:
            if (batch := calls.current_batch.get()) is None:
                return inner(request, handler)
            # A sync `ToolNode` gives each call a thread, which has no event loop.
            return asyncio.run(batch.call(request, lambda: _threaded(inner)(request, handler)))

        async def awrap(request: ToolCallRequest, handler: Handler) -> Any:
            if (batch := calls.current_batch.get()) is None:
                return await ainner(request, handler)
            return await batch.call(request, lambda: ainner(request, handler))

        def in_a_batch(run: Any, input: Any, *args: Any, **kwargs: Any) -> Flow[Any]:
            batch, has_middleware = None, any(private.wrappers_of(node))
            if (scope := current_scope()) is not None:
                batch = calls.Batch(scope, calls_in(input, key), has_middleware=has_middleware)
            token = calls.current_batch.set(batch)
            try:
                return (yield from flow.call(lambda: run(input, *args, **kwargs), inline=True))
            finally:
                calls.current_batch.reset(token)

        twin = private.with_wrappers(guarded, Wrappers(wrap, awrap))
        run, arun = twin.func, twin.afunc
        twin.func = lambda *args, **kwargs: flow.run(in_a_batch(run, *args, **kwargs))
        twin.afunc = lambda *args, **kwargs: flow.arun(in_a_batch(arun, *args, **kwargs))
        setattr(twin, _WIRED, True)
        return twin

    def _guarded(self, request: ToolCallRequest) -> ToolCallRequest:
        """A graph that another `durable` has wired is under this run's policies too."""
        of_run = [scope.run.policies] if (scope := current_scope()) else []
        return guarding.guarded(request, self._store, self._policies, *of_run)

    def _guard(self, request: ToolCallRequest, handler: Callable[..., Any]) -> Any:
        return flow.run(calls.handle(self._guarded(request), handler))

    async def _aguard(self, request: ToolCallRequest, handler: Handler) -> Any:
        request = self._guarded(request)
        tool = request.tool
        if tool is not None and getattr(tool, "coroutine", True) is None:
            # A guarded call may wait for long, and the loop's own pool has only a few threads.
            vars(tool)["ainvoke"] = _threaded(tool.invoke)
        return await flow.arun(calls.handle(request, handler))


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
    setattr(twin, _WIRED, True)
    return twin
