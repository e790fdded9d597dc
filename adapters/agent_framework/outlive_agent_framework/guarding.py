"""Which of the framework's tools are effects, and one call of a tool under its policy."""

import contextlib
import json
from collections.abc import Awaitable, Callable
from contextvars import ContextVar
from typing import Any

from agent_framework import SKIP_PARSING, Content, FunctionInvocationContext, FunctionTool
from agent_framework.exceptions import ToolExecutionException

from outlive import McpToolError
from outlive.adapter import Signature, Tool, ToolPolicies, mcp
from outlive_agent_framework import encoding, private, wiring

_guarded: ContextVar[FunctionTool | None] = ContextVar("outlive_af_guarded", default=None)
"""The tool whose guard the current code is behind."""


def describe(tool: FunctionTool) -> Tool:
    source = private.mcp_source(tool)
    loads_tools = isinstance(getattr(tool.func, "__self__", None), private.MCPTool)
    return Tool(
        (tool.name,),
        (tool.func,),
        delegates=loads_tools or wiring.is_recorded(private.agent_of(tool)),
        is_mcp=source is not None,
        hints=source and source[1],
        schema=tool.parameters(),
        stores_data=True,
        signature=Signature(tool.input_model, tool.parameters()),
    )


async def result_of(
    policies: ToolPolicies,
    context: FunctionInvocationContext,
    invoke: Callable[[], Awaitable[None]],
    *,
    raw: bool = False,
) -> Any:
    """What `invoke` leaves in the context, from behind a guard if the tool is an effect."""
    token = _guarded.set(context.function)
    try:
        return await _result_of(policies, context, invoke, raw)
    finally:
        _guarded.reset(token)


def needs_guard(policies: ToolPolicies, tool: FunctionTool) -> bool:
    """Whether this is an effect that code, and not the framework's loop, is about to invoke."""
    return _guarded.get() is not tool and describe(tool).policy(policies) is not None


async def _result_of(
    policies: ToolPolicies,
    context: FunctionInvocationContext,
    invoke: Callable[[], Awaitable[None]],
    raw: bool,
) -> Any:
    tool = context.function
    described = describe(tool)
    # One that is used up raises before its function is called.
    if described.policy(policies) is None or _is_used_up(tool):
        await invoke()
        return context.result
    if described.is_mcp:  # first, since it says better than the framework what is wrong
        mcp.check_arguments(tool.name, tool.parameters(), dict(context.arguments))
    given, counted = private.checked_arguments(context), tool.invocation_count
    results: list[Any] = []

    async def send(args: dict[str, Any]) -> Any:
        if args != given:
            private.edit_arguments(context, args)
        try:
            await invoke()
        except ToolExecutionException as error:
            if described.is_mcp and error.__context__ is None:  # the server's own answer
                raise McpToolError(str(error)) from error
            raise
        results.append(context.result)
        return _stored(context.result, tool)

    stored = await described.run(policies, given, send)
    if results:
        return results[-1]
    if tool.max_invocations is not None:
        tool.invocation_count = max(tool.invocation_count, counted + 1)
    value = encoding.load(stored)
    return value if raw or tool.result_parser is SKIP_PARSING else FunctionTool.parse_result(value)


def _is_used_up(tool: FunctionTool) -> bool:
    return any(
        limit is not None and count >= limit
        for count, limit in (
            (tool.invocation_count, tool.max_invocations),
            (tool.invocation_exception_count, tool.max_invocation_exceptions),
        )
    )


def _stored(result: Any, tool: FunctionTool) -> Any:
    """Text stays text, for a person who looks at the effect and for any other framework."""
    match result:
        case [Content(type="text", text=str(text)) as only] if only == Content.from_text(text):
            result = _returned(text, tool)
    return encoding.flatten(result, "The tool's result")


def _returned(text: str, tool: FunctionTool) -> Any:
    """The data that the framework has written as this text, which is what an `undo` wants."""
    declared = getattr(tool.func, "__annotations__", {}).get("return")
    if declared in (str, "str") or tool.result_parser or private.mcp_source(tool):
        return text
    with contextlib.suppress(ValueError):
        data = json.loads(text)
        is_data = declared is not None or isinstance(data, dict | list)
        if is_data and FunctionTool.parse_result(data) == [Content.from_text(text)]:
            return data
    return text
