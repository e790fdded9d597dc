"""Every private name of Agent Framework that durable agents use, each with its reason."""

import contextlib
import copy
import dataclasses
import inspect
from collections.abc import AsyncIterable, Callable, Iterable, Mapping
from typing import Any

from agent_framework import (
    BaseChatClient,
    ChatResponse,
    ChatResponseUpdate,
    FunctionInvocationContext,
    FunctionTool,
    ResponseStream,
)

from outlive.adapter import Seams

SEAMS = Seams({"agent-framework-core": ("1.26", "1.26")})


def _need(name: str, takes: str | None = None, uses: str = "") -> Any:
    return SEAMS.need(f"agent_framework{name}", takes, uses=uses)


# A client's own request. Chat middleware sits above compaction, which a replay has to go through.

_need(":BaseChatClient._inner_get_response", "self, *, messages, stream, options")
_need(":BaseChatClient._build_response_stream", "self, stream, *, response_format")
_need(":BaseChatClient.get_response", uses="_inner_get_response")


def request_of(client: BaseChatClient[Any]) -> Callable[..., Any]:
    return client._inner_get_response


def with_request(client: BaseChatClient[Any], request: Callable[..., Any]) -> BaseChatClient[Any]:
    """A copy of `client` that calls `request` in the place of its provider."""
    other = copy.copy(client)
    vars(other)["_inner_get_response"] = request
    return other


def stream_of(
    client: BaseChatClient[Any], updates: AsyncIterable[ChatResponseUpdate], response_format: Any
) -> ResponseStream[ChatResponseUpdate, ChatResponse[Any]]:
    """Put together at its end as this client puts its own streams together."""
    return client._build_response_stream(updates, response_format=response_format)


# Middleware by its kind. A bundle's members, and the kind of a function, are not public.

_categorize = _need("._middleware:categorize_middleware")
_Persisting = _need("._sessions:PerServiceCallHistoryPersistingMiddleware")


def middleware_of(kind: str, *sources: Any) -> Iterable[Any]:
    """But for the piece that the framework adds itself, to save history after each request."""
    return [one for one in _categorize(*sources)[kind] if type(one) is not _Persisting]


# Every compaction goes through this function. It reads history before any client does.

COMPACTION = _need("._compaction")
COMPACT = "_run_compaction_strategy"
_need(f"._compaction:{COMPACT}", "messages, *, strategy, phase")
_need(":apply_compaction", uses=COMPACT)
_need(":CompactionProvider", uses=COMPACT)


# What a session holds of approvals that are pending, which a fork must leave behind.

_APPROVALS = _need("._tools:_TOOL_APPROVAL_STATE_KEY")
_BUDGET = _need("._tools:_FUNCTION_INVOCATION_BUDGET_STATE_KEY")
_QUEUED = _need("._harness._tool_approval:_QUEUED_APPROVAL_REQUESTS_KEY")
_RULES = _need("._harness._tool_approval:_RULES_KEY")


def without_pending_approvals(state: Mapping[str, Any]) -> dict[str, Any]:
    """Standing rules stay. A `ToolApprovalMiddleware` may keep its part under any name."""
    kept = {name: value for name, value in state.items() if name != _BUDGET}
    for name, value in kept.items():
        if isinstance(value, dict) and (name == _APPROVALS or _QUEUED in value):
            kept[name] = {_RULES: value[_RULES]} if _RULES in value else {}
    return kept


# A call's arguments. The framework ignores an approver's edit, and checks arguments only inside
# the call, where a guard would take the error for an unknown outcome.

_APPROVED = _need("._tools:_APPROVED_ARGUMENTS_CONTEXT_KEY")
_token_of = _need("._tools:_argument_authority_token", "value, *, boundary")
_need(":FunctionTool._prepare_context_arguments", "self, context, arguments")
_need(":FunctionTool._approval_visible_arguments", "arguments, context")
_need(":FunctionTool._ensure_approved_arguments_unchanged", "context, approval_visible_arguments")


def checked_arguments(context: FunctionInvocationContext) -> dict[str, Any]:
    """What the function would be given. Raises as the call itself would, before any of it runs."""
    tool = context.function
    shown = tool._approval_visible_arguments(context.arguments, context)
    checked = tool._prepare_context_arguments(context, context.arguments)
    tool._ensure_approved_arguments_unchanged(context, shown)
    return dict(checked)


def edit_arguments(context: FunctionInvocationContext, arguments: Mapping[str, Any]) -> None:
    """These are what was approved. Middleware that changes them again needs a new approval."""
    context.arguments = dict(arguments)
    with contextlib.suppress(TypeError):  # the call itself tells the model what is wrong
        context.function._prepare_context_arguments(context, context.arguments)
    if _APPROVED in context.metadata:
        context.metadata[_APPROVED] = _token_of(dict(context.arguments), boundary="approval")


# What a tool is. Nothing public leads from a tool to its agent, its server or its parameters.

_need(":BaseAgent.as_tool", uses="_wrapped_agent propagate_session")
_need(":FunctionTool", uses="_context_parameter_name")
_need("._mcp:_make_mcp_tool_caller", "mcp_tool, remote_tool_name")
MCPTool = _need("._mcp:MCPTool", uses="_tool_annotations_by_name _functions")


def agent_of(tool: FunctionTool) -> Any:
    """What `as_tool` made this of, or None."""
    return getattr(tool, "_wrapped_agent", None)


def shares_session(tool: FunctionTool) -> bool:
    """Whether the tool is handed its caller's session."""
    if agent_of(tool) is not None:
        return bool(_closure(tool).get("propagate_session", True))
    return tool._context_parameter_name is not None and mcp_source(tool) is None


def mcp_source(tool: FunctionTool) -> tuple[Any, Any] | None:
    """The server of an MCP tool, and the annotations that it gave the tool."""
    held = _closure(tool)
    if not isinstance(server := held.get("mcp_tool"), MCPTool) or "remote_tool_name" not in held:
        return None
    return server, server._tool_annotations_by_name.get(held["remote_tool_name"])


def mcp_names(server: Any) -> list[str]:
    """Also of the tools that progressive disclosure has yet to show."""
    return [tool.name for tool in server._functions]


def _closure(tool: FunctionTool) -> Mapping[str, Any]:
    fn = tool.func
    if not inspect.isfunction(fn) or not fn.__module__.startswith("agent_framework."):
        return {}
    return inspect.getclosurevars(fn).nonlocals


# The MCP client sends a call again once this has returned, and has no setting against that.

RECOVER = "_recover_connection_after_loss"
RECOVERING_A_CALL = "tool call"
_need(f"._mcp:MCPTool.{RECOVER}", "self, *, operation, inner_exception, load_configured")
_need("._mcp:MCPTool._call_tool_with_retries", uses=RECOVER)


# What an MCP result has for the application alone travels beside it, and a replay must have it too.

_CARRIER = _need("._tools:_FUNCTION_RESULT_CARRIER_CONTEXT_KEY")
_Carrier = _need("._tools:_FunctionResultCarrier")


def carried(context: FunctionInvocationContext) -> dict[str, Any] | None:
    found = context.metadata.get(_CARRIER)
    return None if found is None else dataclasses.asdict(found)


def carry(context: FunctionInvocationContext, fields: Mapping[str, Any]) -> None:
    context.metadata[_CARRIER] = _Carrier(**fields)
