"""The trial run that an untested release of LangGraph or LangChain has to pass.

All of it happens in one task, so that no checkpoint hides a seam that records nothing.
"""

from collections.abc import Callable
from typing import Any, Self

from langchain.agents import create_agent
from langchain_core.language_models import BaseChatModel
from langchain_core.messages import AIMessage, BaseMessage, HumanMessage, ToolMessage
from langchain_core.outputs import ChatGeneration, ChatResult
from langchain_core.tools import BaseTool, StructuredTool
from langgraph.func import entrypoint, task

from outlive import Durable, EffectPolicy
from outlive.adapter import Probe, background


class _Scripted(BaseChatModel):
    """Calls a tool, if it has the name of one, and then ends."""

    asked: Callable[[], None]
    calls: str | None = None

    @property
    def _llm_type(self) -> str:
        return "scripted"

    def bind_tools(self, *args: Any, **kwargs: Any) -> Self:
        return self

    def _generate(self, messages: list[BaseMessage], *args: Any, **kwargs: Any) -> ChatResult:
        reply = AIMessage("Done.")
        if not isinstance(messages[-1], ToolMessage):
            self.asked()
            if self.calls:
                reply = AIMessage("", tool_calls=[{"name": self.calls, "args": {}, "id": "1"}])
        return ChatResult(generations=[ChatGeneration(message=reply)])


def program(probe: Probe, durable: Callable[..., Durable]) -> Durable:
    from langsmith import tracing_context

    probe.streamed = True
    probe.stack.enter_context(tracing_context(enabled=False))

    def model(seam: str, calls: str | None = None) -> BaseChatModel:
        return _Scripted(asked=probe.mark(seam), calls=calls, cache=False)

    def tool(name: str, seam: str) -> BaseTool:
        ran = probe.mark(seam, guarded=True)

        async def body() -> None:
            ran()

        return StructuredTool.from_function(lambda: ran(), body, name=name, description=name)

    asks, pays = model("BaseChatModel._generate_with_cache"), tool("pay", "BaseTool.run")
    aasks, apays = model("BaseChatModel._agenerate_with_cache"), tool("apay", "BaseTool.arun")
    agent = create_agent(model("Pregel.astream", "inner"), [tool("inner", "ToolNode")])
    worked = probe.mark("@task")

    @task
    async def work() -> None:
        worked()

    @entrypoint()
    async def trial(input: Any) -> str:
        await background.in_thread(lambda: (asks.invoke("Go."), pays.invoke({})))
        await aasks.ainvoke("Go.")
        await apays.ainvoke({})
        await agent.ainvoke({"messages": [HumanMessage("Go.")]})
        await work()
        return await probe.pause()

    effects = dict.fromkeys(["pay", "apay", "inner"], EffectPolicy())
    return durable(trial, probe.ledger, effects=effects)
