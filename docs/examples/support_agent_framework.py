"""A support agent on Agent Framework: lookup, approval, refund and a remembered preference.

Needs the `agent-framework` extra. Run it with `python support_agent_framework.py`.
"""

import asyncio
import tempfile
from pathlib import Path
from typing import Any

from agent_framework import (
    Agent,
    BaseChatClient,
    ChatMiddlewareLayer,
    ChatResponse,
    Content,
    FunctionInvocationLayer,
    Message,
    tool,
)

from outlive import Ledger
from outlive_agent_framework import durable, memory_tools

SCRIPT: list[Content | str] = [
    Content.from_function_call("1", "look_up", arguments={"order_id": "17"}),
    Content.from_function_call("2", "refund", arguments={"order_id": "17", "cents": 2500}),
    Content.from_function_call("3", "store_memory", arguments={"text": "Prefers contact by email"}),
    "Order 17 is refunded.",
    Content.from_function_call("4", "recall_memories", arguments={"query": "contact"}),
    "By email, as you asked.",
]


class Scripted(FunctionInvocationLayer[Any], ChatMiddlewareLayer[Any], BaseChatClient[Any]):
    async def _inner_get_response(self, **_: Any) -> ChatResponse:
        return ChatResponse(messages=Message("assistant", [SCRIPT.pop(0)]))


CLIENT = Scripted()  # For a real model, put its chat client here.

ORDERS = {"17": {"item": "teapot", "cents": 2500}}


def build(ledger: Ledger) -> Agent[Any]:
    @tool
    def look_up(order_id: str) -> str:
        """Look up an order."""
        return str(ORDERS.get(order_id, "There is no such order."))

    @tool
    @ledger.effect(intent="refund:{order_id}", approval=True)
    def refund(order_id: str, cents: int) -> str:
        """Refund an order."""
        print(f"bank: refunded {cents} cents for order {order_id}")
        return "Refunded."

    return Agent(
        CLIENT,
        name="support",
        instructions="Look an order up before you refund it. Store and recall preferences.",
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
