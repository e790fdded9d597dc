"""The guard around one call of a tool, and what the model is told when it gives no result."""

import dataclasses
from collections.abc import Callable, Sequence
from contextvars import ContextVar
from typing import Any

from langchain_core.messages import ToolCall, ToolMessage
from langchain_core.tools import BaseTool
from langgraph.prebuilt.tool_node import ToolCallRequest
from langgraph.types import Command

from outlive import EffectError, EffectPolicy, McpToolError, NoAnswer
from outlive.adapter import Store, ToolPolicies, aguard, guard, mcp, policy_of
from outlive_langgraph import private
from outlive_langgraph.hooks import HOOKS

TOLD = (EffectError, NoAnswer)
"""These are a call's result, in words for the model, and no failure of the run."""

policies_of_run: ContextVar[tuple[ToolPolicies, ...]] = ContextVar("outlive_policies", default=())
"""They also hold for an agent that a function invokes, once its middleware reaches a tool."""


@dataclasses.dataclass
class Fate:
    """What became of a tool under whatever stands around it and may answer in its place."""

    called: bool = False
    answered: bool = False


fate_of_call: ContextVar[Fate] = ContextVar("outlive_fate")

_MARK = "_outlive_guard"
_MCP_CLIENTS = ("langchain.mcp.", "langchain_mcp_adapters.")


def _functions(tool: BaseTool) -> list[Any]:
    given = [getattr(tool, name, None) for name in ("func", "coroutine")]
    return [fn for fn in given if fn is not None] or private.bodies_of(tool)


def is_unhinted_mcp(tool: BaseTool) -> bool:
    metadata = tool.metadata or {}
    modules = (getattr(fn, "__module__", None) or "" for fn in _functions(tool))
    if "mcp" not in metadata and not any(name.startswith(_MCP_CLIENTS) for name in modules):
        return False
    hints = metadata.get("mcp", {}).get("tool", {}).get("annotations", metadata)
    return not mcp.is_read_only(hints)


def policy_for(tool: BaseTool, layers: Sequence[ToolPolicies]) -> EffectPolicy | None:
    """What any layer says of the tool by name comes before what another assumes of it."""
    if all(map(policy_of, _functions(tool))):
        return None
    for layer in layers:
        if tool.name in layer.effects:
            return layer.effects[tool.name]
    if any(tool.name in layer.read_only for layer in layers):
        return None
    unhinted = is_unhinted_mcp(tool)
    assumed = (layer.policy_for(tool.name, unhinted_mcp=unhinted) for layer in layers)
    return next(filter(None, assumed), None)


def is_wrapped(tool: BaseTool) -> bool:
    return _MARK in vars(tool)


def guarded(request: ToolCallRequest, store: Store, policies: ToolPolicies) -> ToolCallRequest:
    """The request with a guarded copy of its tool. Doing this twice makes one guard."""
    if request.tool is None:
        return request
    tool, layers = vars(request.tool).get(_MARK, (request.tool, ()))
    layers = (*layers, policies)
    policy = policy_for(tool, (*layers, *policies_of_run.get()))
    call = _Call(store, tool, request.tool_call, policy, fate_of_call.get(Fate()))
    twin = private.with_body(tool, call.run, call.arun)
    vars(twin)[_MARK] = tool, layers
    return request.override(tool=twin)


def told(call: ToolCall, text: str) -> ToolMessage:
    return ToolMessage(text, tool_call_id=call["id"], name=call["name"], status="error")


@dataclasses.dataclass(frozen=True)
class _Call:
    store: Store
    tool: BaseTool
    call: ToolCall
    policy: EffectPolicy | None
    fate: Fate

    def run(self, body: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        try:
            return self._addressed(self._through(guard, body, args, kwargs))
        except TOLD as error:
            return self._telling(error)

    async def arun(self, body: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        async def send(*args: Any, **kwargs: Any) -> Any:
            try:
                return await body(*args, **kwargs)
            except Exception as error:
                if self.policy is not None and private.is_mcp_error_result(error):
                    raise McpToolError(str(error)) from error
                raise

        try:
            return self._addressed(await self._through(aguard, send, args, kwargs))
        except TOLD as error:
            return self._telling(error)

    def _through(
        self,
        guard: Callable[..., Any],
        body: Callable[..., Any],
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
    ) -> Any:
        self.fate.called, self.fate.answered = True, False
        if self.policy is None:
            return body(*args, **kwargs)
        open_schema = isinstance(self.tool.args_schema, dict)
        shown = self.call["args"] if open_schema else self.tool.args
        # A tool with a single string for its input gets that by position.
        positional = dict(zip(shown, args, strict=False))
        arguments = {
            name: value
            for name, value in {**kwargs, **positional}.items()
            if name in shown and not HOOKS.injects(name, None, value)
        }
        injected = {name: value for name, value in kwargs.items() if name not in arguments}

        def send(to_send: dict[str, Any]) -> Any:
            named = {name: value for name, value in to_send.items() if name not in positional}
            return body(*(to_send[name] for name in positional), **named, **injected)

        name = self.policy.name or self.tool.name
        return guard(self.store, self.policy, name, arguments, send, injected)

    def _telling(self, error: Exception) -> Any:
        self.fate.answered = True
        message = told(self.call, str(error))
        return (message, None) if self.tool.response_format == "content_and_artifact" else message

    def _addressed(self, result: Any) -> Any:
        """A result from the record may answer the call that first had it, under another id."""
        self.fate.answered = True
        mine = {"tool_call_id": self.call["id"], "id": None}
        if isinstance(result, ToolMessage) and result.tool_call_id != self.call["id"]:
            return result.model_copy(update=mine)
        if not (isinstance(result, Command) and isinstance(result.update, dict)):
            return result
        messages = result.update.get("messages")
        if isinstance(messages, list) and len(messages) == 1 and result.graph is None:
            update = {**result.update, "messages": [self._addressed(messages[0])]}
            return dataclasses.replace(result, update=update)
        return result
