from typing import Any

import pydantic_ai
from harness import text
from pydantic_ai import Agent, ModelResponse, RequestUsage, TextPart
from pydantic_ai.models.function import FunctionModel

from chats import Ways, durably
from outlive import Ledger
from outlive_pydantic_ai import OutliveHistory, durable

pydantic_ai.BANNER_ENABLED = False  # it would ask the internet for the latest release


async def respond(*_: Any) -> ModelResponse:
    return ModelResponse([TextPart(text())], usage=RequestUsage(input_tokens=1))


def ways(ledger: Ledger) -> Ways:
    agent = Agent(FunctionModel(respond), name="chat")

    async def turn(thread: str) -> None:
        history = OutliveHistory(thread, ledger, user="ann")
        result = await agent.run(text(), message_history=await history.messages())
        await history.add(result.new_messages())

    return Ways(turn, durably(durable(agent, ledger)))
