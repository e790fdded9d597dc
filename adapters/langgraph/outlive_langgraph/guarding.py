"""The guard around one call of a tool, and what the model is told when it gives no result."""

import dataclasses
from collections.abc import Callable
from contextvars import ContextVar
from typing import Any

from langchain_core.messages import ToolCall, ToolMessage
from langchain_core.tools import BaseTool
from langgraph.prebuilt.tool_node import ToolCallRequest
from langgraph.pregel import Pregel
from langgraph.types import Command

from outlive import EffectPolicy, McpToolError
from outlive.adapter import (
    Arguments,
    Signature,
    Store,
    Tool,
    ToolPolicies,
    aguard,
    guard,
    mcp,
    policy_of,
    tool_raised,
)
from outlive_langgraph import private
from outlive_langgraph.hooks import HOOKS

sends_once: ContextVar[bool] = ContextVar("outlive_sends_once", default=False)
"""This is the body of a guarded tool whose service does not recognise a repeat."""

_MARK = "_outlive_guard"
_MCP_CLIENTS = ("langchain.mcp.", "langchain_mcp_adapters.")


def _functions(tool: BaseTool) -> list[Any]:
    given = [getattr(tool, name, None) for name in ("func", "coroutine")]
    return [fn for fn in given if fn is not None] or private.bodies_of(tool)


def _described(tool: BaseTool) -> Tool:
    metadata, functions = tool.metadata or {}, _functions(tool)
    modules = (getattr(fn, "__module__", None) or "" for fn in functions)
    is_mcp = "mcp" in metadata or any(name.startswith(_MCP_CLIENTS) for name in modules)
    hints = is_mcp and metadata.get("mcp", {}).get("tool", {}).get("annotations", metadata)
    delegates = isinstance(private.runnable_of(tool), Pregel)
    return Tool([tool.name], functions, delegates, is_mcp=is_mcp, hints=hints or None)


def guarded_tool(
    tool: BaseTool, call: ToolCall, store: Store, *policies: ToolPolicies, tells: bool = True
) -> BaseTool:
    """A guarded copy for this call. Doing this twice makes one guard.

    If it `tells`, a refusal is its result, in words for the model. Otherwise that is raised.
    """
    tool, layers, told_before = vars(tool).get(_MARK, (tool, (), False))
    layers, tells, about = (*layers, *policies), tells or told_before, _described(tool)
    body = _Call(store, tool, call, about.policy(*layers), about.is_mcp, tells)
    twin = private.with_body(tool, body.run, body.arun)
    vars(twin)[_MARK] = tool, layers, tells
    return twin


def guarded(request: ToolCallRequest, store: Store, *policies: ToolPolicies) -> ToolCallRequest:
    if request.tool is None:
        return request
    return request.override(tool=guarded_tool(request.tool, request.tool_call, store, *policies))


def told(call: ToolCall, text: str) -> ToolMessage:
    return ToolMessage(text, tool_call_id=call["id"], name=call["name"], status="error")


def with_message(result: Any, change: Callable[[ToolMessage], ToolMessage]) -> Any:
    """A tool's result with its one message changed, if it has one."""
    if isinstance(result, ToolMessage):
        return change(result)
    if not (isinstance(result, Command) and isinstance(result.update, dict)):
        return result
    messages = result.update.get("messages")
    if isinstance(messages, list) and len(messages) == 1 and result.graph is None:
        update = {**result.update, "messages": [with_message(messages[0], change)]}
        return dataclasses.replace(result, update=update)
    return result


def addressed(result: Any, call: ToolCall) -> Any:
    """A result from the record may answer the call that first had it, under another id."""

    def readdress(message: ToolMessage) -> ToolMessage:
        if call["id"] in (None, message.tool_call_id):
            return message
        return message.model_copy(update={"tool_call_id": call["id"], "id": None})

    return with_message(result, readdress)


@dataclasses.dataclass(frozen=True)
class _Call:
    store: Store
    tool: BaseTool
    call: ToolCall
    policy: EffectPolicy | None
    is_mcp: bool
    tells: bool

    def run(self, body: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        try:
            return self._shaped(self._through(guard, body, args, kwargs))
        except Exception as error:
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
            return self._shaped(await self._through(aguard, send, args, kwargs))
        except Exception as error:
            return self._telling(error)

    def _through(
        self,
        guard: Callable[..., Any],
        body: Callable[..., Any],
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
    ) -> Any:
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

        if self.is_mcp and isinstance(self.tool.args_schema, dict):
            mcp.check_arguments(self.tool.name, self.tool.args_schema, arguments)
        # The tool's body has a context of its own, so this ends with the call.
        sends_once.set(self.policy.idempotent_for is None)
        name = self.policy.name or self.tool.name
        typed = self._typed(arguments)
        typed.returns = _described(self.tool).returns
        return guard(self.store, self.policy, name, typed, send, injected)

    def _typed(self, arguments: dict[str, Any]) -> Arguments:
        schema = self.tool.args_schema
        if isinstance(schema, dict):
            return Arguments(arguments, schema=schema)
        fields = getattr(schema, "model_fields", {})
        fresh = [name for name, field in fields.items() if field.default_factory]
        annotations = {name: field.annotation for name, field in fields.items()}
        return Arguments(
            arguments,
            annotations,
            factories=fresh,
            signature=lambda: Signature(schema, converts=True),
        )

    def _shaped(self, result: Any) -> Any:
        """A verdict gives an effect that has an artifact only its content."""
        lacks = self.tool.response_format == "content_and_artifact" and not isinstance(
            result, tuple
        )
        if lacks and (self.policy is not None or any(map(policy_of, _functions(self.tool)))):
            return result, None
        return addressed(result, self.call)

    def _telling(self, error: Exception) -> Any:
        if not self.tells or (text := tool_raised(error)) is None:
            raise error
        message = told(self.call, text)
        return (message, None) if self.tool.response_format == "content_and_artifact" else message
