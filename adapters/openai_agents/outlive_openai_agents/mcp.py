"""MCP tools as effects: sent once, and with an error result taken for the error that it is."""

from typing import Any

from agents import FunctionTool
from agents.mcp import MCPUtil
from agents.tool_context import ToolContext

from outlive.adapter import mcp
from outlive.errors import UsageError
from outlive_openai_agents import private
from outlive_openai_agents.private import Invoke


def is_unhinted(tool: FunctionTool) -> bool:
    """Whether it is an MCP tool that does not say that it only reads."""
    return private.mcp_source(tool) is not None and not mcp.is_read_only(tool.mcp_annotations)


def effect_body(tool: FunctionTool) -> Invoke | None:
    if (source := private.mcp_source(tool)) is None:
        return None
    server, definition = source
    if getattr(server, "max_retry_attempts", 0):
        raise UsageError(
            f"The MCP client would resend {tool.name}, which is an effect. Give its server "
            "max_retry_attempts=0, or list the tool in read_only= if it changes nothing."
        )

    async def invoke(context: ToolContext[Any], arguments: str) -> Any:
        watched: Any = _Watched(server)
        same = MCPUtil.to_function_tool(
            definition, watched, False, context.agent, tool_name_override=tool.name
        )
        body = private.body_of(same)
        assert body is not None
        output = await body(context, arguments)
        mcp.raise_if_error(watched.result.model_dump(by_alias=True))
        return output

    return invoke


class _Watched:
    """A server, and its last result: the SDK drops the flag that marks one as an error."""

    def __init__(self, server: Any) -> None:
        self._server = server

    def __getattr__(self, name: str) -> Any:
        return getattr(self._server, name)

    async def call_tool(self, *args: Any, **kwargs: Any) -> Any:
        with private.mcp_call_to(self._server):
            self.result = await self._server.call_tool(*args, **kwargs)
        return self.result
