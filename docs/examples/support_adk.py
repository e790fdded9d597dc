"""A support agent on Google ADK: lookup, approval, refund and a remembered preference.

Needs the `adk` extra, and support_chat.py beside it.
Run it with `python support_adk.py`.
"""

from collections.abc import AsyncGenerator

from google.adk.agents import LlmAgent
from google.adk.models import BaseLlm
from google.adk.models.llm_request import LlmRequest
from google.adk.models.llm_response import LlmResponse
from google.genai.types import GenerateContentResponseUsageMetadata, ModelContent, Part
from support_chat import look_up, play

from outlive import Durable, Ledger
from outlive_adk import durable, memory_tools

SCRIPT = [
    Part.from_function_call(name="look_up", args={"order_id": "17"}),
    Part.from_function_call(name="refund", args={"order_id": "17", "cents": 2500}),
    Part.from_function_call(name="store_memory", args={"text": "Prefers contact by email"}),
    Part(text="Order 17 is refunded."),
    Part.from_function_call(name="recall_memories", args={"query": "contact"}),
    Part(text="By email, as you asked."),
]


class Scripted(BaseLlm):
    model: str = "scripted"

    async def generate_content_async(
        self, llm_request: LlmRequest, stream: bool = False
    ) -> AsyncGenerator[LlmResponse, None]:
        usage = GenerateContentResponseUsageMetadata(prompt_token_count=1)
        yield LlmResponse(content=ModelContent(SCRIPT.pop(0)), usage_metadata=usage)


MODEL: str | BaseLlm = Scripted()  # For a real model, put its name here and set GOOGLE_API_KEY.


def build(ledger: Ledger) -> Durable:
    @ledger.effect(intent="refund:{order_id}", approval=True)
    def refund(order_id: str, cents: int) -> str:
        """Refund an order."""
        print(f"bank: refunded {cents} cents for order {order_id}")
        return "Refunded."

    agent = LlmAgent(
        name="support",
        instruction="Look an order up before you refund it. Store and recall preferences.",
        model=MODEL,
        tools=[look_up, refund, *memory_tools],
    )
    return durable(agent, ledger)


if __name__ == "__main__":
    play(build)
