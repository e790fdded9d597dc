from collections.abc import AsyncGenerator
from typing import Any

from google.adk import Runner
from google.adk.agents import LlmAgent
from google.adk.models import BaseLlm, LlmResponse
from google.genai import types
from harness import text

from chats import Ways, durably
from outlive import Ledger
from outlive_adk import OutliveSessionService, durable


class Model(BaseLlm):
    async def generate_content_async(self, *_: Any, **__: Any) -> AsyncGenerator[LlmResponse]:
        usage = types.GenerateContentResponseUsageMetadata(prompt_token_count=1)
        yield LlmResponse(content=types.ModelContent(text()), usage_metadata=usage)


def ways(ledger: Ledger) -> Ways:
    agent = LlmAgent(name="chat", model=Model(model="scripted"))
    service = OutliveSessionService(ledger)
    runner = Runner(app_name="chat", agent=agent, session_service=service, auto_create_session=True)

    async def turn(thread: str) -> object:
        message = types.UserContent(text())
        events = runner.run_async(user_id="ann", session_id=thread, new_message=message)
        return [event async for event in events]

    return Ways(turn, durably(durable(agent, ledger)))
