"""Which of the framework's tools are effects, and one call of a tool under its policy."""

from collections.abc import Awaitable, Callable
from typing import Any

from agent_framework import SKIP_PARSING, Content, FunctionInvocationContext, FunctionTool
from agent_framework.exceptions import ToolExecutionException

from outlive import EffectPolicy, McpToolError
from outlive.adapter import Arguments, Attempt, Tool, aguard, mcp, values
from outlive_agent_framework import encoding, private, wiring


def describe(tool: FunctionTool) -> Tool:
    source = private.mcp_source(tool)
    loads_tools = isinstance(getattr(tool.func, "__self__", None), private.MCPTool)
    return Tool(
        (tool.name,),
        (tool.func,),
        delegates=loads_tools or wiring.is_recorded(private.agent_of(tool)),
        is_mcp=source is not None,
        hints=source and source[1],
    )


async def guarded(
    attempt: Attempt,
    policy: EffectPolicy,
    context: FunctionInvocationContext,
    invoke: Callable[[], Awaitable[None]],
) -> Any:
    """The result of `invoke`, as an effect."""
    tool, schema = context.function, context.function.parameters()
    if is_mcp := private.mcp_source(tool) is not None:
        mcp.check_arguments(tool.name, schema, dict(context.arguments))
    given = private.checked_arguments(context)
    if _is_used_up(tool):
        await invoke()  # raises before the function is called
    defaults = {
        name: about["default"]
        for name, about in schema.get("properties", {}).items()
        if isinstance(about, dict) and "default" in about
    }
    results: list[Any] = []

    async def send(args: dict[str, Any]) -> Any:
        # A default counts for the intent, but is the tool's own to fill in.
        sent = {k: v for k, v in args.items() if k in given or v != defaults.get(k, ...)}
        sent |= {k: v for k, v in given.items() if k in policy.ignore}
        if values.canonical(sent) != values.canonical(given):
            private.edit_arguments(context, sent)
        try:
            await invoke()
        except ToolExecutionException as error:
            if is_mcp and error.__context__ is None:  # no failure of the client's, but the result
                raise McpToolError(str(error)) from error
            raise
        results.append(context.result)
        return _stored(context.result)

    asked, counted = Arguments(defaults | given, schema=schema), tool.invocation_count
    stored = await aguard(attempt.store, policy, policy.name or tool.name, asked, send)
    if results:
        return results[-1]
    if tool.max_invocations is not None:
        tool.invocation_count = max(tool.invocation_count, counted + 1)
    value = encoding.load(stored)
    return value if tool.result_parser is SKIP_PARSING else FunctionTool.parse_result(value)


def _is_used_up(tool: FunctionTool) -> bool:
    return any(
        limit is not None and count >= limit
        for count, limit in (
            (tool.invocation_count, tool.max_invocations),
            (tool.invocation_exception_count, tool.max_invocation_exceptions),
        )
    )


def _stored(result: Any) -> Any:
    """Text stays text, for a person who looks at the effect and for any other framework."""
    match result:
        case [Content(type="text", text=str(text)) as only] if only == Content.from_text(text):
            return text
    return encoding.dump(result, "The tool's result")
