"""A support agent on Google ADK: lookup, approval, refund and a remembered preference.

Needs the `adk` extra. Run it with `python support_adk.py`.
"""

import asyncio
import tempfile
from collections.abc import AsyncGenerator
from pathlib import Path

from google.adk.agents import LlmAgent
from google.adk.models import BaseLlm
from google.adk.models.llm_request import LlmRequest
from google.adk.models.llm_response import LlmResponse
from google.genai.types import GenerateContentResponseUsageMetadata, ModelContent, Part

from outlive import Ledger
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

ORDERS = {"17": {"item": "teapot", "cents": 2500}}


def build(ledger: Ledger) -> LlmAgent:
    def look_up(order_id: str) -> str:
        """Look up an order."""
        return str(ORDERS.get(order_id, "There is no such order."))

    @ledger.effect(intent="refund:{order_id}", approval=True)
    def refund(order_id: str, cents: int) -> str:
        """Refund an order."""
        print(f"bank: refunded {cents} cents for order {order_id}")
        return "Refunded."

    return LlmAgent(
        name="support",
        instruction="Look an order up before you refund it. Store and recall preferences.",
        model=MODEL,
        tools=[look_up, refund, *memory_tools],
    )


async def main(database: Path) -> None:
    message = "Please refund order 17. I prefer contact by email."
    async with Ledger(database) as ledger:
        support = durable(build(ledger), ledger)
        run = await support.run(message, thread="monday", user="ann", run_id="msg-1")
        print(f"run: {run.status}")

    # The run is in the database, so what follows could be another process, days later.
    async with Ledger(database) as ledger:
        support = durable(build(ledger), ledger)
        for wait in await ledger.waits.list.aio(status="open"):
            print(f"bob approves: {wait.tool} {wait.args}")
            await ledger.waits.approve.aio(wait.id, by="bob")
        run = await support.resume("msg-1")
        print(f"agent: {run.text}")

        # A message that is delivered twice gets the same answer, and no second refund.
        run = await support.run(message, thread="monday", user="ann", run_id="msg-1")
        print(f"agent, asked again: {run.text}")

        run = await support.run("How will you contact me?", thread="friday", user="ann")
        print(f"agent: {run.text}")
        for memory in await ledger.memory.list.aio(user="ann"):
            print(f"remembered: {memory.text}")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        asyncio.run(main(Path(folder) / "support.db"))
