from typing import Any

import agent_framework as af
from harness import text

from chats import Ways, durably
from outlive import Ledger
from outlive_agent_framework import OutliveHistoryProvider, durable


class Model(af.FunctionInvocationLayer[Any], af.ChatMiddlewareLayer[Any], af.BaseChatClient[Any]):
    async def _inner_get_response(self, **_: Any) -> af.ChatResponse:
        usage = af.UsageDetails(input_token_count=1)
        return af.ChatResponse(messages=af.Message("assistant", [text()]), usage_details=usage)


def ways(ledger: Ledger) -> Ways:
    history = OutliveHistoryProvider(ledger, user="ann")
    agent = af.Agent(Model(), name="chat", context_providers=[history])

    async def turn(thread: str) -> object:
        return await agent.run(text(), session=af.AgentSession(session_id=thread))

    return Ways(turn, durably(durable(af.Agent(Model(), name="chat"), ledger)))
