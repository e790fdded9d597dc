"""A support agent on the OpenAI Agents SDK: lookup, approval, refund and a remembered preference.

Needs the `openai-agents` extra. Run it with `python support_openai_agents.py`.
"""

import asyncio
import tempfile
from pathlib import Path

from agents import Agent, Model, function_tool, set_tracing_disabled
from agents.testing import ScriptedModel, assistant_message, function_call

from outlive import Ledger
from outlive_openai_agents import durable, memory_tools

SCRIPT = ScriptedModel(
    [
        [function_call("look_up", {"order_id": "17"}, call_id="1")],
        [function_call("refund", {"order_id": "17", "cents": 2500}, call_id="2")],
        [function_call("store_memory", {"text": "Prefers contact by email"}, call_id="3")],
        [assistant_message("Order 17 is refunded.")],
        [function_call("recall_memories", {"query": "contact"}, call_id="4")],
        [assistant_message("By email, as you asked.")],
    ]
)
MODEL: str | Model = SCRIPT  # For a real model, put its name here and set OPENAI_API_KEY.

ORDERS = {"17": {"item": "teapot", "cents": 2500}}


def build(ledger: Ledger) -> Agent[None]:
    @function_tool
    def look_up(order_id: str) -> str:
        """Look up an order."""
        return str(ORDERS.get(order_id, "There is no such order."))

    @function_tool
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
    set_tracing_disabled(True)
    with tempfile.TemporaryDirectory() as folder:
        asyncio.run(main(Path(folder) / "support.db"))
