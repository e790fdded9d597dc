"""The programs in Pydantic AI."""

from pydantic_ai import Agent, ModelResponse, TextPart, Tool, ToolCallPart, ToolReturnPart
from pydantic_ai.models.function import FunctionModel
from unfinished_runs import call
from unfinished_runs_agents import add_shared_programs

from outlive_pydantic_ai import durable, plan_tools


def agent(name, script, tools):
    async def respond(messages, info):
        parts = (part for message in messages for part in message.parts)
        results = {p.tool_call_id: str(p.content) for p in parts if isinstance(p, ToolReturnPart)}
        if isinstance(reply := script(results), str):
            return ModelResponse([TextPart(reply)])
        return ModelResponse([ToolCallPart(tool, args, id) for id, tool, args in reply])

    tools = [
        tool
        if isinstance(tool, Tool)
        else Tool(tool, requires_approval=tool.__name__ == "confirmed")
        for tool in tools
    ]
    return Agent(FunctionModel(respond), name=name, tools=tools)


def as_tool(delegate):
    async def inner() -> str:
        """Delegate."""
        return (await delegate.run("go")).output

    return inner, call("inner")


add_shared_programs("pydantic_ai", agent, as_tool, durable, plan_tools)
