"""A support agent on Pydantic AI: lookup, approval, refund and a remembered preference.

Needs the `pydantic-ai` extra. Run it with `python support_pydantic_ai.py`.
"""

import asyncio
import tempfile
from pathlib import Path

import pydantic_ai
from pydantic_ai import Agent, ModelResponse, TextPart, ToolCallPart
from pydantic_ai.models import Model
from pydantic_ai.models.function import FunctionModel

from outlive import Ledger
from outlive_pydantic_ai import durable, memory_tools

REPLIES = [
    ModelResponse([ToolCallPart("look_up", {"order_id": "17"})]),
    ModelResponse([ToolCallPart("refund", {"order_id": "17", "cents": 2500})]),
    ModelResponse([ToolCallPart("store_memory", {"text": "Prefers contact by email"})]),
    ModelResponse([TextPart("Order 17 is refunded.")]),
    ModelResponse([ToolCallPart("recall_memories", {"query": "contact"})]),
    ModelResponse([TextPart("By email, as you asked.")]),
]
# For a real model, put its name here, install its provider's package and set its API key.
MODEL: str | Model = FunctionModel(lambda messages, info: REPLIES.pop(0))

ORDERS = {"17": {"item": "teapot", "cents": 2500}}


def build(ledger: Ledger) -> Agent[None, str]:
    def look_up(order_id: str) -> str:
        """Look up an order."""
        return str(ORDERS.get(order_id, "There is no such order."))

    @ledger.effect(intent="refund:{order_id}", approval=True)
    def refund(order_id: str, cents: int) -> str:
        """Refund an order."""
        print(f"bank: refunded {cents} cents for order {order_id}")
        return "Refunded."

    return Agent(
        name="support",
        instructions="Look an order up before you refund it. Store and recall preferences.",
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
    pydantic_ai.BANNER_ENABLED = False
    with tempfile.TemporaryDirectory() as folder:
        asyncio.run(main(Path(folder) / "support.db"))
