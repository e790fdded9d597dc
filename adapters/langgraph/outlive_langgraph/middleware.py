"""`OutliveMiddleware`: guards the tools of `create_agent` or of a `ToolNode`."""

import contextlib
from collections.abc import Awaitable, Callable, Collection, Iterator, Mapping
from typing import Any

from langchain.agents.middleware import AgentMiddleware, ModelRequest
from langchain_core.tools import BaseTool
from langgraph.prebuilt import ToolNode
from langgraph.prebuilt.tool_node import ToolCallRequest

from outlive import Caller, EffectPolicy
from outlive.adapter import (
    LedgerLike,
    Place,
    acting_for,
    as_ledger,
    at,
    current_attempt,
    declare_tools,
    store_of,
)
from outlive_langgraph import guarding, wiring
from outlive_langgraph.checkpoints import settings, text
from outlive_langgraph.durable import check_seams


class OutliveMiddleware(AgentMiddleware[Any, Any, Any]):
    """Guards tools by name, and tells the model of a conflict or an unknown outcome.

    ```python
    guard = OutliveMiddleware(ledger, effects={"send_mail": EffectPolicy("mail:{run.user}:{to}")})
    agent = create_agent(model, tools, middleware=[guard])
    builder.add_node("tools", guard.guard(ToolNode(tools)))  # or in a graph of your own
    ```

    It tells the model so for `@ledger.effect` functions too. It works with and without `durable`.
    Outside a run every guarded tool needs an intent, and `configurable.thread_id` and `user_id`
    give `{run.thread}` and `{run.user}`.

    A tool from `langchain.mcp` is an effect unless it is marked read-only. A server's question
    (elicitation) is an `interrupt()`. Once it is answered the call is sent again, so the server
    must ask before it acts.

    Args:
        ledger: A `Ledger`, or whatever `Ledger()` takes.
        effects: Policies for tools that others wrote, by the name that the model sees.
        strict: Treat every tool as an effect, but those in `read_only`.
        read_only: Tools that are harmless to run again.
    """

    def __init__(
        self,
        ledger: LedgerLike = None,
        *,
        effects: Mapping[str, EffectPolicy] | None = None,
        strict: bool = False,
        read_only: Collection[str] = (),
    ) -> None:
        check_seams()
        super().__init__()
        self.ledger = as_ledger(ledger)
        self._policies = declare_tools(self.ledger, effects, strict=strict, read_only=read_only)
        self._offered: frozenset[str] = frozenset()

    def guard(self, node: ToolNode) -> ToolNode:
        """A copy of a `ToolNode` whose calls go through this middleware."""
        self._policies.check_names(node.tools_by_name)
        return wiring.with_innermost(node, self.wrap_tool_call, self.awrap_tool_call)

    def wrap_model_call(self, request: ModelRequest[Any], handler: Callable[..., Any]) -> Any:
        self._notice_tools(request)
        return handler(request)

    async def awrap_model_call(
        self, request: ModelRequest[Any], handler: Callable[..., Awaitable[Any]]
    ) -> Any:
        self._notice_tools(request)
        return await handler(request)

    def wrap_tool_call(self, request: ToolCallRequest, handler: Callable[..., Any]) -> Any:
        with self._guarding(request) as guarded:
            return handler(guarded)

    async def awrap_tool_call(
        self, request: ToolCallRequest, handler: Callable[..., Awaitable[Any]]
    ) -> Any:
        with self._guarding(request) as guarded:
            return await handler(guarded)

    def _notice_tools(self, request: ModelRequest[Any]) -> None:
        """Other middleware may offer the model tools that the agent was not built with."""
        self._offered |= {tool.name for tool in request.tools if isinstance(tool, BaseTool)}

    @contextlib.contextmanager
    def _guarding(self, request: ToolCallRequest) -> Iterator[ToolCallRequest]:
        tools = [*request.runtime.tools, request.tool]
        self._policies.check_names(self._offered | {tool.name for tool in tools if tool})
        guarded = guarding.guarded(request, store_of(self.ledger), self._policies)
        if current_attempt() is not None:
            yield guarded
            return
        given, call_id = settings(request.runtime.config), request.tool_call["id"]
        caller = Caller(
            tenant=self.ledger.tenant,
            thread=text(given.get("thread_id")),
            user=text(given.get("user_id")) or None,
        )
        with acting_for(caller), at(Place("tool", call_id=call_id)):
            yield guarded
