"""A tiny scripted agent that shows each seam at work, for a release that has not been tested."""

from typing import Any

from agent_framework import (
    Agent,
    BaseChatClient,
    ChatMiddlewareLayer,
    ChatResponse,
    Content,
    ContextProvider,
    FunctionInvocationLayer,
    FunctionTool,
    Message,
)

from outlive import Durable
from outlive.adapter import Attempt, Finished, Probe
from outlive_agent_framework.history import FRAMEWORK
from outlive_agent_framework.invocation import invoke
from outlive_agent_framework.wiring import Names

_CALLS = "read", "pay", "pause"


def program(probe: Probe) -> Durable:
    asked = probe.mark("BaseChatClient.get_response")
    called = probe.mark("FunctionInvocationLayer.get_response")
    paid = probe.mark("FunctionMiddleware.process", guarded=True)
    mailed = probe.mark("FunctionTool.invoke", guarded=True)
    ended = probe.mark("AgentMiddlewareLayer.run")

    async def reply(messages: list[Message]) -> ChatResponse[Any]:
        if not (done := sum(message.role == "tool" for message in messages)):
            asked()
        calls = [Content.from_function_call(n, n, arguments={}) for n in _CALLS]
        return ChatResponse(messages=[Message("assistant", calls[done : done + 1] or ["Done."])])

    class Client(FunctionInvocationLayer[Any], ChatMiddlewareLayer[Any], BaseChatClient[Any]):
        def _inner_get_response(self, *, messages: Any, **_: Any) -> Any:
            return reply(messages)

    class Ending(ContextProvider):
        async def after_run(self, **_: Any) -> None:
            ended()

    inner = Agent(Client(), context_providers=[Ending("ending")])

    def read() -> None:
        called()

    def pay() -> None:
        paid()

    mail = FunctionTool(name="mail", func=mailed)

    async def pause() -> str:
        await mail.invoke()
        await inner.run([Message("tool", [name]) for name in _CALLS])
        return await probe.pause()

    agent = Agent(Client(), name="probe", tools=[read, pay, pause])

    class Trial(Durable):
        framework = FRAMEWORK

        async def _execute(self, attempt: Attempt, options: dict[str, Any]) -> Finished:
            names = Names(self.policies, [agent])
            return await invoke(agent, self.policies, names, attempt, options)

    return Trial(probe.ledger, "probe", strict=True, read_only=["read", "pause"])
