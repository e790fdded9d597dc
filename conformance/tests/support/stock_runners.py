"""Each way to call a framework's own runner. It gives a function from a message to the answer."""

import agents
from google.adk.runners import InMemoryRunner
from google.genai import types

from outlive_conformance.harnesses import (
    adk,
    agent_framework,
    langgraph,
    openai_agents,
    pydantic_ai,
)


def _adk(blueprint, errors):
    agent = adk._agent(blueprint, tool_errors=errors)

    def start(how, text):
        runner = InMemoryRunner(agent)
        runner.auto_create_session = True
        message = types.Content(role="user", parts=[types.Part(text=text)])
        return getattr(runner, how)(user_id="ann", session_id="s", new_message=message)

    def answer(events):
        return "".join(part.text or "" for event in events for part in event.content.parts)

    async def run_async(text):
        return answer([event async for event in start("run_async", text)])

    return {"run_async": run_async, "run": lambda text: answer(start("run", text))}


def _openai_agents(blueprint, errors):
    agent = openai_agents._agent(blueprint, tool_errors=errors)

    async def run(text):
        return (await agents.Runner.run(agent, text)).final_output

    async def run_streamed(text):
        result = agents.Runner.run_streamed(agent, text)
        async for _ in result.stream_events():
            pass
        return result.final_output

    return {
        "run": run,
        "run_streamed": run_streamed,
        "run_sync": lambda text: agents.Runner.run_sync(agent, text).final_output,
    }


def _langgraph(blueprint, errors):
    graph = langgraph._graph(blueprint, tool_errors=errors)

    async def ainvoke(text):
        return str((await graph.ainvoke({"messages": [text]}))["messages"][-1].text)

    return {
        "ainvoke": ainvoke,
        "invoke": lambda text: str(graph.invoke({"messages": [text]})["messages"][-1].text),
    }


def _agent_framework(blueprint, errors):
    agent = agent_framework._agent(blueprint, tool_errors=errors)

    async def run(text):
        return (await agent.run(text)).text

    async def stream(text):
        return "".join([update.text async for update in agent.run(text, stream=True)])

    return {"run": run, "stream": stream}


def _pydantic_ai(blueprint, errors):
    agent = pydantic_ai._agent(blueprint, tool_errors=errors)

    async def run(text):
        return (await agent.run(text)).output

    async def run_stream(text):
        async with agent.run_stream(text) as result:
            return await result.get_output()

    return {
        "run": run,
        "run_stream": run_stream,
        "run_sync": lambda text: agent.run_sync(text).output,
    }


_BUILDERS = {
    "adk": _adk,
    "openai-agents": _openai_agents,
    "langgraph": _langgraph,
    "agent-framework": _agent_framework,
    "pydantic-ai": _pydantic_ai,
}
ASYNC = [
    "adk.run_async",
    "openai-agents.run",
    "openai-agents.run_streamed",
    "langgraph.ainvoke",
    "agent-framework.run",
    "agent-framework.stream",
    "pydantic-ai.run",
    "pydantic-ai.run_stream",
]
SYNC = ["adk.run", "openai-agents.run_sync", "langgraph.invoke", "pydantic-ai.run_sync"]


def runner(way, blueprint, tool_errors="tell"):
    framework, method = way.split(".")
    return _BUILDERS[framework](blueprint, tool_errors)[method]
