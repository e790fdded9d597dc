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
    Message,
)

from outlive import Durable, EffectPolicy
from outlive.adapter import Probe


def program(probe: Probe) -> Durable:
    from outlive_agent_framework.durable import DurableAgent

    asked = probe.mark("BaseChatClient.get_response")
    paid = probe.mark("FunctionInvocationLayer.get_response", guarded=True)
    ended = probe.mark("AgentMiddlewareLayer.run")

    async def reply(messages: list[Message]) -> ChatResponse[Any]:
        if not (done := sum(message.role == "tool" for message in messages)):
            asked()
        calls = [Content.from_function_call(n, n, arguments={}) for n in ("pay", "pause")]
        return ChatResponse(messages=[Message("assistant", calls[done : done + 1] or ["Done."])])

    class Client(FunctionInvocationLayer[Any], ChatMiddlewareLayer[Any], BaseChatClient[Any]):
        def _inner_get_response(self, *, messages: Any, **_: Any) -> Any:
            return reply(messages)

    class Ending(ContextProvider):
        async def after_run(self, **_: Any) -> None:
            ended()

    inner = Agent(Client(), context_providers=[Ending("ending")])

    def pay() -> None:
        paid()

    async def pause() -> str:
        await inner.run([Message("tool", ["1"]), Message("tool", ["2"])])
        return await probe.pause()

    agent = Agent(Client(), name="probe", tools=[pay, pause])
    return DurableAgent(agent, probe.ledger, effects={"pay": EffectPolicy()})
