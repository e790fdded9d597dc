"""A support agent on LangGraph: lookup, approval, refund and a remembered preference.

Needs the `langgraph` extra. Run it with `python support_langgraph.py`.
"""

import asyncio
import tempfile
from pathlib import Path
from typing import Any, Self

from langchain.agents import create_agent
from langchain_core.language_models import BaseChatModel, GenericFakeChatModel
from langchain_core.messages import AIMessage
from langgraph.graph.state import CompiledStateGraph

from outlive import Ledger
from outlive_langgraph import durable, memory_tools


def call(name: str, **args: Any) -> AIMessage:
    return AIMessage("", tool_calls=[{"name": name, "args": args, "id": name}])


SCRIPT = [
    call("look_up", order_id="17"),
    call("refund", order_id="17", cents=2500),
    call("store_memory", text="Prefers contact by email"),
    AIMessage("Order 17 is refunded."),
    call("recall_memories", query="contact"),
    AIMessage("By email, as you asked."),
]


class Scripted(GenericFakeChatModel):
    def bind_tools(self, *args: Any, **kwargs: Any) -> Self:
        return self


# For a real model, put "provider:name" here, install its langchain-* package and set its API key.
MODEL: str | BaseChatModel = Scripted(messages=iter(SCRIPT))

ORDERS = {"17": {"item": "teapot", "cents": 2500}}


def build(ledger: Ledger) -> CompiledStateGraph[Any, Any, Any, Any]:
    def look_up(order_id: str) -> str:
        """Look up an order."""
        return str(ORDERS.get(order_id, "There is no such order."))

    @ledger.effect(intent="refund:{order_id}", approval=True)
    def refund(order_id: str, cents: int) -> str:
        """Refund an order."""
        print(f"bank: refunded {cents} cents for order {order_id}")
        return "Refunded."

    return create_agent(
        name="support",
        system_prompt="Look an order up before you refund it. Store and recall preferences.",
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
